import monai.transforms as mt
import numpy as np
import pytest
import torch
from monai.data import DataLoader as MonaiLoader
from monai.data import Dataset

from monai_gpu import BatchCompose, Compose, CopyToDeviced, DataLoader, extend
from tests.parity.harness import KEYS, assert_same, check_parity, scan

CALLS = []


class RandMaskedd(mt.Randomizable, mt.MapTransform):
    """Dims the background, and adds the label's regions."""

    def __init__(self, keys="image", mask_key="label"):
        super().__init__(keys)
        self.mask_key = mask_key

    def __call__(self, data):
        gain, label = self.R.uniform(), data[self.mask_key]
        dimmed = {key: torch.where(label > 0, data[key], data[key] * gain) for key in self.keys}
        regions = torch.cat([label == 1, label > 1]).float()
        return data | dimmed | {"regions": regions}


@extend.on_batch(RandMaskedd)
def masked(transform, batch):
    label = batch[transform.mask_key]
    CALLS.append({key: (type(one), len(one)) for key, one in batch.items()})
    gains = torch.tensor(transform.R.uniform(size=len(label)), dtype=torch.float32, device=label.device)
    for key in transform.keys:
        batch[key] *= torch.where(label > 0, 1, gains.view(-1, *[1] * (label.ndim - 1)))
    return {"image": batch["image"], "regions": torch.cat([label == 1, label > 1], 1).float()}


def steps():
    return [mt.RandFlipd(KEYS, 0.5, 0), RandMaskedd(), mt.RandSpatialCropd((*KEYS, "regions"), 5)]


def samples(sizes=((9, 8),) * 3):
    return [scan(size, seed) for seed, size in enumerate(sizes)]


def test_it_is_called_once_with_plain_tensors_and_gives_what_the_transform_does():
    CALLS.clear()
    check_parity(steps, samples(), seeds=(0,), inverse=False)
    assert CALLS
    assert all(call == {"image": (torch.Tensor, 3), "label": (torch.Tensor, 3)} for call in CALLS)


def test_samples_of_unequal_size_come_in_parts():
    given = samples([(9, 8), (9, 8), (7, 8)])
    check_parity(steps, given, inverse=False)
    CALLS.clear()
    BatchCompose(steps())(given)
    assert [call["image"][1] for call in CALLS] == [2, 1]


def test_it_runs_on_the_device():
    batch = BatchCompose([CopyToDeviced(KEYS, "meta"), *steps()], strict=True)(samples())
    assert (batch["regions"].device.type, batch["regions"].shape) == ("meta", (3, 2, 5, 5))


def test_the_loader_moves_it_to_the_batch_without_a_trial():
    def load(loader, **options):
        torch.manual_seed(1)
        return list(loader(Dataset(samples(), mt.Compose(steps()[:2])), batch_size=3, **options))

    CALLS.clear()
    assert_same(load(DataLoader, device="cpu", strict=True), load(MonaiLoader))
    assert [call["image"][1] for call in CALLS] == [3]


def test_compose_gives_the_same_for_one_sample():
    sample = scan((80, 80, 80))
    got, want = (
        kind([mt.GaussianSmoothd("image", 1.0), *steps()]).set_random_state(0)(sample) for kind in (Compose, mt.Compose)
    )
    assert_same(got, want)


def array_transform(function):
    class Doubled(mt.Transform):
        def __call__(self, image):
            return image * 2

    extend.on_batch(Doubled)(lambda _, batch: function(batch))
    return Doubled()


def test_a_buffer_that_the_function_reuses_is_copied():
    buffer = torch.empty(64)
    transform = array_transform(lambda batch: torch.mul(batch, 2, out=buffer[: batch.numel()].view_as(batch)))
    extend.assert_same(transform, [torch.rand(1, 4, 4), torch.rand(1, 5, 4)])


def test_items_that_are_no_images():
    extend.assert_same(array_transform(lambda batch: batch.mul_(2)), list(torch.arange(3.0)))


def test_numpy_arrays_go_to_its_own_code():
    transform = array_transform(None)
    assert BatchCompose([transform])([np.ones((1, 2, 2))]).tolist() == [[[[2, 2], [2, 2]]]]
    assert "is no tensor" in BatchCompose([transform]).explain([np.ones((1, 2, 2))])


@pytest.mark.parametrize(
    ("function", "text"), [(lambda batch: batch[:1], r"one of shape \(1, 1, 4, 4\)"), (lambda _: None, "a NoneType")]
)
def test_a_result_without_a_row_for_each_sample_is_refused(function, text):
    with pytest.raises(ValueError, match=f"got 2 samples.* but gave {text}"):
        BatchCompose([array_transform(function)])(list(torch.rand(2, 1, 4, 4)))
