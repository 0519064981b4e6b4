"""Steps after the boundary that use a global generator."""

import random
import sys
import types

import monai.data
import monai.transforms as mt
import numpy as np
import pytest
import torch
from monai.apps.deepedit.transforms import DiscardAddGuidanced
from monai.data import Dataset
from monai.utils import set_determinism

from monai_gpu import CopyToDeviced, DataLoader, ThreadDataLoader


def loader(step, count=16, shape=(3, 4, 4, 4), **options):
    data = [{"image": torch.linspace(0.3, 0.6, np.prod(shape)).reshape(shape)} for _ in range(count)]
    return ThreadDataLoader(Dataset(data, mt.Compose([CopyToDeviced("image", "cpu"), step])), batch_size=2, **options)


def loop_draws():
    return torch.rand(1).item(), np.random.rand(), random.random()


@pytest.fixture(autouse=True)
def _undo_determinism():
    yield
    set_determinism(None)


def epoch(step, seed=0, busy=True):
    """The sums of the images, and the numbers that the loop got."""
    set_determinism(seed)
    sums, own = [], []
    for batch in loader(step):
        sums += batch["image"].flatten(1).sum(1).tolist()
        own += [loop_draws()] if busy else []
    return sums, own


def needing(package, make):
    return lambda: make(pytest.importorskip(package))


def like_cucim(_=None):
    """cuCIM needs a GPU. Its jitter draws from NumPy's generator."""
    module = sys.modules.setdefault(name := "cucim.core.operations.stand_in", types.ModuleType(name))
    source = "import numpy as np\ndef jitter(x): return x + np.random.uniform()"
    exec(source, vars(module))
    step = mt.RandCuCIMd("image", "color_jitter")
    step.trans.transform = module.jitter
    return step


STOCK = {
    "noise": lambda: mt.Lambdad("image", mt.SignalRandAddGaussianNoise((0.1, 0.1))),
    "deepedit": lambda: mt.Compose([mt.ToNumpyd("image"), DiscardAddGuidanced("image", 2, 0.5, ["a"])]),
    "cucim": like_cucim,
    "torchio": needing("torchio", lambda _: mt.RandTorchIOd("image", "RandomGamma")),
    "torchio's noise": needing("torchio", lambda _: mt.TorchIOd("image", "RandomNoise")),
    "torchvision": needing(
        "torchvision", lambda _: mt.RandTorchVisiond("image", "RandomErasing", p=1.0, value="random")
    ),
    "torchvision's choice": needing(
        "torchvision",
        lambda tv: mt.Lambdad("image", tv.transforms.RandomChoice([tv.transforms.Normalize(k, 1) for k in range(9)])),
    ),
}


@pytest.mark.parametrize("name", STOCK)
def test_stock_steps_depend_on_seed_and_rank_alone_and_leave_the_loop_its_draws(name, monkeypatch):
    step = STOCK[name]()
    sums, own = epoch(step)
    assert len(set(sums)) > 1
    assert sums == epoch(step, busy=False)[0]
    assert own == epoch(mt.Identityd("image"))[1]
    assert sums != epoch(step, seed=1)[0]
    monkeypatch.setenv("RANK", "1")
    assert sums != epoch(step)[0]


@pytest.mark.parametrize("name", ["deepedit", "torchio's noise"])
def test_outside_the_loader_stock_steps_keep_using_the_global_generators(name):
    step = STOCK[name]()
    epoch(step)

    def sums(seed):
        set_determinism(seed)
        return [float(step({"image": torch.ones(3, 2, 2, 2)})["image"].sum()) for _ in range(16)]

    assert sums(1) == sums(1) != sums(2)


OWN = [
    lambda image: image + torch.rand(()),
    torch.nn.Dropout(),
    lambda image: image + np.random.rand(),
    lambda image: image + random.random(),
]


@pytest.mark.parametrize("function", OWN)
@pytest.mark.parametrize("workers", [0, 2])
def test_the_users_own_step_and_the_loop_get_monais_draws(function, workers):
    def run(kind):
        set_determinism(0)
        batches = kind(loader(mt.Lambdad("image", function), count=8).dataset, batch_size=2, num_workers=workers)
        return [(batch["image"].flatten(1).sum(1).tolist(), loop_draws()) for _ in range(2) for batch in batches]

    assert run(ThreadDataLoader) == run(DataLoader) == run(monai.data.DataLoader)


def test_a_tail_does_not_repeat_what_the_head_drew():
    def draw(key):
        return lambda sample: sample | {key: np.random.rand()}

    dataset = Dataset(
        [{"image": torch.zeros(1, 2, 2)}] * 8, [draw("head"), CopyToDeviced("image", "cpu"), draw("tail")]
    )
    assert len({float(batch[key]) for batch in DataLoader(dataset, 2) for key in ("head", "tail")}) == 16


def test_a_step_that_seeds_torch_to_treat_two_images_alike_still_can():
    def twice(image):
        noises = [torch.rand(image.shape) for _ in range(2) if torch.manual_seed(3)]
        return noises[0] - noises[1]

    assert not any(batch["image"].any() for batch in loader(mt.Lambdad("image", twice)))
