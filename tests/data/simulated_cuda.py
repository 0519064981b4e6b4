"""A pretend GPU: CPU tensors that say they are on "cuda:0", with streams that are checked for races.

Values are computed at once, so they are always right. What is checked is whether a real device, which may run
arbitrarily far behind the host and run its streams in any order that their waits allow, would get them right too. Each
stream carries a vector clock: for every stream, the number of the last operation known to have finished before it.

It also models what torch does around that: its allocators, its pools of streams, which calls make a context on which
device, what a graph capture and a fork forbid, and the operations that a device tensor refuses.
"""

import contextlib
import itertools
import os
import threading
import weakref
from unittest import mock

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

from monai_gpu import backends
from monai_gpu.data.device import streams
from monai_gpu.integrations import private
from monai_gpu.utils import devices, transfer
from tests.data.simulated_memory import DeviceMemory, PinnedMemory

CUDA = torch.device("cuda", 0)
UNORDERED = "used on two streams without a wait"
FREED = "freed while another stream may use it"
OVERWRITTEN = "pinned buffer overwritten during its copy"
CAPTURING = "called CUDA while another thread captured a graph"
_POOLED_STREAMS = 32


def merge(clock, other):
    clock.update({stream: max(tick, clock.get(stream, 0)) for stream, tick in other.items()})


def covers(clock, uses):
    return all(clock.get(stream, 0) >= tick for stream, tick in uses.items())


class Event:
    def __init__(self, gpu):
        self.gpu, self.clock = gpu, {}

    def query(self):
        self.gpu.call()
        return covers(self.gpu.finished, self.clock)

    def synchronize(self):
        self.gpu.call()
        with self.gpu.lock:
            merge(self.gpu.finished, self.clock)


class Stream:
    def __init__(self, gpu, device):
        self.gpu, self.device, self.clock = gpu, device, {}

    def record_event(self, event=None):
        self.gpu.call(self.device.index)
        event = event or Event(self.gpu)
        with self.gpu.lock:
            event.clock = dict(self.clock)
        return event

    def wait_event(self, event):
        with self.gpu.lock:
            merge(self.clock, event.clock)

    def wait_stream(self, other):
        self.wait_event(other.record_event())


class Block:
    """One allocation: on the device, where it belongs to the stream that made it, or pinned (``home=None``).

    A ``foreign`` one is another library's, which knows nothing of ``record_stream``.
    """

    def __init__(self, gpu, tensor, home, foreign=False):
        self.gpu, self.home, self.foreign = gpu, home, foreign
        self.recorded, self.reads, self.writes = {home}, {}, {}
        self.awaits = None  # once freed: the work that must finish before it is used again
        storage = tensor.untyped_storage()
        storage.block = self
        with gpu.lock:
            (gpu.memory if home else gpu.pinned).allocate(self, storage.nbytes())
        weakref.finalize(storage, gpu.free, self)

    def is_reusable(self):
        return self.awaits is not None and covers(self.gpu.finished, self.awaits)


def block_of(tensor):
    with torch._C.DisableTorchFunction():
        return getattr(tensor.untyped_storage(), "block", None)


def record_stream(tensor, stream):
    if not (block := block_of(tensor)).foreign:
        block.recorded.add(stream)


class SimulatedGpu:
    """Tensors can only be on ``device``, the last of the machine's. The device finishes what the host waits for."""

    def __init__(self, index):
        self.lock, self.local = threading.RLock(), threading.local()
        self.device = torch.device("cuda", index)
        self.defaults = [Stream(self, torch.device("cuda", number)) for number in range(index + 1)]
        self.default = self.defaults[index]
        self.memory, self.pinned = DeviceMemory(), PinnedMemory()
        self.finished = {}  # what the host has waited for
        self.races = set()
        self.streams_used = set()
        self.host_waits = 0
        self.contexts = set()
        self.capturer = None
        self._pools = {}
        self._owner = os.getpid()

    def call(self, index=None):
        """Enter CUDA's runtime, which makes a context on the thread's current device unless another is named."""
        self.contexts.add(self.current_device() if index is None else index)
        if self.capturer not in (None, threading.get_ident()):
            self.races.add(CAPTURING)

    def current_device(self):
        return getattr(self.local, "device", 0)

    def set_device(self, device):
        self.local.device = self._index(device)
        self.contexts.add(self.local.device)

    @contextlib.contextmanager
    def using_device(self, device):
        outer = self.current_device()
        self.set_device(device)
        try:
            yield
        finally:
            self.local.device = outer  # unlike `set_device`, this makes no context

    def new_stream(self, device=None, priority=0):
        device = torch.device("cuda", self._index(device))
        pool = itertools.cycle([Stream(self, device) for _ in range(_POOLED_STREAMS)])
        return next(self._pools.setdefault((device, priority), pool))

    def current_stream(self, device=None):
        if not self.contexts:  # the first call sets up the pools
            self.call()
        index = self._index(device)
        return getattr(self.local, f"stream{index}", self.defaults[index])

    def set_stream(self, stream):
        self.set_device(stream.device)
        setattr(self.local, f"stream{stream.device.index}", stream)

    @contextlib.contextmanager
    def stream(self, stream):
        outer, replaced = self.current_stream(), self.current_stream(stream.device)
        self.set_stream(stream)
        try:
            yield
        finally:
            self.set_stream(replaced)
            self.set_stream(outer)

    @contextlib.contextmanager
    def capture(self):
        """As `torch.cuda.graph` does by default, forbid other threads to call CUDA."""
        self.capturer = threading.get_ident()
        try:
            yield
        finally:
            self.capturer = None

    def synchronize(self):
        self.host_waits += 1
        with self.using_device(self.device):
            self.current_stream().record_event().synchronize()

    def launch(self, reads, writes):
        self.call(self.device.index)
        with self.lock:
            stream = self.current_stream(self.device)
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
        if os.getpid() != self._owner:
            if block.recorded != {block.home}:  # it records an event, and a forked process may not call CUDA
                os._exit(70)
            return
        with self.lock:
            if block.home is None:
                block.awaits = block.reads
                return
            uses = {**block.writes, **block.reads}
            others = {stream: tick for stream, tick in uses.items() if stream not in block.recorded}
            if not covers(block.home.clock, others) and not covers(self.finished, others):
                self.races.add(FREED)
            block.awaits = {stream: stream.clock.get(stream, 0) for stream in block.recorded - {block.home}}

    def _index(self, device):
        index = device if device is None or isinstance(device, int) else torch.device(device).index
        return self.current_device() if index is None else index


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
            return {"device": self.gpu.device, "is_cuda": True, "is_cpu": False}[name]
        if resident:
            self._refuse(name, inputs, blocks, kwargs)
        if resident and name in ("item", "tolist", "numpy", "__bool__", "__float__", "__int__"):
            self.gpu.launch(resident, [])
            self.gpu.synchronize()
        target, pinned = self._take_placement(name, args, kwargs)
        if name == "copy_" and len(resident) == 1 and len(inputs) == 2:
            non_blocking = kwargs.get("non_blocking", args[2:] == (True,))
            if not (non_blocking and any(block and not block.home for block in blocks)):
                self.gpu.synchronize()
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
                self.gpu.call()
                Block(self.gpu, result, None)
            if target == "cuda" or (resident and target is None):
                self.gpu.call(self.gpu.device.index)
                home = self.gpu.current_stream(self.gpu.device)
                written += [Block(self.gpu, tensor, home) for tensor in fresh]
        if crosses or (name != "empty" and any(block.home for block in written)):
            self.gpu.launch([block for block in blocks if block], written)
        if crosses and not (non_blocking and blocks[0] and target == "cuda"):  # only pinned memory copies unattended
            self.gpu.synchronize()
        return result

    @staticmethod
    def _refuse(name, inputs, blocks, kwargs):
        """Raise what torch raises for a device tensor, where it would take one on the host."""
        if name in ("numpy", "__array__") and not kwargs.get("force"):
            raise TypeError("can't convert cuda:0 device type tensor to numpy. Use Tensor.cpu() first.")
        with torch._C.DisableTorchFunctionSubclass():
            hosted = [one for one, block in zip(inputs, blocks, strict=True) if not (block and block.home)]
            if name == "__setitem__" and blocks[-1] and len(inputs) > 2 and inputs[0].dtype != inputs[-1].dtype:
                raise RuntimeError("Index put requires the source and destination dtypes match")
            may_mix = name in (
                "to",
                "copy_",
                "type_as",
                "expand_as",
                "view_as",
                "reshape_as",
                "__set__",
                "__deepcopy__",
            )
            indexes = name in ("__getitem__", "__setitem__") and blocks[0]
            if not (may_mix or indexes) and any(one.ndim for one in hosted):
                raise RuntimeError("Expected all tensors to be on the same device, but found cuda:0 and cpu!")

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
def simulated_gpu(index=0):
    """Give this thread, and those started inside the block, CUDA devices up to number `index`."""
    gpu = SimulatedGpu(index)
    real_run, choose = threading.Thread.run, backends.choose

    def run(thread):
        with Disguise(gpu):
            real_run(thread)

    cuda = {
        "Event": lambda blocking=False: Event(gpu),
        "Stream": gpu.new_stream,
        "stream": gpu.stream,
        "current_stream": gpu.current_stream,
        "default_stream": lambda device: gpu.defaults[device.index],
        "set_stream": gpu.set_stream,
        "device": gpu.using_device,
        "set_device": gpu.set_device,
        "current_device": gpu.current_device,
        "device_count": lambda: index + 1,
        "is_initialized": lambda: True,
        "is_current_stream_capturing": lambda: gpu.capturer == threading.get_ident(),
    }
    with (
        mock.patch.multiple(torch.cuda, **cuda),
        mock.patch.multiple(
            private, has_cuda_context=gpu.contexts.__contains__, free_pinned_memory=gpu.pinned.empty_cache
        ),
        mock.patch.object(torch.Tensor, "record_stream", record_stream),
        mock.patch.object(threading.Thread, "run", run),
        mock.patch.object(transfer, "_pool", transfer._PinnedPool()),
        mock.patch.object(streams, "_streams", {}),
        mock.patch.object(
            backends, "choose", lambda name, device: choose("torch" if device.type == "cuda" else name, device)
        ),
        mock.patch.object(devices, "_usable", {gpu.device}),
        Disguise(gpu),
    ):
        yield gpu
