import pytest
import torch
from monai.networks.layers import GaussianFilter

from monai_gpu import CopyToDeviced, RandCopyPasted
from tests.backends.engines import ENGINES
from tests.parity.harness import KEYS, assert_untouched, independent, plain, scan
from tests.transforms.test_mixing import both_routes, run, stacked

pytestmark = both_routes


def pair(size=(12, 14), **options):
    """Two samples, which are each other's partners, and their images and labels."""
    samples = [scan(size, seed, **options) for seed in range(2)]
    return samples, plain(stacked(samples, "image")), plain(stacked(samples, "label"))


@pytest.mark.parametrize("size", [(12, 14), (8, 9, 7)])
@pytest.mark.parametrize(("classes", "pasted"), [(None, [1, 2, 3]), (2, [2]), ([3, 1, 259], [1, 3]), (258, None)])
def test_the_partners_classes_overwrite_image_and_label(size, classes, pasted):
    samples, images, labels = pair(size)
    before = independent(samples)
    step = RandCopyPasted(KEYS, "label", classes)
    if pasted is None:  # 258 must not be taken for 2
        with pytest.raises(ValueError, match=r"no torch\.uint8 label holds"):
            run(step, samples)
        return
    batch, where = run(step, samples), torch.isin(labels.flip(0), torch.tensor(pasted))
    assert torch.equal(plain(batch["image"]), torch.where(where, images.flip(0), images))
    assert torch.equal(plain(batch["label"]), torch.where(where, labels.flip(0), labels))
    assert torch.equal(batch["image"].affine[0], samples[0]["image"].affine)
    assert_untouched(samples, before)


@pytest.mark.parametrize("engine", ENGINES)
@pytest.mark.parametrize(("size", "sigma"), [((12, 14), 1.0), ((5, 6, 4), (0.6, 0.4, 0.0))])
def test_the_image_fades_outside_the_structure_and_masks_do_not(engine, size, sigma):
    if engine.name == "triton" and engine.device.type == "cpu" and len(size) == 3:
        pytest.skip("slow in the interpreter")
    samples, images, labels = pair(size, dtype=torch.int16)
    samples = [one | {"organ": one["image"][:1]} for one in samples]
    step = RandCopyPasted("image", "label", 2, sigma=sigma, mask_keys="organ")
    batch = run([CopyToDeviced([*KEYS, "organ"], engine.device), step], samples, backend=engine.name)
    where = labels.flip(0) == 2
    blur = GaussianFilter(len(size), [max(one, 1e-3) for one in sigma] if len(size) == 3 else sigma)
    share = torch.where(where, 1, (2 * blur(where.float())).clamp(max=1))
    assert ((share > 0.1) & (share < 0.9)).any()
    torch.testing.assert_close(
        plain(batch["image"]), images.float().lerp(images.flip(0).float(), share), atol=1e-3, rtol=0
    )
    assert torch.equal(plain(batch["label"]), torch.where(where, 2, labels))
    assert torch.equal(plain(batch["organ"]), torch.where(where, images.flip(0), images)[:, :1])


def test_one_hot_labels_stay_one_hot():
    samples, _, labels = pair()
    one_hot = [one | {"label": plain(one["label"]) == torch.arange(4).view(4, 1, 1)} for one in samples]
    got, want = (run(RandCopyPasted("image", "label", (1, 3)), data) for data in (one_hot, samples))
    assert torch.equal(got["image"], want["image"])
    assert torch.equal(got["label"], plain(want["label"]) == torch.arange(4).view(4, 1, 1))
    assert not torch.equal(plain(want["label"]), labels)


@pytest.mark.parametrize("dtype", [torch.bool, torch.uint16, torch.float32])
def test_prob_skips_samples_and_partners_are_unmixed(dtype):
    samples = [{"image": torch.full((1, 8, 2), i).to(torch.uint16), "label": torch.zeros(1, 8, 2)} for i in range(8)]
    for index, sample in enumerate(samples):
        sample["label"][0, index] = 1
        sample["label"] = sample["label"].to(dtype)
    batch = run(RandCopyPasted("image", "label", prob=0.5), samples)
    found = batch["label"].float()[:, 0, :, 0]
    assert batch["label"].dtype is dtype
    assert set(found.sum(1).tolist()) == {1, 2}
    assert torch.equal(
        batch["image"].long()[:, 0, :, 0], torch.where(found > 0, torch.arange(8), torch.arange(8)[:, None])
    )


def test_a_nan_far_from_the_structure_does_not_come_over():
    samples = [{"image": torch.full((1, 20, 20), value), "label": torch.zeros(1, 20, 20)} for value in (0.0, 1.0)]
    samples[1]["label"][0, 2, 2], samples[1]["image"][0, 19, 19] = 1, torch.nan
    image = run(RandCopyPasted("image", "label", sigma=1.0), samples)["image"][0, 0]
    assert (image[2, 2], image[19, 19]) == (1, 0), "and a lesion of one voxel does not fade"


def test_a_batch_of_one_is_a_copy():
    samples, images, _ = pair()
    assert torch.equal(plain(run(RandCopyPasted("image", "label", sigma=1), samples[:1])["image"]), images[:1])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"classes": []}, "classes="),
        ({"classes": 1.5}, "classes="),
        ({"sigma": -1}, "sigma="),
        ({"sigma": (1, 1, 1)}, "images are 2D"),
        ({"label_key": ["label"]}, "mask_keys"),
        ({"label_key": "image"}, "Give the channels to paste, from 0 to 1"),
        ({"label_key": "image", "classes": 2}, "Give the channels to paste"),
        ({"label_key": "grade"}, "needs 2D or 3D images"),
    ],
)
def test_bad_arguments(options, message):
    with pytest.raises(ValueError, match=message):
        run(RandCopyPasted("image", **{"label_key": "label"} | options), pair()[0])


def test_keys_on_two_devices_are_refused():
    with pytest.raises(ValueError, match="Name both in CopyToDeviced"):
        run([CopyToDeviced("image", "meta"), RandCopyPasted("image", "label")], pair()[0])
