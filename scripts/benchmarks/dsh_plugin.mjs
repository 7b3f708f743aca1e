// Run by dsh_plugin.py. Prints, for each tool call, the seconds spent in the plugin and not in the tool.
import { randomUUID } from 'node:crypto'
import { rm, writeFile } from 'node:fs/promises'
import { join } from 'node:path'
import { pathToFileURL } from 'node:url'

const [pluginDirectory, cwd, callCount] = process.argv.slice(2)
const listeners = {}
let dispose
const plugin = await import(pathToFileURL(join(pluginDirectory, 'index.js')))
plugin.apply({
  on: (event, listener) => { listeners[event] = listener },
  effect: (start) => { dispose = start() },
  inject() {},
  tools: { register() {} },
})

const session = {
  header: { id: `benchmark-${randomUUID()}`, cwd },
  append() { throw new Error('the plugin is not recording') },
}
const agent = { session }
const file = join(cwd, session.header.id)
await listeners['agent/pre-step']({ agent, messages: [], step: 1 }, async () => ({ kind: 'enter', messages: [] }))

const overheadSeconds = []
for (let call = 0; call < Number(callCount); call++) {
  let toolMilliseconds
  const start = performance.now()
  await listeners['tools/execute']({ agent, name: 'write', callId: String(call) }, async () => {
    const toolStart = performance.now()
    await writeFile(file, `call ${call}\n`)
    toolMilliseconds = performance.now() - toolStart
  })
  // Each call is followed by a step, which asks for the notice.
  await listeners['agent/pre-step']({ agent, step: call + 2 }, async () => ({ kind: 'enter', messages: [] }))
  overheadSeconds.push((performance.now() - start - toolMilliseconds) / 1000)
}
await rm(file)
await dispose()
console.log(JSON.stringify(overheadSeconds))
