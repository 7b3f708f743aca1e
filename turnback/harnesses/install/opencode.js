// Written by `turnback install`, which overwrites changes. Passes OpenCode's events to `turnback hook`.
import { spawn } from "node:child_process"

const [hookProgram, ...hookArguments] = HOOK_COMMAND
const HOOK_TIMEOUT_MS = 10_000
const TOAST_DURATION_MS = 15_000
const STOP_TOAST_DELAYS_MS = [300, 1500]
// `run` and `serve` show no toasts. In the other modes, printing would corrupt the terminal UI.
const IS_HEADLESS = ["run", "serve"].includes(process.argv[2])

// Runs the hook with `payload` on its standard input, and resolves to its output object.
async function runHook(payload) {
  const output = await new Promise((resolve, reject) => {
    const options = { cwd: "/", stdio: ["pipe", "pipe", "ignore"], timeout: HOOK_TIMEOUT_MS }
    const child = spawn(hookProgram, hookArguments, options)
    const chunks = []
    child.on("error", reject)
    child.on("close", (exitCode, signalName) => {
      if (exitCode === 0) resolve(Buffer.concat(chunks).toString())
      else reject(new Error(`${hookProgram} exited with ${signalName ?? `status ${exitCode}`}`))
    })
    child.stdout.on("data", (chunk) => chunks.push(chunk))
    // EPIPE means that the hook exited before it read the payload. The close event reports its status.
    child.stdin.on("error", (error) => error.code === "EPIPE" || reject(error))
    child.stdin.end(JSON.stringify(payload))
  })
  return output ? JSON.parse(output) : {}
}

export const Turnback = async ({ client, directory }) => {
  const rootSessionIds = new Map()
  let previousEvent = Promise.resolve()
  let lastErrorMessage
  let shellVariables = {}

  // A subagent is a child session. Its changes are attributed to the top-level session.
  async function getRootSessionId(id) {
    if (!rootSessionIds.has(id)) {
      const response = await client.session.get({ path: { id } }).catch((error) => {
        warnUser(`turnback: cannot fetch session ${id}, so it is recorded as a top-level session: ${error.message}`)
      })
      const parentId = response?.data?.parentID
      rootSessionIds.set(id, parentId ? await getRootSessionId(parentId) : id)
    }
    return rootSessionIds.get(id)
  }

  function warnUser(message) {
    if (IS_HEADLESS) console.error(message)
    showToast(message)
  }

  function showToast(message) {
    client.tui.showToast({ body: { message, variant: "warning", duration: TOAST_DURATION_MS } }).catch((error) => {
      if (!IS_HEADLESS) console.error(`${message} (showing the toast failed: ${error.message})`)
    })
  }

  // An error is the only way to stop a prompt. The terminal UI then replaces the toast with a generic one.
  function stopPrompt(reason) {
    for (const delay of STOP_TOAST_DELAYS_MS) setTimeout(showToast, delay, reason).unref()
    throw new Error(reason)
  }

  async function forwardEvent(eventName, sessionId, fields) {
    const rootSessionId = await getRootSessionId(sessionId)
    const output = await runHook({
      hook_event_name: eventName,
      cwd: directory,
      session_id: rootSessionId,
      agent_id: rootSessionId === sessionId ? undefined : sessionId,
      ...fields,
    })
    lastErrorMessage = undefined
    const message = output.reason ?? output.systemMessage
    if (message) warnUser(message)
    if (output.environment) shellVariables = output.environment
    return { notice: output.hookSpecificOutput?.additionalContext, stopReason: output.reason }
  }

  function reportHookError(error) {
    if (error.message === lastErrorMessage) return
    lastErrorMessage = error.message
    warnUser(`turnback: the hook failed, so turns are not being recorded: ${error.message}. Run \`turnback doctor\`.`)
  }

  // Resolves to { notice, stopReason }, both optional. Never rejects: an error in a handler stops the prompt or tool.
  // OpenCode does not await the `event` handler, so the promise chain preserves the order of events.
  function enqueueEvent(eventName, sessionId, fields) {
    previousEvent = previousEvent.then(() => forwardEvent(eventName, sessionId, fields)).catch(reportHookError)
    return previousEvent.then((result) => result ?? {})
  }

  return {
    "chat.message": async ({ sessionID }, { message, parts }) => {
      const prompt = parts.find((part) => part.type === "text" && !part.synthetic)?.text
      const { notice, stopReason } = await enqueueEvent("chat.message", sessionID, { prompt, prompt_id: message.id })
      if (stopReason) stopPrompt(stopReason)
      if (!notice) return
      const id = `prt_${message.id.replace(/^msg_/, "")}turnback`
      parts.push({ id, sessionID, messageID: message.id, type: "text", text: notice, synthetic: true })
    },
    "tool.execute.before": async ({ tool, sessionID, callID }, call) => {
      const fields = { tool_use_id: callID, tool_name: tool, tool_input: call?.args }
      await enqueueEvent("tool.execute.before", sessionID, fields)
    },
    "tool.execute.after": async ({ sessionID, callID }, result) => {
      const { notice } = await enqueueEvent("tool.execute.after", sessionID, { tool_use_id: callID })
      if (!notice) return
      // An MCP tool's result has `content` instead of `output`.
      if (Array.isArray(result?.content)) result.content.push({ type: "text", text: notice })
      else if (result) result.output += `\n\n${notice}`
    },
    "shell.env": async ({ sessionID }, { env }) => {
      Object.assign(env, shellVariables)
      if (sessionID) env.TURNBACK_SESSION = await getRootSessionId(sessionID)
    },
    event: async ({ event: { type, properties } }) => {
      if (type === "session.idle") await enqueueEvent(type, properties.sessionID)
      // OpenCode sends no `tool.execute.after` for a tool that throws.
      const part = type === "message.part.updated" ? properties.part : undefined
      if (part?.type === "tool" && part.state.status === "error") {
        await enqueueEvent("tool.error", part.sessionID, { tool_use_id: part.callID })
      }
    },
  }
}
