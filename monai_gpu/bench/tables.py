"""What a section is given, and what it returns."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import torch


@dataclass(frozen=True)
class Settings:
    """The command's options.

    Attributes:
        threads: the thread counts to compare at, in ascending order.
        rounds: None leaves the number to each section.
        small: shrink the inputs, to try the command out.
        training_workers: of MONAI's loader in `training`. None takes nearly all cores.
    """

    device: torch.device
    threads: tuple[int, ...]
    workers: int
    rounds: int | None = None
    layers: int = 4
    small: bool = False
    training_workers: int | None = None


@dataclass
class Table:
    """A section's figures. A row may leave columns out, and None is a figure that could not be measured."""

    title: str
    rows: list[dict[str, Any]] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)

    @staticmethod
    def of(title: str, figures: Mapping[str, float]) -> Table:
        return Table(title, [{"figure": name, "value": value} for name, value in figures.items()])

    def __str__(self) -> str:
        columns = []
        for name in dict.fromkeys(name for row in self.rows for name in row):
            cells = [name, *(_cell(row.get(name)) for row in self.rows)]
            align = str.ljust if any(isinstance(row.get(name), str) for row in self.rows) else str.rjust
            columns.append([align(cell, max(map(len, cells))) for cell in cells])
        lines = ["  ".join(line).rstrip() for line in zip(*columns, strict=True)]
        return "\n  ".join([self.title, *lines, *self.notes])


def _cell(value: Any) -> str:
    if value is None:
        return "-"
    if not isinstance(value, float) or not math.isfinite(value):
        return str(value)
    return f"{value:.0f}" if abs(value) >= 100 else f"{value:.3g}"
