"""The calling side of the protocol.

`operations` has one typed method per operation. `client` sends them to the daemon over a `connection`, or handles them
in this process if the workspace is not mounted. `lifecycle` starts and stops the daemon, `workspaces` manages the
stores, and `history_guard` keeps a session from destroying history.
"""
