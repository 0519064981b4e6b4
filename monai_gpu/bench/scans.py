"""A CT of clinical size on one thread: from its files to a cached sample and to batches, and a prediction back."""

from __future__ import annotations

import statistics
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
import numpy as np
import torch

from monai_gpu.bench import workloads
from monai_gpu.bench.peak import megabytes, peak_bytes
from monai_gpu.bench.tables import Settings, Table
from monai_gpu.bench.timing import CPU, milliseconds, ratio, take_turns, using_threads
from monai_gpu.bench.workloads import KEYS, MODES
from monai_gpu.data.dataloader import ThreadDataLoader
from monai_gpu.engine.single.compose import Compose
from monai_gpu.lowering.io.readers import read_voxels
from monai_gpu.transforms.device import CopyToDeviced

Files = dict[str, str]
Ways = dict[str, Callable[[], Any]]

SHAPE, MILLIMETRES = (512, 512, 150), (1.0, 0.8, 2.5)
WINDOW, SPACING = (-175, 250), (1.5, 1.5, 2.0)
STOCK, OURS = "MONAI", "monai_gpu"
_PEERS = {"SimpleITK": ("SimpleITK", "with_simpleitk"), "TorchIO": ("torchio", "with_torchio")}
_LEVELS = (0.05, 0.3, 0.5, 0.7, 0.9)  # the intensity that each class of a prediction stands for
_FROM_FILES, _FROM_CACHE = 2, 12  # batches in an epoch


def write_scan(folder: Path, shape: tuple[int, ...], mm: tuple[float, ...] = MILLIMETRES, organs: int = 4) -> Files:
    """An int16 trunk with up to four organs and their uint8 label, as .nii.gz in LPS. Noise makes it hard to pack."""
    x, y, z = np.meshgrid(*(np.linspace(-1, 1, side, dtype=np.float32) for side in shape), indexing="ij", sparse=True)
    label = np.zeros(shape, np.uint8)
    centres = (-0.4, 0, 0.3), (0.4, 0.1, 0.2), (0, -0.4, -0.4), (0.1, 0.5, -0.5)
    for number, (a, b, c) in enumerate(centres[:organs], 1):
        label[(x - a) ** 2 + (y - b) ** 2 + (z - c) ** 2 < 0.08] = number
    image = np.where((x / 0.98) ** 2 + (y / 0.94) ** 2 < 1, label * np.float32(45), np.float32(-1000))
    image += 12 * np.random.default_rng(0).standard_normal(shape, np.float32)
    affine = np.diag([-mm[0], -mm[1], mm[2], 1])
    files = {key: str(folder / f"{key}.nii.gz") for key in KEYS}
    for file, voxels in zip(files.values(), (image.astype(np.int16), label), strict=True):
        nibabel.save(nibabel.Nifti1Image(voxels, affine), file)
    return files


def head() -> list[Any]:
    """Swin UNETR's preprocessing for BTCV."""
    return [
        mt.LoadImaged(KEYS, ensure_channel_first=True),
        mt.ScaleIntensityRanged("image", *WINDOW, 0.0, 1.0, clip=True),
        mt.CropForegroundd(KEYS, "image", allow_smaller=True),
        mt.Orientationd(KEYS, "RAS", labels=(("L", "R"), ("P", "A"), ("I", "S"))),
        mt.Spacingd(KEYS, SPACING, mode=MODES),
    ]


def _peers() -> dict[str, Any]:
    installed = {name: module for name, (package, module) in _PEERS.items() if find_spec(package)}
    return {name: import_module(f"monai_gpu.bench.peers.{module}") for name, module in installed.items()}


def to_a_sample(files: Files, _: Settings) -> Ways:
    ways: Ways = {STOCK: partial(mt.Compose(head()), files), OURS: partial(Compose(head()), files)}
    ways |= {name: partial(peer.prepare_scan, files, WINDOW, SPACING) for name, peer in _peers().items()}
    return ways | {"inflating alone": lambda: [read_voxels(nibabel.load(file)) for file in files.values()]}


def back_to_the_scan(files: Files, _: Settings) -> Ways:
    """Scores for each class, resampled linearly to the scan's own grid, and their argmax."""

    def way(compose: type[mt.Compose]) -> Callable[[], Any]:
        invert = mt.Invertd("pred", compose(steps), "image", nearest_interp=False)
        after = compose([invert, mt.AsDiscreted("pred", argmax=True)])
        return lambda: after(sample)["pred"]

    sample = Compose(steps := head())(files)
    image, scan = sample["image"], nibabel.nifti1.load(files["image"])
    sample["pred"] = torch.cat([-(image - level).abs() for level in _LEVELS])
    given = sample["pred"].as_tensor(), image.affine.numpy(), scan.shape, scan.affine
    ways: Ways = {STOCK: way(mt.Compose), OURS: way(Compose)}
    return ways | {name: partial(peer.restore_scan, *given) for name, peer in _peers().items()}


def _epochs(dataset: Callable[[list[Any]], Any], settings: Settings) -> Ways:
    crop, *others = workloads.load("btcv", settings.small).stock()
    stock = md.DataLoader(dataset([*head(), crop, *others]), num_workers=1)
    ours = ThreadDataLoader(dataset([*head(), crop, CopyToDeviced(KEYS, "cpu"), *others]), num_workers=1)
    return {STOCK: lambda: sum(1 for _ in stock), OURS: lambda: sum(1 for _ in ours)}


def batches_from_files(files: Files, settings: Settings) -> Ways:
    return _epochs(partial(md.Dataset, [files] * _FROM_FILES), settings)


def batches_from_a_cache(files: Files, settings: Settings) -> Ways:
    folder = Path(files["image"]).parent / "cache"
    md.PersistentDataset([files], Compose(head()), folder)[0]
    return _epochs(partial(md.PersistentDataset, [files] * _FROM_CACHE, cache_dir=folder), settings)


# Each case with its ways, and whether they run in this process, where their memory can be measured.
CASES: dict[str, tuple[Callable[[Files, Settings], Ways], bool]] = {
    "files to a cached sample": (to_a_sample, True),
    f"inverse and argmax of {len(_LEVELS)} classes": (back_to_the_scan, True),
    f"{_FROM_FILES} training batches from files": (batches_from_files, False),
    f"{_FROM_CACHE} from a PersistentDataset": (batches_from_a_cache, False),
}


def scans(settings: Settings) -> Table:
    shape = tuple(side // 4 for side in SHAPE) if settings.small else SHAPE
    table = Table(f"an int16 CT of {' x '.join(map(str, shape))} and its label as .nii.gz, on one thread or one worker")
    with tempfile.TemporaryDirectory() as folder, using_threads(1), torch.random.fork_rng(devices=[]):
        files = write_scan(Path(folder), shape)
        for case, (make, in_this_process) in CASES.items():
            ways = make(files, settings)
            ways[OURS]()  # compiles
            timers = {name: partial(milliseconds, CPU, way) for name, way in ways.items()}
            times = take_turns(timers, settings.rounds or 2, warm_up=0)
            for name, way in ways.items():
                row = {"case": case, "way": name, "seconds": statistics.median(times[name]) / 1e3}
                peak = megabytes(peak_bytes(CPU, way)) if in_this_process else None
                table.rows.append(row | {"speedup": ratio(times[STOCK], times[name]), "peak_mb": peak})
    table.notes += [f"{name} is not installed." for name, (package, _) in _PEERS.items() if not find_spec(package)]
    return table
