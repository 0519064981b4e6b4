"""Each of MONAI's readers, against MONAI's loader."""

import gc
import io
import re
from pathlib import Path

import monai.transforms as mt
import numpy as np
import pytest
import SimpleITK as sitk
import torch
from monai.data import NumpyReader
from PIL import Image

from monai_gpu import BatchCompose, Compose, CopyToDeviced
from monai_gpu.lowering.io import loading
from monai_gpu.utils import mapped
from tests.parity.harness import assert_same, plain, stock_batch
from tests.scans.test_loading import check, write

pytestmark = pytest.mark.filterwarnings("ignore::FutureWarning", "ignore:The given NumPy array is not writable")


def voxels(shape, dtype="int16"):
    return np.random.default_rng(0).uniform(0, 120, shape).astype(dtype)


def by_itk(path, shape=(6, 17, 19), dtype="int16", compressed=False):
    image = sitk.GetImageFromArray(voxels(shape, dtype), isVector=len(shape) == 4)
    image.SetSpacing((0.8, 1.1, 2.5))
    image.SetOrigin((3, -4, 5))
    sitk.WriteImage(image, path, compressed)
    return path


def by_pillow(path, shape=(17, 19, 3), dtype="uint8"):
    Image.fromarray(voxels(shape, dtype)).save(path)
    return path


def by_numpy(path, shape=(2, 19, 17, 6), dtype="float32", order="C"):
    (np.savez if path.suffix == ".npz" else np.save)(path, np.asarray(voxels(shape, dtype), order=order))
    return path


def series(folder):
    folder.mkdir()
    writer = sitk.ImageFileWriter()
    writer.KeepOriginalImageUIDOn()
    for number, plane in enumerate(voxels((5, 1, 17, 19))):
        image = sitk.GetImageFromArray(plane)
        tags = {"0008|0060": "CT", "0020|000d": "1.2.3", "0020|000e": "1.2.3.4", "0020|0013": str(number)}
        for tag, value in (tags | {"0020|0032": f"3\\4\\{2.5 * number}", "0020|0037": "1\\0\\0\\0\\1\\0"}).items():
            image.SetMetaData(tag, value)
        writer.SetFileName(str(folder / f"{number}.dcm"))
        writer.Execute(image)
    return folder


FILES = {
    "a.nii.gz": (write, {"reader": "ITKReader"}),
    "a.mha": (by_itk, {}),
    "compressed.mha": (lambda path: by_itk(path, dtype="uint16", compressed=True), {}),
    "vectors.mha": (lambda path: by_itk(path, (6, 17, 19, 3), "float32"), {}),
    "reversed.mha": (by_itk, {"reader": "ITKReader", "reverse_indexing": True}),
    "a.nrrd": (by_itk, {}),
    "wide.nrrd": (lambda path: by_itk(path, dtype="float64", compressed=True), {}),
    "by ITK.nrrd": (by_itk, {"reader": "ITKReader"}),
    "series": (series, {}),
    "series by pydicom": (series, {"reader": "PydicomReader"}),
    "a.jpg": (by_pillow, {}),
    "grey.png": (lambda path: by_pillow(path, (17, 19)), {}),
    "deep.png": (lambda path: by_pillow(path, (17, 19), "uint16"), {}),
    "one bit.png": (lambda path: by_pillow(path, (17, 19), "bool"), {}),
    "converted.png": (by_pillow, {"reader": "PILReader", "converter": lambda image: image.convert("L")}),
    "a.npy": (by_numpy, {"channel_dim": 0}),
    "last.npy": (lambda path: by_numpy(path, (19, 17, 3), ">i2", "F"), {"channel_dim": -1}),
    "flat.npy": (lambda path: by_numpy(path, (19, 17)), {}),
    "a.npz": (by_numpy, {"channel_dim": 0}),
}


@pytest.fixture(autouse=True)
def map_small_files(monkeypatch):
    monkeypatch.setattr(loading, "_WORTH_MAPPING", 0)


@pytest.mark.parametrize("name", FILES)
def test_every_format(name, tmp_path, any_size):
    make, options = FILES[name]
    path = make(tmp_path / name)
    check(lambda: [mt.LoadImaged("a", image_only=False, **options), mt.EnsureChannelFirstd("a")], {"a": path})
    check(lambda: [mt.LoadImaged("a", image_only=False, ensure_channel_first=True, **options)], {"a": path})
    check(lambda: [mt.LoadImaged("a", dtype=np.uint8, **options)], {"a": [path, path]})
    check(lambda: [mt.LoadImage(ensure_channel_first=True, **options), mt.Flip(0), mt.CenterSpatialCrop(4)], path)
    if name not in ("last.npy", "reversed.mha"):  # MONAI cannot keep big-endian voxels, and frees these too early
        check(lambda: [mt.LoadImage(dtype=None, **options)], path)


@pytest.mark.parametrize("dtype", ["uint8", "int16", "float32", "float64"])
def test_colours_that_lie_together(dtype, tmp_path, any_size):
    path = by_numpy(tmp_path / "a.npy", (37, 50, 3), dtype)
    load = mt.LoadImage(ensure_channel_first=True, channel_dim=-1)
    check(lambda: [load, mt.ScaleIntensityRange(0, 128, 0, 1)], path)
    check(lambda: [load, mt.Resize((20, 30), mode="nearest")], path)


def test_a_batch_of_several_formats_is_fused(tmp_path):
    samples = [{"a": by_itk(tmp_path / name)} for name in ("a.mha", "a.nrrd", "a.nii.gz")]
    steps = [mt.LoadImaged("a", ensure_channel_first=True), mt.Orientationd("a", "RAS"), mt.CenterSpatialCropd("a", 5)]
    got = BatchCompose([*steps, mt.ToTensord("a", track_meta=False)], strict=True)(samples)
    assert torch.equal(got["a"], torch.stack([plain(mt.Compose(steps)(sample)["a"]) for sample in samples]))


def test_what_is_no_image_of_real_numbers_is_left_as_monai_makes_it(tmp_path, any_size):
    kinds = {"a": ((4, 5), "complex64"), "b": ((), "float32"), "c": ((0, 3), "int16"), "d": ((1, 4, 5), "int16")}
    sample = {key: by_numpy(tmp_path / f"{key}.npy", *kind) for key, kind in kinds.items()}
    steps = [mt.LoadImaged(list(sample), dtype=None)]
    check(lambda: steps, sample)
    check(lambda: [mt.LoadImaged("a", dtype=None)], sample)
    assert_same(BatchCompose(steps)([sample] * 2), stock_batch(mt.Compose(steps), [sample] * 2))


def test_the_array_form_returns_its_metadata_too(tmp_path, any_size):
    image, meta = Compose(mt.LoadImage(image_only=False))(path := by_itk(tmp_path / "a.mha"))
    assert meta is image.meta
    assert_same(image, mt.LoadImage()(path))


def test_a_named_reader_gives_way_to_the_others(tmp_path, any_size):
    plain_file = write(tmp_path / "a.nii").rename(tmp_path / "not compressed.nii.gz")
    sample = {"a": plain_file, "b": by_pillow(tmp_path / "b.png"), "c": write(tmp_path / "c.nii.gz")}
    check(lambda: [mt.LoadImaged(list(sample), reader="NibabelReader")], sample)


def test_no_other_reader_gets_to_overlook_a_wrong_checksum(tmp_path):
    path = write(tmp_path / "a.nii.gz", (90, 80, 40))
    path.write_bytes(path.read_bytes()[:-8] + bytes(4) + path.read_bytes()[-4:])
    with pytest.raises(RuntimeError, match="is damaged"):
        Compose(mt.LoadImage(reader="NibabelReader"))(path)


class Doubling(NumpyReader):
    def get_data(self, img):
        return super().get_data(img * 2)


def test_the_users_own_reader_runs_as_it_is(tmp_path, any_size):
    steps, sample = [mt.LoadImaged("a", Doubling), mt.Flipd("a", 0)], {"a": by_numpy(tmp_path / "a.npy")}
    check(lambda: steps, sample)
    assert "a reader that is not MONAI's" in str(BatchCompose(steps).explain([sample]))


@pytest.mark.parametrize("name", ["a.mha", "a.nrrd", "a.jpg", "a.npy", "a.npz"])
def test_a_file_that_is_cut_short_is_named(name, tmp_path):
    path = FILES[name][0](tmp_path / name)
    path.write_bytes(path.read_bytes()[:-90])
    with pytest.raises(RuntimeError, match=re.escape(str(path))):
        Compose([mt.LoadImaged("a")])({"a": path})


def test_the_voxels_outlive_the_image_that_itk_made(tmp_path):
    path = by_itk(tmp_path / "a.mha", (40, 100, 100), "float32")
    image = loading.Loader(mt.LoadImage("ITKReader", reverse_indexing=True))(path).finish()
    gc.collect()
    assert np.array_equal(image, voxels((40, 100, 100), "float32"))


@pytest.mark.parametrize("huge", [1, mapped.HUGE])
@pytest.mark.parametrize("name", ["a.npy", "a.nii"])
@pytest.mark.parametrize(
    "after", [[mt.CenterSpatialCropd("a", -1)], [mt.CenterSpatialCropd("a", 4)]], ids=["whole", "cropped"]
)
def test_a_result_outlives_its_mapped_file(name, after, huge, tmp_path, any_size, monkeypatch):
    monkeypatch.setattr(mapped, "HUGE", huge)
    path = by_numpy(tmp_path / name) if name == "a.npy" else write(tmp_path / name, (1, 50, 1), "float32")
    steps = [mt.LoadImaged("a"), *after]
    held = [Compose(steps)({"a": path})["a"], BatchCompose(steps)([{"a": path}])["a"]]
    before = [plain(image).clone() for image in held]
    with path.open("r+b") as opened:
        opened.write(bytes(path.stat().st_size))
    assert all(map(torch.equal, map(plain, held), before))


@pytest.mark.skipif(not Path("/proc/self/io").exists(), reason="counts reads as Linux does")
def test_a_crop_reads_only_its_window_of_an_array(tmp_path, uploads):
    def bytes_read():
        return int(Path("/proc/self/io").read_text().split()[1])

    steps = [mt.LoadImaged("a"), CopyToDeviced("a", "meta"), mt.CenterSpatialCropd("a", 4)]
    chain, samples = BatchCompose(steps, strict=True), [{"a": by_numpy(tmp_path / "a.npy", (1, 100, 100, 100))}]
    chain(samples)
    before = bytes_read()
    chain(samples)
    assert bytes_read() - before < 180_000 + 2 * io.DEFAULT_BUFFER_SIZE  # a header is read through a buffer
    assert uploads == [(1, 4, 4, 4)] * 2
