"""Devices as users name them, and how our work is kept from the loop's default device and lower precision."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from contextvars import ContextVar
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from monai_gpu.integrations.private import DeviceContext, function_modes, pop_function_mode, push_function_mode
from monai_gpu.utils.objects import map_leaves

DeviceLike = torch.device | str | int | None

_PRODUCTS = frozenset({"matmul", "__matmul__", "mm", "bmm", "einsum", "affine_grid_generator"})
_DEVICE_TYPES = ("cpu", "cuda", "xpu", "mps")
_usable: set[torch.device] = set()
_users_default: ContextVar[torch.device | None] = ContextVar("users_default", default=None)


def parse_device(device: DeviceLike) -> torch.device | None:
    """Check the spelling of `device` without touching an accelerator. A number is a CUDA index."""
    if device is None or isinstance(device, torch.device):
        return device
    try:
        return torch.device("cuda", device) if isinstance(device, int) else torch.device(device)
    except (RuntimeError, TypeError):
        raise ValueError(
            f'{device!r} is not a device. Use "cuda" or "cuda:1" for an NVIDIA or AMD GPU, "mps" for an Apple one, '
            '"cpu", or None for the current accelerator if there is one.'
        ) from None


def default_device_type() -> str:
    """The kind of accelerator that this machine has, else "cpu"."""
    kinds = ("cuda", "mps", "xpu")  # unlike is_available(), counting is safe before a fork
    return next((kind for kind in kinds if getattr(torch, kind).device_count()), "cpu")


def resolve_device(device: DeviceLike) -> torch.device:
    """The device as its tensors will report it. None is the calling thread's accelerator, else the CPU."""
    parsed = parse_device(device) or torch.device(default_device_type())
    if parsed.type in ("cpu", "meta"):
        return torch.device(parsed.type)
    module: Any = getattr(torch, parsed.type, None)
    if not hasattr(module, "device_count"):
        return parsed
    if not (count := module.device_count()):
        raise RuntimeError(
            f'device "{parsed}" was asked for, but torch {torch.__version__} finds no {parsed.type.upper()} device. '
            'Use device=None, which takes an accelerator if there is one, or device="cpu"; or check the driver and '
            "that this build of torch supports the GPU."
        )
    if parsed.index is not None and parsed.index >= count:
        raise RuntimeError(f'device "{parsed}" was asked for, but the last one here is "{parsed.type}:{count - 1}".')
    try:
        if parsed.index is None:
            parsed = torch.device(parsed.type, module.current_device() if hasattr(module, "current_device") else 0)
        if parsed not in _usable:
            torch.ones(1, device=parsed)
            _usable.add(parsed)
    except Exception as error:  # torch raises several types for an old driver, a busy GPU or a build that lacks it
        cause = str(error).strip().partition("\n")[0].rstrip(".")
        raise RuntimeError(
            f'torch {torch.__version__} sees a GPU, but cannot use it: {cause}. Pass device="cpu" to work without it; '
            "or check the driver, that the GPU is free, and that this build of torch supports it."
        ) from error
    return parsed


def supported_dtype(dtype: torch.dtype, device: torch.device) -> torch.dtype:
    """What stands for `dtype` on `device`: MPS has no float64."""
    return torch.float32 if dtype is torch.float64 and device.type == "mps" else dtype


def synchronize(device: torch.device) -> None:
    if device.type != "cpu":
        torch.get_device_module(device).synchronize(*([] if device.type == "mps" else [device]))


@contextmanager
def without_default_device() -> Iterator[None]:
    """Keeps `torch.set_default_device` away from our own work, whose tables and affines belong on the host.

    Setting it to the CPU would not do: `torch.as_tensor`, which MONAI's helpers call, would then move device tensors.
    """
    modes = function_modes()
    if not (defaults := [mode.device for mode in modes if isinstance(mode, DeviceContext)]):
        yield
        return
    token = _users_default.set(defaults[-1])
    _set_modes([mode for mode in modes if not isinstance(mode, DeviceContext)])
    try:
        yield
    finally:
        _users_default.reset(token)
        _set_modes(modes)


def users_default_device() -> AbstractContextManager[Any]:
    """Brings the default back, for code that is not ours."""
    return _users_default.get() or nullcontext()


def _set_modes(modes: list[Any]) -> None:
    for _ in function_modes():
        pop_function_mode()
    for mode in modes:
        push_function_mode(mode)


def is_lowered() -> bool:
    """Whether `full_precision` has anything to do."""
    return _allows_coarse_products() or any(map(torch.is_autocast_enabled, _DEVICE_TYPES))


@contextmanager
def without_autocast() -> Iterator[None]:
    with ExitStack() as stack:
        for kind in filter(torch.is_autocast_enabled, _DEVICE_TYPES):
            stack.enter_context(torch.autocast(kind, enabled=False))
        yield


@contextmanager
def full_precision() -> Iterator[None]:
    """Have this thread's float32 products keep all their digits, of which autocast and TF32 leave three or four."""
    with without_autocast(), _WideProducts() if _allows_coarse_products() else nullcontext():
        yield


def _allows_coarse_products() -> bool:
    try:
        return torch.get_float32_matmul_precision() != "highest"
    except RuntimeError:  # it was set for one backend only
        return True


class _WideProducts(TorchFunctionMode):
    """Multiplies in float64 where float32 is coarse. The setting cannot be undone, as it holds for all threads."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if getattr(func, "__name__", "") not in _PRODUCTS or "out" in kwargs or not any(map(_is_coarse, args)):
            return func(*args, **kwargs)
        return func(*map_leaves(lambda one: one.double() if _is_float32(one) else one, args), **kwargs).float()


def _is_float32(item: Any) -> bool:
    return isinstance(item, Tensor) and item.dtype is torch.float32


def _is_coarse(item: Any) -> bool:
    """Most CPUs ignore the setting, and there the product stays as it is, since its last digit settles ties."""
    if not (_is_float32(item) and item.is_cpu):
        return _is_float32(item) and bool(item.is_cuda)
    probe = torch.full((32, 32), 1 + 2**-20, dtype=torch.float32, device="cpu")
    return bool(probe.mm(probe)[0, 0] == 32)
