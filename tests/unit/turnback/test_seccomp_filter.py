"""The filter's program for every ABI, most of which this machine cannot run."""

import ctypes
import errno
import mmap
import os
import struct

import pytest

from turnback.seccomp.filter import build_program
from turnback.seccomp.syscall_table import ARCHITECTURES, AUDIT_ARCH_ARM, SYSCALLS, CallKind

ALLOW, NOTIFY, ENOSYS, EPERM = 0x7FFF0000, 0x7FC00000, 0x50000 | errno.ENOSYS, 0x50000 | errno.EPERM
JUMP_CONDITIONS = {0x15: int.__eq__, 0x25: int.__gt__, 0x45: int.__and__}
FIRST_SHARED_NUMBER = 424


def get_syscall_number(architecture, name):
    """Return libseccomp's number, which is negative for a call that the ABI lacks or multiplexes."""
    return ctypes.CDLL("libseccomp.so.2").seccomp_syscall_resolve_name_arch(ctypes.c_uint(architecture), name.encode())


def run_filter(architecture, call, *arguments):
    number = get_syscall_number(architecture, call) if isinstance(call, str) else call
    data = struct.pack("=IIQ6Q", number, architecture, 0, *(*arguments, *[0] * 6)[:6])
    instructions = list(struct.iter_unpack("=HBBI", build_program(ARCHITECTURES)))
    index = accumulator = 0
    while True:
        code, true_offset, false_offset, operand = instructions[index]
        index += 1
        if code == 0x06:
            return operand
        if code == 0x20:
            [accumulator] = struct.unpack_from("=I", data, operand)
        elif code == 0x05:
            index += operand
        else:
            index += true_offset if JUMP_CONDITIONS[code](accumulator, operand) else false_offset


@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_table_for_each_abi_agrees_with_libseccomp(architecture):
    for syscall in SYSCALLS:
        number = syscall.numbers[ARCHITECTURES.index(architecture)]
        expected_number = get_syscall_number(architecture, syscall.name)
        if expected_number < 0:
            assert number is None or number >= FIRST_SHARED_NUMBER or syscall.kind is CallKind.BIND, syscall.name
        else:  # the mmap of a 32-bit ABI is obsolete
            assert number == expected_number or (syscall.name, number) == ("mmap", None), syscall.name


@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_filter_for_each_abi_suspends_only_changes(architecture):
    map_call = "mmap2" if get_syscall_number(architecture, "mmap2") > 0 else "mmap"
    expected_results = {
        ("read",): ALLOW,
        ("write",): ALLOW,
        ("openat", 0, 0, os.O_RDONLY | os.O_CLOEXEC): ALLOW,
        ("openat", 0, 0, os.O_RDONLY | os.O_TRUNC): NOTIFY,
        ("openat", 0, 0, os.O_RDWR): NOTIFY,
        ("renameat2",): NOTIFY,
        (map_call, 0, 0, mmap.PROT_WRITE, mmap.MAP_SHARED): NOTIFY,
        (map_call, 0, 0, mmap.PROT_READ, mmap.MAP_SHARED): ALLOW,
        (map_call, 0, 0, mmap.PROT_WRITE, mmap.MAP_PRIVATE): ALLOW,
        (map_call, 0, 0, mmap.PROT_WRITE, mmap.MAP_SHARED | mmap.MAP_ANONYMOUS): ALLOW,
        ("prctl", 15): ALLOW,
        ("prctl", 4): NOTIFY,
        ("io_uring_setup",): ENOSYS,
        ("open_by_handle_at", 0, 0, os.O_RDONLY): ALLOW,
        ("open_by_handle_at", 0, 0, os.O_WRONLY): EPERM,
        (600,): ENOSYS,
        (0x40000000 | 87,): ENOSYS,  # unlink in the x32 ABI
        (0xF0005,): ALLOW if architecture == AUDIT_ARCH_ARM else ENOSYS,  # set_tls
    }
    assert {call: run_filter(architecture, *call) for call in expected_results} == expected_results


def test_filter_for_unknown_abi_refuses_every_call():
    assert run_filter(0xC00000F3, 63) == ENOSYS
