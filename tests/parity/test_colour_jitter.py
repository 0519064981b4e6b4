import itertools
from functools import partial

import monai.transforms as mt
import numpy as np
import pytest
import torch
from monai.data import DataLoader as StockLoader
from monai.data import Dataset

from monai_gpu import BatchCompose, CopyToDeviced, DataLoader
from tests.parity.harness import assert_same, check_parity, scan, stock_batch
from tests.parity.table.colour import RANGES, jitter, photo
from tests.unfused import Unfused


def both(make, samples, strict=True):
    """Our batch and MONAI's. After each, the global generator must be in one state."""
    torch.manual_seed(0)
    got, state = BatchCompose(make(), strict=strict).set_random_state(0)(samples), torch.get_rng_state()
    torch.manual_seed(0)
    want = stock_batch(mt.Compose(make()).set_random_state(0), samples)
    assert torch.equal(state, torch.get_rng_state())
    return got, want


@pytest.mark.parametrize("dtype", [torch.uint8, torch.float32, torch.float64], ids=str)
@pytest.mark.parametrize("channels", [1, 3])
@pytest.mark.parametrize("names", [tuple(RANGES), ("hue",), ("brightness", "saturation"), ()], ids="-".join)
def test_torchvisions_values(dtype, channels, names):
    step = jitter(mt.RandTorchVision, **{name: RANGES[name] for name in names})
    samples = [photo(seed, channels, (20, 31), dtype) for seed in range(80)]
    got, want = both(lambda: [step], samples)
    assert_same(got, want)
    torch.testing.assert_close(got.as_tensor(), want.as_tensor(), rtol=0, atol=1e-5)


def test_torchvisions_values_for_floats_out_of_range():
    step = jitter(mt.TorchVision, **RANGES)
    assert_same(*both(lambda: [step], [photo(seed) * 3 - 1.25 for seed in range(40)]))


def test_each_order_rounds_uint8_as_torchvision_does():
    """The sums are those of torchvision 0.29."""
    step, orders = jitter(mt.TorchVision, **RANGES), itertools.permutations(range(4))
    step.trans.get_params = lambda *_: (torch.tensor(next(orders)), 1.2, 0.7, 1.3, -0.1)
    image = (torch.arange(3 * 24 * 24) ** 2 % 257).clamp(max=255).to(torch.uint8).view(3, 24, 24)
    batch = BatchCompose([step], strict=True)([image] * 24)
    assert batch.dtype == torch.uint8
    assert batch.sum((1, 2, 3)).tolist() == [
        *(248207, 249743, 240721, 237439, 248077, 241949, 255150, 257680, 255120, 257269, 257710, 257662),
        *(239945, 236700, 259705, 260127, 244519, 259641, 252316, 246105, 257601, 257546, 244918, 260337),
    ]


AROUND = {
    "arrays": lambda step: [mt.ToNumpyd("image"), mt.CastToTyped("image", np.float64), step],
    "arrays after": lambda step: [mt.ToTensord("image"), step, mt.ToNumpyd("image")],
    "plain tensors": lambda step: [mt.FromMetaTensord("image"), step, mt.ToMetaTensord("image")],
    "plain arrays": lambda step: [mt.FromMetaTensord("image", "numpy"), step, mt.ToMetaTensord("image")],
    "no metadata": lambda step: [mt.ToNumpyd("image"), step, mt.ToMetaTensord("image")],
    "tracked already": lambda step: [step, mt.ToMetaTensord("image")],
    "patches": lambda step: [
        mt.FromMetaTensord("image"),
        mt.RandSpatialCropSamplesd("image", 7, 2),
        step,
        mt.ToMetaTensord("image"),
    ],
}


def pathology_chain(around):
    return [
        mt.RandSpatialCropd("image", 8),
        *AROUND[around](jitter(mt.TorchVisiond, "image", **RANGES)),
        mt.RandFlipd("image", 0.5),
        mt.ScaleIntensityRanged("image", 0, 1, -1, 1),
    ]


@pytest.mark.parametrize("around", AROUND)
def test_pathology_chains_are_fused_and_stay_on_the_device(around):
    samples, steps = [{"image": photo(seed, size=(9, 9 + seed))} for seed in range(4)], pathology_chain(around)
    assert_same(*both(lambda: steps, samples))
    assert BatchCompose([CopyToDeviced("image", "meta"), *steps], strict=True)(samples)["image"].is_meta


def test_images_of_unequal_size_and_two_steps_that_share_the_global_generator():
    def steps():
        jitters = [jitter(mt.TorchVision, **RANGES) for _ in range(2)]
        return [jitters[0], mt.CenterSpatialCrop(7), jitters[1]]

    samples = [photo(seed, size=(9, 7 + seed % 3)) for seed in range(6)]
    assert_same(*both(steps, samples))
    assert_same(*both(lambda: steps()[:2], samples))
    assert_same(*both(lambda: [*steps()[:2], lambda image: image + torch.rand(())], samples, strict=False))


@pytest.mark.parametrize(
    "image", [torch.rand(2, 4, 4), torch.rand(3, 3, 4, 4), torch.rand(3, 4, 4).half()], ids=list("abc")
)
def test_other_images_are_left_to_torchvision(image):
    with pytest.raises(RuntimeError, match="one sample at a time, because an item is"):
        BatchCompose([jitter(mt.TorchVision, **RANGES)], strict=True)([image])


def test_the_loader_fuses_it_and_draws_as_monais():
    def epoch(loader, seed, **options):
        torch.manual_seed(seed)
        chain = mt.Compose([CopyToDeviced("image", "cpu"), jitter(mt.RandTorchVisiond, "image", **RANGES)])
        batches = loader(Dataset([{"image": photo(0)}] * 8, chain), batch_size=4, **options)
        pairs = [(batch["image"].sum((1, 2, 3)).tolist(), torch.rand(3).tolist()) for batch in batches]
        return [list(itertools.chain(*column)) for column in zip(*pairs, strict=True)]

    (sums, own), (stock_sums, stock_own) = epoch(DataLoader, 0, strict=True), epoch(StockLoader, 0)
    assert len(set(sums)) == 8
    assert (sums, own) == (pytest.approx(stock_sums), stock_own)
    assert sums != epoch(DataLoader, 1, strict=True)[0]


@pytest.mark.parametrize("workers", [0, 2])
def test_the_automatic_boundary_comes_before_it_where_no_other_code_draws(workers):
    def run(make, **options):
        torch.manual_seed(0)
        steps = [mt.RandFlipd("image", 0.5, 0), jitter(mt.RandTorchVisiond, "image", **RANGES)]
        dataset = Dataset([{"image": photo(0)}] * 8, mt.Compose(steps))
        loader = make(dataset, batch_size=2, num_workers=workers, shuffle=True, **options)
        return loader, [(batch["image"], torch.rand(3)) for _ in range(2) for batch in loader]

    loader, got = run(DataLoader, device="cpu", strict=True)
    assert "every step is fused" in loader.explain()
    torch.testing.assert_close(got, run(StockLoader)[1], atol=1e-5, rtol=0)


def test_beside_other_code_that_may_draw_it_stays_in_the_workers():
    chain = mt.Compose([Unfused(lambda image: image), jitter(mt.RandTorchVision, **RANGES), mt.RandFlip()])
    loader = DataLoader(Dataset([photo(0)], chain), device="cpu", strict=True)
    assert [start for _, start in loader.boundaries()] == [2]


def test_statistics_reach_a_history_under_a_key_of_its_own():
    def steps():
        return [mt.NormalizeIntensityd("image"), mt.FromMetaTensord("image"), mt.ToMetaTensord("image")]

    check_parity(steps, [scan((5, 6), seed) for seed in range(2)], inverse=True)


@pytest.mark.parametrize(
    "last",
    [mt.Identity(), partial(np.flip, axis=1), mt.OneOf([mt.CastToType(np.int16), mt.Identity()])],
    ids=list("abc"),
)
def test_arrays_are_made_where_they_are_needed(last):
    steps = [mt.Flip(0), mt.ToNumpy(), mt.CastToType(np.int16), last]
    samples = [(photo(seed) * 9).requires_grad_(seed == 1) for seed in range(4)]
    got = BatchCompose([*steps, lambda array: array.astype(np.float32)])(samples)
    assert_same(got, stock_batch(mt.Compose([*steps, lambda array: array.astype(np.float32)]), samples))
