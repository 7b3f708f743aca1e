"""File system semantics, one module per operation family. Arguments are decoded; nothing here knows the transport.

A method takes node ids as the kernel sends them, and fails its request by raising OSError. It never blocks: if it
must wait, it raises a `WouldBlock` (see `errors`) before it has changed anything, and is called again later.

A mutation first gets its step from the `MutationGate`, and then goes through the store's recorder. All access to the
backing directory is by descriptor and a single name, so no operation follows a symlink.
"""
