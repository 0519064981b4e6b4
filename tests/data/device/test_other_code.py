"""The loader beside code that is not ours, on a simulated GPU: collate functions, libraries, forks and captures."""

import contextlib
import gc
import threading
import time

import pytest
import torch
from monai.data import Dataset
from monai.transforms import Compose, Flip, Flipd, Lambdad, ShiftIntensityd

from monai_gpu import BatchCompose, ContinuousDataLoader, CopyToDevice, RandRotateFlip, ThreadDataLoader
from monai_gpu.engine.engine import Engine
from tests.data.device.support import BATCH_TYPES, Collects, Numbered, collating, numbered
from tests.data.simulated_cuda import CAPTURING, Block, simulated_gpu
from tests.unfused import Unfused


def assert_numbered(images, count):
    assert [image.unique().tolist() for image in images] == [[i] for i in range(count)]


@pytest.mark.parametrize("own_stream", [False, True])
@pytest.mark.parametrize("kind", BATCH_TYPES)
def test_a_batch_of_any_type_is_safe_to_read_and_drop(kind, own_stream):
    wrap, unwrap = BATCH_TYPES[kind]
    with simulated_gpu() as gpu, gpu.stream(torch.cuda.Stream() if own_stream else gpu.default):
        images = [unwrap(batch) + 0 for batch in numbered(6, collate_fn=collating(wrap), backend="torch")]
        assert_numbered(images, 6)
    assert gpu.races == set()


def test_a_batch_that_python_cannot_see_into_is_safe_on_the_default_stream():
    held = {}

    def hide(x):
        held[id(x)] = x
        return id(x)

    with simulated_gpu() as gpu:
        images = [held.pop(batch) + 0 for batch in numbered(6, collate_fn=collating(hide), backend="torch")]
        assert_numbered(images, 6)
    assert gpu.races == set()


def null_stream_library(gpu):
    """Works as CuPy does: on the default stream, whatever torch's is, and in memory of its own."""

    def step(x):
        prepared = x + 1  # MONAI's steps mix torch with the library
        with gpu.stream(gpu.default):
            with torch._C.DisableTorchFunction():
                result = torch.from_numpy(prepared.numpy() - 1)
            gpu.launch([prepared.untyped_storage().block], [Block(gpu, result, gpu.default, foreign=True)])
        return result

    return step


@pytest.mark.parametrize("as_monais", [False, True])
def test_a_library_on_the_default_stream_gets_finished_input_and_is_waited_for(as_monais, monkeypatch):
    if as_monais:  # whose results are not copied
        monkeypatch.setattr("monai_gpu.engine.fallback._runs_user_code", lambda transform: False)
    with simulated_gpu() as gpu:
        steps = Lambdad("x", null_stream_library(gpu), track_meta=False), ShiftIntensityd("x", 0.0)
        assert_numbered([batch["x"] + 0 for batch in numbered(6, *steps, backend="torch")], 6)
    assert gpu.races == set()


def test_the_loaders_stream_is_none_that_other_code_gets():
    with simulated_gpu() as gpu:
        list(numbered(2, backend="torch"))
        assert len(gpu.streams_used) == 1
        assert gpu.streams_used.isdisjoint(torch.cuda.Stream() for _ in range(64))


@pytest.mark.parametrize("kind", [torch.utils.data.DataLoader, ThreadDataLoader])
def test_workers_may_fork_over_a_batch_that_is_garbage(kind):
    gc.disable()
    try:
        with simulated_gpu():
            for batch in numbered(3, backend="torch"):
                cycle = [batch]
                cycle.append(cycle)
            del batch, cycle
            assert len(list(kind(Collects(), num_workers=1, multiprocessing_context="fork", timeout=60))) == 2
        assert not gc.isenabled()
    finally:
        gc.enable()


def test_a_fork_leaves_the_garbage_collector_on():
    frozen = gc.get_freeze_count()
    with simulated_gpu():
        enabled = Dataset([0], lambda _: gc.isenabled())
        assert list(torch.utils.data.DataLoader(enabled, num_workers=1, multiprocessing_context="fork")) == [True]
    assert gc.isenabled()
    assert gc.get_freeze_count() <= frozen


def _through_a_fallback(device):
    list(numbered(40, Lambdad("x", Unfused(torch.neg)), device=device, backend="torch", collate_fn=collating(tuple)))


def _cached(device):
    with numbered(4, device=device, backend="torch", device_cache="1GB", num_workers=1, use_thread_workers=True) as one:
        list(one), list(one)


def _pooled(device):
    with ContinuousDataLoader(Numbered(4), 2, 2, 4, 6, device=device, backend="torch", progress=False) as loader:
        list(loader)


def _without_a_loader(device):
    augment = BatchCompose([CopyToDevice(device), Flip(0)], backend="torch")
    for _ in range(3):
        augment([torch.ones(1, 4, 4)])


@pytest.mark.parametrize("use", [_through_a_fallback, _cached, _pooled, _without_a_loader])
def test_no_context_is_made_on_another_gpu(use):
    with simulated_gpu(index=3) as gpu:
        use("cuda:3")
        assert torch.cuda.current_device() == 0
    assert gpu.contexts == {3}


def test_a_loader_for_the_cpu_makes_no_context():
    with simulated_gpu() as gpu:
        list(numbered(2, device="cpu", num_workers=1, use_thread_workers=True))
    assert gpu.contexts == set()


def test_the_loaders_threads_take_the_loops_device_and_stream():
    seen = []
    with simulated_gpu(index=1) as gpu, gpu.stream(own := torch.cuda.Stream(1)):
        list(ThreadDataLoader(Numbered(1, hook=lambda _: seen.append(torch.cuda.current_stream()))))
    assert seen == [own]


def slow(i):
    time.sleep(0.03)


def capture_in_mid_epoch(loader, pause):
    with simulated_gpu() as gpu, loader:
        images = []
        for batch in loader:
            images.append(batch["x"] + 0)
            if len(images) == 2:
                with pause, gpu.capture():
                    time.sleep(0.3)
        return gpu.races, [image.unique().tolist() for image in images]


@pytest.mark.parametrize("options", [{}, {"num_workers": 1, "use_thread_workers": True, "timeout": 60}])
def test_a_graph_can_be_captured_while_the_loader_is_paused(options):
    loader = numbered(6, hook=slow, backend="torch", **options)
    assert capture_in_mid_epoch(loader, loader.paused()) == (set(), [[i] for i in range(6)])


def test_without_the_pause_a_capture_would_fail():
    loader = numbered(6, hook=slow, backend="torch", buffer_size=4)
    assert CAPTURING in capture_in_mid_epoch(loader, contextlib.nullcontext())[0]


def test_a_pause_stops_the_refill_of_a_pool():
    loader = ContinuousDataLoader(Numbered(50, hook=slow), 1, 1, 50, 6, device="cuda", backend="torch", progress=False)
    assert capture_in_mid_epoch(loader, loader.paused())[0] == set()


def test_a_pause_waits_for_a_batch_however_long_it_takes(monkeypatch):
    monkeypatch.setattr("monai_gpu.data.workers.threads._GRACE", 0.01)
    begun, ended = threading.Event(), threading.Event()

    def compiles(*arguments):
        begun.set()
        time.sleep(0.2)
        ended.set()
        return collate(*arguments)

    collate = Engine.collate
    monkeypatch.setattr(Engine, "collate", compiles)
    loader = numbered(1, device="cpu", num_workers=1, use_thread_workers=True)
    epoch = iter(loader)
    assert begun.wait(60)
    with loader.paused():
        assert ended.is_set()
    assert len(list(epoch)) == 1


def test_a_pause_is_no_timeout_and_asking_for_a_batch_in_it_is_an_error():
    loader = numbered(8, device="cpu", num_workers=1, use_thread_workers=True, timeout=1)
    with loader.paused():
        epoch = iter(loader)
        with pytest.raises(RuntimeError, match=r"before `with loader.paused\(\)`"):
            next(epoch)
        time.sleep(1.2)
    assert_numbered([batch["x"] for batch in epoch], 8)


@pytest.mark.parametrize("augment", [BatchCompose([Flip(0)], backend="torch"), RandRotateFlip()])
def test_transforms_refuse_to_be_captured(augment):
    with simulated_gpu() as gpu:
        images = torch.ones(2, 1, 4, 4, device="cuda")
        with gpu.capture(), pytest.raises(RuntimeError, match=r"cannot be captured in a CUDA graph.*outside"):
            augment(images)


@pytest.mark.parametrize("device", [None, "cuda", "cuda:0"])
def test_a_gpu_that_is_visible_but_unusable_is_named(device, monkeypatch):
    if torch.cuda.is_available():
        pytest.skip("this GPU is usable")
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    loader = ThreadDataLoader(Dataset([torch.ones(1, 2, 2)], Compose([CopyToDevice(device)])))
    with pytest.raises(RuntimeError, match=r'(?s)sees a GPU, but cannot use it: \w+.*device="cpu"'):
        iter(loader)


@pytest.mark.parametrize("workers", [0, 1])
def test_the_default_device_does_not_reach_the_workers(workers):
    dataset = Dataset(range(2), lambda i: {"x": torch.full((1, 2, 2), i)})
    torch.set_default_device("meta")
    try:
        batches = list(ThreadDataLoader(dataset, num_workers=workers, device="cpu", device_transform=Flipd("x", 0)))
    finally:
        torch.set_default_device(None)
    assert_numbered([batch["x"] for batch in batches], 2)
