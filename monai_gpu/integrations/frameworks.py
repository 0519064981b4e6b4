"""What training frameworks need of a loader: they build it anew from its attributes, and resume it.

The wrappers make a stock loader that was built so give right batches, or say why it cannot. accelerate is led to build
one of ours. Lightning stores the loader's state in each checkpoint. But it does not load it after a finished epoch, or
if `estimated_stepping_batches` was read, and it does not say when `limit_train_batches` has ended an epoch early.
"""

from __future__ import annotations

import sys
import traceback
from collections.abc import Callable, Mapping
from functools import partial, wraps
from typing import Any

import torch
from torch.utils.data import DataLoader

from monai_gpu.integrations.private import torch_fetch

_ACCELERATE = "accelerate.data_loader"
_LOOPS = ("lightning.pytorch.loops.", "pytorch_lightning.loops.")
_TRAINING = ("fit_loop", "training_epoch_loop")
_HELPERS = ("fetchers", "utilities")
_UNUSED = dict.fromkeys(("device", "device_transform", "track_meta", "memory_format")) | {"repeats": 1, "lazy": False}


class _Wrapper:
    """Stands for the user's function, with its class, attributes and docstring, by which MONAI knows its padding.

    `monai_gpu_loader` is where it was taken from, until it is pickled.
    """

    def __init__(self, function: Any, argument: Any, loader: Any = None) -> None:
        vars(self).update(__wrapped__=function, __doc__=function.__doc__, _argument=argument, monai_gpu_loader=loader)

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.__wrapped__, self._argument)

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return type(self if self.__wrapped__ is None else self.__wrapped__)

    def __getattr__(self, name: str) -> Any:
        return getattr(vars(self)["__wrapped__"], name)

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self.__wrapped__, name, value)

    def __eq__(self, other: object) -> bool:
        return bool(self.__wrapped__ == _unwrapped(other))

    def __hash__(self) -> int:
        return hash(self.__wrapped__)


def _unwrapped(function: Any) -> Any:
    return function.__wrapped__ if isinstance(function, _Wrapper) else function


class _WorkerInit(_Wrapper):
    """Seeds a stock loader's worker as ours would be, with the function that is its argument."""

    def __call__(self, worker: int) -> None:
        if (info := torch.utils.data.get_worker_info()) is not None:
            self._argument(info.dataset, info.seed - info.id, info.id)
        if self.__wrapped__ is not None:
            self.__wrapped__(worker)


class _Collate(_Wrapper):
    """Refuses to serve a stock loader, which would ignore the options that its argument names."""

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if any(frame.f_globals is vars(torch_fetch) for frame, _ in traceback.walk_stack(sys._getframe())):
            raise RuntimeError(
                f"A stock DataLoader was built from the attributes of a monai_gpu loader, and would ignore its "
                f"{', '.join(self._argument)}. Iterate over the monai_gpu loader, or build another of its class. "
                "If only the collation is wanted, pass your collate_fn itself."
            )
        return self.__wrapped__(*args, **kwargs)


def wrap_worker_init(loader: Any, function: Any) -> Any:
    _lead_accelerate()
    return _WorkerInit(function, loader._seed_stock_worker, loader)


def wrap_collate(loader: Any, function: Any) -> Any:
    options = [name for name, unused in _UNUSED.items() if getattr(loader, name, unused) != unused]
    return _Collate(function, options) if options else function


def wrapped(name: str, wrap: Callable[[Any, Any], Any]) -> Any:
    """An attribute that reads as `wrap(loader, function)`. The loader's `vars` hold the function itself."""

    def store(loader: Any, value: Any) -> None:
        vars(loader)[name] = _unwrapped(value)

    return property(lambda loader: wrap(loader, vars(loader)[name]), store)


def _lead_accelerate() -> None:
    """Make accelerate, if it is imported, build our loaders anew as ours.

    It has no hook, so two of its names are replaced. They act as before, unless `worker_init_fn` came from our loader.
    """
    module: Any = sys.modules.get(_ACCELERATE)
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
            self._update_state_dict, self.state_dict = lambda: None, partial(_refuse_state, setting)
        else:
            self._update_state_dict, self.load_state_dict = partial(_note_state, self), partial(_load_state, self)

    module.DataLoader, module.DataLoaderAdapter.__init__ = _AnyLoader(), adapt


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


class _AnyLoader:
    """An instance takes the place of torch's class `DataLoader`."""

    def __call__(self, dataset: Any, *args: Any, **kwargs: Any) -> Any:
        if (source := _source(kwargs)) is None:
            return DataLoader(dataset, *args, **kwargs)
        module, repeats = sys.modules[_ACCELERATE], source._skipped_repeats
        sampler: Any = kwargs.get("batch_sampler")
        if isinstance(sampler, module.SkipBatchSampler) and sampler is not source.batch_sampler:
            batches, repeats = divmod(sampler.skip_batches + repeats, source.repeats)  # the user counts steps
            kwargs["batch_sampler"] = module.SkipBatchSampler(sampler.batch_sampler, batches)
        return source._rebuilt(dataset, repeats, *args, **kwargs)

    def __instancecheck__(self, instance: Any) -> bool:
        return isinstance(instance, DataLoader)


def resumed_trainer(loader: Any) -> Any:
    """Lightning's trainer that is calling, if it was given a checkpoint and trains on `loader`. Else None."""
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
