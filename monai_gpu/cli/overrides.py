"""The command `overrides`, and its rules for what a bundle can have switched."""

from __future__ import annotations

import argparse
import itertools
import re
import sys
from collections.abc import Iterator
from contextlib import redirect_stdout
from typing import Any
from unittest import mock

import yaml
from monai.bundle import ConfigParser

from monai_gpu.cli.config import Config, target_of
from monai_gpu.inferers.postprocessing import split_postprocessing
from monai_gpu.tracing.chains import steps_in
from monai_gpu.utils.errors import InputError, name_step

Overrides = Iterator[tuple[str, object]]  # ids with their new values

_OURS = {
    "Compose": "monai_gpu.Compose",
    "DataLoader": "monai_gpu.DataLoader",
    "ThreadDataLoader": "monai_gpu.DataLoader",
    "SlidingWindowInferer": "monai_gpu.SlidingWindowInferer",
}
_LOOK_ALIKES = re.compile(r"Compose$|DataLoader$|SlidingWindow\w*$|SliceInferer$")
_IN_EXPRESSION = re.compile(rf"\b({'|'.join(_OURS)}|sliding_window_inference)\(")


def overrides(args: argparse.Namespace) -> None:
    """Print the override file that switches a bundle to monai_gpu.

    It switches every Compose, every loader and the sliding windows, and moves post-processing into those where that
    changes no result. Standard error says what was left, and why. No file is changed, and no data is needed.

        monai-gpu overrides configs/train.json > configs/monai_gpu.yaml
        python -m monai.bundle run --config_file "['configs/train.json', 'configs/monai_gpu.yaml']"
    """
    # The notes go to standard error. So does whatever the bundle's scripts print, which must leave no files either.
    with redirect_stdout(sys.stderr), mock.patch.object(sys, "dont_write_bytecode", True):
        overrides = {name.replace("::", "#"): value for name, value in _switch(Config(args.configs, args.set))}
        if not overrides:
            print("There is nothing to switch.")
    print("# Switches a bundle to monai_gpu. Name it last, after the configs that it was made for.")
    print(yaml.safe_dump(overrides, sort_keys=False, width=120), end="")


def _switch(config: Config) -> Overrides:
    for name, node in config.all.items():
        if (kind := _monai_class(node)) in _OURS:
            yield f"{name}::_target_", _OURS[kind]
            if kind.endswith("DataLoader"):
                yield from _give_device(config, name)
        elif reason := _why_left(node):
            print(f"Left '{name}': {reason}.")
    numbered = (f"monai_gpu_postprocessing{number or ''}" for number in itertools.count())
    unused = (name for name in numbered if name not in config.all)
    for inferer in (name for name, node in config.all.items() if _monai_class(node) == "SlidingWindowInferer"):
        evaluator = next(iter(config.users_of(inferer, "inferer")), None)
        steps = f"{evaluator}::postprocessing"
        if reason := _obstacle(config, inferer, evaluator) or _describe_split(config, steps, inferer):
            print(f"Moved no post-processing into '{inferer}': {reason}.")
        else:  # it is divided when the bundle runs, so the file stays right if a later config changes the steps
            parts = next(unused)
            yield parts, {"_target_": "monai_gpu.split_postprocessing", "postprocessing": config.value_of(steps)}
            yield f"{inferer}::postprocessing", f"$@{parts}[0]"
            yield steps, f"$@{parts}[1]"


def _monai_class(node: object) -> str:
    """The name of a component's class, if that is MONAI's: a short `_target_` is looked up there."""
    module, _, name = target_of(node).rpartition(".")
    return name if module.partition(".")[0] in ("", "monai") else ""


def _why_left(node: object) -> str | None:
    """For an entry that the user may expect to be switched."""
    target, text = target_of(node), node if isinstance(node, str) else ""
    if text.startswith("$") and (call := _IN_EXPRESSION.search(text)):
        return f"its expression calls {call[1]} itself; write that with `_target_` to have it switched"
    if text.startswith("%") and (file := ConfigParser.split_path_id(text[1:])[0]):
        return f"it is copied from {file} after the overrides are applied"
    is_users_inferer = target.endswith("Inferer") and not _monai_class(node)
    if not target.startswith("monai_gpu.") and (is_users_inferer or _LOOK_ALIKES.search(target)):
        return f"ours stand for MONAI's plain classes, and {target} may behave otherwise"
    return None


def _give_device(config: Config, loader: str) -> Overrides:
    """That of the engine that reads the loader, which may keep large scans on the host. Else the bundle's."""
    engines = config.users_of(loader, "train_data_loader", "val_data_loader")
    devices = [config.value_of(f"{one}::device") for one in engines if "device" in config.all[one]]
    devices = devices or (["@device"] if "device" in config.all else [])
    if devices and devices.count(devices[0]) == len(devices):
        yield f"{loader}::device", devices[0]
    else:
        reason = "its engines name different ones" if devices else "the config has no `device`"
        print(f"Gave '{loader}' no device, as {reason}. Its batches stay on the host.")


def _obstacle(config: Config, inferer: str, evaluator: str | None) -> str | None:
    """Why something may need the scores, which the inferer would no longer return."""
    if evaluator is None:
        return "no evaluator has it as its `inferer`"
    if _monai_class(node := config.all[evaluator]) != "SupervisedEvaluator":
        return f"'{evaluator}' is a {target_of(node)}, which may need the scores"
    if node.get("postprocessing") is None:
        return f"'{evaluator}' has none"
    if others := [one for one in config.readers_of(inferer) if one != f"{evaluator}::inferer"]:
        return f"'{others[0]}' uses it too"
    if others := config.readers_of(f"{evaluator}::postprocessing"):
        return f"'{others[0]}' uses that of '{evaluator}' too"
    for option, default in {"decollate": True, "compile": False, "iteration_update": None}.items():
        if option in node and config.all.get(config.followed(f"{evaluator}::{option}")) != default:
            return f"'{evaluator}' sets `{option}`"
    for name, value in config.all.items():
        if isinstance(value, str) and "FORWARD_COMPLETED" in value:
            return f"'{name}' may look at the scores"
    for name in config.components_in(f"{evaluator}::val_handlers", nested=False):
        if not (_monai_class(config.all[name]) or config.components[name].startswith("ignite.")):
            return f"the handler '{name}' is not MONAI's, and may look at the scores"
    return None


def _describe_split(config: Config, steps: str, inferer: str) -> str | None:
    """Note which steps will move, or return why none can."""
    try:
        if any(config.components[one].endswith("Dataset") for one in config.components_in(steps)):
            raise InputError("it needs a dataset")
        chain: Any = config.build(steps)
    except InputError as error:
        print(f"Which steps move into '{inferer}' is settled when the bundle runs ({error}).")
        return None
    moved, kept = split_postprocessing(chain)
    if moved is None:
        first = next(map(name_step, steps_in(chain)), "nothing")
        return f"it starts with {first}, which cannot be streamed, or needs other keys or the steps after it"
    print(f"Moved into '{inferer}': {', '.join(map(name_step, steps_in(moved)))}.")
    if names := ", ".join(map(name_step, steps_in(kept))):
        print(f"Left with the evaluator, as they need other keys or whole predictions: {names}.")
    return None
