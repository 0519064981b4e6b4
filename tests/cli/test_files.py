import gzip
import unicodedata

import nibabel
import numpy as np
import pytest
from monai.transforms import LoadImage
from PIL import Image

from monai_gpu.cli import folders
from monai_gpu.cli.folders import Case, pair_files, vet_cases
from monai_gpu.cli.main import main
from monai_gpu.utils.errors import InputError
from tests.cli.conftest import SHAPE
from tests.scans.test_readers import by_itk, by_numpy, by_pillow, series


def paired(folder, images, labels=None):
    """Pair empty files of these names, and return {label or first image: images}."""
    for name, files in (("images", images), ("labels", labels or [])):
        (folder / name).mkdir()
        for file in files:
            (folder / name / file).touch()
    cases = pair_files(folder / "images", None if labels is None else folder / "labels")
    if problems := [case.problem for case in cases if case.problem]:
        raise InputError(*problems)
    return {(case.label or case.images[0]).name: [path.name for path in case.images] for case in cases}


@pytest.mark.parametrize(
    "expected",
    [
        {"a.nii.gz": ["a.nii"], "b.nii": ["B.NII.GZ"]},
        {unicodedata.normalize("NFD", "Zoé 1.5T.nii"): [unicodedata.normalize("NFC", "Zoé 1.5T.nii")]},
        {"la_003.nii.gz": ["la_003_0000.nii.gz"], "la_0004.nii.gz": ["la_0004_0000.nii.gz"]},
        {"a_0000.nii": ["a_0000_0000.nii"], "a_0001.nii": ["a_0001_0000.nii"]},
        {"brats_1.nii": ["brats_1_0000.nii", "brats_1_0001.nii"]},
        {"case_0000.nii": ["case_0000.nii"], "case_0001.nii": ["case_0001.nii"]},
        {"label0001.nii": ["img0001.nii"], "label0002.nii": ["img0002.nii"]},
        {"label_0000.nii": ["img_0000.nii"], "label_0001.nii": ["img_0001.nii"]},
        {"segmentation-1.nii": ["volume-1.nii"], "segmentation-10.nii": ["volume-10.nii"]},
        {"a.png": ["a.JPG"], "b_mask.png": ["b.jpeg"]},
        {"a.seg.nrrd": ["a.mha"], "b.nrrd": ["b.mhd"]},
        {"ct_label.nii": ["ct.nii"], "mr_seg.nii": ["mr_0000.nii"]},
    ],
)
def test_pairs_by_name(tmp_path, expected):
    assert paired(tmp_path, [name for names in expected.values() for name in names], list(expected)) == expected


def test_ignores_what_is_no_scan(tmp_path):
    images = ["a.nii.gz", "._a.nii.gz", "._b.nii.gz", ".DS_Store", "dataset.json", "a.nii.gz.part", "a.png"]
    assert paired(tmp_path, images, ["a.nii.gz", "._a.nii.gz"]) == {"a.nii.gz": ["a.nii.gz"]}


@pytest.mark.parametrize(
    "groups",
    [
        [["a_0000.nii", "a_0001.nii"], ["b_0000.nii", "b_0001.nii"]],
        [["scan_0000.nii"], ["scan_0001.nii"], ["scan_0002.nii"]],
        [["a_0001.nii"], ["a_0002.nii"], ["b_0001.nii"], ["b_0002.nii"]],
    ],
)
def test_tells_channels_from_numbered_cases_without_labels(tmp_path, groups):
    assert list(paired(tmp_path, [name for group in groups for name in group]).values()) == groups


def test_one_folder_may_hold_both(tmp_path):
    for name in ("ct.nii", "ct_label.nii"):
        (tmp_path / name).touch()
    assert pair_files(tmp_path, tmp_path) == [Case("ct", (tmp_path / "ct.nii",), tmp_path / "ct_label.nii")]


@pytest.mark.parametrize(
    ("images", "labels", "message"),
    [
        (["a.nii", "b.nii"], ["a.nii"], r"b\.nii: no label"),
        (["a.nii"], ["a.nii", "c.nii"], r"c\.nii: no image"),
        (["a.nii", "a.nii.gz"], ["a.nii"], r"a\.nii\.gz: names the same case as a\.nii"),
        (["a_0000.nii", "a_0002.nii"], ["a.nii"], r"a_0002\.nii, which are not the channels"),
        (["a_0001.nii"], ["a.nii"], r"a_0001\.nii, which are not the channels"),
        (["a.txt"], ["a.nii"], "holds no NIfTI, MHA"),
    ],
)
def test_names_the_file_that_has_no_partner(tmp_path, images, labels, message):
    with pytest.raises(InputError, match=message) as caught:
        paired(tmp_path, images, labels)
    assert "\n" not in str(caught.value)


@pytest.mark.parametrize("name", ["a.NII.GZ", "a.Nii.Gz", "a.Nii", "a.nii.GZ", "Zoé v1.2.nii"])
def test_monai_can_load_any_spelling(tmp_path, write_scan, name):
    (case,) = vet_cases(pair_files(write_scan(tmp_path / "in" / name).parent), 1, tmp_path)
    assert np.array_equal(LoadImage()(case.images[0]), LoadImage()(write_scan(tmp_path / "same.nii")))


@pytest.mark.parametrize("name", ["b.nii", "b.nii.gz"])
@pytest.mark.parametrize("keep", [0, 0.02, 0.5, 0.99])
def test_a_truncated_file_is_named_even_if_unused(tmp_path, write_scan, name, keep):
    write_scan(tmp_path / "a.nii")
    path = write_scan(tmp_path / name)
    path.write_bytes(path.read_bytes()[: int(path.stat().st_size * keep)])
    with pytest.raises(InputError, match=f"{name}: is (truncated|damaged)") as caught:
        vet_cases(pair_files(tmp_path), 1, tmp_path)
    assert "\n" not in str(caught.value)


def test_rgb_records_are_refused(tmp_path):
    colours = np.zeros((4, 4, 4), [("R", "u1"), ("G", "u1"), ("B", "u1")])
    nibabel.save(nibabel.Nifti1Image(colours, np.eye(4)), tmp_path / "a.nii")
    with pytest.raises(InputError, match=r"a\.nii: holds RGB records"):
        vet_cases(pair_files(tmp_path), 1, tmp_path)


@pytest.mark.parametrize("command", ["check", "preview", "demo"])
@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"srow_x": [np.nan, 0, 0, 0]}, "its affine holds NaN"),
        ({"srow_z": [0, 0, 1, np.inf]}, "its affine holds NaN or infinity"),
        ({"srow_z": [0, 0, 0, 0]}, "its affine gives the voxels no extent"),
        ({"sform_code": 0, "qform_code": 1, "quatern_b": 5}, "is damaged"),
        ({"dim": [3, 20, 18, 0, 1, 1, 1, 1]}, "holds no voxels"),
        ({"dim": [3, 20, -18, 10, 1, 1, 1, 1]}, "holds no voxels"),
        ({"vox_offset": np.nan}, "is damaged"),
    ],
)
def test_a_senseless_header_is_bad_input(tmp_path, write_scan, capsys, monkeypatch, command, fields, message):
    monkeypatch.chdir(tmp_path)
    path = write_scan(tmp_path / "a.nii")
    raw = path.read_bytes()
    header = nibabel.Nifti1Header(raw[:348])
    for name, value in fields.items():
        header[name] = value
    path.write_bytes(header.binaryblock + raw[348:])
    assert main([command, "--images", str(path)]) == 2
    assert f"error: {path}: {message}" in capsys.readouterr().err


def test_a_wrong_checksum_is_found(tmp_path, write_scan):
    packed = bytearray(gzip.compress(write_scan(tmp_path / "a.nii", (40, 40, 40)).read_bytes(), compresslevel=0))
    packed[-100] ^= 1  # one voxel, stored as it is
    (tmp_path / "b.nii.gz").write_bytes(packed)
    with pytest.raises(InputError, match=r"b\.nii\.gz: is damaged"):
        vet_cases(pair_files(tmp_path), 2, tmp_path)


def test_a_file_packed_in_blocks_is_whole(tmp_path, write_scan):
    raw = write_scan(tmp_path / "a.nii").read_bytes()
    (tmp_path / "b.nii.gz").write_bytes(gzip.compress(raw[:1000]) + gzip.compress(raw[1000:]))
    assert [case.name for case in vet_cases(pair_files(tmp_path), 1, tmp_path)] == ["a"]


@pytest.mark.parametrize(
    ("label", "message"),
    [
        ({"shape": (*SHAPE[:2], 9)}, "its shape is"),
        ({"spacing": (-1.0, 1.0, 2.0)}, "its affine places voxels up to 38"),
    ],
)
def test_a_label_on_another_grid_is_named(tmp_path, write_scan, label, message):
    cases = pair_files(write_scan(tmp_path / "a.nii"), write_scan(tmp_path / "b.nii", values=[1], **label))
    with pytest.raises(InputError, match=rf"b\.nii: does not match a\.nii: {message}"):
        vet_cases(cases, 1, tmp_path)


def test_a_rounded_affine_is_the_same_grid(tmp_path, write_scan):
    cases = pair_files(write_scan(tmp_path / "a.nii"), write_scan(tmp_path / "b.nii", spacing=(1.0001, 1.0, 2.0)))
    assert vet_cases(cases, 1, tmp_path) == cases


FORMATS = {
    "a.mha": by_itk,
    "a.nrrd": by_itk,
    "a.png": lambda path: by_pillow(path, (17, 19)),
    "a.npy": lambda path: by_numpy(path, (19, 17, 6), "uint8"),
    "a": series,
}


@pytest.mark.parametrize("name", FORMATS)
def test_other_formats_are_previewed(tmp_path, capsys, name):
    for folder in "images", "labels":
        (tmp_path / folder).mkdir()
        FORMATS[name](tmp_path / folder / name)
    options = ["--images", tmp_path / "images", "--labels", tmp_path / "labels", "--out", tmp_path / "out.png"]
    assert main(["preview", "--device", "cpu", *map(str, options)]) == 0
    assert "Scans: 1 of 1" in capsys.readouterr().out
    with Image.open(tmp_path / "out.png") as picture:
        assert len(picture.getcolors(2**24)) > 50


@pytest.mark.slow
def test_colour_pictures_are_checked(tmp_path):
    for name in "a.jpg", "b.jpg":
        by_pillow(tmp_path / name, (40, 50, 3))
    assert main(["check", "--device", "cpu", "--seconds", "2", "--images", str(tmp_path)]) == 0


def test_one_series_pairs_with_one_label(tmp_path):
    folder, label = series(tmp_path / "ct 1.5"), by_itk(tmp_path / "liver.nrrd", (5, 17, 19))
    (folder / "0.dcm").rename(folder / "IM0")
    cases = pair_files(folder, label)
    assert cases == [Case("ct 1.5", (folder,), label)]
    with pytest.raises(InputError, match=r"liver\.nrrd: does not match ct 1\.5: its affine"):
        vet_cases(cases, 1, tmp_path)


@pytest.mark.parametrize("name", ["a.mha", "a.nrrd", "a.png", "a.npy"])
def test_a_damaged_file_of_another_format_is_named(tmp_path, name):
    path = FORMATS[name](tmp_path / name)
    path.write_bytes(path.read_bytes()[:-90])
    with pytest.raises(InputError, match=f"{name}: is damaged") as caught:
        vet_cases(pair_files(tmp_path), 1, tmp_path)
    assert "\n" not in str(caught.value)


def test_a_missing_library_is_named(tmp_path, monkeypatch):
    (tmp_path / "a.mha").touch()
    monkeypatch.setattr(folders, "find_spec", lambda _: None)
    with pytest.raises(InputError, match="pip install itk-io"):
        vet_cases(pair_files(tmp_path), 1, tmp_path)
