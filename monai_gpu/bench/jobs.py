"""Two whole jobs, laid out as the model zoo's spleen and whole-body bundles, with a small network."""

from __future__ import annotations

import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import monai.data as md
import monai.inferers
import monai.transforms as mt
import torch
from monai.metrics import DiceMetric

from monai_gpu.bench.comparing import OURS, STOCK, Bench, Row, Table, milliseconds, peak_mb
from monai_gpu.bench.scans import SHAPE
from monai_gpu.checks.synthetic import KEYS, MODES, Files, ct, in_ras, write_scan
from monai_gpu.data.dataloader import DataLoader
from monai_gpu.engine.single.compose import Compose
from monai_gpu.inferers.postprocessing import split_postprocessing
from monai_gpu.inferers.sliding_window import SlidingWindowInferer
from monai_gpu.utils.devices import synchronize
from monai_gpu.utils.memory import allocate

TRAINING_SCANS, EPOCHS, VALIDATION_INTERVAL = 4, 10, 5
BODY_SHAPE, BODY_MILLIMETRES, BODY_CLASSES = (512, 512, 320), (0.8, 0.8, 5.0), 105
WINDOW = 96
_SHRINK = 6  # of each side, when small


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
        timed, chain = torch.no_grad()(self.network_time()(network.forward)), self.compose(after)
        inferer = monai.inferers.SlidingWindowInferer(self.window, **options)
        if self.ours:  # as `monai-gpu overrides` switches a bundle
            streamed, chain = split_postprocessing(chain)
            inferer = SlidingWindowInferer(self.window, **options, postprocessing=streamed)

        def predict(batch: Any) -> list[Any]:
            images = batch["image"].to(self.device)
            samples = md.decollate_batch({"image": images, "pred": inferer(images, timed)})
            return [chain(sample)["pred"] for sample in samples]

        return predict


def _to_classes() -> list[Any]:
    return [mt.Activationsd("pred", softmax=True), mt.AsDiscreted("pred", argmax=True)]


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
    softmax, _ = _to_classes()
    one_hot = run.compose([softmax, mt.AsDiscreted(["pred", "label"], argmax=[True, False], to_onehot=2)])
    predict = run.predictor(network, _to_classes(), sw_batch_size=4, overlap=0.5)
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
    after = [*_to_classes(), mt.Invertd("pred", before, "image", nearest_interp=True), save]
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
    peak = peak_mb(run.device, lambda: times.append(milliseconds(run.device, job, run) / 1e3))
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
