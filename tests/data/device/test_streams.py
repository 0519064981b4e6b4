"""The real loader and transfer code on simulated streams, and the same code with one safeguard cut out."""

import inspect
import textwrap

import pytest
import torch
from monai.data import Dataset
from monai.transforms import Compose, Flipd, ShiftIntensityd

from monai_gpu import CopyToDeviced, ThreadDataLoader
from monai_gpu.data.device.streams import Handoff, SideStreams
from monai_gpu.utils import transfer
from tests.data.simulated_cuda import CUDA, FREED, OVERWRITTEN, UNORDERED, simulated_gpu
from tests.data.support import until

BATCHES = 36  # more than there are pinned buffers


def image(i):
    return torch.arange(4.0).view(1, 2, 2) + i


def from_host():
    steps = Compose([CopyToDeviced("x", "cuda"), Flipd("x", 0), ShiftIntensityd("x", 1.0)])
    loader = ThreadDataLoader(Dataset([{"x": image(i)} for i in range(BATCHES)], steps), backend="torch")
    return loader, [image(i).flip(1) + 1 for i in range(BATCHES)]


def copy_alone():
    loader = ThreadDataLoader([{"x": image(i)} for i in range(BATCHES)], device="cuda")
    return loader, [image(i) for i in range(BATCHES)]


def from_device():
    """Each item is made on the loop's stream, read on the loader's, and then dropped."""

    def make(i):
        return {"x": torch.zeros(1, 2, 2, device="cuda") + i}

    steps = Compose([make, CopyToDeviced("x", "cuda"), ShiftIntensityd("x", 1.0)])
    epoch = iter(ThreadDataLoader(Dataset(range(4), steps), 4, 0.01, 1, True, num_workers=1, backend="torch"))
    until(lambda: epoch._source._background._results.qsize() == 4)  # the items are dropped, and none was waited for
    return epoch, [torch.full((1, 2, 2), i + 1.0) for i in range(4)]


def without_a_loader():
    images = [image(i) for i in range(BATCHES)]
    return ({"x": transfer.upload([one[None]], CUDA)[0]} for one in images), images


def train(scenario):
    with simulated_gpu() as gpu, gpu.stream(torch.cuda.Stream()):  # a loop need not use the default stream
        loader, expected = scenario()
        outputs = [2 * batch["x"] for batch in loader]
        host_waits = gpu.host_waits
        assert all(output.device == CUDA for output in outputs)
        assert [output.tolist() for output in outputs] == [[(2 * one).tolist()] for one in expected]
    return gpu, host_waits


def without(monkeypatch, cls, method, statement):
    """Replace one statement of a method's source with ``pass``."""
    source = textwrap.dedent(inspect.getsource(getattr(cls, method)))
    assert source.count(statement) == 1
    scope = dict(vars(inspect.getmodule(cls)))
    exec(source.replace(statement, "pass"), scope)
    monkeypatch.setattr(cls, method, scope[method])


@pytest.mark.parametrize("scenario", [from_host, copy_alone, from_device])
def test_no_race_and_no_wait_on_the_host(scenario):
    gpu, host_waits = train(scenario)
    assert gpu.races == set()
    assert len(gpu.streams_used) == 2
    assert host_waits == 0


@pytest.mark.parametrize(
    ("scenario", "cls", "method", "statement", "race"),
    [
        (from_host, Handoff, "accept", "streams[device].wait_event(event)", UNORDERED),
        (copy_alone, Handoff, "accept", "tensor.record_stream(streams[tensor.device])", FREED),
        (from_device, SideStreams, "running", "side.wait_stream(loop)", UNORDERED),
        (from_device, SideStreams, "running", "tensor.record_stream(side)", FREED),
        (without_a_loader, transfer._PinnedPool, "_take", "copied.synchronize()", OVERWRITTEN),
    ],
    ids=["event_wait", "record_stream", "reverse_wait", "record_stream_on_inputs", "pinned_buffer_wait"],
)
def test_each_safeguard_is_needed(scenario, cls, method, statement, race, monkeypatch):
    without(monkeypatch, cls, method, statement)
    assert race in train(scenario)[0].races


def test_upload_packs_any_dtype_and_strides_into_one_copy():
    volume = torch.arange(4 * 5 * 6).view(4, 5, 6)
    dtypes = (torch.uint8, torch.uint16, torch.bool, torch.bfloat16, torch.float64)
    sent = [volume.to(dtype)[1:, ::2].transpose(0, 2) for dtype in dtypes] + [torch.tensor(7), torch.empty(0, 3)]
    with simulated_gpu() as gpu:
        arrived = transfer.upload(sent, CUDA)
        assert gpu.default.clock[gpu.default] == 1
        assert all(tensor.is_cuda and tensor.is_contiguous() for tensor in arrived)
        assert transfer.upload(arrived[:1], CUDA)[0] is arrived[0]
    for got, expected in zip(arrived, sent, strict=True):
        assert got.dtype == expected.dtype
        assert torch.equal(got, expected)


@pytest.mark.cuda
@pytest.mark.slow
@pytest.mark.parametrize("workers", [0, 2])
def test_thousands_of_batches_survive_allocator_pressure(workers):
    def make(i):
        return {"i": i, "x": torch.full((1, 256, 256), float(i % 1000))}

    def dawdle(item):
        torch.cuda._sleep(200_000 * (item["i"] % 64 < 32))  # by turns, the loader's stream is the slower one
        return item

    steps = Compose([make, CopyToDeviced("x", "cuda"), dawdle, Flipd("x", 0), ShiftIntensityd("x", 1.0)])
    loader = ThreadDataLoader(Dataset(range(10_000), steps), batch_size=2, num_workers=workers, buffer_size=3)
    sums = []
    for k, batch in enumerate(loader):
        torch.cuda._sleep(800_000 * (k % 32 >= 16))
        sums.append(batch["x"].as_subclass(torch.Tensor).double().sum((1, 2, 3)))
        torch.full(batch["x"].shape, torch.nan, device="cuda")
        if k % 500 == 0:
            torch.cuda.empty_cache()
    assert torch.equal(torch.cat(sums).cpu(), (torch.arange(10_000) % 1000 + 1).double() * 256 * 256)


def test_tensors_of_a_copied_batch_share_no_memory():
    item = {"x": torch.ones(1, 256, 256), "label": torch.tensor(1), "weight": torch.tensor(0.5)}
    with simulated_gpu() as gpu:
        (batch,) = ThreadDataLoader([item], device="cuda")
        assert all(tensor.is_cuda for tensor in batch.values())
        assert len({tensor.untyped_storage().data_ptr() for tensor in batch.values()}) == 3
        assert all(batch[key].tolist() == [item[key].tolist()] for key in item)
    assert gpu.races == set()
