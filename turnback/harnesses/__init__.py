"""Adapters that translate coding agents' events and commands into requests of the socket protocol.

- A harness with command hooks runs `turnback.hook` for each event, and so does OpenCode's plugin. The hook forwards
  the event to the daemon, where `hook_handler` maps it to a boundary with the tables in `events`.
  If there is no daemon, `hook_startup` mounts the workspace, or stops the prompt.
- dsh loads the plugin in `dsh`, which connects to the daemon directly.
- `mount_manager` mounts for both.
- `mcp_server` gives a model tools to inspect and undo its own session's changes.
- `install` adds all of these to the harnesses' settings.
"""
