"""Print the override file that switches a bundle to monai_gpu.

It switches every Compose, every loader and the sliding windows, and moves post-processing into those where that
changes no result. Standard error says what was left, and why. No file is changed, and no data is needed.

    monai-gpu overrides configs/train.json > configs/monai_gpu.yaml
    python -m monai.bundle run --config_file "['configs/train.json', 'configs/monai_gpu.yaml']"
"""

from __future__ import annotations

import argparse
import copy
import itertools
import re
import sys
from contextlib import redirect_stdout
from typing import Any
from unittest import mock

import yaml
from monai.bundle import ConfigParser

from monai_gpu.cli.config import build, read_configs
from monai_gpu.cli.entries import Entries, monai_class
from monai_gpu.cli.options import add_config_options
from monai_gpu.inferers.splitting import split_postprocessing
from monai_gpu.tracing.chains import steps_in
from monai_gpu.utils.errors import InputError, name_step

_OURS = {
    "Compose": "monai_gpu.Compose",
    "DataLoader": "monai_gpu.DataLoader",
    "ThreadDataLoader": "monai_gpu.DataLoader",
    "SlidingWindowInferer": "monai_gpu.SlidingWindowInferer",
}
_LOOK_ALIKES = re.compile(r"Compose$|DataLoader$|SlidingWindow\w*$|SliceInferer$")
_IN_EXPRESSION = re.compile(rf"\b({'|'.join(_OURS)}|sliding_window_inference)\(")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_config_options(parser, required=True)


def run(args: argparse.Namespace) -> int:
    switch = _Switch(read_configs(args.configs, args.set))
    # Building the post-processing imports the bundle's scripts, which must leave nothing there or in our output.
    with redirect_stdout(sys.stderr), mock.patch.object(sys, "dont_write_bytecode", True):
        switch.switch_all()
    for note in switch.notes if switch.overrides else [*switch.notes, "There is nothing to switch."]:
        print(note, file=sys.stderr)
    print("# Switches a bundle to monai_gpu. Name it last, after the configs that it was made for.")
    print(yaml.safe_dump(switch.overrides, sort_keys=False, width=120), end="")
    return 0


class _Switch:
    """Collects the `overrides` for a config, and `notes` for the user."""

    def __init__(self, parser: ConfigParser) -> None:
        self.overrides: dict[str, Any] = {}
        self.notes: list[str] = []
        self._parser, self._entries = parser, Entries(parser)

    def switch_all(self) -> None:
        inferers = []
        for name, node in self._entries.all.items():
            if isinstance(node, str):
                self._note_unreachable(name, node)
            elif (kind := monai_class(node)) in _OURS:
                self._set(f"{name}::_target_", _OURS[kind])
                if kind.endswith("DataLoader"):
                    self._give_device(name)
                inferers += [name] if kind == "SlidingWindowInferer" else []
            elif _looks_alike(node):
                self._leave(name, f"ours stand for MONAI's plain classes, and {_target_of(node)} may behave otherwise")
        for name in inferers:
            self._move_postprocessing(name)

    def _set(self, name: str, value: Any) -> None:
        self.overrides[name.replace("::", "#")] = value

    def _leave(self, name: str, reason: str) -> None:
        self.notes.append(f"Left '{name}': {reason}.")

    def _note_unreachable(self, name: str, text: str) -> None:
        if text.startswith("$") and (call := _IN_EXPRESSION.search(text)):
            self._leave(name, f"its expression calls {call[1]} itself; write that with `_target_` to have it switched")
        elif text.startswith("%") and (file := ConfigParser.split_path_id(text[1:])[0]):
            self._leave(name, f"it is copied from {file} after the overrides are applied")

    def _give_device(self, loader: str) -> None:
        """That of the engine that reads the loader, which may keep large scans on the host. Else the bundle's."""
        engines = self._entries.users_of(loader, "train_data_loader", "val_data_loader")
        devices = [self._entries.value_of(f"{one}::device") for one in engines if "device" in self._entries.all[one]]
        devices = devices or (["@device"] if "device" in self._entries.all else [])
        if devices and devices.count(devices[0]) == len(devices):
            self._set(f"{loader}::device", devices[0])
        else:
            reason = "its engines name different ones" if devices else "the config has no `device`"
            self.notes.append(f"Gave '{loader}' no device, as {reason}. Its batches stay on the host.")

    def _move_postprocessing(self, inferer: str) -> None:
        evaluator = next(iter(self._entries.users_of(inferer, "inferer")), None)
        if evaluator is None:
            self.notes.append(f"Moved no post-processing into '{inferer}': no evaluator has it as its `inferer`.")
            return
        steps = f"{evaluator}::postprocessing"
        if reason := self._obstacle(inferer, evaluator) or self._describe_split(steps, inferer):
            self.notes.append(f"Moved no post-processing into '{inferer}': {reason}.")
            return
        # The chain is divided when the bundle runs, so the file stays right if a later config changes the steps.
        names = (f"monai_gpu_postprocessing{number or ''}" for number in itertools.count())
        parts = next(name for name in names if name not in self._entries.all and name not in self.overrides)
        chain = self._entries.value_of(steps)
        self._set(parts, {"_target_": "monai_gpu.split_postprocessing", "postprocessing": chain})
        self._set(f"{inferer}::postprocessing", f"$@{parts}[0]")
        self._set(steps, f"$@{parts}[1]")

    def _obstacle(self, inferer: str, evaluator: str) -> str | None:
        """Why something may need the scores, which the inferer would no longer return."""
        entries, node = self._entries, self._entries.all[evaluator]
        if monai_class(node) != "SupervisedEvaluator":
            return f"'{evaluator}' is a {_target_of(node)}, which may need the scores"
        if node.get("postprocessing") is None:
            return f"'{evaluator}' has none"
        if others := [one for one in entries.readers_of(inferer) if one != f"{evaluator}::inferer"]:
            return f"'{others[0]}' uses it too"
        if others := entries.readers_of(f"{evaluator}::postprocessing"):
            return f"'{others[0]}' uses that of '{evaluator}' too"
        for option, default in {"decollate": True, "compile": False, "iteration_update": None}.items():
            if option in node and entries.all.get(entries.followed(f"{evaluator}::{option}")) != default:
                return f"'{evaluator}' sets `{option}`"
        for name, value in entries.all.items():
            if isinstance(value, str) and "FORWARD_COMPLETED" in value:
                return f"'{name}' may look at the scores"
        for name in entries.components_in(f"{evaluator}::val_handlers", nested=False):
            if not (monai_class(entries.all[name]) or _target_of(entries.all[name]).startswith("ignite.")):
                return f"the handler '{name}' is not MONAI's, and may look at the scores"
        return None

    def _describe_split(self, steps: str, inferer: str) -> str | None:
        """Note which steps will move, or return why none can."""
        try:
            if any(
                _target_of(self._entries.all[one]).endswith("Dataset") for one in self._entries.components_in(steps)
            ):
                raise InputError("it needs a dataset")
            chain = build(ConfigParser(copy.deepcopy(self._parser.get())), steps, "here")
        except InputError as error:
            self.notes.append(f"Which steps move into '{inferer}' is settled when the bundle runs ({error}).")
            return None
        moved, kept = split_postprocessing(chain)
        if moved is None:
            first = next(map(name_step, steps_in(chain)), "nothing")
            return f"it starts with {first}, which cannot be streamed, or needs other keys or the steps after it"
        self.notes.append(f"Moved into '{inferer}': {', '.join(map(name_step, steps_in(moved)))}.")
        if names := ", ".join(map(name_step, steps_in(kept))):
            self.notes.append(f"Left with the evaluator, as they need other keys or whole predictions: {names}.")
        return None


def _looks_alike(node: Any) -> bool:
    target = _target_of(node)
    is_users_inferer = target.endswith("Inferer") and not monai_class(node)
    return not target.startswith("monai_gpu.") and (is_users_inferer or bool(_LOOK_ALIKES.search(target)))


def _target_of(node: Any) -> str:
    return str(node.get("_target_", "")) if isinstance(node, dict) else ""
