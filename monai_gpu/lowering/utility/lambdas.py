"""Transforms that call a user's function, where that is pure and all that it does to an array can be recorded."""

from __future__ import annotations

import copy
from collections.abc import Hashable
from types import CodeType
from typing import Any

import monai.transforms as mt
import numpy as np
import torch
from monai.data import MetaTensor, get_track_meta
from monai.data.utils import no_collation

from monai_gpu.core.ops import Apply, Cast, Pointwise
from monai_gpu.core.rows import Each, each, first, listed
from monai_gpu.core.tensors import are_ordinary, split_shape
from monai_gpu.lambdas.purity import Pure, is_plain, prove
from monai_gpu.lambdas.recording import NEEDS_VALUES
from monai_gpu.lambdas.translation import Array, Ops, Translation, translate
from monai_gpu.lowering.inverses import Recorded
from monai_gpu.lowering.utility.items import array_or_number, even, record_for
from monai_gpu.tracing import draws
from monai_gpu.tracing.call import Call, require_even
from monai_gpu.tracing.context import as_arrays
from monai_gpu.tracing.history import push
from monai_gpu.tracing.metadata import Metadata
from monai_gpu.tracing.registry import Decline, foresees, kind_of, lowers, undoes
from monai_gpu.tracing.volumes import Volumes
from monai_gpu.utils.devices import users_default_device
from monai_gpu.utils.objects import leaves

LAMBDAS = (mt.Lambda, mt.Lambdad, mt.RandLambda, mt.RandLambdad)
_ANY_IMAGE = Array(MetaTensor, torch.float32, ((1, 2, 2, 2),))


def _functions(t: Any) -> list[Pure]:
    """The function for each of the transform's keys. Declines unless all are pure."""
    if isinstance(t, mt.Lambda):
        if t.func is None:
            raise Decline("it has no function")
        return [prove(t.func)]
    if any(new in t.keys[slot + 1 :] for slot, new in enumerate(t.overwrite)) or len(set(t.keys)) < len(t.keys):
        raise Decline("one of its functions reads what another writes")
    return list(map(prove, t.func))


def variables_of(t: Any) -> list[str]:
    """The variables outside of them that the pure functions of a step read, which other code could change."""
    try:
        return [name for pure in _functions(t) for name in pure.variables] if kind_of(t) in LAMBDAS else []
    except Decline:
        return []


def may_write(function: Any, if_impure: bool = False) -> bool:
    """Whether a pure function may write to its argument: by an assignment, a method like `clamp_`, or `out=`."""
    try:
        pure = prove(function)
    except Decline:
        return if_impure
    codes = [code for code in leaves(pure.key) if isinstance(code, CodeType)]
    words = [word for code in codes for word in (*code.co_names, *leaves(code.co_consts)) if isinstance(word, str)]
    return pure.writes or any(word.endswith("_") or word in ("out", "inplace") for word in words)


def only_computes(t: Any) -> bool:
    """Whether a step replaces float images by pointwise formulas of them."""
    try:
        results = [translate(pure, _ANY_IMAGE) for pure in _functions(t)]
    except Decline:
        return False
    kinds = [set(map(type, result.ops)) - {Cast} for result in results]
    return all(one == {Pointwise} for one in kinds) and all(one is True for one in getattr(t, "overwrite", ()))


def _check_needs_no_values(t: Any) -> None:
    """Any other reason to decline may be due to the class, dtype or shape of an array."""
    for pure in _functions(t):
        try:
            translate(pure, _ANY_IMAGE)
        except Decline as declined:
            if str(declined) == NEEDS_VALUES:
                raise


def _array(item: Volumes) -> Array:
    """Declines unless a stand-in can take the place of `item`."""
    require_even(item)
    if item.metadata and (item.metadata.kind is not MetaTensor or not item.metadata.rank):
        raise Decline("an item is a batch, or of a subclass of MetaTensor")
    if not are_ordinary(item.ops):
        raise Decline("an item needs a gradient")
    kind = MetaTensor if item.metadata else np.ndarray if item.arrays else torch.Tensor
    return Array(kind, item.dtype, tuple(listed(item.shape, 1)))


def _check_batch(item: Volumes, result: Translation) -> None:
    """Indexing a MetaTensor that counts as a batch, as the patches of a grid do, also picks from its metadata."""
    if item.metadata and item.metadata.collated is None and any(isinstance(op, Apply) for op in result.ops):
        states = listed(item.metadata.states, item.count)
        if any(state.get("_is_batch") for state in states):
            raise Decline("an item is a batch, and its function is no formula")


def _translate(pure: Pure, item: Volumes, tracks: bool, overwrites: bool, kind: type | None = None) -> Translation:
    array = _array(item)
    result: Translation = translate(pure, array._replace(kind=kind or array.kind))
    _check_batch(item, result)
    if result.kind is np.ndarray and not tracks:
        raise Decline("its result would stay a NumPy array")
    if result.touches_argument and not overwrites:
        raise Decline("its function returns or changes an item that it does not overwrite")
    return result


def _add(volumes: Volumes, ops: Ops) -> None:
    for op in ops:
        if isinstance(op, Apply):
            volumes.apply(op)
        elif isinstance(op, Cast):
            volumes.cast(op.dtype)
        else:
            volumes.compute(op)


def _blank(volumes: Volumes) -> Metadata:
    return Metadata.blank(volumes.count, volumes.ndim - 1)


def _on_plain_values(inner: mt.Lambda, pure: Pure, column: Each, overwrites: bool) -> Each:
    """MONAI's own call for each row, which touches no image."""
    if not all(map(is_plain, column)) or (pure.writes and not overwrites):
        raise Decline(f"an item is a {type(column[0]).__name__} that its function cannot be followed on")
    with users_default_device():
        results: Each = each(lambda value: mt.Lambda.__call__(inner, copy.deepcopy(value), pure.function), column)
    return results


def _form(column: Any) -> Any:
    """The function could tell None, True and False apart with `is`, which a stand-in cannot see."""
    if type(column) is Volumes:
        return _array(column)
    return even(each(lambda one: one if one is None or type(one) is bool else ..., column))


def _made(call: Call, slot: int, key: Hashable, item: Any, result: Translation) -> Any:
    """The column for `key` that a function makes of `item`, which is changed."""
    if result.kind is None:
        return Each(copy.deepcopy(result.value) for _ in call.group.paths)
    _add(volumes := call.volumes(slot, key, item), result.ops)
    if result.kind is not MetaTensor:
        volumes.metadata = None
    return volumes


def _on_sample(pure: Pure, call: Call) -> None:
    columns = {key: column for _, key, column in call.items()}
    outputs, data = translate(pure, tuple((key, _form(column)) for key, column in columns.items())), {}
    for source, change in outputs.values():
        if change and change.ops:
            _check_batch(columns[source], change)
    for key, (source, change) in outputs.items():
        item: Any = columns.get(source)
        data[key] = _made(call, 0, key, change.kind and copy.deepcopy(item), change) if change else item
        if change and change.kind is np.ndarray:
            as_arrays(data[key], call.context)
    call.group.data = data


@lowers(mt.Lambda, needs="track_meta", requires=_functions)
@lowers(mt.Lambdad, needs="_lambd.track_meta", requires=_functions)
@foresees(_check_needs_no_values)
def lambda_step(t: Any, call: Call) -> None:
    inner, functions, cases = getattr(t, "_lambd", t), _functions(t), []
    is_plain_sample = type(call.group.data) is Each and all(map(is_plain, call.group.data))
    if not is_plain_sample and call.take_all_keys():
        _on_sample(functions[0], call)
        return
    for slot, key, item in call.items():
        overwrite = True if call.keys is None else t.overwrite[slot]
        targets = [key] if overwrite is True else [overwrite] if isinstance(overwrite, str) else []
        if type(item) is Volumes:
            result: Any = _translate(functions[slot], item, inner.track_meta, targets == [key])
        else:
            result = _on_plain_values(inner, functions[slot], item, targets == [key])
        cases += [(slot, key, target, item, result) for target in targets]
    for slot, key, target, item, result in cases:
        if type(result) is not Each:
            result = _made(call, slot, target, item if target == key else copy.deepcopy(item), result)
        if type(result) is Volumes:
            result.metadata = result.metadata or (_blank(result) if inner.track_meta else None)
            push(result, record_for(result, call.header(inner)))
        call.put(target, result)


@lowers(mt.RandLambda, needs="track_meta", requires=_functions)
@lowers(mt.RandLambdad, needs="_lambd.track_meta", requires=_functions)
@foresees(_check_needs_no_values)
def rand_lambda(t: Any, call: Call) -> None:
    inner, functions, cases = getattr(t, "_lambd", t), _functions(t), []
    if not (get_track_meta() and t.tracing and inner.tracing):
        raise Decline("it reads its own history, and none is kept")
    for slot, key, item in call.items():
        if t is inner and (type(item) is not Volumes or (item.arrays and not t.track_meta)):
            raise Decline("the sample is no array, or would stay one of NumPy's")
        item, overwrites = array_or_number(item), t is inner or bool(t.overwrite[slot])
        result = _translate(functions[slot], item, inner.track_meta, overwrites, None if t is inner else MetaTensor)
        loses_metadata = result.kind is not MetaTensor and (t is not inner or item.metadata)
        if result.kind is None or not overwrites or (loses_metadata and not inner.track_meta):
            raise Decline("its result is no array with a history, or is dropped")
        if t.prob < 1 and call.count > 1 and (loses_metadata or _changes_form(item, result)):
            state = t.R.get_state(legacy=False)  # look ahead at the gates, as all rows must fire or none
            flags = draws.gate(t, call.count).flags.tolist()
            t.R.set_state(state)
            even(Each(flags))
        cases.append((slot, key, item, result))
    fired, header = draws.gate(t, call.count), call.header(t)
    for slot, key, item, result in cases:
        call.put(key, volumes := call.volumes(slot, key, item))
        if not volumes.metadata and t is not inner:
            volumes.metadata = _blank(volumes)
        if fired:
            _add(volumes.only(fired), [op.for_rows(fired.rows) if isinstance(op, Apply) else op for op in result.ops])
        if inner.track_meta and (not volumes.metadata or (fired and result.kind is not MetaTensor)):
            volumes.metadata = _blank(volumes)
        if header and fired:
            own = record_for(part := volumes.only(fired), call.header(inner))
            push(part, record_for(part, header, own if t is inner else {"lambda_info": own}))
        if header and not fired.is_all:
            part = volumes.only(~fired)
            push(part, record_for(part, header | {"do_transforms": False}, {} if t is inner else None))


def _changes_form(item: Volumes, result: Translation) -> bool:
    """Whether the array has other channels or another number of axes at any point, which not only some rows can."""
    shapes = [first(op.full_shape) for op in result.ops if isinstance(op, Apply)]
    return any((len(shape), split_shape(shape)[0]) != (item.ndim, item.channels) for shape in shapes)


@undoes(mt.Lambda)
def undo_lambda(t: Any, recorded: Recorded) -> None:
    if t.inv_func is not no_collation:
        raise Decline("its inv_func may do anything")
