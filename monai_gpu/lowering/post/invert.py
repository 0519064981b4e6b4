"""`Invert` and `Invertd`. The steps that they undo may fall back one by one.

A predicted image gets its intensities back. A segmentation, which holds classes, masks or scores, is only moved.
"""

from __future__ import annotations

import copy
import itertools
from collections.abc import Callable, Hashable, Sequence
from contextvars import ContextVar
from functools import partial
from typing import Any

import monai.transforms as mt
import numpy as np
import torch
from monai.data import MetaTensor
from monai.transforms.utils import convert_applied_interp_mode

from monai_gpu.core.ops import Apply
from monai_gpu.core.rows import Each, each, first
from monai_gpu.core.tensors import are_ordinary
from monai_gpu.lowering.inverses import histories, undo
from monai_gpu.tracing.call import Call, require_even
from monai_gpu.tracing.chains import dictionary_steps, keys_of, missing_keys_allowed, on_keys, steps_in
from monai_gpu.tracing.context import made_now
from monai_gpu.tracing.group import Column, Group, in_order
from monai_gpu.tracing.history import whole_history
from monai_gpu.tracing.metadata import Metadata
from monai_gpu.tracing.reading import trace
from monai_gpu.tracing.registry import Decline, lowers
from monai_gpu.tracing.volumes import Volumes
from monai_gpu.tracing.wrapping import wrap_rows
from monai_gpu.utils.arrays import plain_torch

RUNNING: ContextVar[tuple[Any, ...]] = ContextVar("chains", default=())
"""The chains that are being run, which show what comes before and after an `Invert(d)`."""

_Array = tuple[Sequence[int], Callable[[], torch.Tensor]]
_NO_NORMALISATION = {"sub": [0.0], "div": [1.0], "channel_wise": False, "nonzero": False}


def _tracked(column: Any, like: Volumes | None = None) -> Volumes | None:
    """A copy of a column of MetaTensors, or of other arrays with the spatial size of `like`. None for anything else."""
    column = trace(column) if type(column) is Each else column
    if type(column) is not Volumes or not (column.metadata or (like and like.size == column.size)):
        return None
    volumes: Volumes = copy.deepcopy(column)
    volumes.arrays, volumes.metadata = None, volumes.metadata or Metadata.blank(volumes.count, volumes.ndim - 1)
    return volumes


def _detached(column: Any, like: Volumes | None = None) -> Volumes | None:
    if type(column) is Each:
        with plain_torch():
            flags = [isinstance(one, torch.Tensor) and one.requires_grad for one in column]
        column = Each(one.detach() if flag else one for one, flag in zip(column, flags, strict=True))
    volumes = _tracked(column, like)
    if volumes and not are_ordinary(volumes.ops):
        require_even(volumes)
        volumes.apply(Apply(torch.Tensor.detach, volumes.shape, volumes.dtype, free=True))
    return volumes


def _take_history(volumes: Volumes, original: Volumes, key: Hashable, nearest: bool, call: Call) -> None:
    """Give `volumes`, the prediction under `key`, the history and the `meta` of `original`."""

    def voxels(of: Volumes, row: int) -> Any:
        return call.voxels(of, "its values tell classes from intensities")[row]

    def row_history(row: int, history: list[Any]) -> list[Any]:
        arrays = [(first(one.shape), partial(voxels, one, row)) for one in (volumes, original)]
        return history_for(call.transform, key, history, *arrays)

    past, own, given = each(whole_history, histories(original, call.context)), volumes.metadata, original.metadata
    assert own is not None
    assert given is not None
    if any("statuses" in record for history in past for record in history):
        raise Decline("a step met pending operations")
    affines, state = given.apply_moves(), own.collated or first(own.states)
    past = Each(itertools.starmap(row_history, enumerate(past)))
    past = each(convert_applied_interp_mode, past, "nearest", None) if nearest else past
    states = Each(
        {**state, "_meta": meta, "_applied_operations": history}
        for meta, history in zip(given.current_metas(affines), past, strict=True)
    )
    volumes.metadata = Metadata(volumes.count, own.kind, states, affines, state.get("_spatial_ndim", 3))
    volumes.checked = False


def _chain_of(t: Any, call: Call) -> Any:
    if call.context.lazy or not call.context.follows:
        raise Decline("its own chain is lazy, or metadata is not tracked")
    is_ours = type(t.transform).__module__.startswith("monai_gpu.")
    return getattr(t.transform, "_chain", t.transform) if is_ours else t.transform  # that of a BatchCompose


def _result(groups: list[Group], key: Hashable, to_tensor: bool, device: Any, post_func: Any, call: Call) -> Column:
    """One column of `groups`, with what both transforms do last."""
    done = []
    for group in groups:
        column = group.data if key is None else group.open().data[key]
        if type(column) is Volumes and (to_tensor or not column.arrays):
            call.tensors(0, key, column, True).to(None if device is None else call.context.device(device))
        else:
            column = each(_converted, made_now(column), to_tensor, device)
        done.append(Group(group.paths, column))
    done = done if len(done) == 1 else in_order(done)
    if callable(post_func):
        reason = "its post_func may do anything"
        done = [call.fallbacks.part_of(call.transform, post_func, group, reason) for group in done]
    return done[0].data if len(done) == 1 else Each(row for group in done for row in _rows(group.data, call))


def _rows(column: Column, call: Call) -> list[Any]:
    if isinstance(column, Each):
        return column
    assert column.metadata is not None
    return wrap_rows(call.context.tensors(column), column.metadata)


def _converted(item: Any, to_tensor: bool, device: Any) -> Any:
    """What a stock inverse returned, as a tensor on `device` if that is asked for."""
    if to_tensor and not isinstance(item, MetaTensor):
        item = mt.ToTensor()(item)
    if isinstance(item, np.ndarray) and device is not None and torch.device(device).type != "cpu":
        raise ValueError(f"The inverse gives a NumPy array, which cannot go to {device}. Pass to_tensor=True.")
    return item.to(device=device) if isinstance(item, torch.Tensor) else item


@lowers(mt.Invert)
def invert(t: Any, call: Call) -> None:
    chain, volumes = _chain_of(t, call), _detached(call.group.data)
    if volumes is None:
        raise Decline("the sample is no MetaTensor")
    _take_history(volumes, volumes, None, t.nearest_interp, call)
    groups = undo(chain, Group(call.group.paths, volumes), call)
    call.put(None, _result(groups, None, t.to_tensor, t.device, t.post_func, call))


@lowers(mt.Invertd)
def invert_d(t: Any, call: Call) -> None:
    chain, data = _chain_of(t, call), call.group.data.copy()
    if not (keyed := dictionary_steps(chain)):
        raise Decline("its chain has no dictionary transform")
    for slot, key in call.keys or ():
        source = t.orig_keys[slot]
        original = _tracked(data.get(source))
        volumes = _detached(data[key], original)
        if volumes is None or original is None or mt.InvertibleTransform.trace_key(source) in data:
            raise Decline(f"key {key!r} or {source!r} is no MetaTensor, or a history is kept under a key of its own")
        _take_history(volumes, original, key, t.nearest_interp[slot], call)
        with missing_keys_allowed(keyed):
            groups = undo(chain, Group(call.group.paths, {source: volumes}), call)
        if (name := t.orig_meta_keys[slot] or f"{source}_{t.meta_key_postfix[slot]}") in data:
            metas = (group.open().data.get(name) or [None] * len(group) for group in groups)
            data[t.meta_keys[slot] or f"{key}_{t.meta_key_postfix[slot]}"] = Each(itertools.chain(*metas))
        data[key] = _result(groups, source, t.to_tensor[slot], t.device[slot], t.post_func[slot], call)
        if type(data[key]) is Volumes:
            data[key].key = key
    call.group.data, call.group.private = data, False


def stock_invert(t: Any, data: Any) -> Any:
    """What MONAI's own `Invert(d)` makes of one sample, if it is given the records that its lowering would undo."""
    if isinstance(t, mt.Invert):
        return t(_with_history_for(t, None, data, data))
    for key, source in zip(t.keys, t.orig_keys, strict=True):
        image, prediction = data.get(source), data.get(key)
        is_plain = type(prediction) in (torch.Tensor, np.ndarray) and isinstance(image, MetaTensor)
        if is_plain and prediction.shape[1:] == image.shape[1:]:  # MONAI would leave it as it is
            data = {**data, key: MetaTensor(prediction)}
        stand_in = _with_history_for(t, key, data.get(key), image)
        data = on_keys(t, {key})(data if stand_in is image else {**data, source: stand_in})
        if stand_in is not image and source != key:
            data[source] = image
    return data


def _with_history_for(t: Any, key: Hashable, prediction: Any, image: Any) -> Any:
    if not (isinstance(prediction, MetaTensor) and isinstance(image, MetaTensor)):
        return image
    arrays = [(one.shape, one.as_tensor) for one in (prediction, image)]
    history = history_for(t, key, whole_history(image.applied_operations), *arrays)
    if history is not image.applied_operations:
        image = image.detach()
        image.applied_operations = history
    return image


def _is_normalisation(record: Any) -> bool:
    return isinstance(record, dict) and _NO_NORMALISATION.keys() <= (record.get("extra_info") or {}).keys()


def history_for(invert: Any, key: Hashable, history: list[Any], prediction: _Array, image: _Array) -> list[Any]:
    """The records by which `invert` is to undo a prediction: for a segmentation, no normalisation changes anything.

    Args:
        invert: the `Invert(d)`.
        key: the prediction's, or None if it is bare and has no `image`.
        history: the image's.
        prediction: its shape, and what gives its voxels. They are only asked for if nothing else tells.
        image: likewise.
    """
    normalisations = [record["extra_info"] for record in history if _is_normalisation(record)]
    if not normalisations:
        return history
    (shape, voxels), (expected, image_voxels) = prediction, image
    if key is None and normalisations[-1]["channel_wise"]:
        expected = (len(normalisations[-1]["sub"]),)
    if shape[:1] == expected[:1] and not any(_is_classified(invert, key, chain) for chain in RUNNING.get()):
        has_classes = _is_integer(voxels()) if key is None else _is_whole(voxels()) and not _is_whole(image_voxels())
        if not has_classes:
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
        made, copies = set[Hashable](), {key}
        for step in steps[:place]:
            made |= _classified_by(step) | _derived(step, made)
        if key in made:
            return True
        for step in steps[place + 1 :]:
            if copies & _classified_by(step):
                return True
            copies |= _derived(step, copies)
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
