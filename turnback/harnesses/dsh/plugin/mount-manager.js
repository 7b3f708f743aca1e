import { spawn } from 'node:child_process'
import { readFileSync } from 'node:fs'
import { Connection, connectToDaemon } from './connection.js'

// `turnback install dsh` generates this file.
const installation = JSON.parse(readFileSync(new URL('./installation.json', import.meta.url), 'utf8'))

/** Runs mount_manager.py, which mounts workspaces for this dsh process and unmounts them when it exits. */
export class MountManager {
  #environment
  #processesByCommand = new Map()
  #workingDirectory = process.cwd()

  constructor(storeDir) {
    this.#environment = storeDir ? { ...process.env, TURNBACK_HOME: storeDir } : process.env
  }

  /**
   * Mount the workspace of `directory` unless it is mounted, and return a `connection` to its daemon.
   * If it cannot be mounted, also return a `fallback`, the reply of mount_manager.py.
   * Unless that `hasDaemon`, the connection leads to an edit recorder, which sessions share.
   */
  async connectToWorkspace(directory, sessionId) {
    const manager = this.#getOrStartProcess('turnback.harnesses.dsh.mount_manager')
    const reply = await manager.sendRequest({ directory, session: sessionId })
    const { root, store, environment, mountError, hasDaemon } = reply
    if (hasDaemon) return { connection: await connectToDaemon(store), fallback: reply }
    if (mountError) return { connection: this.#getOrStartProcess('turnback.daemon.edit_recorder', root, store), fallback: reply }
    Object.assign(process.env, environment)
    this.#reenterWorkingDirectory()
    return { connection: await connectToDaemon(store) }
  }

  /** Resolve when the processes have unmounted their idle mounts and exited. */
  async stop() {
    if (this.#processesByCommand.size === 0) return
    process.chdir('/') // otherwise dsh's own working directory keeps the mount busy
    const processes = [...this.#processesByCommand.values()]
    for (const { connection } of processes) connection.close()
    await Promise.all(processes.map(({ exit }) => exit))
    this.#reenterWorkingDirectory()
  }

  #getOrStartProcess(...moduleAndArguments) {
    const key = JSON.stringify(moduleAndArguments)
    const running = this.#processesByCommand.get(key)
    if (running && !running.connection.isClosed) return running.connection
    const { python, flags } = installation
    const child = spawn(python, [...flags, '-m', ...moduleAndArguments], {
      cwd: '/',
      env: this.#environment,
      detached: true, // so that it survives Ctrl-C and can still unmount
      stdio: ['pipe', 'pipe', 'inherit'],
    })
    const closedErrorMessage = `cannot run turnback with ${python}; run \`turnback install dsh\` again`
    const connection = new Connection(child.stdout, child.stdin, closedErrorMessage)
    const exit = new Promise(resolve => child.on('exit', resolve).on('error', resolve)).then(() => connection.close())
    this.#processesByCommand.set(key, { connection, exit })
    return connection
  }

  // A working directory that predates the mount is the backing directory, so run_code's writes to relative paths
  // would bypass the mount.
  #reenterWorkingDirectory() {
    try {
      process.chdir(this.#workingDirectory)
    } catch (error) {
      // Nothing can be written to a deleted directory.
      if (error.code !== 'ENOENT') process.stderr.write(`turnback: ${error.message}\n`)
    }
  }
}
