"""The three ways to enter a class of the user's in the registry, and the test that it was entered rightly."""

from __future__ import annotations

import copy
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any, TypeVar

import monai.transforms as mt
import torch

from monai_gpu.checks.compare import compare, with_ties_moved
from monai_gpu.core.rows import Each
from monai_gpu.core.tensors import Tensors
from monai_gpu.engine.engine import Chain, Engine, Options
from monai_gpu.engine.inputs import Samples
from monai_gpu.engine.order import is_monais
from monai_gpu.extend.images import Images, tensors_of
from monai_gpu.tracing.call import Call
from monai_gpu.tracing.chains import CONTAINERS, plain
from monai_gpu.tracing.clone import clone_chain
from monai_gpu.tracing.reading import Uneven
from monai_gpu.tracing.registry import LOWERINGS, PARENTS, Lowering, draws_dense_field, kind_of
from monai_gpu.tracing.volumes import Volumes
from monai_gpu.transforms.device import copy_to_device
from monai_gpu.utils.arrays import plain_torch
from monai_gpu.utils.devices import users_default_device
from monai_gpu.utils.errors import name_step

Kind = TypeVar("Kind", bound=type)
Function = TypeVar("Function", bound=Callable[..., Any])
_REFUSED = {
    mt.InvertibleTransform: "writes a history for its inverse",
    mt.MultiSampleTrait: "makes several samples of one",
}


def as_parent(kind: Kind) -> Kind:
    """Declare that a subclass of a fused transform, or of `Compose`, gives what its parent does.

    That suits a subclass which only sets arguments. Where it is fused, the methods that it overrides are not called.

    Example:
        >>> @as_parent
        ... class SoftTissued(mt.ScaleIntensityRanged):
        ...     def __init__(self, keys):
        ...         super().__init__(keys, -175, 250, 0, 1, clip=True)
    """
    _check_class(kind, "as_parent")
    parent = next((base for base in kind.__mro__[1:] if base in LOWERINGS or is_monais(base)), object)
    if parent in CONTAINERS - {mt.OneOf, mt.SomeOf, mt.RandomOrder}:
        return plain(kind)
    if parent not in LOWERINGS:
        raise TypeError(
            f"{kind.__name__} cannot be fused as its parent, as {parent.__name__} has no fused form to share. Give it "
            "one with extend.on_batch or extend.lowering."
        )
    LOWERINGS[kind], PARENTS[kind] = LOWERINGS[parent], PARENTS.get(parent, parent)
    return kind


def on_batch(kind: type) -> Callable[[Function], Function]:
    """Register `function(transform, batch)`, which does to many samples at once what a `kind` does to each.

    For an array transform, `batch` is a plain tensor on the device, with a row for each sample, and so is the result.
    For a `MapTransform` it is a dictionary of them, with the transform's `keys` and those that its attributes ending
    in `_key` name. The items of the dictionary that it returns replace or join the samples' own.

    The function may write to the tensors. It must treat each row on its own: where samples differ in size, it gets
    a part of the batch at a time. Metadata stays as it is, and a new key gets that of the first.

    Example:
        >>> class Foregroundd(mt.MapTransform):
        ...     def __call__(self, data):
        ...         return data | {key: data[key].any(0, keepdim=True) for key in self.keys}
        >>> @on_batch(Foregroundd)
        ... def foreground(transform, batch):
        ...     return {key: labels.any(1, keepdim=True) for key, labels in batch.items()}
    """
    return _register(kind, "on_batch", _call_with_batch)


def lowering(kind: type) -> Callable[[Function], Function]:
    """Register `function(transform, images)`, which says what a `kind` does in the operations of `Image`.

    Those join the kernels of the steps around it, so this is the fastest way.

    Example:
        >>> class Negate(mt.Transform):
        ...     def __call__(self, image):
        ...         return -image
        >>> @lowering(Negate)
        ... def negate(transform, images):
        ...     for image in images:
        ...         image.multiply(-1)
    """
    return _register(kind, "lowering", lambda function, transform, call: function(transform, Images(call)))


def _register(kind: type, name: str, lower: Callable[..., None]) -> Callable[[Function], Function]:
    _check_class(kind, name)
    for trait, what in _REFUSED.items():
        if issubclass(kind, trait):
            raise TypeError(
                f"{kind.__name__} {what}, which extend.{name} cannot do. Subclass one of MONAI's transforms and use "
                "extend.as_parent, or put it early in the chain, where workers run it."
            )

    def register(function: Function) -> Function:
        takes_batch = lower is _call_with_batch
        LOWERINGS[kind] = Lowering(partial(lower, function), (), dense=False, is_users=True, on_batch=takes_batch)
        PARENTS.pop(kind, None)
        return function

    return register


def _check_class(kind: Any, name: str) -> None:
    if not isinstance(kind, type):
        use = "@extend.as_parent above your class" if name == "as_parent" else f"@extend.{name}(YourTransform)"
        raise TypeError(f"extend.{name} takes a transform's class, not {kind!r:.80}. Write {use}.")
    if is_monais(kind) and (kind in CONTAINERS or (kind in LOWERINGS and not LOWERINGS[kind].is_users)):
        raise TypeError(f"{kind.__name__} is fused already. To change what it does, subclass it and name the subclass.")


def _call_with_batch(function: Callable[..., Any], transform: Any, call: Call) -> None:
    columns = tensors_of(call, _named_keys(transform, call))
    for volumes in columns.values():
        if type(volumes.size) is Each:
            raise Uneven(volumes.size)
    call.context.end_runs(call.group)
    given = {key: _stacked(volumes, call) for key, volumes in columns.items()}
    own = {tensor.untyped_storage().data_ptr() for tensor in given.values()}
    with users_default_device():
        batch = given[None] if call.keys is None else given.copy()
        result = call.fallbacks.on_batch(name_step(transform), partial(function, transform), batch)
    if call.keys is not None and not isinstance(result, Mapping):
        raise TypeError(
            f"The function of extend.on_batch must return a dictionary of tensors, not {_describe(result)}."
        )
    for key, tensor in (given | ({None: result} if call.keys is None else dict(result))).items():
        like = columns.get(key) or next(iter(columns.values()))
        volumes = Volumes(Tensors.of_batch(_rows(key, tensor, call.count, own)))
        volumes.metadata, volumes.resized_by = like.metadata and like.metadata.copy(), like.resized_by
        if volumes.shape != like.shape:
            volumes.resized_by = transform
        volumes.to(like.device)
        call.put(key, call.volumes(like.slot, key, volumes))


def _named_keys(transform: Any, call: Call) -> list[Hashable]:
    """The samples' keys that attributes such as `source_key` name."""
    named = [value for name, value in vars(transform).items() if name.endswith("_key") and isinstance(value, Hashable)]
    return [] if call.keys is None else [key for key in named if key in call.group.data]


def _stacked(volumes: Volumes, call: Call) -> torch.Tensor:
    if call.context.watch:
        call.context.watch(volumes, f"{name_step(call.transform)} takes the whole batch")
    ((_, tensors),) = call.context.compute(volumes)
    return tensors.stacked()


def _rows(key: Hashable, tensor: Any, count: int, own: set[int]) -> torch.Tensor:
    """A result as a plain tensor. Unless it lies in the memory that was handed over, the function may reuse it."""
    with plain_torch():
        if not isinstance(tensor, torch.Tensor) or tensor.shape[:1] != (count,):
            raise ValueError(
                f"The function of extend.on_batch got {count} samples, and must return a tensor with a row for each, "
                f"but gave {_describe(tensor)}{'' if key is None else f' for {key!r}'}."
            )
        tensor = tensor.as_subclass(torch.Tensor)
    return tensor if tensor.untyped_storage().data_ptr() in own else tensor.clone()


def _describe(value: Any) -> str:
    return f"one of shape {tuple(value.shape)}" if isinstance(value, torch.Tensor) else f"a {type(value).__name__}"


def assert_same(
    transform: Callable[..., Any], samples: Sequence[Any], device: str | torch.device = "cpu", seeds: int = 8
) -> None:
    """Raise an `AssertionError` unless `transform` is fused and gives for `samples` what its own code does.

    Values, dtypes, shapes, affines and history must agree. Values may differ by 0.1% of their range, and whole
    numbers not at all, except at a tie between two nearest neighbours. A random transform is tried with its own `prob`
    and with 1. Neither `transform` nor `samples` is changed.

    Args:
        transform: an instance of the class that was declared.
        samples: as the transform meets them in your chain. Give several, with different values.
        device: where the fused form runs. The transform's own code runs where the samples are.
        seeds: how many to try.
    """
    samples = list(samples)
    if not samples or seeds < 1:
        raise ValueError("assert_same needs at least one sample and one seed.")
    for prob in dict.fromkeys([transform.prob, 1.0]) if hasattr(transform, "prob") else [None]:
        for seed in range(seeds):
            twin: Any = clone_chain(transform)
            if prob is not None:
                twin.prob = prob
            for problem in _problems(mt.Compose([twin]).set_random_state(seed), samples, device):
                setting = f"seed {seed}" if prob is None else f"seed {seed} and prob={prob}"
                raise AssertionError(f"With {setting}, the fused form of {name_step(transform)} {problem}.")


def _run(chain: mt.Compose, samples: list[Any]) -> list[Any]:
    return [chain(copy.deepcopy(sample)) for sample in samples]


def _problems(own: mt.Compose, samples: list[Any], device: str | torch.device) -> Iterator[str]:
    fused, reasons = clone_chain(own), []
    (transform,) = fused.transforms
    is_dense = draws_dense_field(transform)
    if is_dense:  # its fused form draws other numbers, so it is the parent's code that must agree
        transform.__class__ = kind_of(transform)
    for _ in range(2):  # a draw too many or too few shows in the next batch
        tied = with_ties_moved(partial(lambda chain: _run(clone_chain(chain), samples), clone_chain(own)))
        want = _run(own, samples)
        if is_dense:
            got = _run(fused, samples)
        else:
            engine = Engine(Options())
            engine.context.watch_step = lambda _, reason: reasons.append(reason)
            engine.trace(Chain(fused), Samples.of(copy_to_device(samples, device), True))
            got = engine.collate(list)
        yield from (f"does not run, because {reason}" for reason in reasons if reason)
        differences = compare({"samples": got}, {"samples": want}, ({"samples": one} for one in tied))
        yield from (f"differs from its own code: {one}" for one in differences if one.problem)
