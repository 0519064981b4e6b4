"""`check` and the manual's recipe, on a bundle that is laid out as the model zoo's are."""

import json
import re
import shlex
from pathlib import Path

import monai.data as md
import numpy as np
import pytest
import torch
from monai.bundle import ConfigWorkflow
from monai.utils import set_determinism
from PIL import Image

import monai_gpu
from monai_gpu.checks import advice
from monai_gpu.cli.main import main

ROOT = Path(__file__).parents[2]
KEYS = ["t1", "t2", "mask"]


def component(name, **arguments):
    return {"_target_": name, **arguments}


def section(name, chain, **loader):
    data = f"$monai.data.load_decathlon_datalist(@datalist, False, '{name}', @dataset_dir)"
    return {
        "preprocessing": component("Compose", transforms=chain),
        "dataset": component("CacheDataset", data=data, transform="@##preprocessing", progress=False),
        "dataloader": component("DataLoader", dataset="@##dataset", **loader),
    }


CONFIG = {
    "bundle_root": ".",
    "dataset_dir": "$@bundle_root + '/../data'",
    "datalist": "$@bundle_root + '/configs/datalist.json'",
    "device": "$torch.device('cpu')",
    "train": {
        "deterministic_transforms": [
            component("LoadImaged", keys=KEYS, ensure_channel_first=True),
            component("ScaleIntensityd", keys=KEYS[:2]),
        ],
        "random_transforms": [
            component("RandSpatialCropd", keys=KEYS, roi_size=8),
            component("RandShiftIntensityd", keys="t1", offsets=1, prob=1),
        ],
        **section(
            "training", "$@train#deterministic_transforms + @train#random_transforms", batch_size=3, shuffle=True
        ),
    },
    "validate": section("validation", "%train#deterministic_transforms", batch_size=1),
    "run": "$[list(@train#dataloader), list(@validate#dataloader)]",
}


@pytest.fixture(autouse=True)
def bundle(tmp_path, monkeypatch):
    """Its items have three keys and a class, in PNG and NumPy files."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(advice, "time_loader", lambda *args, **kwargs: (1.0, {}))
    rng, items = np.random.default_rng(0), []
    Path("data").mkdir()
    for case in range(30):
        items.append({"t1": f"{case}.png", "t2": f"{case}.npy", "mask": f"@{case}.png", "label": case % 2})
        np.save(f"data/{case}.npy", rng.random((12, 12), np.float32))
        for key, top in (("t1", 255), ("mask", 2)):
            Image.fromarray(rng.integers(top, size=(12, 12), dtype=np.uint8)).save(f"data/{items[-1][key]}")
    configs = Path("my_bundle/configs")
    configs.mkdir(parents=True)
    (configs / "train.json").write_text(json.dumps(CONFIG))
    (configs / "metadata.json").write_text("{}")
    (configs / "datalist.json").write_text(json.dumps({"training": items[:27], "validation": items[27:]}))
    Path("data/datalist.json").write_text(json.dumps(items[:6]))


def check(capsys, arguments):
    status = main(["check", *shlex.split(arguments), "--seconds", "0"])
    return status, "".join(capsys.readouterr())


@pytest.mark.parametrize(
    ("arguments", "text"),
    [
        ("my_bundle", "4 of 9 batches of a CacheDataset; batch_size=3, num_workers=0"),
        ("my_bundle/configs/train.json --batch-size 9 --workers 1", "3 of 3 batches .* batch_size=9, num_workers=1"),
        ("my_bundle --id validate#dataloader --explain", r"(?s)3 of 3 batches.*LoadImaged\(t1, t2, mask\)  \[cached\]"),
        ("my_bundle --id train::dataset", "4 of 14 batches"),
        ("my_bundle --datalist data/datalist.json --set datalist=absent", "2 of 2 batches of a CacheDataset"),
        ("my_bundle --datalist data/datalist.json --id train::preprocessing", "3 of 3 batches of a Dataset"),
        ("my_bundle --datalist my_bundle/configs/datalist.json --section validation --data-dir data", "1 of 1"),
    ],
)
def test_checks_a_bundle_on_its_data(capsys, arguments, text):
    status, out = check(capsys, arguments)
    assert status == 0, out
    assert re.search(text, out)
    assert "mask: identical" in out


def test_fills_no_cache_and_makes_no_folder(capsys, monkeypatch):
    loaded, load = set(), md.CacheDataset._load_cache_item
    monkeypatch.setattr(md.CacheDataset, "_load_cache_item", lambda self, at: loaded.add(at) or load(self, at))
    assert check(capsys, "my_bundle --batches 1")[0] == 0
    assert 3 <= len(loaded) <= 6  # one batch to check, and the first for the plan
    before = set(Path().rglob("*"))
    for name in ("PersistentDataset", "LMDBDataset"):
        dataset = CONFIG["train"]["dataset"] | {"_target_": name, "cache_dir": "cache"}
        dataset.pop("progress")
        assert check(capsys, f"my_bundle --set {shlex.quote('train#dataset=' + json.dumps(dataset))}")[0] == 0
    assert set(Path().rglob("*")) == before


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("data", "holds no configs/train.json"),
        (
            "my_bundle --set datalist=absent.json",
            "cannot build 'train::dataloader': .*, check --set datalist=absent.json",
        ),
        ("my_bundle --set train#random_transforms#1#prob=.5", "RandShiftIntensityd .* `prob`; write 0.5, .*number.$"),
        ("my_bundle/configs/train.json --set dataset_dir=elsewhere", r"\d.png: step 0, LoadImaged, fails"),
        ("my_bundle --set train#dataset#data=[] --id train#dataset", "has no items"),
        ("my_bundle --set train#dataset#data=[]", "'train::dataloader' has no items; check --set train#dataset"),
        ("my_bundle --id absent", "its loaders: train::dataloader, validate::dataloader"),
        ("my_bundle --datalist absent.json", "absent.json: No such file"),
        ("my_bundle --datalist data/0.png", "is not valid JSON"),
        ("my_bundle --datalist my_bundle/configs/datalist.json --section test", "its lists: training, validation"),
        ("my_bundle --datalist my_bundle/configs/train.json --section train", "must be a list like"),
        ("my_bundle --datalist data/datalist.json --data-dir absent", "absent: no such folder"),
        ("my_bundle --data-dir data", "needs --datalist"),
        ("--datalist data/datalist.json", "needs a CONFIG"),
    ],
)
def test_bad_input_gets_one_line_and_status_2(capsys, arguments, message):
    assert main(["check", *arguments.split()]) == 2
    assert re.fullmatch(f"error: .*{message}.*\n", capsys.readouterr().err)


def test_a_config_whose_data_is_absent_has_its_chain_tried_on_the_example_scan(capsys):
    steps = component("Compose", transforms=[component("RandFlipd", keys="image")])
    Path("a.json").write_text(json.dumps({"chain": steps, "dataset": component("Dataset", data=[]), "device": 0}))
    status, out = check(capsys, "a.json --set device=cpu")
    assert status == 0
    assert "your own data is NOT checked" in out


def test_the_example_bundle_passes(capsys):
    assert check(capsys, shlex.quote(str(ROOT / "examples" / "bundle")))[0] == 0


COMMANDS = re.findall(r"(?m)^monai-gpu check (my_bundle.*?)(?: +#.*)?$", (ROOT / "docs/commands.md").read_text("utf-8"))


def test_the_manuals_commands_run(capsys):
    assert len(COMMANDS) > 2
    for command in COMMANDS:
        status, out = check(capsys, command)
        assert status == 0, out


@pytest.mark.parametrize("shared", ["%train#deterministic_transforms", "@train#deterministic_transforms"])
def test_the_manuals_recipe_changes_neither_training_nor_validation(monkeypatch, request, shared):
    page = (ROOT / "docs/integrations.md").read_text("utf-8").partition("## Bundles")[2]
    monkeypatch.chdir("my_bundle")
    Path("configs/monai_gpu.yaml").write_text(re.search(r"(?s)```yaml\n(.*?)```", page)[1])
    files = json.loads(re.search(r"--config_file \"(.*?)\"", page)[1].replace("'", '"'))
    request.addfinalizer(lambda: set_determinism(None))

    def run(configs):
        more = {"validate#preprocessing#transforms": shared, "train#dataloader#num_workers": 1}
        workflow = ConfigWorkflow(configs, logging_file=False, workflow_type=None, **more)
        set_determinism(0)
        workflow.initialize()
        batches = workflow.run()
        return [
            type(workflow.parser.get_parsed_content(f"{name}#dataloader")) for name in ("train", "validate")
        ], batches

    (_, (want,)), (kinds, (got,)) = run(files[:1]), run(files)
    assert kinds == [monai_gpu.DataLoader, md.DataLoader]
    assert list(map(len, got)) == [9, 3]
    for ours, stock in zip([*got[0], *got[1]], [*want[0], *want[1]], strict=True):
        for key in KEYS:
            torch.testing.assert_close(ours[key].as_tensor(), stock[key].as_tensor())
