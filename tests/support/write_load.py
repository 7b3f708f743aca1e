"""A random write workload. As a script, `write_load.py DIRECTORY SEED` runs until the mount fails."""

import errno
import os
import random
import sys

LARGE_FILE_BYTES = 3 << 20
# What a random operation on random paths can also return in a plain directory.
EXPECTED_ERRNOS = (errno.ENOENT, errno.EEXIST, errno.ENOTEMPTY, errno.EISDIR, errno.ENOTDIR, errno.EINVAL, errno.ELOOP)


def populate_directory(root, rng):
    """Create d0/f0 to d3/f24 under `root`. The files f0 and f1 are large."""
    for directory_index in range(4):
        (root / f"d{directory_index}").mkdir()
        for file_index in range(25):
            size = LARGE_FILE_BYTES if file_index < 2 else rng.randrange(9000)
            (root / f"d{directory_index}/f{file_index}").write_bytes(rng.randbytes(size))


def apply_random_change(root_fd, rng):
    """Make one change relative to `root_fd`, so that none reaches the backing directory after the mount is gone."""

    def choose_directory():
        return f"d{rng.randrange(5)}"

    def choose_path():
        return f"{choose_directory()}/f{rng.choice([0, 1, rng.randrange(30), rng.randrange(30)])}"

    def write_random_bytes(flags, size, offset=0):
        fd = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_NOFOLLOW | flags, 0o644, dir_fd=root_fd)
        try:
            os.pwrite(fd, rng.randbytes(size), offset)
        finally:
            os.close(fd)

    path = choose_path()
    is_large = path.endswith(("/f0", "/f1"))
    operations = [
        lambda: write_random_bytes(os.O_TRUNC, rng.choice([10, 5000, 100_000, LARGE_FILE_BYTES])),
        lambda: write_random_bytes(os.O_APPEND, 100),
        lambda: write_random_bytes(0, 70_000, rng.randrange(LARGE_FILE_BYTES) if is_large else 5),
        lambda: os.unlink(path, dir_fd=root_fd),
        lambda: os.rename(path, choose_path(), src_dir_fd=root_fd, dst_dir_fd=root_fd),
        lambda: os.rename(choose_directory(), choose_directory(), src_dir_fd=root_fd, dst_dir_fd=root_fd),
        lambda: os.chmod(path, rng.choice([0o600, 0o755]), dir_fd=root_fd),
        lambda: os.symlink("nowhere", path, dir_fd=root_fd),
        lambda: os.mkdir(path, dir_fd=root_fd),
        lambda: os.rmdir(path, dir_fd=root_fd),
    ]
    rng.choice(operations)()


def main(directory, seed):
    root_fd = os.open(directory, os.O_PATH)
    rng = random.Random(seed)
    print("started", flush=True)
    while True:
        try:
            apply_random_change(root_fd, rng)
        except OSError as error:
            if error.errno not in (*EXPECTED_ERRNOS, errno.ESTALE):
                return


if __name__ == "__main__":
    main(*sys.argv[1:])
