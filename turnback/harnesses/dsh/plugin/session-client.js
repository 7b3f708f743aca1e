import { randomUUID } from 'node:crypto'

const PROTOCOL_VERSION = 1

/**
 * One dsh session's connection to the daemon. It mounts the workspace and connects on demand.
 * Only sendCommand rejects. The other requests report a failure to the user, so that the agent continues.
 */
export class SessionClient {
  isInTurn = false
  /** The parent's session id and 'subagent' or 'fork'. Both are undefined for a top-level session. */
  parentId
  relation
  /** A promise for the reply to the latest turn_end request. */
  turnEndReply
  #session
  #mountManager
  #identity
  #connection
  #pendingConnect
  #connectError
  #lastWarning
  #fallback // how the workspace is recorded, while it has no mount
  #reportedCoverage

  constructor(session, mountManager) {
    const { id, parentSession, origin } = session.header
    this.#session = session
    this.#mountManager = mountManager
    this.#identity = { pid: process.pid, marker: `DSH_SESSION_ID=${id}` }
    if (parentSession) {
      this.parentId = parentSession
      this.relation = origin === 'subagent' ? 'subagent' : 'fork'
      Object.assign(this.#identity, { parent: this.parentId, relation: this.relation })
    }
  }

  beginSession() {
    return this.#sendOrWarn('session_begin', this.#identity)
  }

  async beginTurn(label) {
    this.#connectError = undefined
    await this.turnEndReply
    if (this.#usesEditRecorder) this.#connection = undefined // try to mount again
    const result = await this.#sendOrWarn('turn_begin', { ...this.#identity, label })
    if (result && !result.sync_error) this.#lastWarning = undefined
    this.isInTurn = true
  }

  /** `seq` is the sequence number of the `turn/end` event in the session's log. */
  endTurn(seq) {
    if (!this.isInTurn) return
    // A subagent has its own event log, whose sequence numbers would collide with its parent's.
    const fields = this.relation === 'subagent' ? {} : { ref: String(seq) }
    this.turnEndReply = this.#sendOrWarn('turn_end', fields)
    this.isInTurn = false
  }

  /** `fields` are those of the operation `call_begin`. */
  beginCall(fields, isFileTool) {
    // Without a mount, an edit has a step of its own. Any other change during its call is a background job's.
    const label = isFileTool && this.#fallback ? { tool: '', summary: '' } : {}
    return this.#sendOrWarn('call_begin', { ...this.#identity, ...fields, ...label })
  }

  endCall(callId) {
    return this.#sendOrWarn('call_end', { call: callId })
  }

  /** Return the result of `executeTool`, which may change the file at `path`. Without a mount, record that file. */
  async recordEdit({ call, tool, summary }, path, executeTool) {
    if (!this.#fallback) return executeTool()
    await this.#sendOrWarn('edit_begin', { call, tool, summary, path })
    let result
    try {
      result = await executeTool()
      return result
    } finally {
      await this.#sendOrWarn('edit_end', { call, failed: !result || Boolean(result.isError) })
    }
  }

  /** Return the arguments that run the shell command `argv` so that it is recorded. */
  wrapCommand(argv, isSandboxed) {
    const commandPrefix = this.#fallback?.commandPrefix
    if (!commandPrefix) return argv
    // The filter sets no_new_privs. So does a sandbox, and root gains no privileges.
    if (isSandboxed || process.getuid() === 0) return [...commandPrefix, ...argv]
    this.#warnUser(`commands outside dsh's sandbox are not being recorded, so that sudo works in them. ${this.#runAdvice}`)
    return argv
  }

  /** Return the pending notice for the model, if any. The daemon returns each notice once. */
  async takeNotice() {
    return (await this.#sendOrWarn('notice', {}))?.notice
  }

  /** Execute `request`, a CommandRequest of commands.py, and return its result. */
  sendCommand(request) {
    this.#connectError = undefined
    return this.#sendRequest('dsh', { request })
  }

  async close() {
    await this.turnEndReply
    if (!this.#usesEditRecorder) this.#connection?.close()
  }

  get #usesEditRecorder() {
    return Boolean(this.#fallback) && !this.#fallback.hasDaemon
  }

  get #runAdvice() {
    return `To record everything, start dsh with \`turnback run ${this.#fallback.isShared ? '--capture seccomp ' : ''}-- dsh\``
  }

  async #sendOrWarn(op, fields) {
    try {
      const result = await this.#sendRequest(op, { session: this.#session.header.id, ...fields })
      if (result.sync_error) this.#warnUser(result.sync_error)
      return result
    } catch (error) {
      // After `sync_failed` the request has taken effect, and recording continues.
      this.#warnUser(error.code === 'sync_failed' ? error.message : `changes are not being recorded: ${error.message}`)
    }
  }

  async #sendRequest(op, fields, isRetry = false) {
    // A failed mount is retried at the next turn or command, not at every tool call.
    if (this.#connectError) throw this.#connectError
    if (this.#pendingConnect || !this.#connection || this.#connection.isClosed) {
      this.#pendingConnect ??= this.#mountAndConnect().finally(() => { this.#pendingConnect = undefined })
      await this.#pendingConnect
    }
    if (op.startsWith('edit_') && !this.#fallback) return {}
    const connection = this.#connection
    try {
      return await connection.sendRequest({ v: PROTOCOL_VERSION, op, ...fields })
    } catch (error) {
      // The daemon may have exited before this process saw the connection close. A command must not run twice.
      if (connection.isClosed && !isRetry && op !== 'dsh') return this.#sendRequest(op, fields, true)
      if (error.code !== 'workspace_mounted') throw error
      this.#connection = undefined
      return this.#sendRequest(op, fields)
    }
  }

  async #mountAndConnect() {
    const { id, cwd } = this.#session.header
    const wasDisconnectedInTurn = this.isInTurn && this.#connection !== undefined
    try {
      if (!cwd) throw new Error('this session has no working directory')
      const { connection, fallback } = await this.#mountManager.connectToWorkspace(cwd, id)
      this.#connection = connection
      this.#fallback = fallback
      const request = { v: PROTOCOL_VERSION, op: 'session_begin', session: id, ...this.#identity }
      const { stopped: crashTime } = await this.#connection.sendRequest(request)
      if (crashTime || wasDisconnectedInTurn) {
        this.#warnUser('recording had stopped and is on again; changes made in between cannot be undone')
      }
      const coverage = fallback && (fallback.commandPrefix ? 'the shell and the edit tools are being recorded' : 'the edit tools are being recorded, not shell commands')
      if (coverage && coverage !== this.#reportedCoverage) {
        this.#warnUser(`only ${coverage}: ${fallback.mountError}. ${this.#runAdvice}`)
      }
      this.#reportedCoverage = coverage
    } catch (error) {
      this.#connectError = error
      throw error
    }
  }

  // Command events are the only ones that dsh shows to the user and excludes from the model's context.
  // Its log migration accepts no source for a command but the user.
  #warnUser(text) {
    if (text === this.#lastWarning) return
    this.#lastWarning = text
    process.stderr.write(`turnback: ${text}\n`)
    const commandId = `turnback-${randomUUID()}`
    this.#session.append('command/run', { commandId, name: 'turnback', source: { kind: 'user' } })
    this.#session.append('command/done', { commandId, kind: 'error', text })
  }
}

/** The SessionClient of each active session. */
export class SessionClientRegistry {
  #clientsBySessionId = new Map()
  #mountManager

  constructor(mountManager) {
    this.#mountManager = mountManager
  }

  get(sessionId) {
    return this.#clientsBySessionId.get(sessionId)
  }

  getOrCreate(session) {
    const sessionId = session.header.id
    if (!this.get(sessionId)) this.#clientsBySessionId.set(sessionId, new SessionClient(session, this.#mountManager))
    return this.get(sessionId)
  }

  /** Whether a direct or indirect subagent of `sessionId` is in a turn. */
  hasBusySubagent(sessionId) {
    return this.#clientsBySessionId.entries().some(([childId, { parentId, relation, isInTurn }]) =>
      parentId === sessionId && relation === 'subagent' && (isInTurn || this.hasBusySubagent(childId)))
  }

  async closeClient(sessionId) {
    const client = this.get(sessionId)
    this.#clientsBySessionId.delete(sessionId)
    await client?.close()
  }

  /** Close every client, then stop the mount manager. */
  async close() {
    await Promise.all([...this.#clientsBySessionId.keys()].map(sessionId => this.closeClient(sessionId)))
    await this.#mountManager.stop()
  }
}
