"""Spikes in k-space. One changed frequency is one wave that is added to the image, so there is no way back to take."""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import partial
from typing import Any

import monai.transforms as mt
import numpy as np
import torch

from monai_gpu.core.ops import Apply
from monai_gpu.core.rows import Each, Shape, each
from monai_gpu.tracing import draws
from monai_gpu.tracing.arguments import working_dtype
from monai_gpu.tracing.call import Call
from monai_gpu.tracing.registry import Decline, lowers
from monai_gpu.tracing.volumes import Volumes, only

_DEFAULT_RANGE = 2.5 * 0.95, 2.5 * 1.1  # as factors of the spectrum's mean logarithm


def _ranges(inner: mt.RandKSpaceSpikeNoise, image: Volumes) -> Any:
    """Of the logarithm of each channel's spike."""
    working_dtype(None, image.dtype)
    given = _DEFAULT_RANGE if inner.intensity_range is None else inner.intensity_range
    ranges: Any = given if isinstance(given[0], Sequence) else [given] * image.channels[0]
    if len(ranges) != image.channels[0]:
        raise Decline("its intensity_range is not one for each channel")
    draws.ranges(*ranges)
    return ranges


@lowers(mt.RandKSpaceSpikeNoise, mt.RandKSpaceSpikeNoised, needs="_do_transform")
def rand_spike_noise(t: Any, call: Call) -> None:
    inner, images = getattr(t, "rand_noise", t), call.images()
    ranges = [_ranges(inner, image) for image in images]
    if t is not inner and inner.prob < 1:
        raise Decline("its keys have gates of their own")

    def draw(*shapes: Shape) -> list[Any]:
        spikes = []
        for shape, own in zip(shapes, ranges, strict=True):
            inner.sampled_locs, inner.sampled_k_intensity = [], []
            inner.randomize(np.broadcast_to(0, shape), own)
            spikes.append(list(zip(inner.sampled_locs, inner.sampled_k_intensity, strict=True)))
        return spikes

    fired, drawn = draws.fire_each(t, inner, call.count, draw, *(image.shape for image in images))
    for image, spikes in zip(only(images, fired), zip(*drawn, strict=True), strict=True):
        functions = each(partial, _add_spikes, Each(spikes), inner.intensity_range is None)
        image.apply(Apply(functions, image.shape, image.dtype))


def _add_spikes(spikes: list[tuple[Shape, float]], relative: bool, image: torch.Tensor) -> torch.Tensor:
    channels = []
    for channel, ((_, *place), height) in zip(image, spikes, strict=True):
        spectrum = torch.fft.fftn(channel)
        frequency = tuple((index - length // 2) % length for index, length in zip(place, channel.shape, strict=True))
        old = spectrum[frequency]
        log = spectrum.abs().add_(1e-10).log_().mean() * height if relative else old.real.new_full((), height)
        wave = (torch.polar(log.exp(), old.angle()) - old) / channel.numel()
        for cycles, length in zip(frequency, channel.shape, strict=True):
            turns = (torch.arange(length, device=image.device) * cycles % length).to(image.dtype)
            wave = wave[..., None] * torch.exp(turns * (2j * math.pi / length))
        channels.append(channel + wave.real)
    return torch.stack(channels)
