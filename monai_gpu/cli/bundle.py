"""What `check` is given: a bundle's own loader or dataset with its cache unfilled, or a chain on some scans."""

from __future__ import annotations

import argparse
import itertools
import json
import re
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any
from unittest import mock

import monai.data as md
import torch
from monai.bundle import ConfigParser

from monai_gpu.cli.config import TextNumberError, build, read_chain, read_configs
from monai_gpu.cli.entries import Entries
from monai_gpu.cli.inputs import open_cases, prepare
from monai_gpu.cli.pairing import pair_files
from monai_gpu.utils.errors import InputError, one_line

_USUAL_IDS = ("train::dataloader", "train_dataloader", "train_loader", "dataloader", "train::dataset", "train_dataset")


class _NoDataError(InputError):
    """The dataset of the configs cannot be built, or is empty."""


@contextmanager
def open_source(args: argparse.Namespace) -> Iterator[Any]:
    """The configs' own loader or dataset. Else a dataset of their chain, on ``--images`` or the example scan."""
    with ExitStack() as stack:
        source = None
        if args.configs and not (args.images or args.labels):
            try:
                source = _own_source(args, Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="monai_gpu_"))))
            except _NoDataError as error:
                if args.id or _data_options(args) or any(config.is_dir() for config in args.configs):
                    raise
                print(f"Warning: your own data is NOT checked. {error}", flush=True)
        if source is None:
            cases = stack.enter_context(open_cases(args, (args.batch_size or 2) * args.batches))
            inputs = prepare(args, cases)
            # The cases that were opened stand for all, as the advice depends on how many there are.
            total = len(pair_files(args.images, args.labels)) if args.images else len(cases)
            source = md.Dataset(list(itertools.islice(itertools.cycle(inputs.items), total)), inputs.chain)
        yield source


def _own_source(args: argparse.Namespace, scratch: Path) -> Any:
    """What the arguments name, with the items of ``--datalist`` if that is given. None if that is only a chain."""
    where, parser = ", ".join(map(str, args.configs)), read_configs(args.configs, args.set)
    items = read_datalist(args.datalist, args.section, args.data_dir, scratch) if args.datalist else None
    name = _source_id(parser, args.id, where)
    if name is None:
        return None if items is None else md.Dataset(items, read_chain(args.configs, args.id, args.set))
    if items is not None:
        _set_items(parser, name, items, where)
    given = _data_options(args)
    advice = (
        f"check {' and '.join(given)}" if given else "say where the data is with --set dataset_dir=DIR or --datalist"
    )
    empty = f"{where}: '{name}' has no items; {advice}"
    try:
        source = _build_unfilled(parser, name, where, scratch)
    except TextNumberError:
        raise
    except InputError as error:
        if "num_samples=0" in str(error):  # from the sampler of a loader that shuffles
            raise _NoDataError(empty) from error
        raise _NoDataError(f"{str(error).rstrip('.,')}; if the data was not found, {advice}") from error
    if not isinstance(source, torch.utils.data.Dataset | torch.utils.data.DataLoader):
        raise InputError(f"{where}: '{name}' is a {type(source).__name__}, not a loader or a dataset")
    dataset = source.dataset if isinstance(source, torch.utils.data.DataLoader) else source
    if not isinstance(dataset, torch.utils.data.IterableDataset) and not len(dataset):  # type: ignore[arg-type]
        raise _NoDataError(empty)
    print(f"Data: '{name}' of {where} (a config is code: use only those you trust)", flush=True)
    return source


def _data_options(args: argparse.Namespace) -> list[str]:
    """The options with which the user has said where the data is."""
    pairs = [pair for pair in args.set if re.search("data|dir|root|path", pair.partition("=")[0])]
    return [f"--set {pair}" for pair in pairs] + ([f"--datalist {args.datalist}"] if args.datalist else [])


def read_datalist(file: Path, section: str, folder: Path | None, scratch: Path) -> list[Any]:
    """The items of a JSON list, or of one section of a Decathlon file, with their paths as MONAI completes them."""
    try:
        content = json.loads(file.read_bytes())
    except OSError as error:
        raise InputError(f"{file}: {error.strerror}") from error
    except (ValueError, RecursionError) as error:
        raise InputError(f"{file}: is not valid JSON: {one_line(error)}") from error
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
    try:
        return md.load_decathlon_datalist(listed, False, "items", (folder or file.parent).resolve())
    except (TypeError, ValueError) as error:
        raise InputError(f"{file}: {one_line(error)}") from error


def _source_id(parser: ConfigParser, given: str | None, where: str) -> str | None:
    """None if the configs have no loader or dataset, or `given` names something else."""
    targets = {name: str(node["_target_"]) for name, node in Entries(parser).components.items()}
    loaders, datasets = ([name for name in targets if targets[name].endswith(end)] for end in ("Loader", "Dataset"))
    if given is not None:
        if given not in parser:
            raise InputError(f"{where}: has no id '{given}' (its loaders: {', '.join(loaders or datasets) or 'none'})")
        name = Entries(parser).followed(given)
        return name if name in (*loaders, *datasets) or name.lower().endswith(("loader", "dataset")) else None
    for found in (loaders, datasets):
        usual = [name for name in _USUAL_IDS if name in found] or [name for name in found if "train" in name] or found
        if len(usual) > 1 and usual[0] not in _USUAL_IDS:
            raise InputError(f"{where}: say which of {', '.join(usual)} to check with --id")
        if usual:
            return usual[0]
    return None


def _set_items(parser: ConfigParser, name: str, items: list[Any], where: str) -> None:
    if isinstance(node := parser.get(name), dict) and str(node.get("_target_")).endswith("Loader"):
        node = parser.get(name := Entries(parser).followed(f"{name}::dataset"))
    if not (isinstance(node, dict) and "data" in node):
        raise InputError(f"{where}: '{name}' has no argument `data` for --datalist to replace; use --set")
    # As an expression, since MONAI would make a component of every entry, and take "@a.png" for a reference.
    parser.globals["_monai_gpu_items"] = items
    node["data"] = "$_monai_gpu_items"


def _build_unfilled(parser: ConfigParser, name: str, where: str, scratch: Path) -> Any:
    """A cache in memory is left empty, for the check to fill with the items that it reads. No folder is made."""
    persist = md.PersistentDataset.__init__

    def init(self: Any, data: Any, transform: Any, cache_dir: Any = None, *args: Any, **kwargs: Any) -> None:
        is_new = cache_dir is not None and not Path(cache_dir).exists()
        persist(self, data, transform, scratch / "cache" if is_new else cache_dir, *args, **kwargs)

    for node in Entries(parser).components.values():
        if str(node["_target_"]).rpartition(".")[2] == "LMDBDataset":
            print("An LMDBDataset would store every item first, so a PersistentDataset stands in for it")
            kept = {key: value for key, value in node.items() if key in ("data", "transform")}
            node.clear()
            node.update(kept, _target_="PersistentDataset", cache_dir=str(scratch / "cache"))
    with (
        mock.patch.object(md.CacheDataset, "_fill_cache", lambda self, indices=None: [None] * self.cache_num),
        mock.patch.object(md.PersistentDataset, "__init__", init),
    ):
        return build(parser, name, where)
