"""The command `check`, and the loader or dataset that its options name."""

from __future__ import annotations

import argparse
import json
import re
from pathlib import Path
from typing import Any
from unittest import mock

import monai.data as md
from torch.utils.data import DataLoader, Dataset, IterableDataset

from monai_gpu import checks
from monai_gpu.cli.config import BuildError, Config, read_file
from monai_gpu.cli.folders import pair_files
from monai_gpu.cli.inputs import chain_for, find_cases
from monai_gpu.utils.errors import InputError

_USUAL_IDS = ("train::dataloader", "train_dataloader", "train_loader", "dataloader", "train::dataset", "train_dataset")


def check(args: argparse.Namespace) -> int:
    """Check a bundle's loader against MONAI's, or check this machine.

    With a CONFIG (a bundle's folder or its configs), or --images: whether monai_gpu.DataLoader gives MONAI's batches,
    both speeds, and the change that gains most. Without: versions, each backend against the reference, the loader's
    ordering under stress, and the result and speed of a typical chain. The exit status is 1 if anything differs.
    """
    if args.datalist and (args.images or not args.configs):
        raise InputError("--datalist needs a CONFIG, and does not go with --images")
    if args.data_dir and not args.datalist:
        raise InputError("--data-dir needs --datalist; to change a bundle's own folder, use --set dataset_dir=DIR")
    if any((args.configs, args.id, args.set, args.images, args.labels)):
        source = _own_source(args) if args.configs and not (args.images or args.labels) else None
        source = _chain_on_scans(args) if source is None else source
        sizes = {"batch_size": args.batch_size, "num_workers": args.workers, "batches": args.batches}
        report = checks.check(source, device=args.device, seed=args.seed, seconds=args.seconds, **sizes)
    else:
        print("Checking this machine. The first run also compiles kernels, which takes a while.", flush=True)
        report = checks.check(device=args.device, seed=args.seed)
    if args.explain and report.plan:
        report.add("plan", report.plan)
    print(report)
    return 0 if report.passed else 1


def _chain_on_scans(args: argparse.Namespace) -> md.Dataset:
    cases = find_cases(args, (args.batch_size or 2) * args.batches)
    chain, keys = chain_for(args, cases)
    # The cases that were opened stand for all, as the advice depends on how many there are.
    total = len(pair_files(args.images, args.labels) if args.images else cases)
    return md.Dataset([cases[index % len(cases)].item(keys) for index in range(total)], chain)


def _own_source(args: argparse.Namespace) -> object:
    """The configs' loader or dataset, with the items of ``--datalist`` if given. None if they give only a chain."""
    config = Config(args.configs, args.set)
    items = _read_datalist(args.datalist, args.section, args.data_dir, args.scratch) if args.datalist else None
    if (name := _source_id(config, args.id)) is None:
        return items and md.Dataset(items, config.chain(args.id))
    given = [f"--set {pair}" for pair in args.set if re.search("data|dir|root|path", pair.partition("=")[0])]
    given += [f"--datalist {args.datalist}"] if args.datalist else []
    fix = f"check {' and '.join(given)}" if given else "say where the data is with --set dataset_dir=DIR or --datalist"
    problem = f"{config.name}: '{name}' has no items; {fix}"
    try:
        source = _build_unfilled(config, name, items, args.scratch / "cache")
        dataset = source.dataset if isinstance(source, DataLoader) else source
        if not isinstance(source, Dataset | DataLoader):
            raise InputError(f"{config.name}: '{name}' is a {type(source).__name__}, not a loader or a dataset")
        if isinstance(dataset, IterableDataset) or len(dataset):  # type: ignore[arg-type]
            print(f"Data: '{name}' of {config.name} (a config is code: use only those you trust)", flush=True)
            return source
    except BuildError as error:
        if "num_samples=0" not in str(error):  # which a loader that shuffles says of an empty dataset
            problem = f"{str(error).rstrip('.,')}; if the data was not found, {fix}"
    if args.id or given or any(path.is_dir() for path in args.configs):
        raise InputError(problem)
    print(f"Warning: your own data is NOT checked. {problem}", flush=True)
    return None


def _read_datalist(file: Path, section: str, folder: Path | None, scratch: Path) -> list[dict[str, object]]:
    """The items of a JSON list, or of one section of a Decathlon file, with their paths as MONAI completes them."""
    content = read_file(file)
    if folder is not None and not folder.is_dir():
        raise InputError(f"{folder}: no such folder")
    if isinstance(content, dict):
        if section not in content:
            sections = ", ".join(name for name, value in content.items() if isinstance(value, list)) or "none"
            raise InputError(f"{file}: has no section '{section}'; choose one with --section (its lists: {sections})")
        content = content[section]
    if not (isinstance(content, list) and content and all(isinstance(item, dict | str) for item in content)):
        raise InputError(f'{file}: the items must be a list like [{{"image": "a.png", "label": 1}}], and not empty')
    listed = scratch / "datalist.json"
    listed.write_text(json.dumps({"items": [{"image": one} if isinstance(one, str) else one for one in content]}))
    return md.load_decathlon_datalist(listed, False, "items", (folder or file.parent).resolve())


def _source_id(config: Config, given: str | None) -> str | None:
    """None if the configs have no loader or dataset, or `given` names something else."""
    targets = config.components
    loaders, datasets = ([name for name in targets if targets[name].endswith(end)] for end in ("Loader", "Dataset"))
    found = loaders or datasets
    if given is not None:
        if given not in config.parser:
            raise InputError(f"{config.name}: has no id '{given}' (its loaders: {', '.join(found) or 'none'})")
        name = config.followed(given)
        return name if name in (*loaders, *datasets) or name.lower().endswith(("loader", "dataset")) else None
    usual = [name for name in _USUAL_IDS if name in found][:1] or [name for name in found if "train" in name] or found
    if len(usual) > 1:
        raise InputError(f"{config.name}: say which of {', '.join(usual)} to check with --id")
    return usual[0] if usual else None


def _build_unfilled(config: Config, name: str, items: list[dict[str, object]] | None, cache: Path) -> object:
    """A cache in memory is left empty, for the check to fill with the items that it reads. No folder is made."""
    persist = md.PersistentDataset.__init__

    def init(self: Any, data: Any, transform: Any, cache_dir: str | None = None, *args: Any, **kwargs: Any) -> None:
        is_new = cache_dir is not None and not Path(cache_dir).exists()
        persist(self, data, transform, cache if is_new else cache_dir, *args, **kwargs)

    if items is not None:
        holder = config.followed(f"{name}::dataset") if config.components.get(name, "").endswith("Loader") else name
        if f"{holder}::data" not in config.all:
            raise InputError(f"{config.name}: '{holder}' has no argument `data` for --datalist to replace; use --set")
        # As an expression, since MONAI would make a component of every entry, and take "@a.png" for a reference.
        config.all[holder]["data"] = "$_monai_gpu_items"
    for one, target in config.components.items():
        if target.rpartition(".")[2] == "LMDBDataset":
            print("An LMDBDataset would store every item first, so a PersistentDataset stands in for it")
            kept = {key: value for key, value in config.all[one].items() if key in ("data", "transform")}
            config.parser[one] = kept | {"_target_": "PersistentDataset", "cache_dir": str(cache)}
    with (
        mock.patch.object(md.CacheDataset, "_fill_cache", lambda self, indices=None: [None] * self.cache_num),
        mock.patch.object(md.PersistentDataset, "__init__", init),
    ):
        return config.build(name, _monai_gpu_items=items)
