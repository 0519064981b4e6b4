"""Send a batch from a worker process as one pickle and one block of shared memory.

torch gives every tensor a shared-memory file of its own and has the receiver fetch each handle from the worker, which
is slow for the dozens of tiny tensors in a NIfTI header. Here small tensors travel inside the pickle. Large tensors and
arrays are copied once, in their own dtype, into a nameless file that the receiver maps; it is gone with the last tensor
that uses it, or with the processes if they crash. Tensors that are in shared memory already, and huge arrays that are
mapped from a file, are not copied at all.
"""

from __future__ import annotations

import contextlib
import errno
import io
import itertools
import math
import mmap
import os
import pickle
import socket
import sys
import tempfile
import traceback
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from multiprocessing.connection import Connection
from multiprocessing.reduction import ForkingPickler
from pathlib import Path
from typing import Any

import numpy as np
import torch
from monai.data import MetaTensor
from torch import Tensor

from monai_gpu.data.datasets.members import causes_of
from monai_gpu.utils import mapped
from monai_gpu.utils.errors import add_context, add_note
from monai_gpu.utils.objects import wrapped_in

SMALL = 1 << 15  # bytes; up to here, a copy through the pipe is cheaper than a mapping
_ALIGNMENT = 64
_BLOCK = pickle.PickleBuffer(bytearray())  # in a pickle, it stands for the mapped file
_FOLDER = "/dev/shm" if Path("/dev/shm").is_dir() else None
CAN_SEND_FILES = sys.platform != "win32"


@dataclass
class Stack:
    """Arrives as ``torch.stack(parts)``, and as a MetaTensor with these attributes if ``state`` is given."""

    parts: list[Tensor]
    state: dict[str, Any] | None = None

    @staticmethod
    def of(tensors: Sequence[Tensor]) -> Stack | None:
        """Of large tensors that are alike. Stacking them as they are sent saves a copy."""
        is_alike = len({(one.shape, one.dtype) for one in tensors}) == 1
        is_plain = all(is_dense(one) and not one.requires_grad for one in tensors)
        is_large = CAN_SEND_FILES and is_alike and is_plain and tensors[0].nbytes * len(tensors) > SMALL
        return Stack([one.as_subclass(Tensor) for one in tensors]) if is_large else None


def send(connection: Connection, obj: Any, inline: bool = False) -> None:
    """Nothing is sent until `obj` is packed, so a failure leaves the pipe clean.

    `inline` keeps a long pickle out of shared memory, for the message which says that there is none left.
    """
    with contextlib.closing(_Pickler(stream := io.BytesIO())) as pickler:
        try:
            pickler.dump(obj)
        except Exception as error:
            if not isinstance(error, OSError):
                add_context(error, "A worker could not send its batch: everything in an item must be picklable.")
            raise
        payload = stream.getvalue()
        if pickler.file is None and (inline or len(payload) <= SMALL or not CAN_SEND_FILES):
            connection.send_bytes(payload)
            return
        # A short message never fills the pipe, so the worker goes on without waiting for the receiver.
        connection.send(slice(pickler.append([payload]), None))
        assert pickler.file is not None
        with _socket_of(connection) as channel:
            socket.send_fds(channel, [b"."], [pickler.file.fileno()])


def receive(connection: Connection) -> Any:
    """The object in the next message. Raises ``EOFError`` if the sender is gone."""
    if type(message := connection.recv()) is not slice:
        return message
    with _socket_of(connection) as channel:
        marker, handles, _, _ = socket.recv_fds(channel, 1, 1)
    if not marker:
        raise EOFError
    try:
        if not handles:
            raise OSError(errno.EMFILE, os.strerror(errno.EMFILE))
        with io.FileIO(handles[0]) as file:
            block = memoryview(mmap.mmap(file.fileno(), 0))
    except OSError as error:
        if error.errno == errno.EMFILE:
            add_context(error, "Each batch that is kept holds one: keep a `clone()` instead, or raise `ulimit -n`")
        raise
    return pickle.loads(block[message], buffers=itertools.repeat(block))


def hang_up(connection: Connection) -> None:
    """Close a pipe so that a blocked sender notices, even though forked processes hold copies of this end."""
    if CAN_SEND_FILES:
        with contextlib.suppress(OSError), _socket_of(connection) as channel:
            channel.shutdown(socket.SHUT_RD)
    connection.close()


def shared_memory_full(detail: str) -> OSError:
    return OSError(
        errno.ENOSPC,
        f"Shared memory ({_FOLDER or tempfile.gettempdir()}) is full: {detail}. Give it more room (in Docker, "
        "--shm-size=8g or --ipc=host), lower num_workers or prefetch_factor, or pass use_thread_workers=True",
    )


@contextlib.contextmanager
def _socket_of(connection: Connection) -> Iterator[socket.socket]:
    channel = socket.socket(fileno=connection.fileno())
    try:
        channel.setblocking(True)  # `socket.setdefaulttimeout` would otherwise make the pipe non-blocking for good
        yield channel
    finally:
        channel.detach()


class _Pickler(pickle.Pickler):
    """Writes large arrays to `file`, which it makes at first use."""

    def __init__(self, stream: io.BytesIO) -> None:
        super().__init__(stream, protocol=5, buffer_callback=lambda buffer: buffer is not _BLOCK)
        self.file: io.FileIO | None = None
        self._size = 0

    def append(self, parts: Iterable[Any]) -> int:
        """Write buffers end to end, and say from where. Unlike a store to a mapping, a write fails politely."""
        start = self._size = -(-self._size // _ALIGNMENT) * _ALIGNMENT
        try:
            self.file = self.file or tempfile.TemporaryFile(dir=_FOLDER, buffering=0)  # noqa: SIM115
            for part in parts:
                left = memoryview(part)
                while left:
                    written = os.pwrite(self.file.fileno(), left, self._size)
                    self._size, left = self._size + written, left[written:]
        except OSError as error:
            if error.errno in (errno.ENOSPC, errno.EFBIG, errno.ENOMEM, errno.EDQUOT):
                raise shared_memory_full(f"a worker could not write a batch of over {self._size:,} bytes") from error
            raise
        return start

    def close(self) -> None:
        if self.file is not None:
            self.file.close()

    def reducer_override(self, obj: Any) -> Any:
        if type(obj) is MetaTensor:
            return _as_meta_tensor, (obj.as_tensor(), vars(obj))
        if type(obj) is Tensor and is_dense(obj):
            return self._reduce_tensor(obj)
        if type(obj) is Stack:
            if obj.state is not None:
                return _as_meta_tensor, (Stack(obj.parts), obj.state)
            first, start = obj.parts[0], self.append(map(_bytes_of, obj.parts))
            return _as_tensor, (_BLOCK, start, first.dtype, (len(obj.parts), *first.shape), None)
        if isinstance(obj, np.ndarray) and type(obj) in (np.ndarray, np.memmap) and obj.dtype.kind in "biufc":
            if obj.nbytes <= SMALL:
                return NotImplemented
            if region := mapped.region_of(obj):
                return mapped.FileRegion.open, (region,)
            flipped = obj.flags.f_contiguous and not obj.flags.c_contiguous
            raw = np.ascontiguousarray(obj.T if flipped else obj).reshape(-1).view(np.uint8)
            return np.ndarray, (obj.shape, obj.dtype, *self._store(raw), None, "F" if flipped else "C")
        if type(obj) is torch.UntypedStorage and obj.is_shared():
            return pickle.loads, (bytes(ForkingPickler.dumps(obj)),)
        return NotImplemented

    def _reduce_tensor(self, tensor: Tensor) -> tuple[Callable[..., Tensor], tuple[Any, ...]]:
        shape, dtype = tuple(tensor.shape), tensor.dtype
        if tensor.requires_grad:
            return Tensor.requires_grad_, (tensor.detach(),)
        if tensor.nbytes > SMALL and tensor.is_shared():
            return _as_window, (tensor.untyped_storage(), dtype, tensor.storage_offset(), shape, tensor.stride())
        if region := mapped.region_of_tensor(tensor):
            return _as_mapped_tensor, (region, dtype)
        if tensor.numel() == 0:
            return partial(torch.empty, dtype=dtype, device="cpu"), (shape,)
        # NIfTI voxels are in Fortran order and a batch may be channels-last: write them as they lie in memory.
        order = None if tensor.is_contiguous() else sorted(range(tensor.ndim), key=tensor.stride, reverse=True)
        ordered = tensor if order is None else tensor.permute(order)
        return _as_tensor, (*self._store(_bytes_of(ordered)), dtype, tuple(ordered.shape), order)

    def _store(self, raw: np.ndarray) -> tuple[Any, int]:
        """The buffer that these bytes arrive in, and their offset there."""
        return (_BLOCK, self.append([raw])) if raw.nbytes > SMALL and CAN_SEND_FILES else (bytearray(raw.data), 0)


def is_dense(tensor: Tensor) -> bool:
    """Whether a plain tensor is an ordinary array of numbers on the host."""
    return tensor.layout == torch.strided and tensor.is_cpu and not (tensor.is_quantized or tensor.is_nested)


def _bytes_of(tensor: Tensor) -> np.ndarray:
    dense = tensor.resolve_conj().resolve_neg().contiguous()
    return dense.as_strided((dense.numel(),), (1,)).view(torch.uint8).numpy()


def _as_tensor(raw: Any, offset: int, dtype: torch.dtype, shape: tuple[int, ...], order: list[int] | None) -> Tensor:
    tensor = torch.frombuffer(raw, dtype=dtype, count=math.prod(shape), offset=offset).view(shape)
    return tensor if order is None else tensor.permute([order.index(axis) for axis in range(len(order))])


def _as_window(storage: Any, dtype: torch.dtype, offset: int, shape: tuple[int, ...], strides: Any) -> Tensor:
    return torch.empty(0, dtype=dtype, device="cpu").set_(storage, offset, shape, strides)


def _as_mapped_tensor(region: mapped.FileRegion, dtype: torch.dtype) -> Tensor:
    return torch.from_numpy(region.open_private()).view(dtype)


def _as_meta_tensor(tensor: Tensor, state: dict[str, Any]) -> MetaTensor:
    wrapped = tensor.as_subclass(MetaTensor)
    vars(wrapped).update(state)
    return wrapped


class RemoteError:
    """A picklable account of an error, even of one that does not pickle."""

    def __init__(self, error: BaseException, where: str) -> None:
        self._links = [_Link(cause) for cause in causes_of(error)]
        self._traceback = f"\nTraceback in {where}:\n{''.join(traceback.format_exception(error)).rstrip()}"

    def rebuild(self) -> BaseException:
        errors = [link.rebuild() for link in self._links]
        for error, cause in itertools.pairwise(errors):
            error.__cause__ = cause
        add_note(errors[0], self._traceback)
        return errors[0]


class _Link:
    def __init__(self, error: BaseException) -> None:
        self._message = str(error)
        self._lineage = [(cls.__module__, cls.__qualname__) for cls in type(error).__mro__]
        self._pickle = self._attributes = b""
        with contextlib.suppress(Exception):
            self._pickle = pickle.dumps(error)
        with contextlib.suppress(Exception):
            self._attributes = pickle.dumps(vars(error))

    def rebuild(self) -> BaseException:
        with contextlib.suppress(Exception):
            error: BaseException = pickle.loads(self._pickle)
            if str(error) == self._message:
                return error
        # The class is local to a function, or its constructor takes other arguments than it stores.
        classes = reversed(wrapped_in(BaseException, type.__subclasses__))  # of two with one name, the newer is last
        known = {(cls.__module__, cls.__qualname__): cls for cls in classes}
        for cls in (known[name] for name in self._lineage if name in known):
            with contextlib.suppress(Exception):
                error = cls.__new__(cls)
                error.args = (self._message,)
                with contextlib.suppress(Exception):
                    vars(error).update(pickle.loads(self._attributes))
                str(error)  # fails if the class's own `__str__` needs what was lost
                return error
        return RuntimeError(self._message)
