import copy
import pickle
import re
import tracemalloc
from collections import Counter

import monai.transforms as mt
import numpy as np
import pytest
import torch
from monai.data import CacheDataset, Dataset, MetaTensor, list_data_collate

from monai_gpu import (
    BatchCompose,
    CopyToDevice,
    CopyToDeviced,
    RandRotateFlipd,
    RandValidCrop,
    RandValidCropd,
    ThreadDataLoader,
    copy_to_device,
)
from monai_gpu.core.tensors import Tensors
from monai_gpu.data.datasets.copies import Copies
from monai_gpu.data.datasets.plan import Plan
from monai_gpu.data.placement import cut_chains
from monai_gpu.data.workers import transport
from monai_gpu.data.workers.reader import Reader
from monai_gpu.tracing import valid_centres
from monai_gpu.tracing.volumes import Volumes
from monai_gpu.utils import mapped
from tests.data.simulated_cuda import simulated_gpu
from tests.data.test_examples import EXAMPLES, run
from tests.parity.harness import KEYS, SIZES, assert_same, check_parity, scan

SIDE = 2048
LAYOUTS = {
    "plain": ("<f2", lambda array: array),
    "big-endian": (">f2", lambda array: array),
    "flipped": ("<f2", lambda array: array[:, ::-1]),
    "transposed": ("<f2", lambda array: array.transpose(0, 2, 1)),
}


def centres(patches):
    return [(patch["label"] if isinstance(patch, dict) else patch).meta["crop_center"] for patch in patches]


def draw(source, count, size=3, threshold=0.5, seed=0):
    """The centres of many patches, without cutting them."""
    crop = RandValidCrop(size, threshold, count).set_random_state(seed)
    batch = BatchCompose([crop], backend="torch")([source])
    return list(zip(*(axis.tolist() for axis in batch.meta["crop_center"]), strict=True))


def mapped_slide(folder, layout="plain"):
    """A read-only slide of 16 MB, whose label is a band across it."""
    dtype, view = LAYOUTS[layout]
    image = np.memmap(folder / "image", dtype, "w+", offset=6, shape=(2, SIDE, SIDE))
    image[:, 900:1100] = np.arange(200)[:, None] + np.arange(2 * SIDE).reshape(2, 1, SIDE) % 97 + 1
    image = view(np.memmap(folder / "image", dtype, "r", offset=6, shape=image.shape))
    return {"image": image, "label": image[:1]}


@pytest.fixture
def small_is_huge(monkeypatch):
    monkeypatch.setattr(mapped, "HUGE", 1 << 20)


@pytest.fixture
def voxels_tested(monkeypatch):
    counts, reach = [], valid_centres.ValidVoxels._reach
    monkeypatch.setattr(
        valid_centres.ValidVoxels, "_reach", lambda self, values: counts.append(values.numel()) or reach(self, values)
    )
    return counts


@pytest.mark.parametrize(("rank", "roi"), [(2, (6, 5)), (3, (4, 7, -1))])
def test_patches_are_monais_crops_around_valid_centres(rank, roi):
    sample = scan(SIZES[rank], channels=5)
    patches = RandValidCropd(KEYS, "label", roi, threshold=2, num_samples=6).set_random_state(0)(sample)
    assert len(set(centres(patches))) > 1
    size = [length if length > 0 else whole for length, whole in zip(roi, SIZES[rank], strict=True)]
    for index, (patch, centre) in enumerate(zip(patches, centres(patches), strict=True)):
        want = mt.SpatialCropd(KEYS, centre, size)(sample)
        assert patch["label"][(0, *(length // 2 for length in size))] >= 2
        assert (patch["name"], patch["image"].meta["patch_index"]) == ("case 0", index)
        for key in KEYS:
            assert (patch[key].dtype, list(patch[key].shape[1:])) == (sample[key].dtype, size)
            assert torch.equal(patch[key], want[key])
            assert torch.allclose(patch[key].affine, want[key].affine)
            assert patch[key].applied_operations[0]["extra_info"] == want[key].applied_operations[0]["extra_info"]


@pytest.mark.parametrize("rank", [2, 3])
@pytest.mark.parametrize("threshold", [1, 79.9], ids=["dense", "scanned"])
@pytest.mark.parametrize("before", ["nothing", "views", "arithmetic"])
def test_a_batch_equals_the_samples_cut_in_turn(rank, threshold, before):
    samples = [scan(SIZES[rank], seed) for seed in range(2)]
    for sample in samples:
        sample["image"][(1, *[5] * rank)] = sample["image"][(0, *[7] * rank)] = 80
    steps = {
        "nothing": list,
        "views": lambda: [mt.Flipd(KEYS, 0), mt.Rotate90d(KEYS), mt.CenterSpatialCropd(KEYS, (16, 21, 9)[:rank])],
        "arithmetic": lambda: [mt.ShiftIntensityd("image", 0.05)],
    }[before]
    make = lambda: [*steps(), RandValidCropd(KEYS, "image", 3, threshold, 3), mt.RandFlipd(KEYS, 0.5)]  # noqa: E731
    check_parity(make, samples, seeds=[0], backend="torch")


@pytest.mark.parametrize("side", [8, 40, 700], ids=["candidates", "both", "scan"])
def test_every_valid_centre_is_equally_likely(side, monkeypatch):
    monkeypatch.setattr(valid_centres, "_HOST_SLAB", 1 << 14)
    valid = [(1, 1), (1, 2), (1, 3), (2, 1), (side // 2, 5), (side - 2, side - 2)]
    mask = torch.zeros(2, side, side)
    mask[1, [0, side - 1], 4] = mask[0, 1, 1] = 1  # no room for a patch; valid in both channels
    mask[(1, *zip(*valid, strict=True))] = 1
    source, region = Volumes(Tensors.of([mask])), valid_centres.View.crop((1, 1), (side - 2,) * 2)
    drawn = valid_centres.ValidVoxels(source, 0, 1).draw(region, 3000, np.random.RandomState(0))
    counts = Counter(map(tuple, drawn.tolist()))
    assert set(counts) == set(valid) == set(draw(mask, 60))
    assert sum((count - 500) ** 2 / 500 for count in counts.values()) < 20.5  # chi-squared, p = 0.001


def test_the_seed_decides_also_after_pickling():
    sample, crop = scan((30, 30)), RandValidCropd(KEYS, "label", 4, num_samples=5)
    first = centres(crop.set_random_state(1)(sample))
    assert first == centres(pickle.loads(pickle.dumps(crop.set_random_state(1)))(sample))
    assert first == centres(RandValidCrop(4, num_samples=5).set_random_state(1)(sample["image"], sample["label"]))
    assert first == centres(RandValidCrop(4, 0.5, 5, sample["label"]).set_random_state(1)(sample["image"]))
    assert first != centres(crop.set_random_state(2)(sample))


def test_the_cost_does_not_depend_on_the_size(voxels_tested):
    for side in (100, 3_000_000):  # nine trillion voxels, in three megabytes
        row = (torch.arange(side) % 4 == 0).expand(1, side, side)
        assert all(x % 4 == 0 for _, x in draw(row, 8))
    assert voxels_tested == [128, 128]


def test_one_valid_voxel_is_found_in_slabs(voxels_tested, monkeypatch):
    monkeypatch.setattr(valid_centres, "_HOST_SLAB", 5000)  # less than a plane
    volume = torch.zeros(1, 5, 90, 110, dtype=torch.uint8)
    volume[0, 3, 77, 31] = 1
    assert draw(volume, 2) == [(3, 77, 31)] * 2
    assert max(voxels_tested) <= 5000


def test_content_at_the_very_border_is_kept_with_a_warning():
    image = torch.zeros(1, 20, 20)
    image[0, 0, 19] = 1
    with pytest.warns(UserWarning, match="within half a patch of its border"):
        (patch,) = RandValidCrop(6)(image)
    assert torch.equal(patch, image[:, :6, 14:])


@pytest.mark.parametrize(
    ("dtype", "rest", "value", "threshold"),
    [
        (torch.bool, 0, 1, 0.5),
        (torch.uint8, 0, 1, 0.01),
        (torch.uint16, 40_000, 65_535, 40_001),
        (torch.int16, -1000, -500, -500.5),
        (torch.int64, 2**40, 2**40 + 1, 2**40 + 1),
        (torch.float16, 0, 0.1, 0.1),
        (torch.float16, 0, 0.001, 1e-12),
        (torch.bfloat16, 0, 0.7, 0.7),
        (torch.float32, float("nan"), 0.7, 0.7),
    ],
)
def test_reaching_the_threshold(dtype, rest, value, threshold):
    image = torch.full((1, 40, 40), rest, dtype=torch.float64)
    image[0, 7, 9] = value
    assert draw(image.to(dtype), 2, threshold=threshold) == [(7, 9)] * 2
    assert draw(image[:, 6:9, 8:12].to(dtype), 9, threshold=threshold) == [(1, 1)] * 9


def test_a_cast_at_the_boundary_counts():
    image = torch.full((1, 9, 9), 0.9)
    image[0, 2, 3] = 1
    chain = [CopyToDeviced("x", "cpu", torch.uint8), RandValidCropd("x", "x", 3, num_samples=4)]
    assert BatchCompose(chain, backend="torch")([{"x": image}])["x"][:, 0, 1, 1].all()


def test_patches_may_be_written_to():
    image = torch.ones(1, 9, 9).share_memory_()
    first, second = RandValidCrop(8, num_samples=2)(image)
    first.zero_()
    assert image.all() and second.all()  # noqa: PT018


def test_keys_that_are_not_cut_may_be_written_to():
    sample = {"image": torch.ones(1, 8, 8), "weight": torch.ones(2), "notes": {"seen": 0}}
    patches = RandValidCropd("image", "image", 4, num_samples=3)(sample)
    for patch in patches:
        patch["weight"].mul_(2)
        patch["notes"]["seen"] += 1
    states = [(one["weight"].tolist(), one["notes"]["seen"]) for one in (sample, *patches)]
    assert states == [([1, 1], 0), *[([2, 2], 1)] * 3]


def test_a_source_that_is_not_cut_is_as_lazy_as_the_image():
    mask, keys = torch.zeros(1, 48, 48), ("image", "mask")
    mask[:, 12:36, 12:36] = 1
    chain = [
        mt.CenterSpatialCropd(keys, 24),
        mt.RandRotated(keys, (0.7, 0.8), prob=1, mode="nearest"),  # its corners read past the crop
        RandValidCropd("image", "mask", 3, num_samples=40),
    ]
    batch = BatchCompose(chain, lazy=True, backend="torch").set_random_state(0)([dict.fromkeys(keys, mask)])
    assert batch["image"][:, 0, 1, 1].all()


def test_a_source_that_is_not_cut_stays_out_of_the_batch():
    sample = scan((20, 20))
    crop = RandValidCropd("image", "label", 4, num_samples=3)
    assert set(crop(sample)[0]) == set(BatchCompose([crop])([sample])) == {"image", "name", "grade"}
    assert "label" in sample


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_read_only_memmap_is_not_copied(layout, tmp_path, voxels_tested):
    slide = mapped_slide(tmp_path, layout)
    crop = RandValidCropd(KEYS, "label", 24, num_samples=3)
    chain = mt.Compose([CopyToDeviced(KEYS, "cpu", (torch.float32, None)), crop, RandRotateFlipd(KEYS)])
    batcher = BatchCompose(chain, backend="torch")
    runs = lambda slide: [crop.set_random_state(0)(slide), batcher.set_random_state(0)([slide])]  # noqa: E731
    want = runs({key: torch.from_numpy(np.array(slide[key], "f2", order="C")) for key in KEYS})
    tracemalloc.start()
    try:
        got, peak = runs(slide), tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert_same(got, want)
    assert peak < slide["label"].nbytes / 20
    assert max(voxels_tested) < 1000


@pytest.mark.usefixtures("small_is_huge")
@pytest.mark.parametrize("linux", [True, False])
def test_what_may_be_written_to_gets_a_private_mapping(tmp_path, linux, monkeypatch):
    if not linux:
        monkeypatch.setattr(mapped, "_MAPS", tmp_path / "none")
    slide, seen = mapped_slide(tmp_path, "transposed"), []

    def scribble(image):
        seen.append(float(image[0, 5, 950]))
        image[0, 5, 950] = -1
        return image

    step, crop = mt.Lambdad("image", scribble), RandValidCropd(KEYS, "label", 8)
    tracemalloc.start()
    try:
        scribble(copy_to_device(slide["image"], "cpu"))
        BatchCompose([lambda sample: scribble(sample["image"])[:, :2, :2]], backend="torch")([slide])
        BatchCompose([CopyToDeviced(KEYS, "cpu"), step, crop], backend="torch")([slide])
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert seen == [56, 56, 56] == [slide["image"][0, 5, 950]] * 3
    assert peak < slide["label"].nbytes / 4


@pytest.mark.usefixtures("small_is_huge")
def test_only_a_file_that_holds_the_values_is_mapped_again(tmp_path):
    image = mapped_slide(tmp_path, "flipped")["image"][1:, 800:1300, 3::1]
    place = mapped.region_of(image)
    np.testing.assert_array_equal(place.open().view("i2"), image.view("i2"))
    assert not place.open().flags.writeable
    assert mapped.region_of(np.memmap(tmp_path / "image", "f2", "c")) is None
    assert mapped.region_of(np.array(image)) is None
    (tmp_path / "new").write_bytes(b"other")
    (tmp_path / "new").replace(tmp_path / "image")
    assert mapped.region_of(image) is None or not mapped._MAPS.exists()
    with pytest.raises(OSError, match="was replaced"):
        place.open()


def passing_on(sample):
    return sample


@pytest.mark.usefixtures("small_is_huge")
@pytest.mark.filterwarnings("ignore:The given NumPy array is not writable")
@pytest.mark.parametrize(
    "kind", ["memmap", *[pytest.param(kind, marks=pytest.mark.slow) for kind in ("tensor of a memmap", "shared")]]
)
@pytest.mark.parametrize("crop_in", ["tail", pytest.param("head", marks=pytest.mark.slow)])
def test_workers_send_no_copy_of_the_source(kind, crop_in, tmp_path, monkeypatch):
    slide = mapped_slide(tmp_path)
    if kind != "memmap":
        wrap = (lambda array: torch.tensor(array).share_memory_()) if kind == "shared" else torch.as_tensor
        slide = {key: MetaTensor(wrap(array)) for key, array in slide.items()}
    append = transport._Pickler.append

    def append_little(block, parts):
        start = append(block, parts)
        assert block._size < 1 << 20, "the source was copied"
        return start

    monkeypatch.setattr(transport._Pickler, "append", append_little)
    steps = [RandValidCropd(KEYS, "label", 16, num_samples=4), CopyToDeviced(KEYS, "cpu")]
    dataset = Dataset([slide], mt.Compose([passing_on, *(steps if crop_in == "head" else steps[::-1])]))
    (batch,) = ThreadDataLoader(dataset, num_workers=1, multiprocessing_context="fork")
    for patch, y, x in zip(batch["image"], *batch["image"].meta["crop_center"], strict=True):
        assert patch[0, 8, 8] >= 1
        np.testing.assert_array_equal(patch, slide["image"][:, y - 8 : y + 8, x - 8 : x + 8])


def describe_mapping(sample):
    return {"file": str(sample["image"].filename), "voxel": float(sample["image"][0, 950, 5])}


@pytest.mark.slow
@pytest.mark.usefixtures("small_is_huge")
def test_spawned_workers_map_the_file_again(tmp_path):
    dataset = Dataset([mapped_slide(tmp_path)], describe_mapping)
    (batch,) = ThreadDataLoader(dataset, num_workers=1, multiprocessing_context="spawn")
    assert (batch["file"], batch["voxel"].item()) == ([str((tmp_path / "image").resolve())], 56)


def test_a_cache_is_cropped_before_it_is_copied(monkeypatch):
    dataset = CacheDataset([scan((20, 20))], mt.Compose([RandValidCropd(KEYS, "label", 4)]), progress=False)
    monkeypatch.setattr(MetaTensor, "__deepcopy__", None)
    assert [batch["image"].shape for batch in ThreadDataLoader(dataset)] == [(1, 2, 4, 4)]


def test_only_patches_cross_to_the_device(uploads):
    chain = [CopyToDeviced(KEYS, "meta", torch.float32), RandValidCropd(KEYS, "label", 4, num_samples=2)]
    assert BatchCompose(chain, strict=True)([scan((50, 60))])["image"].is_meta
    assert uploads == [(2, 4, 4)] * 2 + [(1, 4, 4)] * 2


def cut_on(device, threshold):
    sample = {key: item.as_tensor() for key, item in scan((30, 40)).items() if key in KEYS}
    sample["image"][0, 9, 9] = 80
    crop = RandValidCropd(KEYS, "image", 5, threshold, 3)
    want = list_data_collate([crop.set_random_state(0)(copy.deepcopy(sample))])
    batcher = BatchCompose([crop], backend="torch", track_meta=False)
    crop.set_random_state(0)
    got = batcher([{key: item.to(device) for key, item in sample.items()}])
    assert got["image"].is_cuda
    assert all(torch.equal(got[key].cpu(), want[key].as_tensor()) for key in KEYS)


@pytest.mark.parametrize("threshold", [1, 80])
def test_a_simulated_device_gives_the_same_patches(threshold):
    with simulated_gpu():
        cut_on("cuda:0", threshold)


@pytest.mark.cuda
@pytest.mark.parametrize("threshold", [1, 80])
def test_cuda_gives_the_same_patches(threshold):
    cut_on("cuda", threshold)


def test_bad_input():
    sample = {"image": torch.ones(1, 8, 8), "label": torch.zeros(1, 8, 8, dtype=torch.uint8)}
    with pytest.raises(ValueError, match=r"RandValidCropd found no voxel of key 'label' that reaches threshold=0\.5"):
        RandValidCropd(KEYS, "label", 4)(sample)
    with pytest.raises(ValueError, match="no voxel of its input that reaches threshold=256"):
        RandValidCrop(4, threshold=256)(sample["label"])
    with pytest.raises(ValueError, match=r"spatial_size=\(9, 9\), but key 'label' has only \(8, 8\). Pad"):
        RandValidCropd(KEYS, "label", 9)(sample)
    with pytest.raises(KeyError, match="source_key='mask'"):
        RandValidCropd(KEYS, "mask", 4, allow_missing_keys=True)(sample)
    with pytest.raises(ValueError, match=r"its source, of size \(8, 9\), but the image has size \(8, 8\)"):
        RandValidCrop(4)(sample["image"], torch.ones(1, 8, 9))
    with pytest.raises(ValueError, match=r"its source, of shape \(8, 8\). It has no channel axis"):
        RandValidCrop(4)(sample["image"], torch.ones(8, 8))
    with pytest.raises(ValueError, match='"meta" holds no values'):
        RandValidCrop(4)(sample["image"].to("meta"))
    for name, value in [("threshold", float("nan")), ("num_samples", 0), ("spatial_size", 1.5)]:
        with pytest.raises(ValueError, match=f"RandValidCrop got {name}="):
            RandValidCrop(**{"spatial_size": 4, name: value})


@pytest.mark.parametrize("form", ["array", "dictionary", "memmap"])
def test_a_crop_right_before_the_boundary_returns_views(form, tmp_path):
    image = mapped_slide(tmp_path)["image"] if form == "memmap" else scan((30, 40))["image"]
    sample, crop = {"x": image}, RandValidCropd("x", "x", 8, num_samples=2)
    if form == "array":
        sample, crop = image, RandValidCrop(8, num_samples=2)

    def patches(*steps):
        cut_chains(plan := Plan(Dataset([sample], mt.Compose([crop, *steps]).set_random_state(0))), None, True, False)
        (reader := Reader(plan, None)).begin(Copies(plan))
        return [patch if form == "array" else patch["x"] for patch in reader.read([0], bool).items[0].sample]

    lent, copied = patches(CopyToDevice("cpu")), patches(passing_on, CopyToDevice("cpu"))
    assert_same(lent, copied)
    shares = [np.shares_memory(patch.numpy(), np.asarray(image)) for patch in (*lent, *copied, *patches())]
    assert shares == [True, True, False, False, False, False]


@pytest.mark.slow
@pytest.mark.parametrize("where", [[], ["--folder", "scroll"]], ids=["in memory", "mapped"])
def test_the_example_learns(where, tmp_path):
    sizes = ["--layers", 3, "--size", 900, 1100, "--tile", 64, "--batch-size", 8, "--steps", 30]
    output = run(tmp_path, EXAMPLES / "huge_image.py", *sizes, *where)
    assert re.search(r"batch \(8, 3, 64, 64\) torch.float16 on \S+, channels last: True", output)
    losses = [float(loss) for loss in re.findall(r"step \d+ loss (\S+)", output)]
    assert len(losses) == 30
    assert max(losses[-5:]) < losses[0] / 2
