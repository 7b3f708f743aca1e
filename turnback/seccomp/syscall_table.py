"""The system calls that can change a file: their numbers in each ABI, and the indexes of their arguments."""

import enum

AUDIT_ARCH_X86_64 = 0xC000003E
AUDIT_ARCH_I386 = 0x40000003
AUDIT_ARCH_AARCH64 = 0xC00000B7
AUDIT_ARCH_ARM = 0x40000028
# The order of `Syscall.numbers`.
ARCHITECTURES = (AUDIT_ARCH_X86_64, AUDIT_ARCH_I386, AUDIT_ARCH_AARCH64, AUDIT_ARCH_ARM)

# The highest number that has been reviewed for this table. From 424 on, numbers are the same in all four ABIs.
MAX_KNOWN_NUMBER = 471
IO_URING_NUMBERS = (425, 426, 427)
OPEN_BY_HANDLE_AT_NUMBERS = (304, 342, 265, 371)


class CallKind(enum.Enum):
    OPEN = enum.auto()  # also creat and truncate, which have no flags argument
    OPENAT2 = enum.auto()
    CREATE = enum.auto()
    BIND = enum.auto()
    LINK = enum.auto()
    REMOVE = enum.auto()
    RENAME = enum.auto()
    SET_ATTRIBUTES = enum.auto()
    MAP = enum.auto()
    SYNC = enum.auto()
    SET_DUMPABLE = enum.auto()


class Syscall:
    """`arguments` has a letter for each argument: `d` a descriptor, `p` a path, `f` flags, and `-` any other.

    `D` and `P` are the descriptor and the path of the target of a link or rename. A missing index is None.
    """

    def __init__(
        self, name: str, kind: CallKind, arguments: str, numbers: tuple[int | None, ...], *, follows: bool = True
    ) -> None:
        self.name = name
        self.kind = kind
        self.numbers = numbers
        self.follows_symlink = follows  # for SET_ATTRIBUTES, unless its flags say otherwise
        indexes = {letter: index for index, letter in enumerate(arguments)}
        self.fd_index = indexes.get("d")
        self.path_index = indexes.get("p")
        self.flags_index = indexes.get("f")
        self.target_fd_index = indexes.get("D")
        self.target_path_index = indexes.get("P")
        self._can_set_descriptor_attributes = kind is CallKind.SET_ATTRIBUTES and self.fd_index == 0

    def sets_descriptor_attributes(self, arguments: tuple[int, ...]) -> bool:
        """Return whether a call with `arguments` has no path, and changes the attributes of the first, a descriptor."""
        return self._can_set_descriptor_attributes and (self.path_index is None or not arguments[self.path_index])


# Calls that need a descriptor that is open for writing, such as ftruncate and fallocate, are covered by its open.
SYSCALLS = (
    Syscall("openat", CallKind.OPEN, "dpf", (257, 295, 56, 322)),
    Syscall("open", CallKind.OPEN, "pf", (2, 5, None, 5)),
    Syscall("creat", CallKind.OPEN, "p", (85, 8, None, 8)),
    Syscall("truncate", CallKind.OPEN, "p", (76, 92, 45, 92)),
    Syscall("truncate64", CallKind.OPEN, "p", (None, 193, None, 193)),
    Syscall("openat2", CallKind.OPENAT2, "dpf", (437, 437, 437, 437)),
    Syscall("mkdir", CallKind.CREATE, "p", (83, 39, None, 39)),
    Syscall("mkdirat", CallKind.CREATE, "dp", (258, 296, 34, 323)),
    Syscall("mknod", CallKind.CREATE, "p", (133, 14, None, 14)),
    Syscall("mknodat", CallKind.CREATE, "dp", (259, 297, 33, 324)),
    Syscall("symlink", CallKind.CREATE, "-p", (88, 83, None, 83)),
    Syscall("symlinkat", CallKind.CREATE, "-dp", (266, 304, 36, 331)),
    Syscall("bind", CallKind.BIND, "-p", (49, 361, 200, 282)),
    Syscall("link", CallKind.LINK, "pP", (86, 9, None, 9)),
    Syscall("linkat", CallKind.LINK, "dpDPf", (265, 303, 37, 330)),
    Syscall("unlink", CallKind.REMOVE, "p", (87, 10, None, 10)),
    Syscall("unlinkat", CallKind.REMOVE, "dp", (263, 301, 35, 328)),
    Syscall("rmdir", CallKind.REMOVE, "p", (84, 40, None, 40)),
    Syscall("rename", CallKind.RENAME, "pP", (82, 38, None, 38)),
    Syscall("renameat", CallKind.RENAME, "dpDP", (264, 302, 38, 329)),
    Syscall("renameat2", CallKind.RENAME, "dpDPf", (316, 353, 276, 382)),
    Syscall("chmod", CallKind.SET_ATTRIBUTES, "p", (90, 15, None, 15)),
    Syscall("fchmod", CallKind.SET_ATTRIBUTES, "d", (91, 94, 52, 94)),
    Syscall("fchmodat", CallKind.SET_ATTRIBUTES, "dp", (268, 306, 53, 333)),
    Syscall("fchmodat2", CallKind.SET_ATTRIBUTES, "dp-f", (452, 452, 452, 452)),
    Syscall("chown", CallKind.SET_ATTRIBUTES, "p", (92, 182, None, 182)),
    Syscall("chown32", CallKind.SET_ATTRIBUTES, "p", (None, 212, None, 212)),
    Syscall("lchown", CallKind.SET_ATTRIBUTES, "p", (94, 16, None, 16), follows=False),
    Syscall("lchown32", CallKind.SET_ATTRIBUTES, "p", (None, 198, None, 198), follows=False),
    Syscall("fchown", CallKind.SET_ATTRIBUTES, "d", (93, 95, 55, 95)),
    Syscall("fchown32", CallKind.SET_ATTRIBUTES, "d", (None, 207, None, 207)),
    Syscall("fchownat", CallKind.SET_ATTRIBUTES, "dp--f", (260, 298, 54, 325)),
    Syscall("utime", CallKind.SET_ATTRIBUTES, "p", (132, 30, None, None)),
    Syscall("utimes", CallKind.SET_ATTRIBUTES, "p", (235, 271, None, 269)),
    Syscall("futimesat", CallKind.SET_ATTRIBUTES, "dp", (261, 299, None, 326)),
    Syscall("utimensat", CallKind.SET_ATTRIBUTES, "dp-f", (280, 320, 88, 348)),
    Syscall("utimensat_time64", CallKind.SET_ATTRIBUTES, "dp-f", (None, 412, None, 412)),
    Syscall("setxattr", CallKind.SET_ATTRIBUTES, "p", (188, 226, 5, 226)),
    Syscall("lsetxattr", CallKind.SET_ATTRIBUTES, "p", (189, 227, 6, 227), follows=False),
    Syscall("fsetxattr", CallKind.SET_ATTRIBUTES, "d", (190, 228, 7, 228)),
    Syscall("setxattrat", CallKind.SET_ATTRIBUTES, "dpf", (463, 463, 463, 463)),
    Syscall("removexattr", CallKind.SET_ATTRIBUTES, "p", (197, 235, 14, 235)),
    Syscall("lremovexattr", CallKind.SET_ATTRIBUTES, "p", (198, 236, 15, 236), follows=False),
    Syscall("fremovexattr", CallKind.SET_ATTRIBUTES, "d", (199, 237, 16, 237)),
    Syscall("removexattrat", CallKind.SET_ATTRIBUTES, "dpf", (466, 466, 466, 466)),
    Syscall("file_setattr", CallKind.SET_ATTRIBUTES, "dp--f", (469, 469, 469, 469)),
    Syscall("mmap", CallKind.MAP, "---fd", (9, None, 222, None)),
    Syscall("mmap2", CallKind.MAP, "---fd", (None, 192, None, 192)),
    Syscall("fsync", CallKind.SYNC, "d", (74, 118, 82, 118)),
    Syscall("fdatasync", CallKind.SYNC, "d", (75, 148, 83, 148)),
    Syscall("prctl", CallKind.SET_DUMPABLE, "", (157, 172, 167, 172)),
)


def index_syscalls() -> dict[tuple[int, int], Syscall]:
    """Return `SYSCALLS` by architecture and number."""
    return {
        (architecture, number): syscall
        for syscall in SYSCALLS
        for architecture, number in zip(ARCHITECTURES, syscall.numbers, strict=True)
        if number is not None
    }
