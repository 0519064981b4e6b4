"""Hugging Face accelerate builds a stock loader from the attributes of the one that it is given, and has no hook.

So two names in its module are replaced. They act as before, unless `worker_init_fn` was taken from a loader of ours.
"""

from __future__ import annotations

import sys
from functools import wraps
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
        if ours and not use_stateful_dataloader:
            # Else it would store a state for each batch. Asked for one, it would be a batch ahead of the loop.
            self._update_state_dict, self.state_dict = _ignore, _refuse_state

    module.DataLoader, module.DataLoaderAdapter.__init__ = _AnyLoader, adapt


def _ignore() -> None:
    pass


def _refuse_state() -> None:
    raise RuntimeError("To resume a prepared loader, use DataLoaderConfiguration(use_stateful_dataloader=True).")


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
