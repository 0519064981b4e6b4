"""What the simulated GPU assumes, asked of a real one. Some cases need a process in which CUDA is untouched."""

import gc
import subprocess
import sys
import time

import pytest
import torch
from monai.data import Dataset
from monai.transforms import CenterSpatialCropd, Compose, Flip, Lambdad, SpatialPadd

from monai_gpu import BatchCompose, CopyToDeviced, ThreadDataLoader
from monai_gpu.checks import machine
from monai_gpu.utils import transfer
from tests.data.device.support import BATCH_TYPES, Collects, collating, numbered

pytestmark = pytest.mark.cuda
MIB = 1 << 20
CUBE = (1, 32, 32, 32)


def stall(milliseconds):
    torch.cuda._sleep(int(milliseconds * 1.7e6))


def settled_reserve():
    torch.cuda.synchronize()
    torch.cuda.empty_cache()
    return torch.cuda.memory_reserved()


@pytest.mark.parametrize("own_stream", [False, True])
@pytest.mark.parametrize("kind", BATCH_TYPES)
def test_a_batch_of_any_type_is_safe_to_read_late_and_drop(kind, own_stream):
    wrap, unwrap = BATCH_TYPES[kind]
    with torch.cuda.stream(torch.cuda.Stream() if own_stream else None):
        wrong = []
        for batch in numbered(40, shape=CUBE, collate_fn=collating(wrap)):
            stall(15)
            wrong.append((unwrap(batch) != len(wrong)).any())
            del batch
        assert torch.stack(wrong).tolist() == [False] * 40


@pytest.mark.parametrize("case", machine.CASES)
def test_batches_arrive_intact(case):
    text, passed = machine.check_ordering(case, torch.device("cuda", 0))
    assert passed, text


def test_cupy_gets_finished_input():
    cupy = pytest.importorskip("cupy")

    def through_cupy(x):
        late = torch.full_like(x, -1)
        stall(10)
        return torch.as_tensor(cupy.asarray(late.copy_(x)) + 0, device=x.device)

    batches = list(numbered(12, Lambdad("x", through_cupy), shape=CUBE))
    assert [batch["x"].unique().tolist() for batch in batches] == [[i] for i in range(12)]


def test_a_loop_that_never_waits_holds_a_few_batches():
    before = settled_reserve()
    for _ in numbered(100, shape=(1, 128, 128, 128)):
        stall(30)
    assert torch.cuda.memory_reserved() - before < 160 * MIB


def test_a_new_loader_reuses_the_memory_of_the_last():
    before, grown = settled_reserve(), []
    for _ in range(16):
        for _ in numbered(3, shape=(1, 160, 160, 160)):
            torch.cuda.synchronize()
        grown.append(torch.cuda.memory_reserved() - before)
    assert grown[-1] < 3 * grown[0]


@pytest.mark.parametrize("side", [65, 122, 139, 230])
def test_the_caches_budget_bounds_what_it_takes_from_the_device(side):
    one = torch.rand(1, side, side, side)
    dataset = Dataset(
        [{"x": one}] * (450 * MIB // one.nbytes), Compose([CopyToDeviced("x"), CenterSpatialCropd("x", 32)])
    )
    before = settled_reserve()
    with ThreadDataLoader(dataset, batch_size=2, device_cache="400MiB") as loader:
        assert sum(1 for _ in loader) == len(loader)
        assert 0.9 * 400 * MIB < loader.stats.cache_bytes <= 400 * MIB
        assert settled_reserve() - before < 1.05 * loader.stats.cache_bytes


def test_pinned_memory_is_bounded_and_given_back():
    def pinned():
        return torch.cuda.host_memory_stats()["allocated_bytes.current"]

    if not hasattr(torch.cuda, "host_memory_stats"):
        pytest.skip("this torch does not count pinned memory")
    items = [{"x": torch.rand(1, depth, 512, 512)} for depth in (40, 40, 70, 70, 130, 130, 260, 260)]
    chain = Compose([CopyToDeviced("x"), CenterSpatialCropd("x", 32)])
    with ThreadDataLoader(Dataset(items, chain), batch_size=2, device_cache="2GB") as loader:
        for _ in range(2):
            crops = torch.cat([batch["x"].cpu() for batch in loader])
        assert 0 < transfer._pool._bytes <= 1024 * MIB
    assert pinned() < 16 * MIB
    assert torch.equal(crops, torch.stack([CenterSpatialCropd("x", 32)(item)["x"] for item in items]))


@pytest.mark.parametrize("kind", [torch.utils.data.DataLoader, ThreadDataLoader])
def test_workers_may_fork_over_a_batch_that_is_garbage(kind):
    gc.disable()
    try:
        for batch in numbered(3):
            cycle = [batch]
            cycle.append(cycle)
        del batch, cycle
        assert len(list(kind(Collects(), num_workers=1, multiprocessing_context="fork", timeout=60))) == 2
    finally:
        gc.enable()


@pytest.mark.parametrize("device", ["cpu", "cuda:1"])
def test_no_context_is_made_on_another_gpu(device):
    if device != "cpu" and torch.cuda.device_count() < 2:
        pytest.skip("needs two GPUs")
    script = f"""
import torch
from monai.transforms import Lambdad
from tests.data.device.support import numbered
torch.cuda.init()
with numbered(8, Lambdad("x", torch.sin), device={device!r}, device_cache="1GB") as loader:
    list(loader), list(loader)
assert not torch._C._cuda_hasPrimaryContext(0)
"""
    subprocess.run([sys.executable, "-c", script], check=True, timeout=200)


def test_the_loaders_stream_is_none_that_other_code_gets():
    loader = numbered(2)
    list(loader)
    (side,) = loader._lifetime.streams._streams.values()
    assert side.cuda_stream not in [torch.cuda.Stream().cuda_stream for _ in range(64)]


def test_a_graph_can_be_captured_while_the_loader_is_paused():
    noise = Lambdad("x", lambda x: x + 0 * torch.rand_like(x))
    loader, x, graph = (
        numbered(8, noise, hook=lambda _: time.sleep(0.2)),
        torch.ones(8, device="cuda"),
        torch.cuda.CUDAGraph(),
    )
    for i, batch in enumerate(loader):
        assert (batch["x"] * 2 == 2 * i).all()
        if i == 2:
            with loader.paused(), torch.cuda.graph(graph):
                y = x * 2
                time.sleep(1)
    graph.replay()
    assert (i, y.sum().item()) == (7, 16)


def test_batch_compose_refuses_to_be_captured():
    augment, images = BatchCompose([Flip(0)]), torch.rand(2, *CUBE, device="cuda")
    with torch.cuda.graph(torch.cuda.CUDAGraph()):
        images + 1
        with pytest.raises(RuntimeError, match="cannot be captured"):
            augment(images)


def test_cuda_may_be_the_default_device():
    samples = [{"x": torch.ones(CUBE)}]
    torch.set_default_device("cuda")
    try:
        padded = BatchCompose([CopyToDeviced("x"), SpatialPadd("x", 48, value=-1.0)])(samples)["x"]
        shuffled = list(numbered(4, shuffle=True, generator=torch.Generator("cuda")))
    finally:
        torch.set_default_device(None)
    assert padded.sum().item() == 2 * 32**3 - 48**3
    assert sorted(batch["x"].max().item() for batch in shuffled) == [0, 1, 2, 3]


def test_an_epoch_has_no_hidden_sync():
    list(numbered(8))
    torch.cuda.set_sync_debug_mode("error")
    try:
        assert len(list(numbered(8))) == 8
    finally:
        torch.cuda.set_sync_debug_mode("default")
