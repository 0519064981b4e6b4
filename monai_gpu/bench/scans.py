"""A CT of clinical size on one thread: from its files to a cached sample and to batches, and a prediction back."""

from __future__ import annotations

import tempfile
from collections.abc import Callable
from functools import partial
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import monai.data as md
import monai.transforms as mt
import nibabel
import torch

from monai_gpu.bench import workloads
from monai_gpu.bench.comparing import CPU, OURS, STOCK, Bench, Table, timed, using_threads
from monai_gpu.bench.loaders import epoch
from monai_gpu.checks.synthetic import KEYS, MODES, Files, ct, in_ras, write_scan
from monai_gpu.data.dataloader import DataLoader
from monai_gpu.engine.single.compose import Compose
from monai_gpu.lowering.io.readers import read_voxels

Ways = dict[str, Callable[[], Any]]

SHAPE, WINDOW, SPACING = (512, 512, 150), (-175, 250), (1.5, 1.5, 2.0)
_PEERS = {"SimpleITK": ("SimpleITK", "with_simpleitk"), "TorchIO": ("torchio", "with_torchio")}
_LEVELS = (0.05, 0.3, 0.5, 0.7, 0.9)  # the intensity that each class of a prediction stands for
_FROM_FILES, _FROM_CACHE = 2, 12  # batches in an epoch


def head() -> list[Any]:
    """Swin UNETR's preprocessing for BTCV."""
    return [
        mt.LoadImaged(KEYS, ensure_channel_first=True),
        mt.ScaleIntensityRanged("image", *WINDOW, 0.0, 1.0, clip=True),
        mt.CropForegroundd(KEYS, "image", allow_smaller=True),
        in_ras(KEYS),
        mt.Spacingd(KEYS, SPACING, mode=MODES),
    ]


def _peers() -> dict[str, Any]:
    installed = {name: module for name, (package, module) in _PEERS.items() if find_spec(package)}
    return {name: import_module(f"monai_gpu.bench.peers.{module}") for name, module in installed.items()}


def to_a_sample(files: Files, _: Bench) -> Ways:
    ways: Ways = {OURS: partial(Compose(head()), files), STOCK: partial(mt.Compose(head()), files)}
    ways |= {name: partial(peer.prepare_scan, files, WINDOW, SPACING) for name, peer in _peers().items()}
    return ways | {"inflating alone": lambda: [read_voxels(nibabel.load(file)) for file in files.values()]}


def back_to_the_scan(files: Files, _: Bench) -> Ways:
    """Scores for each class, resampled linearly to the scan's own grid, and their argmax."""

    def way(compose: type[mt.Compose]) -> Callable[[], Any]:
        invert = mt.Invertd("pred", compose(steps), "image", nearest_interp=False)
        after = compose([invert, mt.AsDiscreted("pred", argmax=True)])
        return lambda: after(sample)["pred"]

    sample = Compose(steps := head())(files)
    image, scan = sample["image"], nibabel.nifti1.load(files["image"])
    sample["pred"] = torch.cat([-(image - level).abs() for level in _LEVELS])
    given = sample["pred"].as_tensor(), image.affine.numpy(), scan.shape, scan.affine
    ways: Ways = {OURS: way(Compose), STOCK: way(mt.Compose)}
    return ways | {name: partial(peer.restore_scan, *given) for name, peer in _peers().items()}


def _epochs(dataset: Callable[[list[Any]], Any], bench: Bench) -> Ways:
    whole = dataset([*head(), *workloads.load("btcv", bench.small).stock()])
    ours, stock = DataLoader(whole, num_workers=1, device=CPU), md.DataLoader(whole, num_workers=1)
    return {OURS: partial(epoch, ours, CPU), STOCK: partial(epoch, stock, CPU)}


def batches_from_files(files: Files, bench: Bench) -> Ways:
    return _epochs(partial(md.Dataset, [files] * _FROM_FILES), bench)


def batches_from_a_cache(files: Files, bench: Bench) -> Ways:
    folder = Path(files["image"]).parent / "cache"
    md.PersistentDataset([files], Compose(head()), folder)[0]
    return _epochs(partial(md.PersistentDataset, [files] * _FROM_CACHE, cache_dir=folder), bench)


# Each case with its ways, and whether they run in this process, where their memory can be measured.
CASES: dict[str, tuple[Callable[[Files, Bench], Ways], bool]] = {
    "files to a cached sample": (to_a_sample, True),
    f"inverse and argmax of {len(_LEVELS)} classes": (back_to_the_scan, True),
    f"{_FROM_FILES} training batches from files": (batches_from_files, False),
    f"{_FROM_CACHE} from a PersistentDataset": (batches_from_a_cache, False),
}


def scans(bench: Bench) -> Table:
    shape = tuple(side // 4 for side in SHAPE) if bench.small else SHAPE
    table = Table(f"an int16 CT of {' x '.join(map(str, shape))} and its label as .nii.gz, on one thread or one worker")
    with tempfile.TemporaryDirectory() as folder, using_threads(1):
        files = write_scan(folder, "scan.nii.gz", ct(shape))
        for case, (make, in_this_process) in CASES.items():
            contenders = {name: timed(CPU, way) for name, way in make(files, bench).items()}
            for row, contender in zip(bench.compare(contenders, 2, case=case), contenders.values(), strict=True):
                table.rows.append(row | {"peak_mb": contender.peak_mb() if in_this_process else None})
    table.notes += [f"{name} is not installed." for name, (package, _) in _PEERS.items() if not find_spec(package)]
    return table
