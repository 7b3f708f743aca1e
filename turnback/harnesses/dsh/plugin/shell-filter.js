import { basename } from 'node:path'

// A sandboxed command starts with the sandbox's launcher instead.
const SHELLS = new Set(['bash', 'pwsh'])

/** Start a session's shell commands under the seccomp filter if its workspace is recorded without a mount. */
export function registerShellFilter(ctx, sessionClients) {
  ctx.inject(['subprocess'], subprocessContext => {
    // dsh has no event before a spawn, and the filter must be installed outside its sandbox.
    const service = subprocessContext.subprocess[Symbol.for('cordis.original')]
    for (const method of ['spawn', 'spawnTerminal']) {
      const spawnUnfiltered = service[method]
      subprocessContext.effect(() => {
        service[method] = function (spec) {
          const client = sessionClients.get(spec.env?.DSH_SESSION_ID)
          const isSandboxed = !SHELLS.has(basename(spec.argv[0] ?? ''))
          return spawnUnfiltered.call(this, { ...spec, argv: client?.wrapCommand(spec.argv, isSandboxed) ?? spec.argv })
        }
        return () => { service[method] = spawnUnfiltered }
      })
    }
  })
}
