"""Hugging Face accelerate builds a stock loader from the attributes of the one that it is given, and has no hook.

So two names in its module are replaced. They act as before, unless `worker_init_fn` was taken from a loader of ours.
"""

from __future__ import annotations

import sys
from collections.abc import Mapping
from functools import partial, wraps
from typing import Any

from torch.utils.data import DataLoader

_MODULE = "accelerate.data_loader"


def lead_accelerate() -> None:
    """Make accelerate, if it is imported, build our loaders anew as ours."""
    module: Any = sys.modules.get(_MODULE)
    if getattr(module, "DataLoader", None) is not DataLoader or not hasattr(module, "DataLoaderAdapter"):
        return
    stock = module.DataLoaderAdapter.__init__

    @wraps(stock)
    def adapt(self: Any, dataset: Any, use_stateful_dataloader: bool = False, *args: Any, **kwargs: Any) -> None:
        ours = _source(kwargs) is not None
        stock(self, dataset, use_stateful_dataloader and not ours, *args, **kwargs)  # ours needs no torchdata
        self.use_stateful_dataloader = use_stateful_dataloader
        if not ours:
            return
        dispatches = type(self) is module.DataLoaderDispatcher and module.PartialState().num_processes > 1
        if dispatches or not use_stateful_dataloader:
            # A state would be ahead of the loop, and storing one for each batch would be for nothing.
            setting = "dispatch_batches=False" if use_stateful_dataloader else "use_stateful_dataloader=True"
            self._update_state_dict, self.state_dict = _ignore, partial(_refuse_state, setting)
        else:
            self._update_state_dict, self.load_state_dict = partial(_note_state, self), partial(_load_state, self)

    module.DataLoader, module.DataLoaderAdapter.__init__ = _AnyLoader, adapt


def _ignore() -> None:
    pass


def _refuse_state(setting: str) -> None:
    raise RuntimeError(f"To resume a prepared loader of monai_gpu, use DataLoaderConfiguration({setting}).")


def _note_state(prepared: Any) -> None:
    """Accelerate's own count of epochs, which it gives the samplers, is stored beside our state."""
    epoch = getattr(prepared, "iteration", 0) + prepared.end_of_dataloader
    prepared.dl_state_dict = prepared.base_dataloader.state_dict() | {"iteration": epoch}


def _load_state(prepared: Any, state: Mapping[str, Any]) -> None:
    prepared.base_dataloader.load_state_dict(state)
    if state:
        prepared.dl_state_dict, prepared.iteration = dict(state), state.get("iteration", 0)


def _source(arguments: dict[str, Any]) -> Any:
    return getattr(arguments.get("worker_init_fn"), "monai_gpu_loader", None)


class _Builder(type):
    def __call__(cls, dataset: Any, *args: Any, **kwargs: Any) -> Any:
        if (source := _source(kwargs)) is None:
            return DataLoader(dataset, *args, **kwargs)
        module, repeats = sys.modules[_MODULE], source._skipped_repeats
        sampler: Any = kwargs.get("batch_sampler")
        if isinstance(sampler, module.SkipBatchSampler) and sampler is not source.batch_sampler:
            batches, repeats = divmod(sampler.skip_batches + repeats, source.repeats)  # the user counts steps
            kwargs["batch_sampler"] = module.SkipBatchSampler(sampler.batch_sampler, batches)
        return source._rebuilt(dataset, repeats, *args, **kwargs)

    def __instancecheck__(cls, instance: Any) -> bool:
        return isinstance(instance, DataLoader)


class _AnyLoader(metaclass=_Builder):
    """In the place of torch's `DataLoader`."""
