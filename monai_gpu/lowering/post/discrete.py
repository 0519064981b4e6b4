"""From scores to labels: activations, argmax, one-hot, thresholds, rounding, and ensembles of several models."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import partial, reduce
from typing import Any

import monai.transforms as mt
import torch
from torch import Tensor
from torch.nn import functional

from monai_gpu.backends.torch_backend.geometry import apply_view
from monai_gpu.core.ops import CHANNEL_SOFTMAX, Apply, Cast, Code, Pointwise, class_dtype, is_lossless
from monai_gpu.core.rows import Each, distinct, each, listed
from monai_gpu.core.views import View
from monai_gpu.lowering.utility.axes import join_keys, shape_with
from monai_gpu.lowering.utility.items import array_or_number, on_copies, tensor_items
from monai_gpu.tracing.arguments import dtype_or_none, for_key, values_of
from monai_gpu.tracing.call import Call, require_even
from monai_gpu.tracing.registry import Decline, NoKeys, declines, foresees, lowers
from monai_gpu.tracing.volumes import Volumes
from monai_gpu.utils.errors import require
from monai_gpu.utils.transfer import upload

_ELEMENTWISE = (
    *(torch.sigmoid, torch.tanh, torch.relu, torch.exp, torch.abs),
    *(functional.sigmoid, functional.tanh, functional.relu, functional.softplus),
)


def _scores(call: Call) -> list[Volumes]:
    """The transform's items as real tensors of any shape: images, the scores of classes, or numbers."""
    found = []
    for slot, key, item in call.items():
        call.put(key, item := array_or_number(item))
        require_even(item)
        if item.dtype.is_complex or any(0 in shape for shape in listed(item.shape, 1)):
            raise Decline("an item is complex or empty")
        found.append(call.tensors(slot, key, item, call.context.follows))
    if not found:
        raise NoKeys("the sample has none of its keys")
    return found


def _axis_of(dim: Any, volumes: Volumes) -> int:
    if type(dim) is not int or not -volumes.ndim <= dim < volumes.ndim:
        raise Decline(f"dim={dim} is no axis of {next(iter(distinct(volumes.shape)))}")
    return dim % volumes.ndim


def _functions(t: Any, volumes: Volumes) -> list[Callable[..., torch.Tensor]]:
    converter = getattr(t, "converter", t)
    sigmoid, softmax, other = for_key(t, converter, volumes.slot, "sigmoid", "softmax", "other")
    if t is not converter and sigmoid and softmax:
        raise Decline("it is asked for both sigmoid and softmax")
    functions: list[Any] = [torch.sigmoid] if sigmoid or converter.sigmoid else []
    if softmax or converter.softmax:
        axis = _axis_of(converter.kwargs.get("dim", 0), volumes)
        functions.append(partial(torch.softmax, dim=axis) if axis else CHANNEL_SOFTMAX)
    return functions if other is None else [*functions, other]


def _has_unknown_function(t: Any) -> bool:
    return any(one not in _ELEMENTWISE for one in values_of(t, "other"))


@lowers(mt.Activations, mt.Activationsd)
@declines("`other` is a function that may do anything", _has_unknown_function)
def activations(t: Any, call: Call) -> None:
    for volumes, functions in [(volumes, _functions(t, volumes)) for volumes in _scores(call)]:
        own = volumes.dtype
        volumes.cast(torch.float32)
        for function in functions:
            activates = function is CHANNEL_SOFTMAX or function in _ELEMENTWISE
            volumes.apply(Apply(function, volumes.shape, torch.float32, activates=activates))
        volumes.cast(own)


Check = Callable[[Tensor], None] | None


def _check_rounding(threshold: Any, rounding: Any, dtype: torch.dtype | None = None) -> None:
    if rounding is not None and (rounding != "torchrounding" or threshold is not None or dtype is torch.bool):
        raise Decline(f"rounding={rounding!r} is not fused here")
    if not (threshold is None or isinstance(threshold, int | float) or getattr(threshold, "shape", None) == ()):
        raise Decline("its threshold is no number")


def _check_arguments(t: Any) -> None:
    for slot in range(len(getattr(t, "keys", [None]))):
        _check_rounding(*for_key(t, getattr(t, "converter", t), slot, "threshold", "rounding"))


@lowers(mt.AsDiscrete, mt.AsDiscreted)
@foresees(_check_arguments)
def as_discrete(t: Any, call: Call) -> None:
    converter, names = getattr(t, "converter", t), ("argmax", "to_onehot", "threshold", "rounding")
    dim, dtype = converter.kwargs.get("dim", 0), converter.kwargs.get("dtype", torch.float32)
    keepdim = bool(converter.kwargs.get("keepdim", True))
    for volumes in on_copies(call, _scores(call), declines_late=True):
        reduces, count, threshold, rounding = for_key(t, converter, volumes.slot, *names)
        _check_rounding(threshold, rounding, volumes.dtype)
        axis = _axis_of(dim, volumes) if reduces or (count is not None and (volumes.ndim or dim)) else 0
        result, most = dtype_or_none(dtype) or volumes.dtype, _reduce(volumes, axis, keepdim) if reduces else math.inf
        if count is not None:
            if type(count) is not int or count < 1 or (reduces and not keepdim and dim):
                raise Decline(f"to_onehot={count} is not fused here")
            if any(one[axis : axis + 1] not in ((), (1,)) for one in distinct(volumes.shape)):
                raise Decline("to_onehot needs a label of one channel")
            shape = shape_with(volumes, axis, count)
            problem = f"AsDiscrete(to_onehot={count}) needs the labels of key {volumes.key!r} to be 0 to {count - 1}."
            check = None if most <= count else _label_check(volumes, count, problem, call)
            volumes.apply(Apply(partial(_one_hot, count, axis, check=check), shape, torch.uint8, operands=()))
        if threshold is not None:
            if volumes.dtype in (torch.float16, torch.bfloat16):  # torch rounds the threshold to the image's dtype
                threshold = torch.as_tensor(threshold, dtype=volumes.dtype, device="cpu")
            volumes.compute(Pointwise(Code.THRESHOLD, float(threshold)))
        if rounding is not None and volumes.dtype.is_floating_point:
            volumes.compute(Pointwise(Code.ROUND))
        volumes.cast(result)


def _reduce(volumes: Volumes, axis: int, keepdim: bool) -> int:
    """Add an argmax. Returns the most classes that it chooses from."""
    shape, most = shape_with(volumes, axis, *[1][:keepdim]), max(one[axis] for one in distinct(volumes.shape))
    if axis or not 2 < volumes.ndim < 5:
        volumes.apply(Apply(partial(torch.argmax, dim=axis, keepdim=keepdim), shape, torch.int64))
    else:
        volumes.argmax()
        if not keepdim:
            volumes.apply(Apply(partial(torch.squeeze, dim=0), shape, volumes.dtype, free=True))
    return int(most)


def _one_hot(count: int, axis: int, labels: Tensor, check: Check) -> Tensor:
    if check:
        check(labels)
    labels = labels.to(class_dtype(count))[(..., *[None] * (2 + axis - labels.ndim))]
    classes = torch.arange(count, dtype=labels.dtype, device=labels.device).view(-1, *[1] * (labels.ndim - 2 - axis))
    result = labels.new_empty((*labels.shape[: 1 + axis], count, *labels.shape[2 + axis :]))
    return torch.eq(labels, classes, out=result).byte()  # the CPU's vector code needs all three of one dtype


def _label_check(volumes: Volumes, count: int, problem: str, call: Call) -> Check:
    """Raise `problem` if a label is none of `count` classes. If that is not known yet, give a check for the result."""
    check = partial(_require_classes, count, problem, call.context.may_wait)
    if all(device.type == "cpu" for device in distinct(volumes.device)):
        return check
    windows = Each()  # labels on the host that will only be cropped, turned and widened can be looked at now
    for row in range(volumes.count):
        source, *ops = (op for op, _ in volumes.row_ops(row))
        are_exact = [type(op) is View or (type(op) is Cast and is_lossless(source.dtype, op.dtype)) for op in ops]
        if source.device.type != "cpu" or not all(are_exact):
            return check
        box, _ = reduce(View.then, [op for op in ops if type(op) is View], View.whole(source.size)).split()
        windows.append(apply_view(source.tensor(0), box))
    each(check, windows)
    return None


def _require_classes(count: int, problem: str, wait: bool, labels: Tensor) -> None:
    if labels.numel():
        low, high = (labels if labels.dtype.is_signed or labels.itemsize == 1 else labels.long()).aminmax()
        require((low.float() > -1) & (high.float() < count), problem, wait)  # labels are truncated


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


@lowers(mt.MeanEnsembled)
def mean_ensemble(t: Any, call: Call) -> None:
    parts, weights = _predictions(t, call), t.ensemble.weights
    if not parts[0].dtype.is_floating_point:
        raise Decline("its predictions are no floats")
    if weights is not None:
        if weights.shape not in ((len(parts),), (len(parts), *parts[0].channels)):
            raise Decline("its weights are not one for each model, or for each model and channel")
        (weights,) = upload([(weights / weights.mean(0)).cpu()], parts[0].device)
    join_keys(call, parts, t.output_key, partial(_mean, weights)).cast(parts[0].dtype)


def _mean(weights: torch.Tensor | None, tensors: Sequence[torch.Tensor]) -> torch.Tensor:
    """They are added up one by one, and never stacked."""
    total = torch.zeros_like(tensors[0], dtype=torch.promote_types(tensors[0].dtype, torch.float32))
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
        joined = join_keys(call, parts, t.output_key, partial(_mean, None))
        joined.cast(torch.float32)
        joined.compute(Pointwise(Code.ROUND))
    elif parts[0].channels == (1,) and len(parts) < 256:
        problem = f"VoteEnsembled(num_classes={classes}) needs the labels to be 0 to {classes - 1}, in key {{!r}}."
        checks = [_label_check(part, classes, problem.format(part.key), call) for part in parts]
        joined = join_keys(call, parts, t.output_key, partial(_majority, classes, checks))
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
