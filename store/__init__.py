"""Pre-images, the journal and retention. This package knows nothing of FUSE or the command line.

Every change to a workspace takes the same path:

1. `capture.recorder` appends the path's pre-image to the intent log, then performs the change.
2. `Store.sync` makes the log durable.
3. `Store.checkpoint` applies the log to the LMDB tables, which restores and queries read.
4. `maintenance` evicts the least valuable history, and closes what a crash left open.

`records` defines the on-disk types, and docs/store-format.md states the invariants.
This module imports nothing, so that a client can import `errors` at no cost.
"""
