"""Steps after the boundary that would share a global generator with the training loop."""

import random
import sys
import threading
import types
import warnings
from random import gauss

import monai.transforms as mt
import numpy as np
import pytest
import torch
from monai.apps.deepedit.transforms import DiscardAddGuidanced
from monai.data import Dataset
from monai.utils import set_determinism

from monai_gpu import CopyToDeviced, ThreadDataLoader
from monai_gpu.batch.own_generators import OwnGenerators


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
    """cuCIM needs a GPU. Its jitter draws from NumPy's generator, and its flips from a new one without a seed."""
    module = sys.modules.setdefault(name := "cucim.core.operations.stand_in", types.ModuleType(name))
    source = "import numpy as np\ndef jitter(x): return x + np.random.uniform() + np.random.RandomState().rand()"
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


@pytest.mark.filterwarnings("error:.*global generator")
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


DRAWS = {
    "rand": lambda: torch.rand(4),
    "randn_like": lambda: torch.randn_like(torch.empty(4)),
    "randint": lambda: torch.randint(0, 1000, (4,)),
    "randperm": lambda: torch.randperm(20),
    "uniform_": lambda: torch.empty(4).uniform_(2, 3),
    "multinomial": lambda: torch.multinomial(torch.ones(50), 4),
    "beta": lambda: torch.distributions.Beta(2.0, 2.0).sample((4,)),
}


@pytest.mark.parametrize("name", DRAWS)
def test_each_way_of_drawing_in_torch_is_redirected(name):
    state, results = torch.get_rng_state(), []
    for seed in (0, 0, 1):
        with OwnGenerators(np.random.RandomState(seed)):
            results.append(DRAWS[name]().tolist())
    assert results[0] == results[1] != results[2]
    assert torch.equal(state, torch.get_rng_state())


class Holding:
    def __init__(self, generator):
        self.generator = generator

    def __call__(self, image):
        return image + self.generator.uniform(0, 1)


def imports_late(image):
    from numpy import random as late

    return image + late.rand()


OWN = [
    ("torch's", lambda image: image + torch.rand(())),
    ("torch's", torch.nn.Dropout()),
    ("NumPy's", lambda image: image + np.random.rand()),
    ("NumPy's", Holding(np.random)),
    ("NumPy's", imports_late),
    ("Python's", lambda image: image + random.random()),
    ("Python's", lambda image: image + gauss(0, 1)),
]


def warned(action):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        action()
    return [str(one.message) for one in caught if "global generator" in str(one.message)]


@pytest.mark.parametrize(("owner", "function"), OWN)
def test_the_users_own_step_is_warned_of_once(owner, function):
    batches = loader(mt.Lambdad("image", function), count=4)
    (message,) = warned(lambda: [list(batches), list(batches)])
    assert f"Lambdad(image) draws from {owner} global" in message


def test_the_loops_draws_are_not_taken_for_a_steps():
    private, generator, never = Holding(np.random.RandomState(0)), torch.Generator(), False

    def step(image):
        other = threading.Thread(target=loop_draws)
        other.start()
        other.join()
        if never:
            return image + np.random.rand() + random.random()
        return torch.nn.functional.dropout(private(image), training=False) + torch.rand((), generator=generator)

    assert warned(lambda: list(loader(mt.Lambdad("image", step)))) == []


def test_a_step_that_seeds_torch_to_treat_two_images_alike_still_can():
    def twice(image):
        noises = [torch.rand(image.shape) for _ in range(2) if torch.manual_seed(3)]
        return noises[0] - noises[1]

    with pytest.warns(UserWarning, match="global generator"):
        assert not any(batch["image"].any() for batch in loader(mt.Lambdad("image", twice)))
