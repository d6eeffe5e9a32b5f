"""compare.py VOLUME LOCAL SEED COUNT: makes the same random system calls in two folders.

It fails at the first call whose results differ, and if some kind of call has never succeeded. Then it
compares the two trees, and makes them readable for their owner.
"""

import errno
import fcntl
import mmap
import os
import random
import stat
import sys

NAMES = [*"abcdefg", "h" * 255]
SLOTS = 4
# A descriptor that is never open.
CLOSED = 1000
IS_ROOT = os.getuid() == 0


class Folder:
    """One side of the comparison: a folder, and the files that are open in it."""

    def __init__(self, path):
        self.root = os.open(path, os.O_RDONLY)
        self.files = [CLOSED] * SLOTS

    def open(self, slot, *arguments):
        file = os.open(*arguments)
        self.close(slot)
        self.files[slot] = file

    def close(self, slot):
        if self.files[slot] != CLOSED:
            os.close(self.files[slot])
        self.files[slot] = CLOSED

    def run(self, call):
        os.fchdir(self.root)
        try:
            return True, call(self)
        except OSError as error:
            return False, errno.errorcode[error.errno]


def describe(status):
    """What two file systems must agree on. A time counts only if a call has set it."""
    size = None if stat.S_ISDIR(status.st_mode) else status.st_size
    mtime = status.st_mtime_ns if status.st_mtime < 1e9 else None
    return oct(status.st_mode), status.st_nlink, status.st_uid, status.st_gid, size, mtime


def regular(file):
    if not stat.S_ISREG(os.fstat(file).st_mode):
        raise OSError(errno.EINVAL, "not a regular file")
    return file


def through_mapping(file, offset, data):
    size = os.fstat(regular(file)).st_size
    if size == 0:
        raise OSError(errno.EINVAL, "an empty file cannot be mapped")
    with mmap.mmap(file, size) as mapping:
        before = hash(bytes(mapping))
        start = offset % size
        mapping[start:start + len(data)] = data[:size - start]
    return before


def listing(path):
    entries = os.scandir(path)
    return sorted((entry.name, entry.is_symlink(), entry.is_dir(follow_symlinks=False)) for entry in entries)


def tree(path):
    status = os.lstat(path)
    found = [(path, describe(status))]
    if stat.S_ISDIR(status.st_mode):
        os.chmod(path, 0o755)
        for name in sorted(os.listdir(path)):
            found += tree(f"{path}/{name}")
    elif stat.S_ISREG(status.st_mode):
        os.chmod(path, 0o644)
        with open(path, "rb") as file:
            found.append(hash(file.read()))
    return found


def choose_path(rng, likely_exists):
    """Walks down from the working directory at random."""
    path = "."
    while path == "." or rng.random() < (0.5 if os.path.isdir(path) else 0.03):
        is_listable = os.path.isdir(path) and os.access(path, os.R_OK)
        present = sorted(os.listdir(path)) if likely_exists and is_listable and rng.random() < 0.9 else []
        path += "/" + rng.choice(present or NAMES)
    return path


def choose_call(rng):
    """Returns the name of the chosen call, its arguments for a report, and every call by its name."""
    path = choose_path(rng, True)
    other = choose_path(rng, False)
    target = "/".join(rng.choices(NAMES, k=rng.choice([1, 1, 2])))
    slot = rng.randrange(SLOTS)
    offset, length = (rng.randrange(1, rng.choice([100, 10_000, 700_000])) for _ in range(2))
    data = (rng.randbytes(251) * (length // 251 + 1))[:length]
    # The guest's root cannot enter a folder that the VMM's user may not search.
    mode = rng.randrange(0o2000) | (0o100 if IS_ROOT else 0o700 if rng.random() < 0.9 else 0)
    owner = rng.choice([0, 7, os.getuid(), -1]), rng.choice([0, 8, os.getgid(), -1])
    times = rng.randrange(10**17), rng.randrange(10**17)
    flags = rng.choice([os.O_RDONLY, os.O_WRONLY, os.O_RDWR, os.O_RDWR]) | os.O_NONBLOCK
    for flag in os.O_EXCL, os.O_TRUNC, os.O_APPEND, os.O_NOFOLLOW:
        flags |= flag if rng.random() < 0.15 else 0
    lock = rng.choice([fcntl.LOCK_SH, fcntl.LOCK_EX]) | fcntl.LOCK_NB
    calls = {
        "create": lambda side: side.open(slot, other, flags | os.O_CREAT, mode),
        "open": lambda side: side.open(slot, path, flags),
        "close": lambda side: side.close(slot),
        "read": lambda side: hash(os.pread(regular(side.files[slot]), length, offset)),
        "write": lambda side: os.write(regular(side.files[slot]), data),
        "pwrite": lambda side: os.pwrite(side.files[slot], data, offset),
        "mmap": lambda side: through_mapping(side.files[slot], offset, data[:5000]),
        "ftruncate": lambda side: os.ftruncate(side.files[slot], offset),
        "fallocate": lambda side: os.posix_fallocate(side.files[slot], offset, length),
        "fsync": lambda side: os.fsync(side.files[slot]),
        "fstat": lambda side: describe(os.fstat(side.files[slot])),
        "fchmod": lambda side: os.fchmod(side.files[slot], mode),
        "flock": lambda side: fcntl.flock(side.files[slot], lock),
        "lockf": lambda side: fcntl.lockf(side.files[slot], lock, length, offset),
        "truncate": lambda _: os.truncate(path, offset),
        "stat": lambda _: describe(os.stat(path)),
        "lstat": lambda _: describe(os.lstat(path)),
        "chmod": lambda _: os.chmod(path, mode),
        "chown": lambda _: os.lchown(path, *owner),
        "utime": lambda _: os.utime(path, ns=times, follow_symlinks=False),
        "list": lambda _: listing(path),
        "mkdir": lambda _: os.mkdir(other, mode),
        "mkfifo": lambda _: os.mkfifo(other, mode),
        "symlink": lambda _: os.symlink(target, other),
        "readlink": lambda _: os.readlink(path),
        "link": lambda _: os.link(path, other, follow_symlinks=False),
        "rename": lambda _: os.rename(path, other),
        "unlink": lambda _: os.unlink(path),
        "rmdir": lambda _: os.rmdir(path),
    }
    name = rng.choice([*calls, "create", "create", "mkdir", "symlink", "link", "rename", "unlink", "rmdir"])
    arguments = path[:20], other[:20], slot, offset, length, oct(mode), oct(flags)
    return name, arguments, calls


def main():
    volume, local, seed, count = sys.argv[1:]
    os.umask(0)
    sides = Folder(volume), Folder(local)
    rng = random.Random(int(seed))
    succeeded = set()
    for step in range(int(count)):
        os.fchdir(sides[1].root)
        name, arguments, calls = choose_call(rng)
        results = [side.run(calls[name]) for side in sides]
        assert results[0] == results[1], f"step {step}, {name}{arguments}: {results}"
        if results[0][0]:
            succeeded.add(name)
    assert succeeded == set(calls), f"{set(calls) - succeeded} never succeeded"
    trees = [side.run(lambda _: tree(".")) for side in sides]
    assert trees[0] == trees[1] and trees[0][0], trees


main()
