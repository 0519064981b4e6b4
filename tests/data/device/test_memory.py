"""What the loader takes from a simulated GPU that lags as far behind the host as it may, and what it pins."""

import pytest
import torch
from monai.data import Dataset
from monai.transforms import CenterSpatialCropd, Compose

from monai_gpu import CopyToDeviced, ThreadDataLoader
from monai_gpu.utils import transfer
from tests.data.device.support import numbered
from tests.data.simulated_cuda import CUDA, simulated_gpu
from tests.data.simulated_memory import MIB

TEN_MIB = (1, 2560, 1024)


def copied(count, **options):
    return numbered(count, shape=TEN_MIB, device_transform=None, **options)


@pytest.mark.parametrize("buffer_size", [1, 3])
def test_a_loop_that_never_waits_holds_a_few_batches(buffer_size):
    with simulated_gpu() as gpu:
        loader = copied(8, buffer_size=buffer_size)
        for _ in range(3):
            for batch in loader:
                batch["x"].max()
    assert gpu.host_waits == 0
    assert gpu.memory.reserved <= (buffer_size + 4) * 10 * MIB + 2 * MIB


def test_a_new_loader_reuses_the_memory_of_the_last():
    reserved = []
    with simulated_gpu() as gpu:
        for _ in range(4):
            assert [batch["x"].max().item() for batch in copied(1)] == [0]
            reserved.append(gpu.memory.reserved)
    assert reserved == reserved[:1] * 4


def cache_of(sizes, budget, crop=4):
    """A loader of float32 items of so many MiB."""
    voxels = torch.rand(int(max(sizes) * MIB) // 4)
    items = [{"x": voxels[: int(size * MIB) // 4096 * 1024].view(1, -1, 1024)} for size in sizes]
    chain = Compose([CopyToDeviced("x", "cuda"), CenterSpatialCropd("x", crop)])
    return ThreadDataLoader(Dataset(items, chain), device_cache=budget, backend="torch"), items


@pytest.mark.parametrize(
    "sizes",
    [[0.7] * 150, [1.05] * 100, [6.9] * 16, [10.2] * 11, [1.2, 7.3, 0.1, 10.1, 3.3, 22.5] * 4],
    ids=["0.7", "1.05", "6.9", "10.2", "mixed"],
)
def test_the_caches_budget_bounds_what_it_takes_from_the_device(sizes):
    with simulated_gpu() as gpu:
        loader, items = cache_of(sizes, "101MiB")
        for _ in range(2):
            crops = [batch["x"].tolist() for batch in loader]
        gpu.synchronize(), gpu.memory.empty_cache()
        assert gpu.memory.reserved == loader.stats.cache_bytes <= 101 * MIB
        assert loader.stats.cache_hits * sum(sizes) / len(sizes) > 0.8 * 101
        loader.close(), gpu.memory.empty_cache()
        assert gpu.memory.reserved == 0
    assert crops == [[CenterSpatialCropd("x", 4)(item)["x"].tolist()] for item in items]
    assert gpu.races == set()


def test_items_do_not_settle_in_the_memory_that_batches_have_freed():
    with simulated_gpu() as gpu:
        loader, _ = cache_of([41, 60, 44, 70, 42], "300MiB", crop=-1)
        assert sum(batch["x"].max().item() > 0 for batch in loader) == 5
        gpu.synchronize(), gpu.memory.empty_cache()
        assert gpu.memory.reserved == loader.stats.cache_bytes < 1.05 * 257 * MIB
        assert loader.stats.cache_items == 5


def test_a_small_dataset_takes_little_of_a_large_budget():
    with simulated_gpu():
        loader, _ = cache_of([1.5] * 4, "8GB")
        list(loader)
    assert loader.stats.cache_bytes <= 22 * MIB


def test_pinned_memory_stays_bounded_while_the_device_lags():
    with simulated_gpu() as gpu:
        for _ in range(4):
            transfer.upload([torch.zeros(3 << 20)], CUDA)
    assert gpu.pinned.held == 2 * 16 * MIB


def test_what_would_pass_the_limit_on_pinned_memory_is_copied_without(monkeypatch):
    monkeypatch.setattr(transfer, "_PINNED_BYTES", 8 * MIB)
    with simulated_gpu() as gpu:
        for size in [1, 2, 3, 5, 9, 17] * 3:
            sent = torch.rand(size * MIB // 16)
            assert torch.equal(transfer.upload([sent], CUDA)[0].cpu(), sent)
            assert 0 < gpu.pinned.held <= 8 * MIB
    assert gpu.races == set()


def test_close_gives_pinned_memory_back():
    with simulated_gpu(index=1) as gpu:
        with copied(3, device="cuda:1") as loader:
            list(loader)
            assert gpu.pinned.held > 0
        assert gpu.pinned.held == 0
        assert [batch["x"].max().item() for batch in loader] == [0, 1, 2]
    assert (gpu.races, gpu.contexts) == (set(), {1})
