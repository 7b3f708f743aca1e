const SLASH_COMMANDS = [
  { name: 'rollback', hint: '[count] [--force]', description: "Undo this session's newest file mutations" },
  { name: 'roller-restore', hint: '<turn-end-seq|start|0>', description: 'Restore files to their state at the end of a turn' },
  { name: 'turnback', hint: '[diff|undo|redo|restore]', description: "List this session's turns, or show or undo their changes" },
]

/** Register the slash commands and the model's tool. The daemon executes them, in commands.py. */
export function registerCommands(ctx, sessionClients, { notifyModel }) {
  function runCommand(command, { session }, fields) {
    // Later versions of dsh replace `events` with `snapshotEvents()`.
    const events = session.snapshotEvents?.() ?? session.events
    return sessionClients.getOrCreate(session).sendCommand({
      command,
      session: session.header.id,
      directory: session.header.cwd,
      turn_ends: events.filter(event => event.type === 'turn/end').map(event => [event.seq, event.data.turn, event.time]),
      read_only: ctx.get('sandboxPolicy')?.resolve({ session }).mode === 'read-only',
      notify: notifyModel,
      ...fields,
    })
  }

  function runSlashCommand(command, { agent, rawInput: line }) {
    const busy = sessionClients.hasBusySubagent(agent.session.header.id) ? 'subagent' : null
    try {
      // runMaintenance blocks new turns until the command completes, and throws synchronously during a turn.
      return agent.runMaintenance(() => runCommand(command, agent, { line, busy }))
    } catch {
      return runCommand(command, agent, { line, busy: 'agent' })
    }
  }

  ctx.inject(['commands'], ({ commands }) => {
    for (const { name, hint, description } of SLASH_COMMANDS) {
      const handler = invocation => runSlashCommand(name, invocation).then(
        ({ text }) => ({ kind: 'success', text }),
        error => ({ kind: 'error', text: error.message }),
      )
      commands.register({ name, description, input: { hint }, handler })
    }
  })

  ctx.tools.register({
    name: 'rollback_files',
    description: 'Undo your newest file mutations in this session, whichever tool made them. '
      + 'One mutation is one path changed by one tool call. A file that another actor has changed since is skipped.',
    parameters: {
      type: 'object',
      properties: { count: { type: 'integer', description: 'How many mutations to undo. Default 1.' } },
      additionalProperties: false,
    },
    output: { schema: { type: 'string' }, render: (_, text) => [{ type: 'text', text }] },
    async execute(toolArguments, { agent }) {
      if (!agent?.session.header.cwd) throw new Error('rollback_files needs a session with a working directory')
      return (await runCommand('rollback_files', agent, { arguments: toolArguments })).text
    },
  })
}
