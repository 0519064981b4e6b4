"""From the command line to a chain and items that fit it."""

from __future__ import annotations

import argparse
import tempfile
from collections.abc import Hashable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import monai.transforms as mt

from monai_gpu.checks.chains import flat_copy, with_steps
from monai_gpu.checks.synthetic import EXAMPLE, mri, write_scan
from monai_gpu.cli.config import read_chain
from monai_gpu.cli.pairing import Case, UnpairedError, folded, pair_files
from monai_gpu.cli.recipe import Recipe
from monai_gpu.cli.scans import vet_cases
from monai_gpu.tracing.chains import steps_in
from monai_gpu.utils.errors import InputError

_LABEL_WORDS = ("label", "seg", "mask", "gt", "target")


@dataclass(frozen=True)
class Inputs:
    """A chain, an item for each case, and the keys under which it keeps them (None for array transforms)."""

    chain: mt.Compose
    items: list[Any]
    image_key: Hashable | None
    label_key: Hashable | None


@contextmanager
def open_cases(args: argparse.Namespace, limit: int, name: str | None = None) -> Iterator[list[Case]]:
    """Up to ``limit`` vetted cases from ``--images`` and ``--labels``, or the example's. Says which were taken."""
    if args.labels and not args.images:
        raise InputError("--labels needs --images")
    with tempfile.TemporaryDirectory(prefix="monai_gpu_") as scratch:
        try:
            cases = pair_files(args.images, args.labels) if args.images else _write_example(Path(scratch))
        except OSError as error:
            raise InputError(f"{error.filename}: {error.strerror}") from error
        except UnpairedError as error:
            vet_cases(error.cases, 0, Path(scratch), error.problems)
            raise
        total = len(cases)
        if name is not None:
            names = [folded(case.name) for case in cases]
            if folded(name) not in names:
                first = ", ".join(case.name for case in cases[:5])
                raise InputError(f"--case {name}: there is no such case; the first are {first}")
            cases.insert(0, cases.pop(names.index(folded(name))))
        cases = vet_cases(cases, limit, Path(scratch))
        source = f"{len(cases)} of {total} in {args.images}" if args.images else EXAMPLE
        print(f"Scans: {source}", flush=True)
        yield cases


def _write_example(folder: Path) -> list[Case]:
    for time_point in 0, 1:
        write_scan(folder, f"brain{time_point}.nii", mri(time_point))
    return pair_files(folder, folder)


def prepare(args: argparse.Namespace, cases: Sequence[Case]) -> Inputs:
    """The configs' chain, or else the demo's, with items made from the cases."""
    if not args.configs:
        if args.id or args.set:
            raise InputError("--id and --set need a CONFIG")
        recipe = Recipe.fit(cases, make_labels=False)
        print("Chain: the demo's, in MONAI's own transforms; name a CONFIG to use your own", flush=True)
        return Inputs(recipe.chain(), recipe.items, "image", "label" if cases[0].label else None)
    print(f"Chain: from {', '.join(map(str, args.configs))} (a config is code: use only those you trust)", flush=True)
    chain = read_chain(args.configs, args.id, args.set)
    steps = list(steps_in(chain))
    keys = _file_keys(steps)
    if not any(isinstance(step, (mt.LoadImage, mt.LoadImaged)) for step in steps):
        chain = _with_loading(chain, keys)
    if not keys:
        return Inputs(chain, [case.image for case in cases], None, None)
    image_key, label_key = _roles(keys)
    if label_key is not None and cases[0].label is None:
        if not all(
            getattr(step, "allow_missing_keys", False) for step in steps if label_key in getattr(step, "keys", ())
        ):
            raise InputError(f"the chain reads '{label_key}' too; give the labels with --labels")
        label_key = None
    items = [{image_key: case.image} | ({} if label_key is None else {label_key: str(case.label)}) for case in cases]
    return Inputs(chain, items, image_key, label_key)


def _file_keys(steps: Sequence[Any]) -> list[Hashable]:
    """The keys that the chain loads or, if it loads nothing, those that it works on."""
    readers = [step for step in steps if isinstance(step, mt.LoadImaged)]
    if readers:
        return list(dict.fromkeys(key for step in readers for key in step.keys))
    used = (key for step in steps if isinstance(step, mt.MapTransform) for key in step.keys)
    return list(dict.fromkeys(used))[:2]  # any further ones are made by the chain itself


def _with_loading(chain: mt.Compose, keys: Sequence[Hashable]) -> mt.Compose:
    add_channel = not any(isinstance(step, (mt.EnsureChannelFirst, mt.EnsureChannelFirstd)) for step in steps_in(chain))
    load = (
        mt.LoadImaged(keys, ensure_channel_first=add_channel, allow_missing_keys=True)
        if keys
        else mt.LoadImage(ensure_channel_first=add_channel)
    )
    print(f"The chain loads no files, so {type(load).__name__} is put before it as step 0")
    return with_steps(chain, (load, *flat_copy(chain).transforms))


def _roles(keys: Sequence[Hashable]) -> tuple[Hashable, Hashable | None]:
    if len(keys) > 2:
        raise InputError(f"the chain reads {list(keys)}, but --images and --labels fill two keys; use check --datalist")
    image_key, *others = sorted(keys, key=lambda key: any(word in str(key).lower() for word in _LABEL_WORDS))
    return image_key, others[0] if others else None
