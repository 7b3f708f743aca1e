"""Request handlers for one open store. The same code runs in the daemon and, with no mount, in the caller's process.

`dispatch` maps each request type to its handler and to the isolation that the handler needs. The daemon provides that
isolation with its locks. `offline` needs none, because the store's file lock excludes every other process.
"""
