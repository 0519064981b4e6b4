"""`monai-gpu compile`, and what a cold start says."""

import logging
import subprocess
import sys

import monai.transforms as mt
import nibabel
import numpy as np
import pytest
import torch

import monai_gpu
from monai_gpu.backends import fallback
from monai_gpu.backends.numba_backend import compiling
from monai_gpu.bench import workloads
from monai_gpu.cli.main import main
from tests.backends.test_kernel_cache import folder, run_anew  # noqa: F401
from tests.parity.harness import KEYS


def test_compiling_is_said_once_and_loading_never(folder, caplog):  # noqa: F811
    def said(*factories):
        fallback.say_compiling.cache_clear(), caplog.clear()
        for factory in factories:
            run_anew(factory)
        return [record.levelno for record in caplog.records if "monai-gpu compile" in record.message]

    assert said(first, second) == [logging.WARNING]
    assert said(first, second) == []


def first():
    return lambda address: None


def second():
    return lambda address: None


def prepare_and_restore_a_scan(place, dtype, turn):
    affine = np.diag([-0.8, -0.8, 2.5, 1])
    affine[0, 1] = turn
    files = {key: place / f"{key}.nii" for key in KEYS}
    voxels = np.random.default_rng(0).integers(0, 300, (96, 80, 40))
    nibabel.save(nibabel.Nifti1Image(voxels.astype(dtype), affine), files["image"])
    nibabel.save(nibabel.Nifti1Image((voxels // 100).astype(np.uint8), affine), files["label"])
    steps = [
        mt.LoadImaged(KEYS, ensure_channel_first=True),
        mt.Orientationd(KEYS, "RAS"),
        mt.Spacingd(KEYS, (1.1, 1.1, 2), mode=("bilinear", "nearest")),
        mt.ScaleIntensityRanged("image", 0, 200, 0, 1, clip=True),
        mt.CropForegroundd(KEYS, "image"),
        mt.NormalizeIntensityd("image", nonzero=True),
    ]
    sample = (chain := monai_gpu.Compose(steps))(files)
    crop = mt.RandCropByPosNegLabeld(KEYS, "label", (32,) * 3, image_key="image")
    turn, bias = mt.RandRotate90d(KEYS, 1, 3, (0, 2)), mt.RandBiasFieldd("image", prob=1)
    monai_gpu.BatchCompose([crop, turn, mt.AsDiscreted("label", to_onehot=3), bias])([sample])
    after = [mt.Invertd("pred", chain, "image", nearest_interp=False), mt.AsDiscreted("pred", argmax=True)]
    monai_gpu.Compose(after)(sample | {"pred": sample["image"].repeat(3, 1, 1, 1)})


@pytest.mark.slow
@pytest.mark.timeout(900)
def test_common_chains_need_no_other_piece(tmp_path):
    """In a process of its own, as this one may hold any piece already."""
    script = f"from pathlib import Path; import {__name__} as test; test.compile_and_run(Path({str(tmp_path)!r}))"
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, encoding="utf-8", check=False)
    assert done.returncode == 0, done.stderr


def compile_and_run(tmp_path):
    assert main(["compile", "--device", "cpu"]) == 0
    later, load = [], compiling._compile
    compiling._compile = lambda function: later.append(function.__qualname__) or load(function)
    for name in workloads.NAMES:
        workload = workloads.shrunk(name, 4)
        chain, samples = workload.ours(), workload.samples(torch.device("cpu"))
        for _ in range(10):
            chain(samples)
    for dtype, turn in ("int16", 0), ("int16", 0.1), ("uint16", 0), ("float32", 0), ("float64", 0):
        prepare_and_restore_a_scan(tmp_path, dtype, turn)
    assert later == [], later
