"""`explain` describes every transform of MONAI."""

import copy
import inspect
import re

import monai.transforms as mt
import pytest
import torch
from monai.data import DataLoader, MetaTensor
from monai.utils import OptionalImportError

from monai_gpu import BatchCompose, check

KINDS = [
    kind
    for name, kind in sorted(vars(mt).items())
    if inspect.isclass(kind)
    and issubclass(kind, mt.Transform)
    and name == kind.__name__
    and not inspect.isabstract(kind)
]
# A value for each argument that has no default, or whose default the class refuses.
VALUES = {
    **dict.fromkeys(["keys", "source_key", "w_key", "key_dst", "refer_keys"], "image"),
    **dict.fromkeys(["spatial_size", "roi_size", "patch_size", "rand_size"], (8, 8)),
    **dict.fromkeys(["k", "num_samples", "holes", "radius", "repeats", "order", "batch_size", "num_cells"], 1),
    **dict.fromkeys(["roi_scale", "factor", "factors", "offset", "offsets", "threshold", "angle", "sigma"], 0.5),
    **dict.fromkeys(["gamma", "zoom", "pixdim", "upper", "a_max", "b_max"], 2.0),
    **dict.fromkeys(["lower", "a_min", "b_min"], 0.0),
    **dict.fromkeys(["spatial_border", "loc", "spacing", "magnitude_range", "sigma_range"], (1, 2)),
    **dict.fromkeys(["applied_labels", "select_labels", "orig_labels", "target_labels"], (1,)),
    **dict.fromkeys(["msg", "name", "key_prefix"], "text"),
    **dict.fromkeys(["filter", "kernel"], torch.ones(3, 3)),
    "label_key": "label",
    "window_length": 3,
    "distort_steps": [(1.0, 1.1)] * 2,
    "spatial_dims": (0,),
    "indices": (0, 2, 1),
    "ops": ["mean"],
    "device": "cpu",
    "func": abs,
    "cropper": mt.RandSpatialCrop(4),
    "padder": mt.SpatialPad(10),
    "ensemble": mt.MeanEnsemble(),
    "transform": mt.Flipd("image"),
    "loader": DataLoader([0]),
}
OWN_VALUES = {
    "Invert": {"transform": mt.Flip()},
    "Lambda": {"func": abs},
    "RandLambda": {"func": abs},
    "Pad": {"to_pad": ((0, 0), (1, 1), (1, 1))},
    "SpatialCrop": {"roi_start": (0, 0), "roi_end": (4, 4)},
    "SpatialCropd": {"roi_start": (0, 0), "roi_end": (4, 4)},
    "Orientation": {"axcodes": "LP"},
    "Orientationd": {"axcodes": "LP"},
}


def build(kind):
    parameters = inspect.signature(kind.__init__).parameters
    arguments = {name: VALUES[name] for name, one in parameters.items() if one.default is one.empty and name in VALUES}
    return kind(**copy.deepcopy(arguments) | OWN_VALUES.get(kind.__name__, {}))


def sample_for(step):
    image = MetaTensor(torch.rand(1, 8, 8, generator=torch.Generator().manual_seed(0)))
    return {"image": image, "label": (image > 0.5).float()} if isinstance(step, mt.MapTransform) else image


def runs_in_monai(step):
    """With every gate open, as `explain` has them."""
    if getattr(step, "prob", 0):
        step.prob = 1.0
    try:
        mt.Compose([step]).set_random_state(0)(sample_for(step))
    except Exception:
        return False
    return True


@pytest.mark.filterwarnings("ignore")
def test_every_transform_is_described(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)  # some write files
    described, ran = [], []
    for kind in KINDS:
        try:
            step = build(kind)
        except OptionalImportError:  # it wraps a library that is not installed
            continue
        plan = BatchCompose([step]).set_random_state(0).explain([sample_for(step)])
        assert re.match(rf"Steps\n  {kind.__name__}\b.*(fused|falls back|on the whole batch|$)", plan), plan
        described.append(kind)
        if "this sample fails" not in plan:
            ran.append(kind)
        elif not kind.__name__.startswith("Signal"):  # those fail for some of their draws
            assert not runs_in_monai(build(kind)), plan
    assert len(described) > len(KINDS) - 20
    assert len(ran) > 200


def test_a_step_that_fails_is_reported_with_the_plan():
    steps = [mt.RandFlipd("image"), mt.RandLambdad("image", lambda image: image[5], prob=0.01), mt.Flipd("image")]
    lines = BatchCompose(steps).explain([sample_for(steps[0])]).splitlines()
    assert lines[1].split() == ["RandFlipd(image)", "fused"]
    assert lines[3].endswith("(not reached by this sample)")
    assert re.fullmatch(r"Warning: .* this sample fails with IndexError: .* in RandLambdad\(image\) .*", lines[-1])


def test_check_takes_a_random_step_without_a_gate():
    step = mt.RandGridPatchd("image", (4, 4))
    report = check([step], [sample_for(step)], batch_size=1, batches=1)
    assert report.passed, report
