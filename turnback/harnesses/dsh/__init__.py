"""The integration with DeepSeek Harness (dsh).

`installer` packs the JavaScript in plugin/ and adds it to dsh's profiles. At run time the plugin starts one
`mount_manager` process, which mounts each session's workspace, and then sends boundaries to the daemon's socket.
It forwards slash commands and the model's tool as the operation `dsh`, which the daemon executes with `commands`.
For a workspace that cannot be mounted, the plugin names each edited file and starts shell commands through `shell`.
Where it does not use seccomp, a `turnback.daemon.edit_recorder` process replaces the daemon.

dsh identifies a turn by its `seq`: the sequence number of its `turn/end` event in the session's log.
"""
