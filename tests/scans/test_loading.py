"""NIfTI files of every kind, against MONAI's loader."""

import gzip
import io
import re
from pathlib import Path

import monai.transforms as mt
import nibabel
import numpy as np
import pytest
import torch
from monai.data import set_track_meta

from monai_gpu import BatchCompose, Compose, CopyToDeviced
from tests.parity.harness import assert_same, plain, stock_batch

pytestmark = pytest.mark.filterwarnings("ignore::FutureWarning")
AFFINE = np.diag([-0.8, 1.1, 2.5, 1.0]) + np.eye(4, k=3) * 30
OBLIQUE = nibabel.affines.from_matvec(nibabel.eulerangles.euler2mat(0.3, 0.1, -0.2)) @ AFFINE


def write(path, shape=(19, 17, 6), dtype="int16", affine=AFFINE, kind=nibabel.Nifti1Image, scale=None, edit=None):
    voxels = np.random.default_rng(len(path.name)).uniform(-100 * (np.dtype(dtype).kind != "u"), 120, shape)
    header = kind.header_class(endianness=">" if str(dtype).startswith(">") else "<")
    image = kind(voxels.astype(dtype), affine, header, dtype=np.dtype(dtype))
    image.header.set_slope_inter(*scale or (None, None))
    if edit:
        edit(image)
    nibabel.save(image, path)
    return path


def only_qform(image):
    image.set_qform(OBLIQUE, 1)
    image.set_sform(None, 0)


def extended(image):
    image.header.extensions.append(nibabel.nifti1.Nifti1Extension("comment", b"made for a test" * 9))


KINDS = {
    **{name: {"dtype": name} for name in ("uint8", "int8", "uint16", "int32", "uint32", "int64", "float32", "float64")},
    "scaled": {"scale": (0.37, -11.3)},
    "shifted": {"scale": (1, -1024), "dtype": "uint16"},
    "scaled floats": {"scale": (1.7, 0), "dtype": "float32"},
    "big-endian": {"dtype": ">i2"},
    "big-endian and scaled": {"dtype": ">f4", "scale": (2.1, 3)},
    "NIfTI-2": {"kind": nibabel.Nifti2Image, "scale": (0.1, 0.3)},
    "4D": {"shape": (19, 17, 6, 3)},
    "4D with one volume": {"shape": (19, 17, 6, 1)},
    "5D": {"shape": (9, 7, 6, 1, 3)},
    "oblique": {"affine": OBLIQUE},
    "qform only": {"edit": only_qform},
    "no form at all": {"affine": None},
    "extensions": {"edit": extended},
    "one slice": {"shape": (19, 17, 1)},
    "2D": {"shape": (19, 17)},
}


def same_voxels(got, want, name, _):
    assert torch.equal(plain(got), plain(want)), name
    assert getattr(got, "spatial_ndim", None) == getattr(want, "spatial_ndim", None)
    assert got.is_contiguous() or not want.is_contiguous()


def check(make, sample):
    want = mt.Compose(make())(sample)
    assert_same(got := Compose(make())(sample), want, values=same_voxels)
    return got


@pytest.mark.parametrize("suffix", [".nii", ".nii.gz"])
@pytest.mark.parametrize("options", KINDS.values(), ids=list(KINDS))
def test_every_kind_of_file(options, suffix, tmp_path, any_size):
    sample = {"image": write(tmp_path / f"scan{suffix}", **options)}
    check(lambda: [mt.LoadImaged("image")], sample)
    check(lambda: [mt.LoadImaged("image"), mt.EnsureChannelFirstd("image")], sample)
    if not options.get("dtype", "").startswith(">"):  # MONAI cannot keep those
        check(lambda: [mt.LoadImage(dtype=None, ensure_channel_first=True)], sample["image"])


ARGUMENTS = [
    {"dtype": np.uint8},
    {"dtype": torch.float64},
    {"dtype": np.float16},
    {"image_only": False, "meta_key_postfix": "header"},
    {"simple_keys": True},
    {"prune_meta_pattern": "^q", "ensure_channel_first": True},
    {"reader": "NibabelReader", "as_closest_canonical": True},
    {"reader": "NibabelReader", "squeeze_non_spatial_dims": True, "ensure_channel_first": True},
    {"reader": "NibabelReader", "channel_dim": 2, "ensure_channel_first": True},
]


@pytest.mark.parametrize("arguments", ARGUMENTS, ids=lambda given: "-".join(map(str, given.items())))
def test_arguments_and_lists_of_files(arguments, tmp_path, any_size):
    files = [write(tmp_path / name, dtype=dtype) for name, dtype in (("a.nii", "int16"), ("bb.nii.gz", "float32"))]
    sample = {
        "one": str(write(tmp_path / "c.nii.gz", (19, 17, 6, 1), scale=(0.5, 3))),
        "two": files,
        "scaled apart": [files[0], write(tmp_path / "d.nii", scale=(2, 0))],
        "4D": [write(tmp_path / name, (19, 17, 6, 2)) for name in ("e.nii.gz", "ff.nii.gz")],
    }
    check(lambda: [mt.LoadImaged(list(sample), **arguments)], sample)


def test_the_metadata_beside_an_image_follows_it(tmp_path, any_size):
    steps = [mt.LoadImaged("a", image_only=False), mt.EnsureChannelFirstd("a", channel_dim="no_channel")]
    steps += [mt.Spacingd("a", 2, mode="nearest")]
    check(lambda: steps, {"a": write(tmp_path / "a.nii.gz")})


def test_without_metadata(tmp_path, any_size):
    set_track_meta(False)
    try:
        got = check(lambda: [mt.LoadImage(), mt.EnsureChannelFirst(channel_dim=-1)], write(tmp_path / "a.nii.gz"))
    finally:
        set_track_meta(True)
    assert type(got) is torch.Tensor


def test_gzip_members_and_padding(tmp_path, any_size):
    whole, path = write(tmp_path / "a.nii").read_bytes(), tmp_path / "a.nii.gz"
    for after in b"", bytes(50), b"no gzip":
        members = [gzip.compress(whole[start : start + 500]) for start in range(0, len(whole), 500)]
        path.write_bytes(bytes(12 * bool(after)).join(members) + after)
        assert torch.equal(Compose(mt.LoadImage())(path), mt.LoadImage()(tmp_path / "a.nii"))


def absurd_size(image):
    return gzip.compress(image[:42] + np.int16([30_000] * 3).tobytes() + image[48:])


DAMAGE = {
    "cut short.nii.gz": lambda image: gzip.compress(image)[:-900],
    "cut before it was compressed.nii.gz": lambda image: gzip.compress(image[:-9]),
    "a wrong checksum.nii.gz": lambda image: gzip.compress(image, 0).replace(image[-20:], bytes(20)),
    "a wrong length.nii.gz": lambda image: gzip.compress(image)[:-4] + bytes(4),
    "a lost member.nii.gz": lambda image: gzip.compress(image[:9000]) + b"no gzip, but more than a header",
    "a hole.nii.gz": lambda image: (packed := gzip.compress(image))[:9000] + b"\xff" * 99 + packed[9099:],
    "an absurd size.nii.gz": absurd_size,
    "not compressed.nii.gz": lambda image: image,
    "empty.nii.gz": lambda _: b"",
    "cut short.nii": lambda image: image[:-9],
    "an unknown dtype.nii": lambda image: image[:70] + b"\x07\x07" + image[72:],
}


@pytest.mark.parametrize("name", DAMAGE)
def test_a_damaged_file_is_named(name, tmp_path, any_size):
    (path := tmp_path / name).write_bytes(DAMAGE[name](write(tmp_path / "a.nii", (40, 40, 20)).read_bytes()))
    with pytest.raises(RuntimeError, match=re.escape(str(path))):
        Compose([mt.LoadImaged("image"), mt.EnsureChannelFirstd("image")])({"image": path})


def test_a_gzip_member_may_start_anywhere(tmp_path):
    """The second header has a name, and lies across the end of a block that is read."""
    whole, path = write(tmp_path / "a.nii", (48, 44, 40)).read_bytes(), tmp_path / "a.nii.gz"
    for cut in (*range(2**15 - 40, 2**15, 9), *range(2**16 - 40, 2**16, 9)):
        path.write_bytes(gzip.compress(whole[:cut], 0))
        with gzip.open(path, "ab") as second:
            second.write(whole[cut:])
        assert torch.equal(Compose(mt.LoadImage())(path), mt.LoadImage()(tmp_path / "a.nii"))


def test_a_batch_of_different_files(tmp_path):
    kinds = {"shape": (20, 9, 8)}, KINDS["scaled"], KINDS["big-endian"], KINDS["float64"], KINDS["oblique"]
    samples = [{"a": write(tmp_path / f"{place}.nii", **kind)} for place, kind in enumerate(kinds)]
    steps = [
        mt.LoadImaged("a"),
        mt.EnsureChannelFirstd("a"),
        mt.Orientationd("a", "RAS"),
        mt.CenterSpatialCropd("a", 5),
    ]
    assert_same(BatchCompose(steps, strict=True)(samples), stock_batch(mt.Compose(steps), samples))


@pytest.mark.skipif(not Path("/proc/self/io").exists(), reason="counts reads as Linux does")
def test_an_uncompressed_file_is_mapped_and_only_its_window_is_used(tmp_path, uploads):
    def bytes_read():
        return int(Path("/proc/self/io").read_text().split()[1])

    steps = [mt.LoadImaged("a"), mt.EnsureChannelFirstd("a"), CopyToDeviced("a", "meta"), mt.CenterSpatialCropd("a", 4)]
    chain, samples = BatchCompose(steps, strict=True), [{"a": write(tmp_path / "a.nii", (100, 100, 100), scale=(2, 1))}]
    chain(samples)
    before = bytes_read()
    chain(samples)
    assert bytes_read() - before < 180_000 + 2 * io.DEFAULT_BUFFER_SIZE  # a header is read through a buffer
    assert uploads == [(1, 4, 4, 4)] * 2
