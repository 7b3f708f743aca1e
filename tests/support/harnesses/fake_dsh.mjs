// Loads the plugin into a stub of a newer dsh, which follows the type declarations of 0.1.5 and 0.2.0:
// no `events`, no `seedLength`, no `agent/session-start`. Prints the plugin's replies.
import { writeFile } from 'node:fs/promises'
import { pathToFileURL } from 'node:url'

const [entryPoint, cwd] = process.argv.slice(2)
const listeners = {}
const commands = {}
let dispose, tool
;(await import(pathToFileURL(entryPoint))).apply({
  on: (event, listener) => { listeners[event] = listener },
  effect: (start) => { dispose = start() },
  get() {},
  inject([service], use) {
    if (service === 'commands') use({ commands: { register: ({ name, handler }) => { commands[name] = handler } } })
  },
  tools: { register: (definition) => { tool = definition } },
})

function createAgent(header, log = []) {
  const agent = { log, session: { header: { createdAt: Date.now(), version: 4, ...header }, snapshotEvents: () => log } }
  agent.runMaintenance = job => job()
  listeners['agent/created']({ agent, source: 'startup' })
  return agent
}

async function runTurn(agent, file) {
  await listeners['agent/pre-step']({ agent, messages: [], step: 1 }, async () => ({ kind: 'enter', messages: [] }))
  await listeners['tools/execute']({ agent, name: 'write', callId: file }, () => writeFile(`${cwd}/${file}`, 'x'))
  const turnNumber = agent.log.length + 1
  agent.log.push({ type: 'turn/end', seq: turnNumber * 10, time: Date.now(), data: { turn: turnNumber } })
  listeners['session/event'](agent.session, agent.log.at(-1))
  await listeners['session/flush'](agent.session)
}

const parent = createAgent({ id: 'parent', cwd })
await runTurn(parent, 'a')
await runTurn(parent, 'b')
const fork = createAgent({ id: 'fork', cwd, parentSession: 'parent', isSeeded: true }, parent.log.slice(0, 1))
const restored = await commands['roller-restore']({ agent: fork, rawInput: ' 10' })
const enterStep = async () => ({ kind: 'enter', messages: [] })
const { messages: [notice] } = await listeners['agent/pre-step']({ agent: parent, step: 2, signal: {} }, enterStep)
const withoutDirectory = await tool.execute({}, { agent: createAgent({ id: 'nowhere' }) }).catch(error => error.message)
await dispose()
console.log(JSON.stringify({ restored, notice, withoutDirectory }))
