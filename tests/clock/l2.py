"""Which tensors an L2 cache would hold. It changes no time: a test's kernel asks it instead."""


class L2:
    def __init__(self, size):
        self._size = size
        self._lines = {}  # bytes and whether they are dirty, by storage, the least recent first

    @property
    def dirty_bytes(self):
        """What the next kernel would have to write back, if it needed the whole cache."""
        return sum(size for size, is_dirty in self._lines.values() if is_dirty)

    def holds(self, tensor):
        return tensor.untyped_storage().data_ptr() in self._lines

    def touch(self, tensor, *, writes):
        storage = tensor.untyped_storage()
        _, was_dirty = self._lines.pop(storage.data_ptr(), (0, False))
        fits = storage.nbytes() <= self._size  # if not, its start evicts its own dirty end
        size = min(storage.nbytes(), self._size)
        self._lines[storage.data_ptr()] = size, writes or (was_dirty and fits)
        while sum(size for size, _ in self._lines.values()) > self._size:
            del self._lines[next(iter(self._lines))]
