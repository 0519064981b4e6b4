"""A CT of clinical size on one thread: from its files to a cached sample and to batches, and a prediction back."""

from __future__ import annotations

import tempfile
from collections.abc import Callable, Sequence
from functools import partial
from importlib import import_module
from typing import Any

import monai.data as md
import monai.transforms as mt
import nibabel
import numpy as np
import torch

from monai_gpu.bench import workloads
from monai_gpu.bench.comparing import CPU, OURS, STOCK, Bench, Table, timed, using_threads
from monai_gpu.bench.loaders import both_loaders
from monai_gpu.bench.peers import problem_with
from monai_gpu.checks.synthetic import KEYS, MODES, Files, ct, in_ras, write_scan
from monai_gpu.engine.single.compose import Compose
from monai_gpu.lowering.io.loading import read_voxels

Ways = dict[str, Callable[[], Any]]

SHAPE, WINDOW, SPACING = (512, 512, 150), (-175, 250), (1.5, 1.5, 2.0)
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


def scans(bench: Bench) -> Table:
    shape = tuple(side // 4 for side in SHAPE) if bench.small else SHAPE
    table = Table(f"an int16 CT of {shape} and its label as .nii.gz, on one thread or one worker")
    table.notes += [f"{name} is {problem}." for name, peer in _PEERS.items() if (problem := problem_with(peer[0]))]
    cases = {"files to a cached sample": to_a_sample, f"inverse and argmax of {len(_LEVELS)} classes": back_to_the_scan}
    with tempfile.TemporaryDirectory() as folder, using_threads(1):
        files = write_scan(folder, "scan.nii.gz", ct(shape))
        for case, make in cases.items():
            contenders = {name: timed(CPU, way) for name, way in make(files).items()}
            for row, contender in zip(bench.compare(contenders, 2, case=case), contenders.values(), strict=True):
                table.rows.append(row | {"peak_mb": contender.peak_mb()})
        md.PersistentDataset([files], Compose(head()), folder)[0]
        chain = [*head(), *workloads.load("btcv", bench.small).stock()]
        for case, dataset in {
            f"{_FROM_FILES} training batches from files": md.Dataset([files] * _FROM_FILES, chain),
            f"{_FROM_CACHE} from a PersistentDataset": md.PersistentDataset([files] * _FROM_CACHE, chain, folder),
        }.items():
            table.rows += bench.compare(both_loaders(dataset, 1, CPU, batch_size=1), 2, case=case)
    return table


def _peers(job: int, *arguments: Any) -> Ways:
    """The first or the second job, as each installed peer does it."""
    usable = {name: peer for name, peer in _PEERS.items() if not problem_with(peer[0])}
    return {name: partial(jobs[job], import_module(library), *arguments) for name, (library, jobs) in usable.items()}


def to_a_sample(files: Files) -> Ways:
    ways: Ways = {OURS: partial(Compose(head()), files), STOCK: partial(mt.Compose(head()), files), **_peers(0, files)}
    return ways | {"inflating alone": lambda: [read_voxels(nibabel.load(file)) for file in files.values()]}


def back_to_the_scan(files: Files) -> Ways:
    """Scores for each class, resampled linearly to the scan's own grid, and their argmax."""

    def way(compose: type[mt.Compose]) -> Callable[[], Any]:
        invert = mt.Invertd("pred", compose(steps), "image", nearest_interp=False)
        after = compose([invert, mt.AsDiscreted("pred", argmax=True)])
        return lambda: after(sample)["pred"]

    sample = Compose(steps := head())(files)
    image, scan = sample["image"], nibabel.nifti1.load(files["image"])
    sample["pred"] = torch.cat([-(image - level).abs() for level in _LEVELS])
    given = sample["pred"].as_tensor(), image.affine.numpy(), scan.shape, scan.affine
    return {OURS: way(Compose), STOCK: way(mt.Compose), **_peers(1, *given)}


def _prepare_in_itk(itk: Any, files: Files) -> workloads.Sample:
    """Window, crop to the foreground, and resample to RAS. The tensors keep ITK's order of axes, which saves a copy."""
    images = {"image": itk.ReadImage(files["image"], itk.sitkFloat32), "label": itk.ReadImage(files["label"])}
    images["image"] = itk.IntensityWindowing(images["image"], *WINDOW, 0.0, 1.0)
    mask = itk.GetArrayViewFromImage(images["image"]) > 0
    hits = [mask.any(others).nonzero()[0] for others in ((0, 1), (0, 2), (1, 2))]
    corners = [images["image"].TransformIndexToPhysicalPoint([int(axis[end]) for axis in hits]) for end in (0, -1)]
    direction = np.array([-1.0, -1.0, 1.0])  # RAS in ITK's LPS
    low, high = np.sort(np.multiply(corners, direction), 0)
    grid = {"size": np.rint((high - low) / SPACING + 1).astype(int).tolist(), "outputSpacing": SPACING}
    grid |= {"outputOrigin": (low * direction).tolist(), "outputDirection": np.diag(direction).ravel().tolist()}
    samplers = {"image": itk.sitkLinear, "label": itk.sitkNearestNeighbor}
    results = {key: itk.Resample(image, interpolator=samplers[key], **grid) for key, image in images.items()}
    return {key: torch.from_numpy(itk.GetArrayFromImage(one)).permute(2, 1, 0)[None] for key, one in results.items()}


def _restore_in_itk(itk: Any, scores: torch.Tensor, affine: Any, shape: Sequence[int], target: Any) -> torch.Tensor:
    """The best class on the grid of `shape` and `target`, one class at a time. ITK is given the axes in its order."""
    (origin, spacing, direction), grid = _grid(affine), _grid(target)
    winners, best = np.zeros(shape, np.uint8), np.full(shape, -np.inf, np.float32)
    for number, channel in enumerate(scores.numpy()):
        image = itk.GetImageFromArray(channel)
        image.SetOrigin(origin)
        image.SetSpacing(spacing)
        image.SetDirection(direction)
        resampled = itk.Resample(image, shape[::-1], itk.Transform(), itk.sitkLinear, *grid)
        score = itk.GetArrayViewFromImage(resampled)
        np.putmask(winners, score > best, number)
        np.maximum(best, score, out=best)
    return torch.from_numpy(winners)[None]


def _grid(affine: np.ndarray) -> tuple[list[float], ...]:
    axes = affine[:3, 2::-1]
    spacing = np.linalg.norm(axes, axis=0)
    return affine[:3, 3].tolist(), spacing.tolist(), (axes / spacing).ravel().tolist()


def _prepare_in_torchio(tio: Any, files: Files) -> workloads.Sample:
    """Window, crop to the foreground, turn to RAS and resample."""
    subject = tio.Subject(image=tio.ScalarImage(files["image"]), label=tio.LabelMap(files["label"]))
    subject = tio.RescaleIntensity((0, 1), in_min_max=WINDOW, copy=False)(tio.Clamp(*WINDOW, copy=False)(subject))
    mask = (subject["image"].data[0] > 0).numpy()
    hits = [mask.any(others) for others in ((1, 2), (0, 2), (0, 1))]
    margins = tuple(int(axis[::step].argmax()) for axis in hits for step in (1, -1))
    for step in tio.Crop(margins, copy=False), tio.ToCanonical(copy=False), tio.Resample(SPACING, copy=False):
        subject = step(subject)
    return {key: subject[key].data for key in files}


def _restore_in_torchio(tio: Any, scores: torch.Tensor, affine: Any, shape: Sequence[int], target: Any) -> torch.Tensor:
    """The best class on the grid of `shape` and `target`. NumPy's argmax is quicker than torch's."""
    resampled = tio.Resample((shape, target), copy=False)(tio.ScalarImage(tensor=scores, affine=affine))
    return torch.from_numpy(resampled.numpy().argmax(0))[None]


_PEERS: dict[str, tuple[str, Sequence[Callable[..., Any]]]] = {
    "SimpleITK": ("SimpleITK", (_prepare_in_itk, _restore_in_itk)),
    "TorchIO": ("torchio", (_prepare_in_torchio, _restore_in_torchio)),
}
