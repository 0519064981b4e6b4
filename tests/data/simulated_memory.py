"""What torch's caching allocators take from the device and from the host, and when they can use it again."""

from dataclasses import dataclass, field

MIB = 1 << 20


def rounded(size, unit):
    return -(-size // unit) * unit


@dataclass
class Segment:
    stream: object
    small: bool
    size: int
    blocks: list = field(default_factory=list)  # (start, end, block)

    def room_for(self, size):
        """Where a block of `size` fits, if anywhere."""
        start = 0
        for first, end, _ in sorted(self.blocks, key=lambda entry: entry[0]):
            if first - start >= size:
                break
            start = end
        return start if start + size <= self.size else None


class DeviceMemory:
    """Each stream has segments of its own: 2 MiB for blocks up to 1 MiB, 20 MiB for those under 10 MiB."""

    def __init__(self):
        self.segments = []

    @property
    def reserved(self):
        return sum(segment.size for segment in self.segments)

    def allocate(self, block, size):
        self._collect()
        size = rounded(max(size, 1), 512)
        small = size <= MIB
        own = [one for one in self.segments if one.stream is block.home and one.small == small]
        segment = min((one for one in own if one.room_for(size) is not None), key=lambda one: one.size, default=None)
        if segment is None:
            whole = 2 * MIB if small else 20 * MIB if size < 10 * MIB else rounded(size, 2 * MIB)
            self.segments.append(segment := Segment(block.home, small, whole))
        start = segment.room_for(size)
        segment.blocks.append((start, start + size, block))

    def empty_cache(self):
        self._collect()
        self.segments = [segment for segment in self.segments if segment.blocks]

    def _collect(self):
        for segment in self.segments:
            segment.blocks = [entry for entry in segment.blocks if not entry[2].is_reusable()]


class PinnedMemory:
    """A freed buffer stays pinned, for one of its size, until the cache is emptied."""

    def __init__(self):
        self.blocks = []  # (size, block)

    @property
    def held(self):
        return sum(size for size, _ in self.blocks)

    def allocate(self, block, size):
        size = 1 << (size - 1).bit_length()
        if spare := self._spare(size):
            self.blocks.remove(spare)
        self.blocks.append((size, block))

    def empty_cache(self):
        self.blocks = [entry for entry in self.blocks if not entry[1].is_reusable()]

    def _spare(self, size):
        return next((entry for entry in self.blocks if entry[0] == size and entry[1].is_reusable()), None)
