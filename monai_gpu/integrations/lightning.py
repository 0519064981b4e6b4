"""What Lightning knows of a resumed run and does not tell its loader.

It stores the loader's state in each checkpoint. But it does not load it after a finished epoch, or if
`estimated_stepping_batches` was read, and it does not say when `limit_train_batches` has ended an epoch early.
"""

from __future__ import annotations

import sys
import traceback
from typing import Any

_LOOPS = ("lightning.pytorch.loops.", "pytorch_lightning.loops.")
_TRAINING = ("fit_loop", "training_epoch_loop")
_HELPERS = ("fetchers", "utilities")


def resumed_trainer(loader: Any) -> Any:
    """The trainer that is calling, if it was given a checkpoint and trains on `loader`. Else None."""
    if _LOOPS[0][:-1] not in sys.modules and _LOOPS[1][:-1] not in sys.modules:
        return None
    for frame, _ in traceback.walk_stack(sys._getframe()):
        module = frame.f_globals.get("__name__") or ""
        if module.startswith(_LOOPS) and not module.endswith(_HELPERS):
            trainer = getattr(frame.f_locals.get("self"), "trainer", None) if module.endswith(_TRAINING) else None
            is_resumed = trainer is not None and trainer.ckpt_path is not None
            return trainer if is_resumed and loader in _loaders(trainer) else None
    return None


def hand_over(trainer: Any, loader: Any) -> tuple[int, int]:
    """Load the state that Lightning has left unused, if any. Returns its epoch, and the steps trained in that."""
    stateful = [one for one in _loaders(trainer) if hasattr(one, "state_dict") and hasattr(one, "load_state_dict")]
    states = getattr(trainer.fit_loop, "_combined_loader_states_to_load", [])
    if len(states) == len(stateful):
        place = stateful.index(loader)
        state, states[place] = states[place], {}  # a loader that is built later in the run starts afresh
        loader.load_state_dict(dict(state))
    epoch = int(trainer.current_epoch)  # the samplers are told again, as the state may have been loaded only now
    for sampler in loader.sampler, getattr(loader.batch_sampler, "sampler", None):
        if hasattr(sampler, "set_epoch"):
            sampler.set_epoch(epoch)  # type: ignore[union-attr]
    return epoch, int(trainer.fit_loop.epoch_loop.batch_progress.current.ready)


def _loaders(trainer: Any) -> list[Any]:
    return list(getattr(getattr(trainer.fit_loop, "_combined_loader", None), "flattened", ()))
