"""Other ways to augment a batch, each set up as a user who cares about speed would.

A peer is a module with `STEPS`, the steps of an `Outline` that it has, and `build(outline)`. Its contender takes plain
tensors, and returns a dictionary of stacked ones.
"""

from __future__ import annotations

import importlib
from typing import NamedTuple

from monai_gpu.bench.comparing import Contender
from monai_gpu.bench.outline import Outline
from monai_gpu.utils.errors import one_line


class Peer(NamedTuple):
    """A module of this package, the library that it needs, and what it can run on."""

    name: str
    module: str
    library: str
    ranks: tuple[int, ...]
    cpu_only: bool

    def problem(self) -> str | None:
        """Why the peer cannot be used, if so."""
        try:
            importlib.import_module(f"{__name__}.{self.module}")
        except ModuleNotFoundError:
            return "not installed"
        except Exception as error:  # such as a torchvision that was built for another torch
            return f"broken: {one_line(error)}"
        return None

    def build(self, outline: Outline) -> Contender | None:
        """The peer's form of a chain, or None if it cannot express it."""
        module = importlib.import_module(f"{__name__}.{self.module}")
        if len(outline.size) not in self.ranks or not outline.steps <= module.STEPS:
            return None
        contender: Contender = module.build(outline)
        return contender


def is_usable(name: str) -> bool:
    return next(peer for peer in PEERS if peer.name == name).problem() is None


PEERS = (
    Peer("batchgeneratorsv2", "with_batchgenerators", "batchgeneratorsv2", (2, 3), cpu_only=True),
    Peer("TorchIO", "with_torchio", "torchio", (2, 3), cpu_only=True),
    Peer("kornia", "with_kornia", "kornia", (2, 3), cpu_only=False),
    Peer("torchvision", "with_torchvision", "torchvision", (2,), cpu_only=False),
    Peer("OpenCV", "with_opencv", "cv2", (2,), cpu_only=True),
    Peer("torch by hand", "by_hand", "torch", (2, 3), cpu_only=False),
)
