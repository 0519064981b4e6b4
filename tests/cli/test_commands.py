import json
import re
import subprocess
import sys

import numpy as np
import pytest
from monai.utils import set_determinism
from PIL import Image

from monai_gpu import check
from monai_gpu.cli.folders import pair_files
from monai_gpu.cli.inputs import fit_recipe
from monai_gpu.cli.main import main
from monai_gpu.cli.picture import TILE, label_colour

KEYS = ["seg", "img"]
LOAD = {"_target_": "LoadImaged", "keys": KEYS, "ensure_channel_first": True}
FLIP = {"_target_": "RandFlipd", "keys": KEYS, "prob": 1.0, "spatial_axis": 0}


@pytest.fixture(autouse=True)
def _isolate(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def scans(tmp_path, write_scan):
    for name, values in (("Zoé 1", [7, 300]), ("b", [7])):
        write_scan(tmp_path / "my images" / f"{name}_0000.NII.GZ")
        write_scan(tmp_path / "my labels" / f"{name}.nii", values=values)
    return ["--images", "my images", "--labels", "my labels"]


@pytest.fixture
def config(tmp_path):
    def write(*steps):
        (tmp_path / "train.json").write_text(json.dumps({"transforms": steps}))
        return "train.json"

    return write


def columns_with(value, file="preview.png"):
    """For each column of the picture, the first and last pixel across that have this label's colour."""
    with Image.open(file) as picture:
        across = (np.array(picture) == label_colour(value)).all(axis=-1)[: 56 + TILE * 9 // 10].any(axis=0)
    tiles = across[8:].reshape(-1, TILE + 8)
    return [tuple(np.flatnonzero(tile)[[0, -1]].tolist()) for tile in tiles]


def test_check_passes_on_a_config_and_folders(scans, config, capsys):
    assert main(["check", config(LOAD, FLIP), *scans, "--batches", "1", "--seconds", "0"]) == 0
    out = capsys.readouterr().out
    for text in ("a config is code", "img: identical", "seg: identical", "x stock MONAI", "PASSED"):
        assert text in out


def test_check_exits_with_1_on_a_difference(scans, config, capsys):
    unseeded = {"_target_": "Lambdad", "keys": "img", "func": "$lambda x: x + 1e3 * np.random.default_rng().random()"}
    assert main(["check", config(LOAD, FLIP, unseeded), *scans, "--batches", "1"]) == 1
    assert "step 2, Lambdad" in capsys.readouterr().out


@pytest.mark.parametrize("head", [[LOAD], [], [LOAD, {"_target_": "EnsureTyped", "keys": KEYS, "track_meta": False}]])
def test_preview_shows_the_original_and_flipped_draws(scans, config, head):
    assert main(["preview", config(*head, FLIP), *scans, "--draws", "2", "--case", "ZOÉ 1"]) == 0
    # Label 300 fills voxels 7 to 9 of 20, and the planes are 18, 20 and 20 mm high.
    assert columns_with(300) == [(90, 127), (128, 165), (128, 165)]
    with Image.open("preview.png") as picture:
        assert picture.height == 92 + round(TILE * 18 / 20) + 2 * TILE


def test_preview_takes_draws_of_different_sizes(scans, config):
    crop = {"_target_": "RandSpatialCropd", "keys": KEYS, "roi_size": 9, "random_size": True, "random_center": False}
    assert main(["preview", config(LOAD, crop), *scans, "--out", "new/a.png"]) == 0
    assert len(columns_with(7, "new/a.png")) == 5


def test_sparse_label_values_become_consecutive_classes(scans, tmp_path):
    cases = pair_files(tmp_path / "my images", tmp_path / "my labels")
    recipe = fit_recipe(cases, make_labels=True)
    assert (recipe.label_values, recipe.patch) == ((0, 7, 300), (20, 16, 8))
    label = recipe.chain(cases[0].item(["image", "label"]), end=4)["label"]
    assert label[0, :, 5, 5].tolist() == [0] * 4 + [1] * 3 + [2] * 3 + [0] * 10


def test_the_demos_chain_gives_monais_patches(scans, tmp_path):
    cases = pair_files(tmp_path / "my images")
    recipe, items = fit_recipe(cases, make_labels=True), [case.item(["image"]) for case in cases]
    assert recipe.chain(items[0])["image"].shape == (1, *recipe.patch)
    report = check(recipe.chain, items, batches=1)
    assert report, report


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("check --images nowhere", "nowhere: no such folder"),
        ("demo --labels images", "--labels needs --images"),
        ("demo --images images --labels images/../labels --out images/a.nii", "cannot be written .* another --out"),
        ("preview --images images --out images/a.nii/b/c.png", "cannot be written .* another --out"),
        ("demo --images labels --labels images", "a.nii: is no map of .* swapped"),
        ("preview --images images --out images/a.nii", "name a .png file"),
        ("preview --images images --case b", "no such case; the first are a"),
        ("preview train.json --images images", "reads 'seg' too; give the labels with --labels"),
        ("check absent.json", "absent.json: No such file"),
        ("check images", "give scans with --images"),
        ("check --id chain", "need a CONFIG"),
        ("check train.json --set transforms::1::spatial_axis=5", "brain0.nii: step 1, RandFlipd, fails on it"),
        ("preview train.json --set transforms::1::spatial_axis=5", "brain0.nii: the random steps fail.*RandFlipd"),
    ],
)
def test_bad_input_gets_one_line(tmp_path, write_scan, config, capsys, arguments, message):
    write_scan(tmp_path / "images" / "a.nii")
    write_scan(tmp_path / "labels" / "a.nii", values=[1])
    config(LOAD, FLIP)
    assert main(arguments.split()) == 2
    assert re.fullmatch(f"error: .*{message}.*\n", capsys.readouterr().err)


def test_a_wrong_device_names_the_right_ones(capsys):
    with pytest.raises(SystemExit, match="2"):
        main(["check", "--device", "gpu"])
    assert '"cuda"' in capsys.readouterr().err


def run_demo(*arguments):
    command = [sys.executable, "-m", "monai_gpu", "demo", *arguments]
    result = subprocess.run(command, capture_output=True, encoding="utf-8", check=False)
    assert result.returncode == 0, result.stderr
    assert "Warning" not in result.stderr
    return result.stdout


@pytest.mark.slow
def test_the_demo_learns_its_synthetic_labels():
    out = run_demo("--steps", "30")
    first, last = map(float, re.search(r"Loss: (\S+) at the first step, (\S+) at the last", out).groups())
    assert last < first / 2
    assert "synthetic labels" in out
    assert "from monai_gpu.DataLoader" in out
    assert len(columns_with(1, "monai_gpu_demo/batch.png")) == 4


@pytest.fixture
def demo(capsys):
    """In this process, which saves importing MONAI."""

    def run(*arguments):
        assert main(["demo", *arguments]) == 0
        return capsys.readouterr().out

    yield run
    set_determinism(None)


@pytest.mark.slow
def test_the_demo_on_folders_with_workers(scans, demo):
    assert "3 classes in your labels" in demo(*scans, "--steps", "2", "--workers", "2")


@pytest.mark.slow
@pytest.mark.filterwarnings("error::UserWarning", "error::RuntimeWarning", "error::FutureWarning")
@pytest.mark.parametrize("shape", [(20, 18), (20, 18, 1), (20, 18, 9, 2)])
def test_the_demo_on_unlabelled_scans_of_any_form(tmp_path, write_scan, shape, demo):
    write_scan(tmp_path / "images" / "a.nii", shape)
    assert "synthetic labels" in demo("--images", "images", "--steps", "2")


def test_unpaired_and_broken_files_are_named_in_one_go(tmp_path, write_scan, scans, capsys):
    write_scan(tmp_path / "my images" / "alone.nii")
    for path in (tmp_path / "my images" / "b_0000.NII.GZ", tmp_path / "my labels" / "b.nii"):
        path.write_bytes(path.read_bytes()[:-50])
    assert main(["preview", *scans]) == 2
    lines = capsys.readouterr().err.splitlines()
    assert [re.search(r"[\w.]+(?=: (no label|is truncated))", line)[0] for line in lines] == [
        "alone.nii",
        "b_0000.NII.GZ",
        "b.nii",
    ]


def test_a_choice_of_steps_that_loads_nothing_still_loads_every_scan(scans, tmp_path):
    (tmp_path / "a.json").write_text(json.dumps({"either": {"_target_": "OneOf", "transforms": [FLIP, FLIP]}}))
    assert main(["check", "a.json", "--id", "either", *scans, "--batches", "1", "--seconds", "0"]) == 0
