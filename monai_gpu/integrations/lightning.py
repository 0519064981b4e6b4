"""What Lightning knows of a resumed run and does not tell its loader.

It stores the loader's state in each checkpoint. But it does not load it after a finished epoch, or if
`estimated_stepping_batches` was read, and it does not say when `limit_train_batches` has ended an epoch early.
"""

from __future__ import annotations

import sys
import traceback
from collections.abc import Mapping
from typing import Any

_LOOPS = ("lightning.pytorch.loops.", "pytorch_lightning.loops.")
_TRAINING = ("fit_loop", "training_epoch_loop")
_HELPERS = ("fetchers", "utilities")


class Fit:
    """A Lightning run that was given a checkpoint."""

    def __init__(self, trainer: Any) -> None:
        self._trainer, self._loop = trainer, trainer.fit_loop

    @property
    def loaders(self) -> list[Any]:
        return list(getattr(getattr(self._loop, "_combined_loader", None), "flattened", ()))

    @property
    def epoch(self) -> int:
        return int(self._trainer.current_epoch)

    @property
    def trained(self) -> int:
        """How many steps of that epoch."""
        return int(self._loop.epoch_loop.batch_progress.current.ready)

    def set_epoch(self, loader: Any) -> None:
        for sampler in (loader.sampler, getattr(loader.batch_sampler, "sampler", None)):
            if hasattr(sampler, "set_epoch"):
                sampler.set_epoch(self.epoch)  # type: ignore[union-attr]

    def take_state(self, loader: Any) -> Mapping[str, Any]:
        """The loader's state if Lightning has left it unused, else an empty one."""
        stateful = [one for one in self.loaders if hasattr(one, "state_dict") and hasattr(one, "load_state_dict")]
        states = getattr(self._loop, "_combined_loader_states_to_load", [])
        if len(states) != len(stateful):
            return {}
        place = stateful.index(loader)
        state, states[place] = states[place], {}  # a loader that is built later in the run starts afresh
        return dict(state)


def resumed_fit(loader: Any) -> Fit | None:
    """The run that is calling, if it was given a checkpoint and trains on `loader`."""
    if _LOOPS[0][:-1] not in sys.modules and _LOOPS[1][:-1] not in sys.modules:
        return None
    for frame, _ in traceback.walk_stack(sys._getframe()):
        module = frame.f_globals.get("__name__") or ""
        if module.startswith(_LOOPS) and not module.endswith(_HELPERS):
            trainer = getattr(frame.f_locals.get("self"), "trainer", None) if module.endswith(_TRAINING) else None
            run = None if trainer is None or trainer.ckpt_path is None else Fit(trainer)
            return run if run and loader in run.loaders else None
    return None
