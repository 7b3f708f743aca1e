import { randomUUID } from 'node:crypto'
import { resolve } from 'node:path'
import { setTimeout as sleep } from 'node:timers/promises'

// All sessions share dsh's process, so a write by that process is attributed to the session with an open call.
// These tools write nothing, or only from subprocesses that have DSH_SESSION_ID. Other sessions' writes
// must not be attributed to them.
const TOOLS_WITHOUT_IN_PROCESS_WRITES =
  /^(bash|pwsh|read|grep|glob|subagent(_fork)?|workflow|ralph|wait_agent|ask_user_question|exit_plan_mode|(job|terminal|web)_\w+)$/
// These tools take milliseconds, so they are serialized across sessions. The timeout covers a call that blocks on
// the user's approval.
const FILE_TOOLS = new Set(['write', 'edit', 'str_replace_editor'])
const FILE_TOOL_TIMEOUT_MS = 2000
const MAX_LABEL_LENGTH = 200
const FIRST_LOG_VERSION_WITHOUT_PLUGIN_KIND = 4

/** Report session, turn and tool call boundaries to the daemon, and deliver its notices to the model. */
export function registerEventListeners(ctx, sessionClients, { notifyModel }) {
  const pluginLoadTime = Date.now()
  let previousFileToolCall

  ctx.on('agent/created', ({ agent: { session } }) => {
    const client = sessionClients.getOrCreate(session)
    // A fork inherits its parent's history up to its creation, not up to its first turn.
    if (client.relation === 'fork' && session.header.createdAt >= pluginLoadTime) void client.beginSession()
  })

  ctx.on('agent/pre-step', async ({ agent, messages, step, signal }, next) => {
    const client = sessionClients.getOrCreate(agent.session)
    if (step === 1) await client.beginTurn(getTurnLabel(messages))
    const decision = await next()
    if (!notifyModel || decision.kind !== 'enter' || (step === 1 && decision.messages.length === 0)) return decision
    const notice = await client.takeNotice()
    if (!notice) return decision
    const noticeMessage = buildNoticeMessage(notice, agent.session.header.version)
    // An aborted step does not run, and the daemon returns a notice only once.
    if (signal.aborted) agent.inject(noticeMessage)
    return { ...decision, messages: [noticeMessage, ...decision.messages] }
  }, { prepend: true })

  ctx.on('tools/execute', async (toolCall, next) => {
    if (!toolCall.agent) return next()
    const { session } = toolCall.agent
    const client = sessionClients.getOrCreate(session)
    const call = describeCall(toolCall)
    const editedPath = findEditedPath(toolCall, session.header.cwd)
    const executeAndRecordEdit = () => editedPath ? client.recordEdit(call, editedPath, next) : next()
    if (toolCall.parent) return executeAndRecordEdit()
    const executeTool = async () => {
      await client.beginCall(call, FILE_TOOLS.has(toolCall.name))
      try {
        return await executeAndRecordEdit()
      } finally {
        await client.endCall(toolCall.callId)
      }
    }
    if (!FILE_TOOLS.has(toolCall.name)) return executeTool()
    const timeout = sleep(FILE_TOOL_TIMEOUT_MS, null, { ref: false })
    const result = Promise.race([previousFileToolCall, timeout]).then(executeTool)
    previousFileToolCall = Promise.allSettled([result])
    return result
  }, { prepend: true })

  ctx.on('session/event', (session, event) => {
    if (event.type === 'turn/end') sessionClients.getOrCreate(session).endTurn(event.seq)
  })
  ctx.on('session/flush', session => sessionClients.get(session.header.id)?.turnEndReply)
  ctx.on('agent/disposed', ({ agent }) => sessionClients.closeClient(agent.session.header.id))
}

function describeCall({ callId, name, arguments: toolArguments }) {
  const { file_path: filePath, path, command, code } = toolArguments ?? {}
  const summary = [filePath, path, command, code].find(value => typeof value === 'string') ?? ''
  return {
    call: callId,
    tool: name,
    summary: summary.slice(0, MAX_LABEL_LENGTH).toWellFormed(),
    in_process: !TOOLS_WITHOUT_IN_PROCESS_WRITES.test(name),
  }
}

/** Return the absolute path of the file that a call of a file tool may change. */
function findEditedPath({ name, arguments: toolArguments }, cwd) {
  const path = toolArguments?.file_path ?? toolArguments?.path
  const isEdit = FILE_TOOLS.has(name) && toolArguments?.command !== 'view'
  return isEdit && cwd && typeof path === 'string' && !path.includes('\0') ? resolve(cwd, path.toWellFormed()) : undefined
}

function buildNoticeMessage(text, logVersion) {
  // dsh refuses to migrate an older log that has a source kind which it does not know.
  const producer = logVersion >= FIRST_LOG_VERSION_WITHOUT_PLUGIN_KIND
    ? { kind: 'turnback' }
    : { kind: 'plugin', plugin: 'turnback' }
  const source = { ...producer, form: 'notice', summary: 'The user restored files' }
  return { id: randomUUID(), role: 'user', content: [{ type: 'text', text }], source }
}

/** Return the first line of the user's prompt in `messages`. */
function getTurnLabel(messages) {
  const prompt = messages.find(message => message.source.kind === 'user') ?? messages[0]
  const text = prompt?.content.find(block => block.type === 'text')?.text ?? ''
  return text.trim().split(/\r?\n/, 1)[0].slice(0, MAX_LABEL_LENGTH).toWellFormed()
}
