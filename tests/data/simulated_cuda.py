"""A pretend GPU: CPU tensors that say they are on "cuda:0", with streams that are checked for races.

Values are computed at once, so they are always right. What is checked is whether a real device, which may run
arbitrarily far behind the host and run its streams in any order that their waits allow, would get them right too. Each
stream carries a vector clock: for every stream, the number of the last operation known to have finished before it.
"""

import contextlib
import threading
import weakref
from unittest import mock

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

from monai_gpu.utils import transfer

CUDA = torch.device("cuda", 0)
UNORDERED = "used on two streams without a wait"
FREED = "freed while another stream may use it"
OVERWRITTEN = "pinned buffer overwritten during its copy"


def merge(clock, other):
    clock.update({stream: max(tick, clock.get(stream, 0)) for stream, tick in other.items()})


def covers(clock, uses):
    return all(clock.get(stream, 0) >= tick for stream, tick in uses.items())


class Event:
    def __init__(self, gpu, clock):
        self.gpu, self.clock = gpu, dict(clock)

    def query(self):
        return covers(self.gpu.finished, self.clock)

    def synchronize(self):
        with self.gpu.lock:
            merge(self.gpu.finished, self.clock)


class Stream:
    device = CUDA

    def __init__(self, gpu):
        self.gpu, self.clock = gpu, {}

    def record_event(self):
        with self.gpu.lock:
            return Event(self.gpu, self.clock)

    def wait_event(self, event):
        with self.gpu.lock:
            merge(self.clock, event.clock)

    def wait_stream(self, other):
        self.wait_event(other.record_event())


class Block:
    """One allocation: on the device, where it belongs to the stream that made it, or pinned (``home=None``)."""

    def __init__(self, gpu, tensor, home):
        self.home, self.recorded, self.reads, self.writes = home, {home}, {}, {}
        tensor.untyped_storage().block = self
        if home:
            weakref.finalize(tensor.untyped_storage(), gpu.free, self)


def block_of(tensor):
    return getattr(tensor.untyped_storage(), "block", None)


def on_device(tensor):
    return bool(block_of(tensor) and block_of(tensor).home)


class SimulatedGpu:
    def __init__(self):
        self.lock, self.local = threading.RLock(), threading.local()
        self.default = Stream(self)
        self.finished = {}  # what the host has waited for
        self.races = set()
        self.streams_used = set()
        self.host_waits = 0

    def current_stream(self, device=None):
        return getattr(self.local, "stream", self.default)

    def set_stream(self, stream):
        self.local.stream = stream

    @contextlib.contextmanager
    def stream(self, stream):
        outer = self.current_stream()
        self.set_stream(stream)
        try:
            yield
        finally:
            self.set_stream(outer)

    def synchronize(self):
        self.host_waits += 1
        self.current_stream().record_event().synchronize()

    def launch(self, reads, writes):
        with self.lock:
            stream = self.current_stream()
            self.streams_used.add(stream)
            merge(stream.clock, self.finished)
            conflicts = [block.writes for block in reads + writes] + [block.reads for block in writes]
            if not all(covers(stream.clock, uses) for uses in conflicts):
                self.races.add(UNORDERED)
            tick = stream.clock[stream] = stream.clock.get(stream, 0) + 1
            for uses in [block.reads for block in reads] + [block.writes for block in writes]:
                uses[stream] = tick

    def free(self, block):
        """The caching allocator hands a block straight back to its home stream, unless others were recorded on it."""
        with self.lock:
            uses = {**block.writes, **block.reads}
            others = {stream: tick for stream, tick in uses.items() if stream not in block.recorded}
            if not covers(block.home.clock, others) and not covers(self.finished, others):
                self.races.add(FREED)


class Disguise(TorchFunctionMode):
    def __init__(self, gpu):
        super().__init__()
        self.gpu = gpu

    def __torch_function__(self, func, types, args=(), kwargs=None):
        kwargs = dict(kwargs or {})
        name = func.__self__.__name__ if func.__name__ == "__get__" else func.__name__
        with torch._C.DisableTorchFunctionSubclass():
            inputs = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, torch.Tensor)]
            blocks, versions = [block_of(t) for t in inputs], [t._version for t in inputs]
        resident = [block for block in blocks if block and block.home]
        if resident and name in ("device", "is_cuda", "is_cpu"):
            return {"device": CUDA, "is_cuda": True, "is_cpu": False}[name]
        if resident and name in ("item", "tolist", "numpy", "__bool__", "__float__", "__int__"):
            self.gpu.launch(resident, [])
            self.gpu.synchronize()
        target, pinned = self._take_placement(name, args, kwargs)
        if name in ("to", "cpu") and target is not None:
            dtype, non_blocking = torch._C._nn._parse_to(*args[1:], **kwargs)[1:3] if name == "to" else (None, False)
            crosses = (target == "cuda") != bool(resident)
            func, args, kwargs = torch.Tensor.to, args[:1], {"dtype": dtype, "copy": crosses}
        else:
            crosses, non_blocking = False, False
        result = func(*args, **kwargs)
        with torch._C.DisableTorchFunctionSubclass():
            written = [b for b, t, version in zip(blocks, inputs, versions, strict=True) if b and t._version != version]
            known = {t.untyped_storage() for t in inputs}
            fresh = [t for t in tree_leaves(result) if isinstance(t, torch.Tensor) and t.untyped_storage() not in known]
            if any(not block.home and not covers(self.gpu.finished, block.reads) for block in written):
                self.gpu.races.add(OVERWRITTEN)
            if pinned:
                Block(self.gpu, result, None)
            if target == "cuda" or (resident and target is None):
                written += [Block(self.gpu, tensor, self.gpu.current_stream()) for tensor in fresh]
        if crosses or any(block.home for block in written):
            self.gpu.launch([block for block in blocks if block], written)
        if crosses and not (non_blocking and blocks[0] and target == "cuda"):  # only pinned memory copies unattended
            self.gpu.synchronize()
        return result

    @staticmethod
    def _take_placement(name, args, kwargs):
        """Which kind of device the call asks for, if any, and whether it pins. Leaves it asking for the CPU."""
        if name in ("to", "cpu"):
            device = torch._C._nn._parse_to(*args[1:], **kwargs)[0] if name == "to" else torch.device("cpu")
            return device and device.type, False
        device = kwargs.get("device")
        if device is not None:
            kwargs["device"] = "cpu"
        return device and torch.device(device).type, kwargs.pop("pin_memory", False)


@contextlib.contextmanager
def simulated_gpu():
    """Give this thread, and those started inside the block, one CUDA device."""
    gpu = SimulatedGpu()
    real_run = threading.Thread.run

    def run(thread):
        with Disguise(gpu):
            real_run(thread)

    cuda = {
        "Stream": lambda device=None: Stream(gpu),
        "stream": gpu.stream,
        "current_stream": gpu.current_stream,
        "set_stream": gpu.set_stream,
        "set_device": lambda device: None,
        "current_device": lambda: 0,
        "device_count": lambda: 1,
        "is_initialized": lambda: True,
    }
    with (
        mock.patch.multiple(torch.cuda, **cuda),
        mock.patch.object(torch.Tensor, "record_stream", lambda tensor, stream: block_of(tensor).recorded.add(stream)),
        mock.patch.object(threading.Thread, "run", run),
        mock.patch.object(transfer, "_pool", transfer._PinnedPool()),
        Disguise(gpu),
    ):
        yield gpu
