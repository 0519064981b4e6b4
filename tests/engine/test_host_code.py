"""Steps that work on the CPU, and that torch refuses on a device."""

import contextlib
import warnings

import monai.transforms as mt
import numpy as np
import pytest
import torch
from monai.data import Dataset, list_data_collate
from scipy import ndimage

from monai_gpu import BatchCompose, CopyToDeviced, ThreadDataLoader
from monai_gpu.engine import host_code
from tests.data.simulated_cuda import simulated_gpu
from tests.parity.harness import KEYS, scan, stock_batch

ON_THE_HOST = "runs on the host"


@pytest.fixture(params=["simulated", pytest.param("real", marks=pytest.mark.cuda)])
def gpu(request):
    with simulated_gpu() if request.param == "simulated" else contextlib.nullcontext():
        yield


class Jitter(mt.RandomizableTransform, mt.MapTransform):
    """Draws and counts before it meets NumPy, and returns an array when it fires."""

    def __init__(self):
        mt.RandomizableTransform.__init__(self, prob=0.6)
        mt.MapTransform.__init__(self, "image")
        self.calls = 0

    def __call__(self, data):
        self.calls += 1
        self.randomize(None)
        shift = self.R.rand()
        return data | {"image": np.asarray(data["image"]) + np.float32(shift)} if self._do_transform else data


def writes_through_numpy(x):
    array = x[0].numpy()
    array[array < 30] = 0
    x += 1
    array[0] *= 2
    return x


def reads_an_earlier_array(x):
    array = np.asarray(x)
    x.mul_(3)
    return x + float(array.max())


def writes_with_a_host_operand(x):
    result = x.add_(torch.ones(x.shape))
    result[0] = 5
    return x


def lambdad(function):
    return lambda: mt.Lambdad("image", function)


STEPS = {
    "affine_with_splines": lambda: mt.RandAffined(KEYS, prob=1, rotate_range=0.3, mode=(3, 0)),
    "spacing_with_splines": lambda: mt.Spacingd(KEYS, 1.3, mode=(3, 0)),
    "scipy": lambdad(lambda x: ndimage.median_filter(x, 3)),
    "numpy_method": lambdad(lambda x: torch.from_numpy(np.sort(x.numpy()))),
    "host_operand": lambdad(lambda x: x * torch.from_numpy(np.arange(8, dtype=np.float32))),
    "host_module": lambdad(lambda x: torch.nn.functional.conv2d(x[None], torch.ones(2, 2, 1, 1))[0]),
    "random_class": Jitter,
    **{
        one.__name__: lambdad(one) for one in (writes_through_numpy, reads_an_earlier_array, writes_with_a_host_operand)
    },
}


def host_warnings(run):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        result = run()
    return result, [str(one.message) for one in caught if ON_THE_HOST in str(one.message)]


@pytest.mark.parametrize("name", STEPS)
def test_the_result_is_the_cpus_and_on_the_device_with_one_warning(name, gpu, monkeypatch):
    monkeypatch.setattr(host_code, "_has_cupy", lambda: False)
    samples = [scan((9, 8), seed) for seed in range(4)]
    stock = mt.Compose([STEPS[name](), mt.RandFlipd(KEYS, 0.5)]).set_random_state(1)
    step = STEPS[name]()
    ours = BatchCompose([CopyToDeviced(KEYS, "cuda"), step, mt.RandFlipd(KEYS, 0.5)], backend="torch")
    ours.set_random_state(1)
    batches, said = host_warnings(lambda: [ours(samples) for _ in range(2)])
    for got in batches:
        want = stock_batch(stock, samples, lambda rows: list_data_collate([mt.EnsureTyped(KEYS)(row) for row in rows]))
        for key in KEYS:
            assert got[key].is_cuda
            torch.testing.assert_close(got[key].cpu().as_tensor(), want[key].as_tensor())
    assert len(said) == 1
    assert type(step).__name__ in said[0]
    assert getattr(step, "calls", 8) == 8


def test_an_array_as_the_last_result_reaches_the_device(gpu):
    ours = BatchCompose([CopyToDeviced(KEYS, "cuda"), Jitter()], backend="torch").set_random_state(0)
    batch, _ = host_warnings(lambda: ours([scan((9, 8), seed) for seed in range(6)]))
    assert batch["image"].is_cuda


@pytest.mark.parametrize("last", [[], [mt.Flipd(KEYS, 0)]], ids=["last", "before a flip"])
@pytest.mark.parametrize("prob", [0.5, 1])
@pytest.mark.parametrize("leave", [lambda x: x.cpu() * 2, lambda x: x.cpu().numpy() * 2], ids=["tensor", "array"])
def test_what_a_step_takes_to_the_host_returns(leave, prob, last, gpu):
    def run(device):
        chain = BatchCompose(
            [CopyToDeviced(KEYS, device), mt.RandLambdad("image", leave, prob=prob), *last], backend="torch"
        )
        return chain.set_random_state(0)([scan((9, 8), seed) for seed in range(6)])["image"]

    got, said = host_warnings(lambda: run("cuda"))
    assert (got.is_cuda, said) == (True, [])
    assert torch.equal(got.cpu(), run("cpu"))


def test_the_host_stays_the_place_where_that_is_asked_for_or_no_device_was(gpu):
    steps = [
        CopyToDeviced(KEYS, "cuda"),
        mt.Lambdad("image", torch.sin),
        mt.ToDeviced("label", "cpu", memory_format=torch.preserve_format),
    ]
    batch, said = host_warnings(lambda: BatchCompose(steps, backend="torch")([scan((9, 8))]))
    assert (batch["image"].is_cuda, batch["label"].is_cuda, said) == (True, False, [])
    assert BatchCompose([mt.Lambda(lambda x: x.cpu())], backend="torch")([torch.ones(1, 4, 4, device="cuda")]).is_cpu


def test_a_step_that_fails_on_the_cpu_too_raises_its_own_error(gpu):
    ours = BatchCompose(
        [CopyToDeviced(KEYS, "cuda"), mt.Lambdad("image", lambda x: x + torch.ones(5))], backend="torch"
    )
    with pytest.raises(RuntimeError, match=r"(?s)must match the size.*in Lambdad\(image\)"):
        ours([scan((9, 8))])


def test_a_loader_warns_once_for_all_epochs_and_its_collate_fn_may_use_numpy(gpu):
    chain = mt.Compose([CopyToDeviced(KEYS, "cuda"), Jitter()])
    dataset = Dataset([scan((9, 8), seed) for seed in range(4)], chain)
    stack = lambda rows: np.stack([np.asarray(row["label"]) for row in rows])  # noqa: E731
    loader = ThreadDataLoader(dataset, batch_size=4, collate_fn=stack, backend="torch", generator=torch.Generator())
    batches, said = host_warnings(lambda: [*loader, *loader])
    assert np.array_equal(batches[1], stack(dataset.data))
    assert [text.split()[0] for text in said] == ["Jitter(image)", "collate_fn"]


def test_only_the_users_code_sees_the_default_device():
    seen = []
    steps = [mt.SpatialPadd(KEYS, 12, value=-1), mt.Lambdad("name", lambda name: seen.append(torch.ones(1).device))]
    ours, samples = BatchCompose([*steps, mt.DeleteItemsd("name")]), [scan((9, 8))]
    torch.set_default_device("meta")
    try:
        batch, _ = ours(samples), ours.explain(samples)
        assert torch.ones(1).is_meta
    finally:
        torch.set_default_device(None)
    assert {device.type for device in seen} == {"meta"}
    assert batch["image"][0, 0, 0, 0] == -1
