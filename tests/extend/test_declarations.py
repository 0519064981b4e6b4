import monai.transforms as mt
import numpy as np
import pytest
import torch
from monai.data import Dataset

from monai_gpu import BatchCompose, Compose, DataLoader, RandRotateFlipd, extend
from tests.parity.harness import KEYS, assert_same, check_parity, scan
from tests.parity.table import ROWS

SAMPLES = [scan((9, 8), seed) for seed in range(3)]


@extend.as_parent
class Mirrord(mt.RandFlipd):
    def __init__(self):
        super().__init__(KEYS, 0.5, 0)


@pytest.mark.filterwarnings("ignore:inverse has been called")
@pytest.mark.parametrize("row", {row.name: row for row in ROWS}.values(), ids=str)
def test_a_subclass_of_any_fused_transform_can_be_declared(row):
    form, rank = row.forms[-1], row.ranks[0]
    kind = extend.as_parent(type("Own", (row.kind(form),), {}))

    def steps():
        transform = row.transform(form, rank)
        transform.__class__ = kind
        return [transform]

    check_parity(steps, row.samples(form, rank), inverse=row.inverse, seeds=(1,))


def test_a_declared_subclass_goes_to_the_device_and_its_own_subclass_does_not():
    class Other(Mirrord):
        pass

    def explained(step):
        return DataLoader(Dataset(SAMPLES, mt.Compose([step])), device="meta").explain()

    assert "every step is fused" in explained(Mirrord())
    assert "every step is fused" not in explained(Other())
    assert "it is a subclass of Mirrord" in BatchCompose(Other()).explain(SAMPLES)
    extend.assert_same(extend.as_parent(Other)(), SAMPLES)


def test_subclasses_of_compose_and_of_our_transforms():
    @extend.as_parent
    class Augment(mt.Compose):
        def __init__(self):
            super().__init__([Mirrord(), extend.as_parent(type("Turn", (RandRotateFlipd,), {}))(KEYS)])

    check_parity(lambda: [Augment()], SAMPLES, inverse=False)


def test_compose_copies_for_a_declared_subclass_where_monai_does():
    copies = extend.as_parent(type("Copies", (mt.CopyItemsd,), {}))
    sample = scan((80, 80, 80))
    got, want = (
        kind([copies("label", names="twin"), mt.GaussianSmoothd("image", 1.0)])(sample)
        for kind in (Compose, mt.Compose)
    )
    assert_same(got, want)
    assert got["twin"].data_ptr() != got["label"].data_ptr()


@pytest.mark.parametrize(
    ("declare", "text"),
    [
        (lambda: extend.as_parent(type("Own", (mt.SaveImage,), {})), "SaveImage has no fused form"),
        (lambda: extend.as_parent(type("Own", (mt.OneOf,), {})), "OneOf has no fused form"),
        (lambda: extend.as_parent(type("Own", (), {})), "object has no fused form"),
        (lambda: extend.as_parent(Mirrord()), "takes a transform's class"),
        (lambda: extend.on_batch(lambda transform, batch: batch), r"Write @extend.on_batch\(YourTransform\)"),
        (lambda: extend.lowering(mt.ShiftIntensity), "fused already"),
        (lambda: extend.lowering(type("Own", (mt.Flip,), {})), "writes a history"),
        (lambda: extend.on_batch(type("Own", (mt.MultiSampleTrait,), {})), "several samples"),
    ],
)
def test_what_cannot_be_declared_is_refused(declare, text):
    with pytest.raises(TypeError, match=text):
        declare()


class RandShift(mt.RandomizableTransform):
    def __call__(self, image):
        self.randomize(None)
        return image + self.R.uniform(1, 2) if self._do_transform else image


def shift(extra_draws=0, factor=1.0, dtype=torch.float32):
    kind = type("Shift", (RandShift,), {})

    @extend.lowering(kind)
    def lower(t, images):
        for image, offsets in images.draw(lambda _: t.R.uniform(1, 2) if t.R.rand() < t.prob else None):
            image.add(offsets * factor).cast(dtype)
        t.R.rand(extra_draws)

    return kind(prob=0.001)


@pytest.mark.parametrize(
    ("transform", "text"),
    [
        (lambda: shift(factor=1.1), r"prob=1.0, the fused form of Shift differs .* 100.00% of voxels differ"),
        (lambda: shift(extra_draws=1), "differs from its own code"),
        (lambda: shift(dtype=torch.float64), "torch.float64, not"),
        (RandShift, "does not run, because it has no fused form"),
    ],
)
def test_the_helper_finds_a_wrong_fused_form(transform, text):
    with pytest.raises(AssertionError, match=text):
        extend.assert_same(transform(), list(torch.rand(2, 1, 4, 4)))


def test_the_helper_leaves_the_transform_as_it_was():
    transform = shift().set_random_state(3)
    extend.assert_same(transform, list(torch.rand(2, 1, 4, 4)))
    assert (transform.prob, transform.R.rand()) == (0.001, np.random.RandomState(3).rand())


@pytest.mark.parametrize("parent", [mt.RandGaussianNoise, mt.RandFlip], ids=lambda kind: kind.__name__)
def test_the_helper_tells_whether_a_subclass_behaves_as_its_parent(parent):
    images = list(torch.rand(2, 1, 4, 4))
    extend.assert_same(extend.as_parent(type("Same", (parent,), {}))(), images)
    other = extend.as_parent(type("Other", (parent,), {"__call__": lambda t, x, **_: parent.__call__(t, x) + 1}))
    assert BatchCompose([other(prob=0)], strict=True)(images).max() < 1
    with pytest.raises(AssertionError, match="differs from its own code"):
        extend.assert_same(other(), images)
