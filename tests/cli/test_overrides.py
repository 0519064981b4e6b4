"""`overrides`, on bundles that are laid out as the model zoo's are."""

import json
import re
import shlex
from pathlib import Path

import nibabel
import numpy as np
import pytest
import torch
import yaml
from monai.bundle import ConfigParser, ConfigWorkflow
from monai.utils import set_determinism

import monai_gpu
from monai_gpu.cli.main import main
from tests.cli.test_bundle import ROOT, component

KEYS, BOTH = ["image", "label"], ["pred", "label"]
SOFTMAX = component("Activationsd", keys="pred", softmax=True)
ONE_HOT = component("AsDiscreted", keys=BOTH, argmax=[True, False], to_onehot="@classes")
SAVE = component("SaveImaged", keys="pred", output_dir="@output_dir", print_log=False)


def chain(*steps):
    return component("Compose", transforms=list(steps))


def reading(keys):
    spacing = component("Spacingd", keys=keys, pixdim=[0.7, 1.3, 1.6], mode=["bilinear", "nearest"][: len(keys)])
    return [component("LoadImaged", keys=keys, ensure_channel_first=True), spacing]


def evaluating(**more):
    engine = {"device": "@device", "network": "@network", "val_data_loader": "@##dataloader", "inferer": "@##inferer"}
    return {
        "dataset": component("Dataset", data="@items", transform="@##preprocessing"),
        "dataloader": component("DataLoader", dataset="@##dataset", batch_size=1),
        "inferer": component("SlidingWindowInferer", roi_size=[8, 8, 8], sw_batch_size=4),
        "evaluator": component("SupervisedEvaluator", postprocessing="@##postprocessing", **engine, **more),
    }


COMMON = {
    "classes": "$1 + 2",
    "device": "$torch.device('cpu')",
    "items": [{key: f"{key}{case}.nii" for key in KEYS} for case in range(2)],
    "network": component("torch.nn.Conv3d", in_channels=1, out_channels="@classes", kernel_size=3, padding=1),
    "initialize": ["$monai.utils.set_determinism(0)"],
}
DICE = component("MeanDice", output_transform="$monai.handlers.from_engine(['pred', 'label'])")
TRAIN = COMMON | {
    "train": {
        "deterministic_transforms": reading(KEYS),
        "random_transforms": [component("RandSpatialCropd", keys=KEYS, roi_size=8)],
        "preprocessing": component("Compose", transforms="$@##deterministic_transforms + @##random_transforms"),
        "dataset": component("CacheDataset", data="@items", transform="@##preprocessing", progress=False),
        "dataloader": component("monai.data.ThreadDataLoader", dataset="@##dataset", batch_size=2, num_workers=1),
        "postprocessing": chain(SOFTMAX, ONE_HOT),
        "trainer": component(
            "SupervisedTrainer",
            device="@device",
            max_epochs=2,
            train_data_loader="@##dataloader",
            network="@network",
            optimizer=component("torch.optim.Adam", params="$@network.parameters()"),
            loss_function=component("DiceLoss", softmax=True, to_onehot_y=True),
            postprocessing="@##postprocessing",
        ),
    },
    "validate": {
        "preprocessing": component("Compose", transforms="%train#deterministic_transforms"),
        "postprocessing": "%train#postprocessing",
        **evaluating(key_val_metric={"dice": DICE}),
    },
    "run": ["$@train#trainer.run()", "$@validate#evaluator.run()"],
}
INVERT = component("Invertd", keys=BOTH, transform="@validate#preprocessing", orig_keys="image")
EVALUATE = {
    "validate#postprocessing": chain(SOFTMAX, INVERT | {"nearest_interp": [False, True]}, ONE_HOT, SAVE),
    "run": ["$@validate#evaluator.run()"],
}
INFERENCE = COMMON | {
    "validate": {
        "preprocessing": chain(*reading(KEYS[:1])),
        "postprocessing": chain(
            SOFTMAX, component("AsDiscreted", keys="pred", argmax=True), INVERT | {"keys": "pred"}, SAVE
        ),
        **evaluating(),
    },
    "items": [{"image": "image0.nii"}],
    "run": ["$@validate#evaluator.run()"],
}


@pytest.fixture(autouse=True)
def bundle(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("configs").mkdir()
    for name, config in {"train": TRAIN, "evaluate": EVALUATE, "inference": INFERENCE, "metadata": {}}.items():
        Path(f"configs/{name}.json").write_text(json.dumps(config))


def overrides(capsys, *configs):
    assert main(["overrides", *configs]) == 0
    return capsys.readouterr()


def run(configs, folder):
    set_determinism(0)
    workflow = ConfigWorkflow(configs, logging_file=False, workflow_type=None, output_dir=folder)
    workflow.initialize()
    workflow.run()
    files = {file.relative_to(folder): nibabel.load(file) for file in Path(folder).rglob("*.nii.gz")}
    return workflow.parser.get_parsed_content("validate#evaluator"), files


@pytest.mark.parametrize(
    ("made_for", "names", "saved"),
    [
        ("train", "train", 0),
        ("train evaluate", "train evaluate", 2),
        ("train", "train evaluate", 2),
        ("inference", "inference", 1),
    ],
)
def test_changes_no_weight_metric_or_saved_file(capsys, request, write_scan, made_for, names, saved):
    request.addfinalizer(lambda: set_determinism(None))
    for case in range(2):
        write_scan(Path(f"image{case}.nii"), (20 + case, 18, 10))
        write_scan(Path(f"label{case}.nii"), (20 + case, 18, 10), values=(1, 2))
    Path("configs/ours.yaml").write_text(overrides(capsys, *(f"configs/{one}.json" for one in made_for.split())).out)
    configs = [f"configs/{name}.json" for name in names.split()]
    (stock, want), (ours, got) = run(configs, "stock"), run([*configs, "configs/ours.yaml"], "ours")
    assert (type(ours.data_loader), ours.data_loader.device) == (monai_gpu.DataLoader, torch.device("cpu"))
    assert re.match("Streamed .* Activationsd.*AsDiscreted", ours.inferer.explain())
    torch.testing.assert_close(ours.network.weight, stock.network.weight)
    assert ours.state.metrics == pytest.approx(stock.state.metrics)
    assert (set(got), len(got)) == (set(want), saved)
    for name, image in want.items():
        assert got[name].header == image.header
        np.testing.assert_array_equal(got[name].get_fdata(), image.get_fdata())


def test_prints_what_the_manual_shows_and_needs_no_data(capsys):
    page = (ROOT / "docs/commands.md").read_text("utf-8").partition("## overrides")[2]
    config = json.loads(json.dumps(INFERENCE["validate"]).replace("@##", "@").replace("@validate#", "@"))
    Path("configs/inference.json").write_text(json.dumps(COMMON | {"output_dir": "eval"} | config))
    command = re.search(r"monai-gpu overrides (.*) >", page)[1]
    before = {file: file.read_bytes() for file in Path().rglob("*.*")}
    out, err = overrides(capsys, *shlex.split(command))
    assert yaml.safe_load(out) == yaml.safe_load(re.search(r"(?s)```yaml\n(.*?)```", page)[1])
    assert err == re.search(r"(?s)```text\n(.*?)```", page)[1]
    assert {file: file.read_bytes() for file in Path().rglob("*.*")} == before


def switched(capsys, changes):
    """The overrides and the notes for the training config with these changes."""
    Path("configs/more.json").write_text(json.dumps(changes))
    out, err = overrides(capsys, "configs/train.json", "configs/more.json")
    return yaml.safe_load(out), err


@pytest.mark.parametrize(
    ("changes", "reason"),
    [
        ({"validate#evaluator#_target_": "scripts.Evaluator"}, "is a scripts.Evaluator, which may need the scores"),
        ({"validate#evaluator#postprocessing": None}, "has none"),
        ({"validate#evaluator#inferer": None}, "no evaluator has it"),
        ({"validate#evaluator#decollate": False}, "sets `decollate`"),
        ({"validate#evaluator#compile": "@fast", "fast": True}, "sets `compile`"),
        ({"train#trainer#inferer": "@validate#inferer"}, "SupervisedTrainer"),
        ({"extra": "$@validate#inferer(@image, @network)"}, "'extra' uses it too"),
        ({"test": "%validate"}, "'test' uses it too"),
        ({"second": "%validate#evaluator"}, "'second' uses that of"),
        ({"+run": ["$@validate#evaluator.on(IterationEvents.FORWARD_COMPLETED)"]}, "'run::2' may look at the scores"),
        ({"validate#evaluator#val_handlers": "$@all[:1]", "all": [component("scripts.Draw")]}, "handler 'all::0'"),
        ({"validate#postprocessing": chain(SAVE | {"output_dir": "."}, SOFTMAX)}, r"starts with SaveImaged\(pred\)"),
    ],
)
def test_leaves_the_postprocessing_where_the_scores_may_be_needed(capsys, changes, reason):
    found, notes = switched(capsys, changes)
    assert re.search(f"Moved no post-processing into 'validate::inferer': .*{reason}", notes)
    assert [key for key in found if key.endswith("postprocessing")] == []
    assert found["validate#inferer#_target_"] == "monai_gpu.SlidingWindowInferer"


@pytest.mark.parametrize(
    "changes",
    [
        {"size": "$@validate#inferer#roi_size"},
        {"validate#evaluator#val_handlers": [component("CheckpointLoader", load_dict={"a": component("scripts.Net")})]},
        {"validate#evaluator#postprocessing": chain(SOFTMAX | {"keys": "@####key"}), "validate#evaluator#key": "pred"},
        {"monai_gpu_postprocessing": "taken"},
        {"validate#postprocessing": chain(SOFTMAX, component("scripts.Absent"))},
    ],
)
def test_moves_it_otherwise(capsys, changes):
    found, notes = switched(capsys, changes)
    parts = re.fullmatch(r"\$@(\w+)\[0\]", found["validate#inferer#postprocessing"])[1]
    assert (parts in changes, found["validate#evaluator#postprocessing"]) == (False, f"$@{parts}[1]")
    assert "@#" not in str(found)
    assert ("settled when the bundle runs" in notes) == ("scripts.Absent" in str(changes))


@pytest.mark.parametrize(
    ("name", "value", "reason"),
    [
        ("validate#dataloader#_target_", "torch.utils.data.DataLoader", "torch.utils.data.DataLoader may behave"),
        ("validate#preprocessing#_target_", "scripts.Compose", "scripts.Compose may behave"),
        ("validate#inferer#_target_", "SlidingWindowInfererAdapt", "SlidingWindowInfererAdapt may behave"),
        ("validate#inferer#_target_", "scripts.Inferer", "scripts.Inferer may behave"),
        ("validate#dataloader", "$monai.data.DataLoader(@validate#dataset)", "calls DataLoader itself"),
        ("validate#preprocessing", "%configs/inference.json#validate#preprocessing", "copied from configs/inference"),
    ],
)
def test_says_what_it_cannot_switch(capsys, name, value, reason):
    found, notes = switched(capsys, {name: value})
    entry = name.removesuffix("#_target_")
    assert re.search(f"Left '{entry.replace('#', '::')}': .*{reason}", notes)
    assert not [key for key in found if key.startswith(entry)]


def test_a_loader_gets_the_device_of_its_engine_or_else_the_bundles(capsys):
    found, _ = switched(capsys, {"validate#evaluator#device": "cpu", "other": component("DataLoader")})
    devices = [found[f"{name}#device"] for name in ("train#dataloader", "validate#dataloader", "other")]
    assert devices == ["@device", "cpu", "@device"]
    Path("bare.json").write_text(json.dumps({"loader": component("DataLoader")}))
    out, err = overrides(capsys, "bare.json")
    assert yaml.safe_load(out) == {"loader#_target_": "monai_gpu.DataLoader"}
    assert "Gave 'loader' no device" in err


def test_a_switched_bundle_has_nothing_left_to_switch(capsys):
    Path("ours.yaml").write_text(overrides(capsys, ".").out)
    out, err = overrides(capsys, ".", "ours.yaml")
    assert (yaml.safe_load(out), err) == ({}, "There is nothing to switch.\n")


def test_odd_names_stay_text_and_the_bundles_scripts_leave_no_trace(capsys):
    Path("talkative.py").write_text("print('a: b')\ndef step():\n    return abs\n")
    odd = {"é: [x]\n- y": chain()}
    found, _ = switched(capsys, odd | {"validate#postprocessing": chain(SOFTMAX, component("talkative.step"))})
    assert "a" not in found
    assert not list(Path().rglob("__pycache__"))
    Path("ours.yaml").write_text(yaml.safe_dump(found))
    merged = ConfigParser.load_config_files(["configs/train.json", "configs/more.json", "ours.yaml"])
    assert merged[next(iter(odd))]["_target_"] == "monai_gpu.Compose"


def test_a_config_that_only_changes_another_is_refused(capsys):
    assert main(["overrides", "configs/evaluate.json"]) == 2
    out, err = capsys.readouterr()
    assert (out, "name that one first" in err) == ("", True)
