"""Joining the predictions of several models. They are added up one by one, and never stacked."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import monai.transforms as mt
import torch

from monai_gpu.core.ops import Code, Pointwise
from monai_gpu.core.rows import Each
from monai_gpu.core.tensors import Tensors
from monai_gpu.lowering.post.discrete import Check, label_check
from monai_gpu.lowering.utility.items import tensor_items
from monai_gpu.tracing.call import Call, require_even
from monai_gpu.tracing.registry import Decline, lowers
from monai_gpu.tracing.volumes import Volumes
from monai_gpu.utils.transfer import upload


def _predictions(t: Any, call: Call) -> list[Volumes]:
    if len(t.keys) < 2 or not call.keys:
        raise Decline("its predictions are not under keys of their own")
    parts = tensor_items(call)
    for part in parts:
        require_even(part)
    forms = [(part.shape, part.dtype, part.device, bool(part.metadata)) for part in parts]
    if any(form != forms[0] for form in forms) or not parts[0].ndim or parts[0].dtype.is_complex:
        raise Decline("its keys are not real tensors of one shape, dtype, device and class")
    return parts


def _join(t: Any, call: Call, parts: list[Volumes], function: Callable[[Sequence[torch.Tensor]], Any]) -> Volumes:
    like = parts[0]
    columns = [call.voxels(part, f"it is a part of {t.output_key!r}", like.device) for part in parts]
    joined = Volumes(Tensors.of(Each(map(function, zip(*columns, strict=True)))))
    joined.metadata = like.metadata and like.metadata.copy()
    call.put(t.output_key, call.volumes(0, t.output_key, joined))
    return joined


@lowers(mt.MeanEnsembled)
def mean_ensemble(t: Any, call: Call) -> None:
    parts, weights = _predictions(t, call), t.ensemble.weights
    if not parts[0].dtype.is_floating_point:
        raise Decline("its predictions are no floats")
    if weights is not None and weights.shape not in ((len(parts),), (len(parts), *parts[0].channels)):
        raise Decline("its weights are not one for each model, or for each model and channel")
    if weights is not None:
        (weights,) = upload([(weights / weights.mean(0)).cpu()], parts[0].device)
    _join(t, call, parts, partial(_mean, weights)).cast(parts[0].dtype)


def _mean(weights: torch.Tensor | None, tensors: Sequence[torch.Tensor]) -> torch.Tensor:
    total = torch.zeros_like(tensors[0], dtype=torch.float64 if tensors[0].dtype is torch.float64 else torch.float32)
    for place, tensor in enumerate(tensors):
        if weights is None:
            total += tensor
        else:
            total.addcmul_(tensor, weights[place].view(-1, *[1] * (tensor.ndim - 1)))
    return total.div_(len(tensors))


@lowers(mt.VoteEnsembled)
def vote_ensemble(t: Any, call: Call) -> None:
    parts, classes = _predictions(t, call), t.ensemble.num_classes
    if classes is None:
        joined = _join(t, call, parts, partial(_mean, None))
        joined.cast(torch.float32)
        joined.compute(Pointwise(Code.ROUND))
    elif parts[0].channels == (1,) and len(parts) < 256:
        problem = f"VoteEnsembled(num_classes={classes}) needs the labels to be 0 to {classes - 1}, in key {{!r}}."
        checks = [label_check(part, classes, problem.format(part.key), call) for part in parts]
        joined = _join(t, call, parts, partial(_majority, classes, checks))
    else:
        raise Decline("with num_classes, its predictions are no labels of one channel")
    joined.cast(parts[0].dtype)


def _majority(classes: int, checks: Sequence[Check], labels: Sequence[torch.Tensor]) -> torch.Tensor:
    """The commonest class at each voxel, and of several the lowest."""
    votes = labels[0].new_zeros((classes, *labels[0].shape[1:]), dtype=torch.uint8)
    one = votes.new_ones(()).expand(labels[0].shape)
    for check, label in zip(checks, labels, strict=True):
        if check:
            check(label)
        # A stray index would end in a device-side assert, after which the process cannot use the device.
        votes.scatter_add_(0, label.long() if label.is_cpu else label.long().clamp(0, classes - 1), one)
    return votes.max(0, keepdim=True).indices
