"""The transport between the kernel and the operations.

This package owns /dev/fuse. pyfuse3 serves directories, symlinks, xattrs and the rarer operations through a socket
pair, and native handlers decode the other opcodes. `routing` lists which opcode goes where, and why.

To add an operation: implement it in its family under `operations`, decode it in `pyfuse3_handlers` (or, with a reason,
in `native_handlers`), and add its opcode to `routing`.
"""
