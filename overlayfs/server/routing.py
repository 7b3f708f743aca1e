"""The routing table: which opcodes pyfuse3 serves, and the reason for each that bypasses it."""

from turnback.overlayfs.protocol.abi import Opcode
from turnback.overlayfs.server.handler import Handler
from turnback.overlayfs.server.native_handlers import NativeHandlers
from turnback.overlayfs.server.pyfuse3_bridge import Pyfuse3Bridge
from turnback.overlayfs.server.replay_handlers import ReplayHandlers

type Routes = dict[Opcode, Handler]


def build_routes(pyfuse3: Pyfuse3Bridge, native: NativeHandlers) -> Routes:
    """Return the handler of each supported opcode. Any other opcode fails with ENOSYS.

    OPEN and OPENDIR are omitted on purpose. After ENOSYS the kernel stops sending them, keeps pages and listings
    cached, and puts file handle 0 in every request.
    """
    return {
        # Served by pyfuse3.
        Opcode.INIT: pyfuse3.handle_init,
        Opcode.MKNOD: pyfuse3.handle_request,
        Opcode.MKDIR: pyfuse3.handle_request,
        Opcode.SYMLINK: pyfuse3.handle_request,
        Opcode.RMDIR: pyfuse3.handle_request,
        Opcode.RENAME2: pyfuse3.handle_request,
        Opcode.READLINK: pyfuse3.handle_request,
        Opcode.STATFS: pyfuse3.handle_request,
        Opcode.SETXATTR: pyfuse3.handle_request,
        Opcode.LISTXATTR: pyfuse3.handle_request,
        Opcode.REMOVEXATTR: pyfuse3.handle_request,
        # pyfuse3 passes on only the file handle, which is always 0, so its handler could not identify the inode.
        Opcode.READ: native.handle_read,
        Opcode.WRITE: native.handle_write,
        Opcode.READDIRPLUS: native.handle_readdirplus,
        Opcode.FSYNC: native.handle_fsync,
        Opcode.FSYNCDIR: native.handle_fsync,
        Opcode.RELEASE: native.handle_release,
        # pyfuse3 has no handler.
        Opcode.FALLOCATE: native.handle_fallocate,
        Opcode.COPY_FILE_RANGE: native.handle_copy_file_range,
        Opcode.LSEEK: native.handle_lseek,
        Opcode.TMPFILE: native.handle_tmpfile,
        # These have no reply, and the bridge reads one reply per request.
        Opcode.FORGET: native.handle_forget,
        Opcode.BATCH_FORGET: native.handle_batch_forget,
        # With READDIRPLUS, these are the majority of requests, and the round trip through pyfuse3's socket cost more
        # than the operations. GETATTR alone was timed: the bypass saved 0.4 s of a `git status` that followed a
        # search of the benchmark's large tree.
        Opcode.LOOKUP: native.handle_lookup,
        Opcode.GETATTR: native.handle_getattr,
        Opcode.GETXATTR: native.handle_getxattr,
        # tar sends three per file, and the round trip was a sixth of the extraction time. Also, pyfuse3 replaces
        # UTIME_NOW with a reading of a clock other than the file system's.
        Opcode.SETATTR: native.handle_setattr,
        # Bulk writers send these for each file, and the round trip added 30 to 50 microseconds to each. git sends the
        # first three for each object; `sed -i` and uv write a temporary file and rename it.
        Opcode.CREATE: native.handle_create,
        Opcode.LINK: native.handle_link,
        Opcode.UNLINK: native.handle_unlink,
        Opcode.RENAME: native.handle_rename,
    }


def build_helper_routes(routes: Routes, replay: ReplayHandlers) -> Routes:
    """Return the routes for the mount helper: `routes`, except for the opcodes that an event replay causes."""
    return routes | {
        Opcode.LOOKUP: replay.handle_lookup,
        Opcode.GETXATTR: replay.handle_getxattr,
        Opcode.SETATTR: replay.handle_setattr,
        Opcode.CREATE: replay.handle_create,
        Opcode.MKDIR: replay.handle_mkdir,
        Opcode.UNLINK: replay.handle_remove,
        Opcode.RMDIR: replay.handle_remove,
    }
