"""What a worker sends is what the loop gets, in few files and copies."""

import errno
import multiprocessing
import os
import socket
import sys
from pathlib import Path

import monai.data
import numpy as np
import pytest
import torch
from monai.data import Dataset, MetaTensor
from monai.transforms import LoadImaged

from monai_gpu import ThreadDataLoader
from monai_gpu.data.workers import transport
from tests.data.support import KEYS, assert_same, write_scans

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")


def through_a_pipe(obj):
    ours, theirs = multiprocessing.Pipe()
    with ours, theirs:
        transport.send(theirs, obj)
        return transport.receive(ours)


def handles():
    return len(list(Path("/proc/self/fd").iterdir()))


@pytest.mark.parametrize("side", [0, 3, 70], ids=["empty", "in_the_pickle", "in_shared_memory"])
@pytest.mark.parametrize("dtype", ["bool", "uint8", "uint16", "int64", "bfloat16", "float64", "complex64"])
def test_tensors_arrive_whole_whatever_their_strides(dtype, side):
    base = torch.randint(2 if dtype == "bool" else 99, (2, 5, side, side)).to(getattr(torch, dtype))
    sent = [base, base.permute(2, 0, 3, 1), base[:, 1::2, 1:], base[:1].expand(3, -1, -1, -1), base.conj()]
    for got, expected in zip(through_a_pipe(sent), sent, strict=True):
        assert (got.dtype, got.shape) == (expected.dtype, expected.shape)
        assert torch.equal(got, expected)


@pytest.mark.parametrize("side", [3, 200])
def test_arrays_and_odd_values_arrive(side):
    base = np.arange(side * side, dtype=">i2").reshape(side, side)
    arrays = [base, base.T, base[::-1, ::2], np.array(["a", "b"]), np.array(2.5)]
    for got, expected in zip(through_a_pipe(arrays), arrays, strict=True):
        assert got.dtype.kind == expected.dtype.kind
        assert got.flags.writeable
        np.testing.assert_array_equal(got, expected)
    odd = [torch.tensor(3), torch.eye(side).to_sparse(), torch.ones(side, side, requires_grad=True)]
    scalar, sparse, leaf = through_a_pipe(odd)
    assert (scalar.shape, scalar.item(), sparse.to_dense().sum(), leaf.requires_grad) == ((), 3, side, True)


def test_channels_last_stays_so():
    batch = torch.rand(2, 3, 64, 64).contiguous(memory_format=torch.channels_last)
    assert through_a_pipe(batch).stride() == batch.stride()


def test_windows_of_a_shared_source_are_not_copied():
    source = torch.zeros(1, 400, 400).share_memory_()
    (window,) = next(iter(ThreadDataLoader([source[:, 100:300, 50:250]], num_workers=1, collate_fn=list)))
    source[0, 100, 51] = 7
    assert window[0, 0, :2].tolist() == [0, 7]


def test_nifti_batch_equals_monais_and_holds_one_handle(tmp_path):
    dataset = Dataset(write_scans(tmp_path, 6, (24, 20, 22)), LoadImaged(KEYS, ensure_channel_first=True, dtype=None))
    expected = list(monai.data.DataLoader(dataset, batch_size=2))
    before = handles()
    kept = list(ThreadDataLoader(dataset, batch_size=2, num_workers=2))
    assert handles() - before <= len(kept) == 3
    assert_same(kept, expected)
    for key in KEYS:
        assert_same(kept[1][key].meta, expected[1][key].meta)
        assert vars(kept[1][key]).keys() == vars(expected[1][key]).keys()
        assert kept[1][key].is_batch
    del kept
    assert handles() <= before


def test_large_tensors_that_differ_are_still_refused_by_collate():
    dataset = [{"x": MetaTensor(torch.zeros(1, 100, 100 + i))} for i in range(2)]
    with pytest.raises(RuntimeError, match="pad_list_data_collate"):
        list(ThreadDataLoader(dataset, batch_size=2, num_workers=1))


def test_default_socket_timeout_does_not_break_the_pipe():
    ours, theirs = multiprocessing.Pipe()
    socket.setdefaulttimeout(5)
    try:
        transport.send(theirs, torch.ones(100, 100))
        assert transport.receive(ours).sum() == 10_000
    finally:
        socket.setdefaulttimeout(None)
    assert os.get_blocking(ours.fileno())
    assert os.get_blocking(theirs.fileno())


@pytest.mark.parametrize("collate_fn", [None, torch.utils.data.default_collate], ids=["ours", "torchs"])
def test_full_shared_memory_says_so(collate_fn):
    def fill(worker):
        def no_space(*args, **kwargs):
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

        def torch_has_no_space(*args, **kwargs):
            raise RuntimeError(
                "unable to allocate shared memory(shm) for file </torch_1>: No space left on device (28)"
            )

        os.pwrite, torch.UntypedStorage._new_shared = no_space, torch_has_no_space  # in the worker only

    dataset = [{"x": torch.zeros(1, 100, 100)}]
    loader = ThreadDataLoader(dataset, num_workers=1, worker_init_fn=fill, collate_fn=collate_fn)
    with pytest.raises(OSError, match=r"(?s)Shared memory \(/dev/shm\) is full.*--shm-size"):
        list(loader)


def test_running_out_of_handles_says_what_holds_them():
    import resource

    loader = ThreadDataLoader([{"x": torch.zeros(1, 100, 100)}] * 300, num_workers=1)
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (handles() + 20, limits[1]))
    try:
        with pytest.raises(OSError, match="Each batch that is kept holds one"):
            list(loader)
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)
