// Reads one session through the session store of a newer dsh, which migrates its log. Prints the events.
import { createRequire } from 'node:module'
import { pathToFileURL } from 'node:url'

const [installation, root, sessionId] = process.argv.slice(2)
const { resolve } = createRequire(`${installation}/`)
const importPackage = name => import(pathToFileURL(resolve(`@deepseek-ai/${name}`)))
const { Context } = await importPackage('cordis')
const context = new Context()
await context.plugin((await importPackage('dsh-session-persistence-jsonl')).default, { root })
const handle = await context.sessionPersistence.open(sessionId, 'read')
console.log(JSON.stringify(await handle.read()))
