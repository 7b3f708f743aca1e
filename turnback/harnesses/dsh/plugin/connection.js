import { once } from 'node:events'
import { closeSync, openSync } from 'node:fs'
import { createConnection } from 'node:net'

/** A JSON-lines client. Each request gets one reply, in order, as docs/protocol.md specifies. */
export class Connection {
  isClosed = false
  #pendingRequests = []
  #partialLine = ''
  #output
  #closedErrorMessage

  /** Once either stream closes, pending and later requests reject with `closedErrorMessage`. */
  constructor(input, output, closedErrorMessage) {
    this.#output = output
    this.#closedErrorMessage = closedErrorMessage
    input.setEncoding('utf8').on('data', chunk => this.#handleChunk(chunk))
    input.on('end', () => this.close())
    for (const stream of new Set([input, output])) stream.on('error', error => this.close(error))
  }

  /** Send `request` and return the reply's result. An error reply rejects with its message and `code`. */
  async sendRequest(request) {
    if (this.isClosed) throw new Error(this.#closedErrorMessage)
    const pendingRequest = Promise.withResolvers()
    this.#pendingRequests.push(pendingRequest)
    this.#output.write(`${JSON.stringify(request)}\n`)
    const reply = JSON.parse(await pendingRequest.promise)
    if (!reply.ok) throw Object.assign(new Error(reply.error), { code: reply.code })
    return reply.result
  }

  close(cause) {
    this.isClosed = true
    this.#output.end()
    for (const { reject } of this.#pendingRequests.splice(0)) reject(new Error(this.#closedErrorMessage, { cause }))
  }

  #handleChunk(chunk) {
    const lines = chunk.split('\n')
    lines[0] = this.#partialLine + lines[0]
    this.#partialLine = lines.pop()
    for (const line of lines) this.#pendingRequests.shift()?.resolve(line)
  }
}

/** Return a Connection to the daemon that serves the store at `storePath`. */
export async function connectToDaemon(storePath) {
  // A Unix socket address is limited to 107 bytes, so address the socket through a descriptor of its directory.
  const storeFd = openSync(storePath, 'r')
  try {
    const socket = createConnection(`/proc/self/fd/${storeFd}/socket`)
    await once(socket, 'connect')
    return new Connection(socket, socket, 'the turnback daemon closed the connection before it replied')
  } finally {
    closeSync(storeFd)
  }
}
