"""A disk in memory that tells synced bytes and names from those that a power cut may take."""

import errno

# A write that ends by here cannot tear: it lies in one sector, as a mark or the log's header does.
_ATOMIC_END = 64


class Inode:
    def __init__(self):
        self.data = bytearray()
        self.durable = bytearray()
        # Since the last sync: (position, bytes) for a write, and (size, None) for a resize.
        self.unsynced = []

    def change(self, position, data):
        _apply(self.data, position, data)
        self.unsynced.append((position, data))

    def sync(self):
        for position, data in self.unsynced:
            _apply(self.durable, position, data)
        self.unsynced = []

    def lose_power(self, random):
        """Keep none, all, the first few or any few of the unsynced changes, some of them torn."""
        share = random.choice((0, 0.7, 1, 1))
        count = random.choice((len(self.unsynced), random.randint(0, len(self.unsynced))))
        for position, data in self.unsynced[:count]:
            if random.random() < share:
                _apply(self.durable, position, data)
            elif share and data:
                _apply(self.durable, position, _torn(position, data, random))
        self.data, self.unsynced = self.durable.copy(), []


class MemoryDisk:
    """Implements `newsreel.broker.spool.disk.Disk`.

    `before_change(interrupted)` may raise to crash the caller. `before_removal(name)` is told
    of each file that is about to be deleted.
    """

    def __init__(self, random):
        self.boot = "boot-0"
        self.files = {}
        self.full = self.failing = False
        self.syncs = 0
        self.before_change = lambda interrupted=None: None
        self.before_removal = lambda name: None
        self.on_writes_lost = lambda names: None
        self._random = random
        self._boots = 0
        self._durable_files = {}

    def names(self):
        return [name for name in self.files if name.endswith(".spool")]

    def open(self, name):
        self.before_change()
        if name not in self.files:
            self.files[name] = Inode()
        return _File(self, self.files[name], self._random)

    def read(self, name, position, size):
        return bytes(self._inode(name).data[position : position + size])

    def sync(self, names):
        for name in sorted(names):
            if name in self.files:
                self.sync_inode(self.files[name])
        self.before_change()
        self.sync_folder()

    def sync_folder(self):
        self._durable_files = dict(self.files)

    def sync_inode(self, inode):
        self.before_change()
        self.syncs += 1
        if self.failing:
            # As on Linux, no later sync takes these writes to the disk. The cache may drop them.
            if self._random.random() < 0.5:
                inode.data = inode.durable + bytes(max(0, len(inode.data) - len(inode.durable)))
            self.on_writes_lost([name for name, one in self.files.items() if one is inode])
            inode.unsynced = []
            raise OSError(errno.EIO, "Input/output error")
        inode.sync()

    def remove(self, name):
        self.before_change()
        if name in self.files:
            self.before_removal(name)
            del self.files[name]

    def set_aside(self, name):
        self.before_change()
        self.files[f"{name}.damaged"] = self._inode(name)
        del self.files[name]

    def lose_power(self):
        """Reboot. Returns the names of the files that are not as they were."""
        before = {name: bytes(inode.data) for name, inode in self.files.items()}
        survivors = {}
        for name in sorted({*self.files, *self._durable_files}):
            inode = self._random.choice((self.files, self._durable_files)).get(name)
            if inode is not None:
                inode.lose_power(self._random)
                survivors[name] = inode
        self.files, self._durable_files = survivors, dict(survivors)
        self._boots += 1
        self.boot = f"boot-{self._boots}"
        return [n for n, data in before.items() if n not in survivors or survivors[n].data != data]

    def copy(self):
        """A sound disk with the same files, on the same boot."""
        disk = MemoryDisk(self._random)
        disk.boot = self.boot
        for name, inode in self.files.items():
            disk.files[name] = Inode()
            disk.files[name].data = inode.data.copy()
        return disk

    def flip(self, name, position, mask):
        for content in self._copies(name):
            if position < len(content):
                content[position] ^= mask

    def truncate(self, name, size):
        for content in self._copies(name):
            del content[size:]

    def _copies(self, name):
        return self.files[name].data, self.files[name].durable

    def _inode(self, name):
        if name not in self.files:
            raise FileNotFoundError(errno.ENOENT, "No such file or directory", name)
        return self.files[name]


class _File:
    def __init__(self, disk, inode, random):
        self._disk, self._inode, self._random = disk, inode, random

    def write(self, position, data):
        def tear():
            self._inode.change(position, _torn(position, data, self._random))

        data = bytes(data)
        self._disk.before_change(tear)
        if self._disk.full and position + len(data) > len(self._inode.data):
            tear()
            raise _no_space()
        self._inode.change(position, data)

    def resize(self, size):
        self._disk.before_change()
        if self._disk.full and size > len(self._inode.data):
            raise _no_space()
        self._inode.change(size, None)

    def sync(self):
        self._disk.sync_inode(self._inode)

    def close(self):
        self._inode = None


def _no_space():
    return OSError(errno.ENOSPC, "No space left on device")


def _torn(position, data, random):
    return data[: random.randrange(len(data))] if position + len(data) > _ATOMIC_END else b""


def _apply(content, position, data):
    if data == b"":
        return
    content.extend(bytes(max(0, position - len(content))))
    if data is None:
        del content[position:]
    else:
        content[position : position + len(data)] = data
