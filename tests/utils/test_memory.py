import pytest
import torch

from monai_gpu.utils import memory

CPU, SHAPE = torch.device("cpu"), (3, 300, 400)


@pytest.fixture(autouse=True)
def _no_spares():
    memory.release_spares()


@pytest.mark.parametrize("hold", [lambda x: x[1, 2:], torch.Tensor.numpy, torch.Tensor.untyped_storage])
def test_memory_is_reused_only_once_nothing_refers_to_it(hold):
    first = memory.allocate(SHAPE, torch.float32, CPU)
    address, held = first.data_ptr(), hold(first)
    del first
    second = memory.allocate(SHAPE, torch.float32, CPU)
    assert second.data_ptr() != address
    del held
    assert memory.allocate(SHAPE, torch.int32, CPU).data_ptr() == address


def test_spares_do_not_pile_up(monkeypatch):
    for rows in range(300, 320):
        memory.allocate((rows, 1000), torch.float32, CPU)
    assert len(memory._spares) == 1
    monkeypatch.setattr(memory, "_SPARE_BYTES", 3 << 20)
    batches = [memory.allocate(SHAPE, torch.float32, CPU) for _ in range(5)]
    batches.clear()
    assert len(memory._spares) == 2
