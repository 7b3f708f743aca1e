// The plugin's entry point. dsh dictates the exported names.
import { createRequire } from 'node:module'
import { homedir } from 'node:os'
import { join, resolve } from 'node:path'
import { registerCommands } from './commands.js'
import { registerEventListeners } from './events.js'
import { MountManager } from './mount-manager.js'
import { SessionClientRegistry } from './session-client.js'
import { registerShellFilter } from './shell-filter.js'

export const name = 'turnback'
export const inject = ['tools']

const VALIDATED_DSH_VERSIONS = ['0.1.0-rc.8']

export function apply(ctx, config) {
  const { storeDir, notifyModel } = parseSettings(config)
  warnIfVersionNotValidated()

  const sessionClients = new SessionClientRegistry(new MountManager(storeDir))
  ctx.effect(() => () => sessionClients.close())
  registerEventListeners(ctx, sessionClients, { notifyModel })
  registerShellFilter(ctx, sessionClients)
  registerCommands(ctx, sessionClients, { notifyModel })
}

function parseSettings(config) {
  const storeDir = config?.storeDir ?? ''
  const notifyModel = config?.notifyModel ?? true
  if (typeof storeDir !== 'string') {
    throw new Error(`turnback: storeDir must be a path, not ${JSON.stringify(storeDir)}`)
  }
  if (typeof notifyModel !== 'boolean') {
    throw new Error(`turnback: notifyModel must be true or false, not ${JSON.stringify(notifyModel)}`)
  }
  return { storeDir: storeDir && resolveStoreDirectory(storeDir), notifyModel }
}

// A relative path starts at dsh's home. dsh's working directory varies, and is often inside the workspace.
function resolveStoreDirectory(storeDir) {
  const expandHome = path => /^~($|\/)/.test(path) ? join(homedir(), path.slice(1)) : path
  return resolve(expandHome(process.env.DSH_HOME?.trim() || '~/.dsh'), expandHome(storeDir))
}

function warnIfVersionNotValidated() {
  const version = getDshVersion()
  if (VALIDATED_DSH_VERSIONS.includes(version)) return
  process.stderr.write(
    `turnback: dsh ${version} has not been validated (${VALIDATED_DSH_VERSIONS.join(', ')} has); `
    + 'try /rollback before you rely on it\n',
  )
}

function getDshVersion() {
  try {
    return createRequire(import.meta.url)('@deepseek-ai/dsh-agent/package.json').version
  } catch (error) {
    return `of unknown version (${error.code ?? error.name})`
  }
}
