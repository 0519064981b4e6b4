"""Tells a predicted image, which `Invert(d)` gives its intensities back, from a segmentation, which it only moves.

A segmentation here is anything that holds classes, masks, scores or probabilities.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from contextvars import ContextVar
from typing import Any

import monai.transforms as mt
import torch

from monai_gpu.tracing.chains import keys_of, steps_in
from monai_gpu.utils.arrays import plain_torch

RUNNING: ContextVar[tuple[Any, ...]] = ContextVar("chains", default=())
"""The chains that are being run, which show what comes before and after an `Invert(d)`."""

_NO_NORMALISATION = {"sub": [0.0], "div": [1.0], "channel_wise": False, "nonzero": False}


def _is_normalisation(record: Any) -> bool:
    return isinstance(record, dict) and _NO_NORMALISATION.keys() <= (record.get("extra_info") or {}).keys()


def history_for(
    invert: Any,
    key: Hashable,
    history: list[Any],
    channels: tuple[Sequence[int], Sequence[int] | None],
    voxels: tuple[Callable[[], torch.Tensor], Callable[[], torch.Tensor] | None],
) -> list[Any]:
    """The records by which `invert` is to undo a prediction: for a segmentation, no normalisation changes anything.

    Args:
        invert: the `Invert(d)`.
        key: the prediction's, or None if it is bare.
        history: the image's.
        channels: `shape[:1]` of the prediction and of the image, if there is one.
        voxels: what gives those of the prediction and of the image. They are only asked for if nothing else tells.
    """
    normalisations = [record["extra_info"] for record in history if _is_normalisation(record)]
    if not normalisations:
        return history
    own, expected = channels
    if expected is None:
        expected = (len(normalisations[-1]["sub"]),) if normalisations[-1]["channel_wise"] else own
    if own == expected and not any(_is_classified(invert, key, chain) for chain in RUNNING.get()):
        prediction, image = voxels
        if not (_is_whole(prediction()) and not _is_whole(image()) if image else _is_integer(prediction())):
            return history
    neutral = {"extra_info": _NO_NORMALISATION | {"neutral": True}}
    return [record | neutral if _is_normalisation(record) else record for record in history]


def _is_integer(voxels: torch.Tensor) -> bool:
    return not (voxels.is_floating_point() or voxels.is_complex())


def _is_whole(voxels: torch.Tensor) -> bool:
    with plain_torch():
        if not voxels.is_floating_point() or voxels.is_meta:
            return _is_integer(voxels)
        middle = voxels[..., voxels.shape[-1] // 2]  # one slice is enough to tell for nearly any image
        return not (middle.frac().any() or voxels.frac().any())


def _is_classified(invert: Any, key: Hashable, chain: Any) -> bool:
    """Whether an activation or `AsDiscrete(d)` of `chain` makes what `invert` finds under `key`, or meets it later."""
    steps = list(steps_in(chain))
    for place in (place for place, step in enumerate(steps) if step is invert):
        made: set[Hashable] = set()
        for step in steps[:place]:
            made |= _classified_by(step) | _derived(step, made)
        if key in made or _will_be_classified({key}, steps[place + 1 :]):
            return True
    return False


def _will_be_classified(keys: set[Hashable], steps: Sequence[Any]) -> bool:
    for step in steps:
        if keys & _classified_by(step):
            return True
        keys = keys | _derived(step, keys)
    return False


def _classified_by(step: Any) -> set[Hashable]:
    if isinstance(step, mt.Activationsd):
        requests = zip(step.keys, step.sigmoid, step.softmax, step.other, strict=True)
        return {key for key, *functions in requests if any(functions)}
    if isinstance(step, mt.Activations):
        return {None} if step.sigmoid or step.softmax or step.other else set()
    return set(keys_of(step)) if isinstance(step, mt.AsDiscrete | mt.AsDiscreted | mt.VoteEnsembled) else set()


def _derived(step: Any, keys: set[Hashable]) -> set[Hashable]:
    """The keys under which `step` puts a copy or an ensemble of any of `keys`."""
    if isinstance(step, mt.CopyItemsd):
        return {name for key, name in zip(step.keys * step.times, step.names, strict=True) if key in keys}
    if isinstance(step, mt.Ensembled) and keys.intersection(step.keys):
        return {step.output_key}
    return {step.name} if isinstance(step, mt.ConcatItemsd) and keys.issuperset(step.keys) else set()
