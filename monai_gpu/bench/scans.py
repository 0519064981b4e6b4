"""CTs of clinical size, from their files: each stage on one thread, and two whole jobs with a small network.

The jobs are laid out as the model zoo's spleen and whole-body bundles.
"""

from __future__ import annotations

import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from importlib import import_module
from pathlib import Path
from typing import Any

import monai.data as md
import monai.inferers
import monai.transforms as mt
import nibabel
import numpy as np
import torch
from monai.metrics import DiceMetric

from monai_gpu.bench import workloads
from monai_gpu.bench.comparing import CPU, OURS, STOCK, Bench, Row, Table, milliseconds, timed, using_threads
from monai_gpu.bench.loaders import both_loaders
from monai_gpu.bench.peers import problem_with
from monai_gpu.checks.synthetic import KEYS, MODES, Files, ct, in_ras, write_scan
from monai_gpu.data.dataloader import DataLoader
from monai_gpu.engine.single.compose import Compose
from monai_gpu.inferers.postprocessing import split_postprocessing
from monai_gpu.inferers.sliding_window import SlidingWindowInferer
from monai_gpu.lowering.io.loading import read_voxels
from monai_gpu.utils.devices import synchronize
from monai_gpu.utils.memory import allocate

Ways = dict[str, Callable[[], Any]]

SHAPE, _TISSUE, SPACING = (512, 512, 150), (-175, 250), (1.5, 1.5, 2.0)
_PEERS = {"SimpleITK": "SimpleITK", "TorchIO": "torchio"}  # with their libraries
_LEVELS = (0.05, 0.3, 0.5, 0.7, 0.9)  # the intensity that each class of a prediction stands for
_FROM_FILES, _FROM_CACHE = 2, 12  # batches in an epoch
TRAINING_SCANS, EPOCHS, VALIDATION_INTERVAL = 4, 10, 5
BODY_SHAPE, BODY_MILLIMETRES, BODY_CLASSES = (512, 512, 320), (0.8, 0.8, 5.0), 105
WINDOW = 96
_SOFTMAX, _ARGMAX = mt.Activationsd("pred", softmax=True), mt.AsDiscreted("pred", argmax=True)
_SHRINK = 6  # of each side, when small


def head() -> list[Any]:
    """Swin UNETR's preprocessing for BTCV."""
    return [
        mt.LoadImaged(KEYS, ensure_channel_first=True),
        mt.ScaleIntensityRanged("image", *_TISSUE, 0.0, 1.0, clip=True),
        mt.CropForegroundd(KEYS, "image", allow_smaller=True),
        in_ras(KEYS),
        mt.Spacingd(KEYS, SPACING, mode=MODES),
    ]


def scans(bench: Bench) -> Table:
    shape = tuple(side // 4 for side in SHAPE) if bench.small else SHAPE
    table = Table(f"an int16 CT of {shape} and its label as .nii.gz, on one thread or one worker")
    table.notes += [f"{name} is {problem}." for name, library in _PEERS.items() if (problem := problem_with(library))]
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


def _peers(functions: Sequence[Callable[..., Any]], *arguments: Any) -> Ways:
    """The `functions` of those `_PEERS` that are installed, each with its library and the `arguments`."""
    pairs = zip(_PEERS.items(), functions, strict=True)
    return {name: partial(run, import_module(lib), *arguments) for (name, lib), run in pairs if not problem_with(lib)}


def to_a_sample(files: Files) -> Ways:
    ways: Ways = {OURS: partial(Compose(head()), files), STOCK: partial(mt.Compose(head()), files)}
    ways |= _peers([_prepare_in_itk, _prepare_in_torchio], files)
    return ways | {"inflating alone": lambda: [read_voxels(nibabel.load(file)) for file in files.values()]}


def back_to_the_scan(files: Files) -> Ways:
    """Scores for each class, resampled linearly to the scan's own grid, and their argmax."""

    def way(compose: type[mt.Compose]) -> Callable[[], Any]:
        invert = mt.Invertd("pred", compose(steps), "image", nearest_interp=False)
        after = compose([invert, _ARGMAX])
        return lambda: after(sample)["pred"]

    sample = Compose(steps := head())(files)
    image, scan = sample["image"], nibabel.nifti1.load(files["image"])
    sample["pred"] = torch.cat([-(image - level).abs() for level in _LEVELS])
    given = sample["pred"].as_tensor(), image.affine.numpy(), scan.shape, scan.affine
    return {OURS: way(Compose), STOCK: way(mt.Compose), **_peers([_restore_in_itk, _restore_in_torchio], *given)}


def _prepare_in_itk(itk: Any, files: Files) -> workloads.Sample:
    """Window, crop to the foreground, and resample to RAS. The tensors keep ITK's order of axes, which saves a copy."""
    images = {"image": itk.ReadImage(files["image"], itk.sitkFloat32), "label": itk.ReadImage(files["label"])}
    images["image"] = itk.IntensityWindowing(images["image"], *_TISSUE, 0.0, 1.0)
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
    subject = tio.RescaleIntensity((0, 1), in_min_max=_TISSUE, copy=False)(tio.Clamp(*_TISSUE, copy=False)(subject))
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


class Network(torch.nn.Module):
    """Starts out giving each voxel the class whose level is nearest to the mean around it, so labels are smooth."""

    def __init__(self, levels: torch.Tensor) -> None:
        super().__init__()
        levels = levels.view(1, -1, 1, 1, 1)
        self.slope, self.offset = torch.nn.Parameter(40 * levels), torch.nn.Parameter(-20 * levels**2)

    def forward(self, images: torch.Tensor) -> torch.Tensor:
        means = torch.nn.functional.interpolate(torch.nn.functional.avg_pool3d(images, 2), scale_factor=2)
        if torch.is_grad_enabled():
            return torch.addcmul(self.offset, self.slope, means)
        # Into memory that is reused, as on a GPU. Unmapping each window's scores would count as outside the network.
        scores = allocate((len(means), self.slope.numel(), *means.shape[2:]), means.dtype, means.device)
        return torch.addcmul(self.offset, self.slope, means.as_subclass(torch.Tensor), out=scores)


@dataclass
class Run:
    """One way's run of a job on `files`, which may write to `folder`.

    Attributes:
        window: the side of a patch and of a sliding window.
        in_network: the seconds that the network, the loss and the optimiser have taken.
    """

    ours: bool
    files: Files
    folder: Path
    device: torch.device
    window: int
    in_network: float = 0.0

    def compose(self, steps: list[Any]) -> mt.Compose:
        return (Compose if self.ours else mt.Compose)(steps)

    def loader(self, dataset: Any, **options: Any) -> Any:
        return DataLoader(dataset, device=self.device, **options) if self.ours else md.DataLoader(dataset, **options)

    @contextmanager
    def network_time(self) -> Iterator[None]:
        synchronize(self.device)
        started = time.perf_counter()
        yield
        synchronize(self.device)
        self.in_network += time.perf_counter() - started

    def predictor(self, network: Network, after: list[Any], **options: Any) -> Callable[[Any], Any]:
        """What gives the "pred" of each sample of a batch, from sliding windows and the steps `after` them."""
        forward, chain = torch.no_grad()(self.network_time()(network.forward)), self.compose(after)
        inferer = monai.inferers.SlidingWindowInferer(self.window, **options)
        if self.ours:  # as `monai-gpu overrides` switches a bundle
            streamed, chain = split_postprocessing(chain)
            inferer = SlidingWindowInferer(self.window, **options, postprocessing=streamed)

        def predict(batch: Any) -> list[Any]:
            images = batch["image"].to(self.device)
            samples = md.decollate_batch({"image": images, "pred": inferer(images, forward)})
            return [chain(sample)["pred"] for sample in samples]

        return predict


def train(run: Run) -> list[float]:
    """Cache the scans, train on patches, and validate on one scan. Returns the Dice score of each validation."""

    def cached(count: int, *steps: Any) -> md.CacheDataset:
        head = [
            mt.LoadImaged(KEYS),
            mt.EnsureChannelFirstd(KEYS),
            in_ras(KEYS),
            mt.Spacingd(KEYS, (1.5, 1.5, 2.0), mode=MODES),
            mt.ScaleIntensityRanged("image", -57, 164, 0, 1, clip=True),
            mt.EnsureTyped(KEYS),
        ]
        chain = run.compose([*head, *steps]).set_random_state(0)
        return md.CacheDataset([run.files] * count, chain, num_workers=1, progress=False)

    torch.manual_seed(0)
    crop = mt.RandCropByPosNegLabeld(KEYS, "label", [run.window] * 3, num_samples=4, image_key="image")
    training, validation = run.loader(cached(TRAINING_SCANS, crop), batch_size=2, shuffle=True), run.loader(cached(1))
    network = Network(torch.tensor([0.26, 0.46])).to(run.device)
    optimizer, scores = torch.optim.Adam(network.parameters(), 1e-4), []
    one_hot = run.compose([_SOFTMAX, mt.AsDiscreted(["pred", "label"], argmax=[True, False], to_onehot=2)])
    predict = run.predictor(network, [_SOFTMAX, _ARGMAX], sw_batch_size=4, overlap=0.5)
    for epoch in range(1, EPOCHS + 1):
        for batch in training:
            images, labels = (batch[key].to(run.device) for key in KEYS)
            with run.network_time():
                optimizer.zero_grad()
                logits = network(images)
                torch.nn.functional.cross_entropy(logits, labels[:, 0].long()).backward()
                optimizer.step()
            for patch in md.decollate_batch({"pred": logits, "label": labels}):
                one_hot(patch)  # what the bundle's training metric is given
        if epoch % VALIDATION_INTERVAL == 0:
            dice = DiceMetric(include_background=False, num_classes=2)
            for batch in validation:
                dice(predict(batch), list(batch["label"].to(run.device)))
            scores.append(float(dice.aggregate()))  # type: ignore[arg-type]
    return scores


def infer(run: Run) -> Path:
    """Segment one scan at 3 mm, and save the labels on the scan's own grid. Returns their file."""
    before = run.compose(
        [
            mt.LoadImaged("image"),
            mt.EnsureTyped("image"),
            mt.EnsureChannelFirstd("image"),
            in_ras("image"),
            mt.Spacingd("image", (3.0, 3.0, 3.0), mode="bilinear"),
            mt.NormalizeIntensityd("image", nonzero=True),
            mt.ScaleIntensityd("image", -1.0, 1.0),
        ]
    )
    save = mt.SaveImaged("pred", output_dir=run.folder, separate_folder=False, print_log=False)
    after = [_SOFTMAX, _ARGMAX, mt.Invertd("pred", before, "image", nearest_interp=True), save]
    network = Network(0.08 * torch.arange(BODY_CLASSES) - 0.98).to(run.device)
    predict = run.predictor(network, after, overlap=0.25, mode="gaussian", padding_mode="replicate")
    for batch in run.loader(md.Dataset([{"image": run.files["image"]}], before)):
        predict(batch)
    return run.folder / "scan_trans.nii.gz"


def write_inputs(job: Callable[[Run], Any], folder: Path, shrink: int) -> Files:
    """A trunk with one organ to train on, or a scan as long as a body."""
    shape = [side // shrink for side in (SHAPE if job is train else BODY_SHAPE)]
    return write_scan(folder, "scan.nii.gz", ct(shape, organs=1) if job is train else ct(shape, BODY_MILLIMETRES))


def _measure(job: Callable[[Run], Any], fresh: Run) -> Row:
    run, times = replace(fresh), []
    peak = timed(run.device, lambda: times.append(milliseconds(run.device, job, run) / 1e3)).peak_mb()
    return {"outside_s": times[0] - run.in_network, "network_s": run.in_network, "peak_mb": peak}


def jobs(bench: Bench) -> Table:
    shrink, device = _SHRINK if bench.small else 1, bench.device
    table = Table(f"whole jobs from .nii.gz files on {device}, without workers: seconds outside the network and in it")
    for title, job in ("training", train), ("inference", infer):
        with tempfile.TemporaryDirectory() as name:
            files = write_inputs(job, folder := Path(name), shrink)
            runs = {way: Run(way == OURS, files, folder / way, device, WINDOW // shrink) for way in (OURS, STOCK)}
            table.rows += bench.compare({way: partial(_measure, job, run) for way, run in runs.items()}, 1, job=title)
    shapes = (" x ".join(str(side // shrink) for side in shape) for shape in (SHAPE, BODY_SHAPE))
    table.notes += [
        f"training: caches {TRAINING_SCANS + 1} scans of {next(shapes)}, trains on {TRAINING_SCANS} for {EPOCHS} "
        f"epochs, and validates on one after every {VALIDATION_INTERVAL}.",
        f"inference: {BODY_CLASSES} classes at 3 mm for one scan of {next(shapes)}, saved on its own grid.",
        "Our loader works while the network does. On a CPU they share the cores, which `network_s` shows.",
    ]
    return table
