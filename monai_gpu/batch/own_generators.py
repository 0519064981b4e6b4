"""Gives stock steps that would draw from a global generator one of their own, in the calling thread alone.

Swapping the state of a global generator would race with the training loop.
"""

from __future__ import annotations

import random
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cached_property
from types import ModuleType
from typing import Any

import numpy as np
import torch
from torch.overrides import TorchFunctionMode

from monai_gpu.utils.arrays import plain_torch

_TAKE_GENERATORS = frozenset(
    {"rand", "randn", "randint", "randperm", "normal", "bernoulli", "multinomial", "poisson", "binomial"}
    | {"uniform_", "normal_", "bernoulli_", "random_", "exponential_", "geometric_", "cauchy_", "log_normal_"}
    | {"_standard_gamma", "_sample_dirichlet"}
)
_FILLED_BY = {"rand_like": "uniform_", "randn_like": "normal_"}  # older versions of torch give these no generator
_USING_NUMPY_OR_PYTHON = (
    "monai.apps.deepedit.transforms",
    "torchvision.transforms.transforms",
    "cucim.core.operations",
)


def draws_globally(func: Any, kwargs: dict[str, Any]) -> bool:
    """Whether a call of one of torch's functions draws from its global generator."""
    name = getattr(func, "__name__", "")
    if "dropout" in name:
        return bool(kwargs.get("training", True) and kwargs.get("p", 1))
    return (name in _TAKE_GENERATORS or name in _FILLED_BY or name == "randint_like") and not kwargs.get("generator")


class _Current(threading.local):
    generators: OwnGenerators | None = None


_current = _Current()


class OwnGenerators(TorchFunctionMode):
    """For one call of a step, stands in for torch's, NumPy's and Python's generators. All follow from `source`."""

    def __init__(self, source: np.random.RandomState) -> None:
        super().__init__()
        self.numpy, self.seed = source, int(source.randint(1 << 62, dtype=np.int64))
        self.torch: dict[torch.device, torch.Generator] = {}

    @cached_property
    def python(self) -> random.Random:
        return random.Random(str(self.seed))  # from the number itself, it might repeat torch's Mersenne Twister

    def __enter__(self) -> Any:
        self._outer, _current.generators = _current.generators, self
        return super().__enter__()

    def __exit__(self, *exc_info: Any) -> None:
        _current.generators = self._outer
        super().__exit__(*exc_info)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = getattr(func, "__name__", ""), kwargs or {}
        if name in _FILLED_BY and not kwargs.get("generator"):
            empty = torch.empty_like(*args, **{key: value for key, value in kwargs.items() if key != "generator"})
            return getattr(empty, _FILLED_BY[name])(generator=self._on(empty.device))
        if name in _TAKE_GENERATORS and not kwargs.get("generator"):
            with plain_torch():
                devices = [one.device for one in (*args, *kwargs.values()) if isinstance(one, torch.Tensor)]
            # In torch 2.6, `get_default_device` raises after `set_default_device(None)`.
            device = kwargs.get("device") or (devices[0] if devices else torch.empty(0).device)
            kwargs = kwargs | {"generator": self._on(torch.device(device))}
        return func(*args, **kwargs)

    def _on(self, device: torch.device) -> torch.Generator:
        if device.type == "cuda" and device.index is None:
            device = torch.device("cuda", torch.cuda.current_device())
        if device not in self.torch:
            self.torch[device] = torch.Generator("cpu" if device.type == "meta" else device).manual_seed(self.seed)
        return self.torch[device]


class _Redirected:
    """Takes the place of `numpy` or `random` in a stock module, and is the same outside of `OwnGenerators`."""

    def __init__(self, module: ModuleType) -> None:
        self._module = module

    def __getattr__(self, name: str) -> Any:
        found, own = getattr(self._module, name), _current.generators
        if own is None:
            return found
        if found is np.random:
            return _Redirected(found)
        if found is np.random.RandomState:  # cuCIM makes one for each call, without a seed
            return lambda *seed: found(*seed) if seed else own.numpy
        owner = getattr(found, "__self__", None)
        if isinstance(owner, np.random.RandomState | random.Random):
            return getattr(own.python if isinstance(owner, random.Random) else own.numpy, name)
        return found


def redirect_libraries() -> None:
    """Have the stock code that torch cannot intercept ask `OwnGenerators` too. Other threads notice nothing."""
    for name, module in list(sys.modules.items()):
        if name.startswith(_USING_NUMPY_OR_PYTHON):
            names = vars(module)
            names.update({key: _Redirected(value) for key, value in names.items() if value is np or value is random})
    base: Any = getattr(sys.modules.get("torchio"), "Transform", None)
    if hasattr(base, "_use_seed") and base._use_seed.__module__ != __name__:
        base._use_seed = staticmethod(_own_seeding(base._use_seed))


def _own_seeding(stock: Callable[[int], Any]) -> Callable[[int], Any]:
    """TorchIO makes its noise by seeding the global generator, and puts the state back afterwards."""

    @contextmanager
    def use_seed(seed: int) -> Iterator[None]:
        if (own := _current.generators) is None:
            with stock(seed):
                yield
            return
        before, own.seed, own.torch = (own.seed, own.torch), seed, {}
        yield
        own.seed, own.torch = before

    return use_seed
