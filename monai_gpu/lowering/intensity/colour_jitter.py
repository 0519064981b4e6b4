"""torchvision's `ColorJitter`. It makes the draws, and the arithmetic rounds as its own does, which uint8 shows."""

from __future__ import annotations

from functools import partial
from typing import Any

import monai.transforms as mt
import numpy as np
import torch

from monai_gpu.core.ops import Apply, Code, Pointwise, arithmetic_dtype
from monai_gpu.core.rows import Subset, distinct
from monai_gpu.lowering.utility.items import array_items, kept_as_they_are
from monai_gpu.tracing.call import Call
from monai_gpu.tracing.registry import Decline, declines, lowers
from monai_gpu.tracing.volumes import Volumes, only

_BRIGHTNESS, _CONTRAST, _SATURATION, _HUE = range(4)
_ROUNDS = (0, 1, 2, 3, 0, 1, 2, 0, 3, 1, 0, 2)  # the shortest sequence that holds every order of the four adjustments


def _blend(step: int, images: torch.Tensor, factors: torch.Tensor) -> torch.Tensor:
    """Move `images` away from their mean or their grey. `factors` has each one's own share, and that of the other."""
    own, other = factors.view(-1, 2, 1, 1, 1).unbind(1)
    values, is_whole = images.to(factors.dtype), images.dtype is torch.uint8
    grey = values
    if images.shape[1] == 3:
        red, green, blue = values.split(1, 1)
        grey = (red * 0.2989).add_(green * 0.587).add_(blue * 0.114)
        grey = grey.trunc_() if is_whole else grey
    added = other * (grey.mean((1, 2, 3), keepdim=True) if step == _CONTRAST else grey)
    return values.mul_(own).add_(added).clamp_(0, 255 if is_whole else 1)


def _turn_hue(images: torch.Tensor, factors: torch.Tensor) -> torch.Tensor:
    """Choices are sums with weights of 0 and 1, as comparisons and `where` are several times slower on the CPU."""
    is_whole = images.dtype is torch.uint8
    rgb = images.float().div_(255) if is_whole else images.float()
    value = rgb.amax(1, keepdim=True)
    chroma = value - rgb.amin(1, keepdim=True)
    is_grey = 1 - chroma.sign()
    saturation = chroma / (value + is_grey * (1 - value.sign().abs()))
    gaps = (value - rgb) / (chroma + is_grey)
    (red, green, blue), (past_red, past_green) = gaps.split(1, 1), gaps[:, :2].sign().split(1, 1)
    later = (red + 2 - blue) * (1 - past_green) + (green + 4 - red) * past_green
    hue = ((blue - green) * (1 - past_red) + later * past_red).div_(6).add_(1).frac_() + factors[:, :1, None, None]
    sixths = (hue - hue.floor()) * 6
    # How much of the chroma each channel loses.
    red, green = torch.minimum(sixths - 1, 5 - sixths), torch.maximum(1 - sixths, sixths - 3)
    lost = torch.cat([red, green, torch.maximum(3 - sixths, sixths - 5)], 1).clamp_(0, 1)
    result = (1 - lost * saturation) * value
    if is_whole:
        return result.mul_(255.999)
    # Floats may lie outside of [0, 1], and the channel that is largest in this third of the circle keeps such a value.
    third = (sixths.floor() + 1).div_(2).floor_()
    is_largest = 1 - torch.cat([third * (3 - third), third - 1, third - 2], 1).abs_().sign_()
    return result.clamp(0, 1) * (1 - is_largest) + value * is_largest


def _add_step(image: Volumes, step: int, factors: np.ndarray) -> None:
    own = image.dtype
    if step == _BRIGHTNESS:
        top = 255.0 if own is torch.uint8 else 1.0
        image.compute(Pointwise(Code.SCALE, c=factors[:, None]), Pointwise(Code.CLAMP, 0.0, top))
    else:
        function, dtype = (_turn_hue, torch.float32) if step == _HUE else (partial(_blend, step), arithmetic_dtype(own))
        shares = torch.from_numpy(np.stack([factors, 1 - factors], 1)).to(dtype).numpy()
        image.apply(Apply(function, image.shape, dtype, operands=(shares,)))
    image.cast(own)


def _jitter(image: Volumes, orders: np.ndarray, factors: np.ndarray) -> None:
    """Add the steps of each row in its order. Those that are switched off have NaN for a factor."""
    steps = [step for step in range(4 if image.channels == (3,) else _SATURATION) if not np.isnan(factors[0, step])]
    waiting = np.pad(orders[np.isin(orders, steps)].reshape(image.count, -1), ((0, 0), (0, 1)), constant_values=-1)
    done, rows = np.zeros(image.count, int), np.arange(image.count)
    for step in _ROUNDS:
        is_next = waiting[rows, done] == step
        done += is_next
        for part in only([image], Subset.of(is_next)):
            _add_step(part, step, factors[is_next, step])


def _is_jitter(t: Any) -> bool:
    kind = type(getattr(t.trans, "trans", t.trans))
    return (kind.__module__, kind.__name__) == ("torchvision.transforms.transforms", "ColorJitter")


@lowers(mt.TorchVision, mt.RandTorchVision, needs="trans")
@lowers(mt.TorchVisiond, mt.RandTorchVisiond, needs="trans.trans")
@declines("of torchvision's transforms only ColorJitter is fused", lambda t: not _is_jitter(t))
def torch_vision(t: Any, call: Call) -> None:
    jitter, items = t.trans if call.keys is None else t.trans.trans, array_items(call)
    for _, _, item in items:
        if item.channels not in ((1,), (3,)) or item.rank != 2 or not all(map(all, distinct(item.size))):
            raise Decline("an item is no 2D image of 1 or 3 channels")
        if item.dtype not in (torch.uint8, torch.float32, torch.float64):
            raise Decline(f"an item is of {item.dtype}, and not of uint8, float32 or float64")
    ranges = jitter.brightness, jitter.contrast, jitter.saturation, jitter.hue
    orders, factors = np.empty((2, len(items), call.count, 4))
    for row in range(call.count):
        drawn = [jitter.get_params(*ranges) for _ in items]
        for place, (order, *numbers) in enumerate(drawn):
            orders[place, row], factors[place, row] = order.tolist(), numbers
    for place, image in enumerate(kept_as_they_are(call)):
        _jitter(image, orders[place], factors[place])
