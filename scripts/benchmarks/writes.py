"""Bulk writes, with every change captured."""

import shlex
import tarfile
from collections.abc import Iterator

from benchmarks.environment import Environment
from benchmarks.table import BINDFS, FUSE, RELEASED, SECCOMP, Bound, Row
from benchmarks.trees import COMMIT_SCRIPT
from benchmarks.workloads import Workload, measure_workloads

_SED_FILE_COUNT = 1000


def measure_bulk_writes(environment: Environment) -> Iterator[Row]:
    """untar, git add and commit, sed -i and rm -rf"""
    seccomp_bound = Bound(SECCOMP, 1, BINDFS)
    for tree in environment.iterate_trees():
        archive_path = environment.ensure_subtree_archive(tree)
        with tarfile.open(archive_path) as archive:
            sources = [member.name for member in archive if member.isfile() and member.name.endswith((".h", ".py"))]
        sources = sources[:: max(1, len(sources) // _SED_FILE_COUNT)][:_SED_FILE_COUNT]
        untar = f"tar -xf {shlex.quote(str(archive_path))}"
        workloads = [
            Workload(f"untar, {tree.subtree_name}", "", untar, [Bound(FUSE, 0.65, RELEASED), seccomp_bound]),
            Workload(
                f"`git add` and `commit`, {tree.subtree_name}",
                f"{untar}; git init -q",
                f"git add -f .; {COMMIT_SCRIPT}",
                [Bound(FUSE, 0.7, RELEASED), seccomp_bound],
            ),
            Workload(
                f"`sed -i` over {len(sources):,} files, {tree.subtree_name}",
                f"{untar}; printf '%s\\0' {shlex.join(sources)} > sources",
                "xargs -0 sed -i s/return/RETURN/ < sources",
                [Bound(FUSE, 0.8, RELEASED), seccomp_bound],
            ),
            Workload(
                f"`rm -rf`, {tree.subtree_name}",
                f"mkdir old; {untar} -C old",
                "rm -rf old",
                [Bound(FUSE, 0.8, RELEASED)],
            ),
        ]
        yield from measure_workloads(environment, workloads, 2 if tree.name == "medium" else 3)
