"""What RandMixUp(d) and RandCutMix(d) compute. Sample `i` is often the constant `i`, so results show their origin."""

import pickle

import monai.transforms as mt
import numpy as np
import pytest
import torch
from monai.data import list_data_collate

from monai_gpu import BatchCompose, CopyToDeviced, RandCutMix, RandCutMixd, RandMixUp, RandMixUpd
from tests.backends.engines import ENGINES
from tests.parity.harness import assert_untouched, independent, plain

SIZES = [(9, 12), (6, 7, 5)]
KEYS = ("image", "mask", "vector")
both_routes = pytest.mark.usefixtures("route")


def cases(count=5, size=(9, 12), dtype=torch.float32):
    generator = torch.Generator().manual_seed(0)
    return [
        {
            "image": (torch.rand(2, *size, generator=generator) * 100).to(dtype),
            "mask": torch.full((1, *size), index, dtype=torch.uint8),
            "vector": torch.eye(count)[index],
            "name": f"case {index}",
        }
        for index in range(count)
    ]


def run(steps, samples, seed=0, **options):
    return BatchCompose(steps, strict=True, **options).set_random_state(seed)(samples)


def stacked(samples, key):
    return torch.stack([sample[key] for sample in samples])


def mix_up(**options):
    return RandMixUpd(["image", "vector"], **options)


def cut_mix(**options):
    return RandCutMixd(["image", "mask"], label_keys="vector", **options)


def assert_blended(batch, images, **tolerance):
    """The class vectors were unit vectors, so they now are the weights."""
    want = torch.einsum("ij,j...->i...", plain(batch["vector"]).double(), images.double())
    torch.testing.assert_close(plain(batch["image"]).double(), want, **tolerance or {"atol": 1e-4, "rtol": 0})


def assert_pasted(batch, images):
    origin, count = plain(batch["mask"]).long(), len(images)
    assert torch.equal(plain(batch["image"]).double(), images.double().gather(0, origin.expand_as(images)))
    shares = torch.stack([one.flatten().bincount(minlength=count) / one.numel() for one in origin])
    torch.testing.assert_close(plain(batch["vector"]), shares)
    for row, foreign in enumerate(origin[:, 0]):
        places = (foreign != row).nonzero()
        assert not len(places) or len(places) == (places.amax(0) - places.amin(0) + 1).prod(), "one whole box"


@both_routes
@pytest.mark.parametrize("size", SIZES)
@pytest.mark.parametrize("prob", [1.0, 0.5])
@pytest.mark.parametrize("flipped", [False, True], ids=["from the inputs", "in place"])
class TestValues:
    @staticmethod
    def mixed(step, size, flipped, seed):
        samples = cases(6, size)
        before = independent(samples)
        batch = run([mt.Flipd(["image", "mask"], 0)] * flipped + [step], samples, seed)
        assert_untouched(samples, before)
        assert batch["name"] == [sample["name"] for sample in samples]
        return batch, stacked(samples, "image").flip([2] * flipped)

    def test_mixup_gives_all_keys_one_weight_and_one_unmixed_partner(self, size, prob, flipped):
        batch, images = self.mixed(mix_up(prob=prob), size, flipped, 1)
        assert_blended(batch, images)
        weights = plain(batch["vector"])
        fired = weights.diagonal() < 1
        assert fired.all() if prob == 1 else 0 < fired.sum() < 6
        assert torch.equal(weights.count_nonzero(1), 1 + fired)
        assert weights.count_nonzero(0).max() == 2, "no partner is given twice"
        assert len(weights.diagonal()[fired].unique()) == fired.sum()

    def test_cutmix_weights_classes_by_the_voxels_pasted(self, size, prob, flipped):
        for seed in range(3):
            batch, images = self.mixed(cut_mix(prob=prob), size, flipped, seed)
            assert_pasted(batch, images)
            assert batch["mask"].dtype is torch.uint8
            assert (batch["vector"].diagonal() < 1).any()


@pytest.mark.parametrize("alpha", [0.2, 4.0])
def test_weights_follow_the_beta_distribution_and_prob(alpha):
    weights = run(RandMixUp(alpha, prob=0.7), torch.eye(600, dtype=torch.float64))
    kept, fired = weights.diagonal(), weights.count_nonzero(1) == 2
    assert fired.float().mean() == pytest.approx(0.7, abs=0.06)
    assert kept[fired].var() == pytest.approx(1 / (8 * alpha + 4), rel=0.2)


@pytest.mark.parametrize("size", [(400, 300), (200, 300, 100), (300, 400, 1)])
def test_a_box_that_fits_covers_the_drawn_share_in_any_rank(size):
    _, sides = RandCutMix(alpha=1e6).set_random_state(0)._draw_boxes(300, size)  # which always draws a half
    shares = sides.prod(1) / np.prod(size)
    assert max(shares) == pytest.approx(0.5, abs=0.015)
    assert 0 < min(shares) < 0.25, "others are cut off at the border"


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float64])
@both_routes
def test_floats_keep_their_dtype_and_are_rounded_once(dtype):
    samples = cases(dtype=dtype)
    batch = run(mix_up(), samples)
    assert batch["image"].dtype is dtype
    assert_blended(batch, stacked(samples, "image"), atol=1e-4, rtol=torch.finfo(dtype).eps / 2)


@pytest.mark.parametrize("dtype", [torch.bool, torch.uint16, torch.int64, torch.float16])
@both_routes
def test_cutmix_copies_any_dtype(dtype):
    samples = cases(dtype=dtype)
    batch = run(cut_mix(), samples)
    assert batch["image"].dtype is dtype
    assert_pasted(batch, stacked(samples, "image"))


@pytest.mark.parametrize("prob", [0.0, 1.0])
def test_colours_and_one_hot_integers_become_float32_whatever_is_drawn(prob):
    samples = [one | {"vector": one["vector"].long().numpy()} for one in cases(dtype=torch.uint8)]
    batch = run(mix_up(prob=prob), samples)
    assert batch["image"].dtype is batch["vector"].dtype is torch.float32
    assert_blended(batch, stacked(samples, "image"))


def test_regression_targets_may_be_python_numbers():
    batch = run(RandMixUpd(["vector", "age"]), [one | {"age": 10.0 * i} for i, one in enumerate(cases())])
    torch.testing.assert_close(batch["age"], batch["vector"].double() @ torch.arange(0.0, 50, 10).double())


@pytest.mark.parametrize("steps", [[], [mt.Flipd("image", 0)]])
@both_routes
def test_samples_that_are_not_mixed_keep_their_infinities(steps):
    samples = [one | {"image": torch.full((1, 4, 4), torch.inf)} for one in cases(8)]
    batch = run([*steps, mix_up(prob=0.5)], samples)
    skipped = batch["vector"].diagonal() == 1
    assert skipped.any()
    assert batch["image"][skipped].isinf().all()


@pytest.mark.parametrize("make", [mix_up, cut_mix])
def test_a_batch_of_one_is_a_copy(make):
    samples = cases(1)
    batch = run(make(), samples)
    for key in KEYS:
        assert torch.equal(batch[key][0], samples[0][key])
        assert batch[key].data_ptr() != samples[0][key].data_ptr()


@pytest.mark.parametrize("make", [mix_up, cut_mix])
def test_the_seed_decides_and_the_form_of_the_input_does_not(make):
    samples = cases()
    first = run(make(), samples, 3)
    assert torch.equal(run(pickle.loads(pickle.dumps(make())), list_data_collate(samples), 3)["image"], first["image"])
    assert not torch.equal(run(make(), samples, 4)["image"], first["image"])


@pytest.mark.parametrize("engine", ENGINES)
@both_routes
def test_backends_agree(engine):
    def steps(device):
        return [CopyToDeviced(KEYS, device), mt.RandFlipd(KEYS[:2], 0.5), cut_mix(), mix_up()]

    want, got = run(steps("cpu"), cases(2), backend="torch"), run(steps(engine.device), cases(2), backend=engine.name)
    for key in KEYS:
        torch.testing.assert_close(plain(got[key]), plain(want[key]))


def test_a_mask_in_label_keys_gets_the_box():
    samples = cases()
    assert_pasted(
        run(RandCutMixd(["image", "vector"], label_keys=["mask", "vector"]), samples), stacked(samples, "image")
    )


@pytest.mark.parametrize(("array", "dictionary"), [(RandMixUp, mix_up), (RandCutMix, cut_mix)])
def test_array_forms_mix_images_and_the_classes_beside_them(array, dictionary):
    samples = cases()
    want = run(dictionary(), samples)
    images, vectors, names = run(array(), [(one["image"], one["vector"], one["name"]) for one in samples])
    assert torch.equal(images, want["image"])
    assert torch.equal(vectors, want["vector"])
    assert list(names) == want["name"]
    assert torch.equal(run(array(), stacked(samples, "image")), want["image"])


@pytest.mark.parametrize(
    "label",
    [2, np.int64(2), torch.tensor(2), torch.tensor([2]), [2, 0, 3], torch.ones(1, 9, 12, dtype=torch.uint8)],
    ids=["int", "numpy", "scalar", "one element", "several tasks", "mask"],
)
def test_integer_classes_are_refused_even_if_nothing_fires(label):
    samples = [one | {"label": label} for one in cases(2)]
    with pytest.raises(TypeError, match=r"key 'label'.*AsDiscreted\(keys, to_onehot="):
        run(RandMixUpd(["image", "label"], prob=0.0), samples)
    if np.ndim(label) < 3:
        with pytest.raises(TypeError, match="to_onehot"):
            run(RandCutMixd("image", label_keys="label"), samples)
        with pytest.raises(TypeError, match="to_onehot"):
            run(RandMixUp(), [(one["image"], label) for one in samples])


def test_the_advice_for_integer_classes_works():
    samples = [one | {"vector": index} for index, one in enumerate(cases())]
    batch = BatchCompose([mt.AsDiscreted(["mask", "vector"], to_onehot=5), RandMixUpd(KEYS)])(samples)
    assert_blended(batch, stacked(samples, "image"))
    torch.testing.assert_close(plain(batch["mask"])[:, :, 0, 0], plain(batch["vector"]))


@pytest.mark.parametrize(
    ("step", "change", "error", "message"),
    [
        (mix_up(), {"image": torch.rand(2, 3, 3)}, RuntimeError, r"sample 1 has shape \(2, 3, 3\)(?s:.*)RandMixUpd"),
        (RandMixUpd("name"), {}, TypeError, "a str under key 'name'"),
        (RandMixUpd("other"), {}, KeyError, "needs the key 'other'"),
        (RandMixUpd("other", allow_missing_keys=True), {"other": 0.5}, KeyError, "sample 0 lacks the key 'other'"),
        (RandCutMixd("image", label_keys="other"), {}, KeyError, "lacks the key 'other'"),
        (RandCutMixd(["image", "vector"]), {}, ValueError, "class vectors in label_keys"),
        (RandMixUp(), {}, TypeError, r"Use RandMixUpd\(keys\)"),
    ],
)
def test_bad_samples(step, change, error, message):
    samples = cases(2)
    with pytest.raises(error, match=message):
        run(step, [samples[0], samples[1] | change])


def test_cutmix_refuses_keys_of_unequal_size():
    with pytest.raises(ValueError, match=r"key 'mask' has \(3, 3\)"):
        run(cut_mix(), [one | {"mask": torch.ones(1, 3, 3)} for one in cases()])


def test_keys_that_no_sample_has_may_be_skipped():
    samples = cases()
    step = RandCutMixd(["image", "other", "mask"], label_keys=["vector", "grade"], allow_missing_keys=True)
    assert_pasted(run(step, samples), stacked(samples, "image"))


@pytest.mark.parametrize("options", [{"alpha": 0}, {"alpha": float("nan")}, {"alpha": "1"}, {"prob": 2}])
def test_bad_arguments(options):
    with pytest.raises(ValueError, match=f"RandCutMixd got {next(iter(options))}="):
        RandCutMixd("image", **options)
