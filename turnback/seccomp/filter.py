"""Build and install the filter that suspends each call that can change a file, until its listener continues it."""

import errno
import os
import struct

from turnback.seccomp import syscall_table
from turnback.seccomp.syscall_table import CallKind, Syscall
from turnback.store.errors import TurnbackError
from turnback.store.linux import syscalls

WRITE_FLAGS = os.O_WRONLY | os.O_RDWR | os.O_CREAT | os.O_TRUNC

# By machine: the number of seccomp(2), and the ABIs that its processes can use.
_MACHINES = {
    "x86_64": (317, (syscall_table.AUDIT_ARCH_X86_64, syscall_table.AUDIT_ARCH_I386)),
    "aarch64": (277, (syscall_table.AUDIT_ARCH_AARCH64, syscall_table.AUDIT_ARCH_ARM)),
}
_SECCOMP_FILTER_FLAG_SPEC_ALLOW = 4  # or else kernels before 5.16 slow the process with speculation mitigations
_SECCOMP_FILTER_FLAG_NEW_LISTENER = 8
_SECCOMP_FILTER_FLAG_WAIT_KILLABLE_RECV = 32  # from Linux 5.19: a signal does not interrupt a received call
_SECCOMP_RET_ALLOW = 0x7FFF0000
_SECCOMP_RET_USER_NOTIF = 0x7FC00000
_SECCOMP_RET_ERRNO = 0x00050000
_PR_SET_DUMPABLE = 4
_PROT_WRITE = 2
_MAP_SHARED = 1
_MAP_ANONYMOUS = 0x20
_ARM_PRIVATE_NUMBERS = range(0xF0000, 0xF0800)  # set_tls and cacheflush

_INSTRUCTION = struct.Struct("=HBBI")  # struct sock_filter: code, jump if true, jump if false, operand
_BPF_LOAD = 0x20
_BPF_JUMP = 0x05
_BPF_JUMP_IF_EQUAL = 0x15
_BPF_JUMP_IF_GREATER = 0x25
_BPF_JUMP_IF_ANY_BIT = 0x45
_BPF_RETURN = 0x06
# Offsets in struct seccomp_data. Every supported ABI is little-endian, so an argument's low half comes first.
_NUMBER_OFFSET = 0
_ARCHITECTURE_OFFSET = 4
_ARGUMENTS_OFFSET = 16

type _Instructions = list[bytes]


class SeccompUnavailableError(TurnbackError):
    """The kernel or a sandbox does not allow a filter with a listener."""

    code = "seccomp_unavailable"

    def __init__(self, cause: str, next_step: str = "use a machine or container with /dev/fuse") -> None:
        super().__init__(f"cannot record with seccomp: {cause}; {next_step}")


class ListenerBusyError(SeccompUnavailableError):
    """The process has inherited a filter with a listener."""

    def __init__(self) -> None:
        super().__init__(
            "this process already has a seccomp listener, and Linux allows only one. That is the case inside another "
            "`turnback run`, in some containers, and on WSL 2 with mirrored networking",
            "start turnback outside it, or on WSL 2 set networkingMode=nat",
        )


def install_filter() -> int:
    """Filter the calling thread and its future children. Return the listener, which is close-on-exec."""
    machine = os.uname().machine
    if machine not in _MACHINES:
        raise SeccompUnavailableError(f"it supports x86_64 and aarch64, and this machine is {machine}")
    seccomp_number, architectures = _MACHINES[machine]
    program = build_program(architectures)
    flags = _SECCOMP_FILTER_FLAG_NEW_LISTENER | _SECCOMP_FILTER_FLAG_SPEC_ALLOW
    try:
        try:
            return _set_filter(seccomp_number, flags | _SECCOMP_FILTER_FLAG_WAIT_KILLABLE_RECV, program)
        except OSError as error:
            if error.errno != errno.EINVAL:
                raise
        return _set_filter(seccomp_number, flags, program)
    except OSError as error:
        if error.errno == errno.EBUSY:
            raise ListenerBusyError from None
        cause = f"the kernel refuses a filter with a listener ({error.strerror}), as gVisor and some sandboxes do"
        raise SeccompUnavailableError(cause) from None


def _set_filter(seccomp_number: int, flags: int, program: bytes) -> int:
    try:
        return syscalls.set_seccomp_filter(seccomp_number, flags, program)
    except PermissionError:  # the process lacks CAP_SYS_ADMIN
        syscalls.set_no_new_privileges()
        return syscalls.set_seccomp_filter(seccomp_number, flags, program)


def build_program(architectures: tuple[int, ...]) -> bytes:
    """Return the classic BPF program for `architectures`. Every call of another ABI fails with ENOSYS."""
    program = [_encode(_BPF_LOAD, _ARCHITECTURE_OFFSET)]
    for architecture in architectures:
        rules = _build_rules(architecture)
        program += [_encode(_BPF_JUMP_IF_EQUAL, architecture, 1, 0), _encode(_BPF_JUMP, len(rules)), *rules]
    return b"".join([*program, _encode(_BPF_RETURN, _SECCOMP_RET_ERRNO | errno.ENOSYS)])


def _build_rules(architecture: int) -> _Instructions:
    """The kernel caches the result for each call that is allowed whatever its arguments, so the order is free."""
    column = syscall_table.ARCHITECTURES.index(architecture)
    return_enosys = [_encode(_BPF_RETURN, _SECCOMP_RET_ERRNO | errno.ENOSYS)]
    return_allow = [_encode(_BPF_RETURN, _SECCOMP_RET_ALLOW)]
    rules = [_encode(_BPF_LOAD, _NUMBER_OFFSET)]
    for syscall in syscall_table.SYSCALLS:
        if (number := syscall.numbers[column]) is not None:
            rules += _build_branch(_BPF_JUMP_IF_EQUAL, number, _build_action(syscall))
    # These could change a file with no path for the listener to read. Programs fall back to other calls.
    for number in syscall_table.IO_URING_NUMBERS:
        rules += _build_branch(_BPF_JUMP_IF_EQUAL, number, return_enosys)
    refuse_writing = _build_flags_test(2, _SECCOMP_RET_ERRNO | errno.EPERM)
    rules += _build_branch(_BPF_JUMP_IF_EQUAL, syscall_table.OPEN_BY_HANDLE_AT_NUMBERS[column], refuse_writing)
    if architecture == syscall_table.AUDIT_ARCH_ARM:
        rules += _build_branch(_BPF_JUMP_IF_GREATER, _ARM_PRIVATE_NUMBERS[-1], return_enosys)
        rules += _build_branch(_BPF_JUMP_IF_GREATER, _ARM_PRIVATE_NUMBERS[0], return_allow)
    # A call that is newer than the table, or of the x32 ABI, fails as on a kernel that lacks it.
    return rules + _build_branch(_BPF_JUMP_IF_GREATER, syscall_table.MAX_KNOWN_NUMBER, return_enosys) + return_allow


def _build_action(syscall: Syscall) -> _Instructions:
    if syscall.kind is CallKind.OPEN and syscall.flags_index is not None:
        return _build_flags_test(syscall.flags_index, _SECCOMP_RET_USER_NOTIF)
    notify = [_encode(_BPF_RETURN, _SECCOMP_RET_USER_NOTIF)]
    if syscall.kind is CallKind.SET_DUMPABLE:
        return _build_argument_test(0, _BPF_JUMP_IF_EQUAL, _PR_SET_DUMPABLE, notify)
    if syscall.kind is CallKind.MAP:  # only a shared, writable mapping of a file
        action = _build_argument_test(2, _BPF_JUMP_IF_ANY_BIT, _PROT_WRITE, notify)
        action = [
            *_build_branch(_BPF_JUMP_IF_ANY_BIT, _MAP_ANONYMOUS, [_encode(_BPF_RETURN, _SECCOMP_RET_ALLOW)]),
            *action,
        ]
        return _build_argument_test(3, _BPF_JUMP_IF_ANY_BIT, _MAP_SHARED, action)
    return notify


def _build_flags_test(argument_index: int, result: int) -> _Instructions:
    return _build_argument_test(argument_index, _BPF_JUMP_IF_ANY_BIT, WRITE_FLAGS, [_encode(_BPF_RETURN, result)])


def _build_argument_test(argument_index: int, condition: int, operand: int, action: _Instructions) -> _Instructions:
    """Run `action` if the argument meets `condition`, and else allow the call."""
    load = _encode(_BPF_LOAD, _ARGUMENTS_OFFSET + 8 * argument_index)
    return [load, *_build_branch(condition, operand, action), _encode(_BPF_RETURN, _SECCOMP_RET_ALLOW)]


def _build_branch(condition: int, operand: int, action: _Instructions) -> _Instructions:
    return [_encode(condition, operand, 0, len(action)), *action]


def _encode(code: int, operand: int, true_offset: int = 0, false_offset: int = 0) -> bytes:
    return _INSTRUCTION.pack(code, true_offset, false_offset, operand)
