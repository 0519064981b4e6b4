"""Draw a scan and several augmented versions of it into a PNG.

Labels are overlaid, volumes are shown in three planes, and voxels keep their true aspect.
"""

from __future__ import annotations

import argparse
from pathlib import Path
from typing import Any

import monai.transforms as mt
import torch
from monai.data import decollate_batch

from monai_gpu.checks.chains import describe_item, first_random, flat_copy, place_boundaries, run_steps, with_steps
from monai_gpu.checks.synthetic import EXAMPLE
from monai_gpu.cli.inputs import open_cases, prepare
from monai_gpu.cli.options import add_config_options, add_scan_options, make_folder, path, save_picture, whole_number
from monai_gpu.cli.picture import affine_of, column, image_of, render
from monai_gpu.engine.compose import BatchCompose
from monai_gpu.tracing.chains import steps_in
from monai_gpu.utils.errors import InputError, one_line


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_config_options(parser)
    add_scan_options(parser)
    add = parser.add_argument
    add("--id", help="of the chain (default: train::preprocessing, or the only one)")
    add("--case", metavar="NAME", help="the scan to draw, by its file name without the suffix (default: the first)")
    add("--draws", type=whole_number(1, 64), default=4, metavar="N", help="augmented versions (default: %(default)s)")
    add("--out", type=path, default=Path("preview.png"), metavar="FILE", help="(default: %(default)s)")


def run(args: argparse.Namespace) -> int:
    if args.out.suffix.lower() != ".png":  # which also keeps a slip from overwriting a scan or a config
        raise InputError(f"--out {args.out}: name a .png file")
    with open_cases(args, 1, args.case) as cases:
        inputs = prepare(args, cases)
        chain = flat_copy(inputs.chain).set_random_state(args.seed)
        place_boundaries(chain, args.device)
        _keep_metadata(chain)
        torch.manual_seed(args.seed)
        start, name = first_random(chain), describe_item(inputs.items[0], 0)
        original = run_steps(chain, inputs.items[0], name, end=start)[0]
    draws = _draw(with_steps(chain, chain.transforms[start:]), original, args.draws, name)
    keys = inputs.image_key, inputs.label_key
    groups = [
        [column("before the random steps", original, *keys)],
        [column(f"draw {number}", draw, *keys) for number, draw in enumerate(draws, 1)],
    ]
    caption = f"{cases[0].name if args.images else EXAMPLE}; seed {args.seed}"
    picture = render(groups, caption, affine_of(image_of(original, inputs.image_key)))
    make_folder(args.out.parent)
    save_picture(picture, args.out)
    return 0


def _keep_metadata(chain: mt.Compose) -> None:
    """Undo ``track_meta=False``, which changes no voxel but drops the spacing that the picture needs."""
    for step in steps_in(chain):
        converter = getattr(step, "converter", step)
        if isinstance(converter, (mt.EnsureType, mt.ToTensor)):
            converter.track_meta = True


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
