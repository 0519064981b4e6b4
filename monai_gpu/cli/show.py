"""The commands that show augmentation at work, `demo` and `preview`."""

from __future__ import annotations

import argparse
from collections.abc import Iterable
from typing import Any

import monai.transforms as mt
import torch
from monai.data import Dataset, decollate_batch
from monai.losses import DiceCELoss
from monai.networks.nets import UNet
from monai.utils import set_determinism
from torch.utils.data import RandomSampler
from tqdm import tqdm

from monai_gpu.bench.comparing import Bench
from monai_gpu.bench.loaders import both_loaders
from monai_gpu.checks.copies import first_random, flat_copy, place_boundaries, run_steps, with_steps
from monai_gpu.checks.machine import describe_device
from monai_gpu.checks.synthetic import EXAMPLE, KEYS
from monai_gpu.cli.inputs import Recipe, chain_for, find_cases, fit_recipe
from monai_gpu.cli.picture import column_of, render
from monai_gpu.data.dataloader import DataLoader
from monai_gpu.engine.compose import BatchCompose
from monai_gpu.tracing.chains import steps_in
from monai_gpu.utils.devices import resolve_device
from monai_gpu.utils.errors import InputError, one_line

_BATCH_SIZE = 4
_MOST_CASES = 8  # they are all kept in memory
_TIMED_BATCHES = 10


def demo(args: argparse.Namespace) -> None:
    """Train a small UNet through the loader, time the loader beside MONAI's, and draw one batch.

    By default it uses a brain MRI that nibabel installs, so nothing is downloaded. Scans that come without labels get
    synthetic ones, made by thresholding.
    """
    device = resolve_device(args.device)
    set_determinism(args.seed)
    cases = find_cases(args, _MOST_CASES)
    recipe = fit_recipe(cases, make_labels=True)
    if len(recipe.label_values) < 2:
        raise InputError(f"{args.labels}: the labels hold nothing but background")
    if max(recipe.patch) < 8:
        raise InputError(f"{args.images}: the scans share only {recipe.patch} voxels, too few to train on")
    args.out.mkdir(parents=True, exist_ok=True)
    chain, start = recipe.chain, first_random(recipe.chain)
    volumes = [run_steps(chain, case.item(KEYS), str(case.images[0]), end=start)[0] for case in cases]
    labels = "your labels" if args.labels else "synthetic labels, made by thresholding"
    print(f"Batches: {_BATCH_SIZE} patches of {recipe.patch}; {len(recipe.label_values)} classes in {labels}")
    print(f"Device: {describe_device(device)}", flush=True)

    def options(batches: int) -> dict[str, Any]:
        return {"batch_size": _BATCH_SIZE, "sampler": RandomSampler(volumes, num_samples=batches * _BATCH_SIZE)}

    dataset = Dataset(volumes, chain.transforms[start:])
    loader = DataLoader(dataset, args.workers, device=device, **options(args.steps))
    losses, batch = _train(loader, recipe, len(volumes[0]["image"]), device)
    print(f"Loss: {losses[0]:.3f} at the first step, {losses[-1]:.3f} at the last")

    contenders = both_loaders(dataset, args.workers, device, **options(_TIMED_BATCHES))
    rows = Bench(device, (), args.workers).compare(contenders, 3)
    fast, slow = (1e3 * _TIMED_BATCHES * _BATCH_SIZE / row["ms"] for row in rows)
    print(
        f"Loading alone, with {args.workers} workers: {fast:.0f} patches/s from monai_gpu.DataLoader, "
        f"{slow:.0f} from MONAI's DataLoader ({fast / slow:.1f}x)"
    )

    columns = [column_of(f"patch {n}", sample, KEYS) for n, sample in enumerate(decollate_batch(batch), 1)]
    caption = f"One augmented batch of {f'your scans, with {labels}' if args.images else EXAMPLE}"
    render([columns], caption).save(args.out / "batch.png")
    print(f"Wrote {args.out / 'batch.png'}")


def _train(loader: Iterable[Any], recipe: Recipe, channels: int, device: torch.device) -> tuple[list[float], Any]:
    """Return the loss at each step, and the last batch."""
    stride = tuple(2 if size >= 8 else 1 for size in recipe.patch)
    classes = len(recipe.label_values)
    model = UNet(len(stride), channels, classes, (8, 16, 32), (stride, stride))  # type: ignore[arg-type]
    model.to(device)
    criterion = DiceCELoss(to_onehot_y=True, softmax=True)
    optimizer = torch.optim.Adam(model.parameters(), lr=1e-2)
    losses = []
    with tqdm(loader, desc="Training", unit="step") as progress:
        for batch in progress:  # already on the device
            loss = criterion(model(batch["image"]), batch["label"])
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            losses.append(loss.item())
            progress.set_postfix(loss=f"{losses[-1]:.3f}", refresh=False)
    return losses, batch


def preview(args: argparse.Namespace) -> None:
    """Draw a scan and several augmented versions of it into a PNG.

    Labels are overlaid, volumes are shown in three planes, and voxels keep their true aspect.
    """
    if args.out.suffix.lower() != ".png":  # which also keeps a slip from overwriting a scan or a config
        raise InputError(f"--out {args.out}: name a .png file")
    (case,) = find_cases(args, 1, args.case)
    chain, keys = chain_for(args, [case])
    chain = flat_copy(chain).set_random_state(args.seed)
    place_boundaries(steps_in(chain), args.device)
    for converter in (getattr(step, "converter", step) for step in steps_in(chain)):
        if isinstance(converter, mt.EnsureType | mt.ToTensor):
            converter.track_meta = True  # which changes no voxel, and keeps the spacing that the picture needs
    torch.manual_seed(args.seed)
    start, name = first_random(chain), str(case.images[0])
    original = run_steps(chain, case.item(keys), name, end=start)[0]
    draws = _draw(with_steps(chain, chain.transforms[start:]), original, args.draws, name)
    before = column_of("before the random steps", original, keys)
    after = [column_of(f"draw {number}", draw, keys) for number, draw in enumerate(draws, 1)]
    picture = render([[before], after], f"{case.name if args.images else EXAMPLE}; seed {args.seed}", before.affine)
    args.out.parent.mkdir(parents=True, exist_ok=True)
    picture.save(args.out, "PNG")
    print(f"Wrote {args.out}")


def _draw(tail: mt.Compose, original: Any, count: int, name: str) -> list[Any]:
    run = BatchCompose(tail)
    try:
        try:
            samples = decollate_batch(run([original] * count))  # as one batch, for the steps that mix samples
        except (ValueError, RuntimeError):  # draws may differ in size
            samples = [sample for _ in range(count) for sample in decollate_batch(run([original]))]
    except Exception as error:  # a user's step can raise anything
        raise InputError(f"{name}: the random steps fail on it: {one_line(error)}") from error
    return list(samples[:count])
