"""Draw a scan and several augmented versions of it into a PNG.

Labels are overlaid, volumes are shown in three planes, and voxels keep their true aspect.
"""

from __future__ import annotations

import argparse
from typing import Any

import monai.transforms as mt
import torch
from monai.data import decollate_batch

from monai_gpu.checks.chains import first_random, flat_copy, place_boundaries, run_steps, with_steps
from monai_gpu.checks.synthetic import EXAMPLE
from monai_gpu.cli.inputs import chain_for, find_cases
from monai_gpu.cli.picture import column, render
from monai_gpu.engine.compose import BatchCompose
from monai_gpu.tracing.chains import steps_in
from monai_gpu.utils.errors import InputError, one_line


def run(args: argparse.Namespace) -> int:
    if args.out.suffix.lower() != ".png":  # which also keeps a slip from overwriting a scan or a config
        raise InputError(f"--out {args.out}: name a .png file")
    (case,) = find_cases(args, 1, args.case)
    chain, keys = chain_for(args, [case])
    chain = flat_copy(chain).set_random_state(args.seed)
    place_boundaries(steps_in(chain), args.device)
    _keep_metadata(chain)
    torch.manual_seed(args.seed)
    start, name = first_random(chain), str(case.images[0])
    original = run_steps(chain, case.item(keys), name, end=start)[0]
    draws = _draw(with_steps(chain, chain.transforms[start:]), original, args.draws, name)
    before = column("before the random steps", original, keys)
    after = [column(f"draw {number}", draw, keys) for number, draw in enumerate(draws, 1)]
    picture = render([[before], after], f"{case.name if args.images else EXAMPLE}; seed {args.seed}", before.affine)
    args.out.parent.mkdir(parents=True, exist_ok=True)
    picture.save(args.out, "PNG")
    print(f"Wrote {args.out}")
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
