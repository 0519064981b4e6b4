"""Boxes, their labels and points stay on the host, where MONAI's own code works on them, until the chain's end."""

from __future__ import annotations

import copy
from collections.abc import Callable, Hashable, Sequence
from functools import lru_cache, reduce
from typing import Any

import monai.transforms as mt
import numpy as np
import torch
from monai.apps.detection.transforms import dictionary as dt
from monai.utils import ensure_tuple

from monai_gpu.core.ops import Cast
from monai_gpu.core.rows import Each, Shape, Subset, distinct, each, listed, take
from monai_gpu.core.tensors import Tensors
from monai_gpu.lowering.utility.items import record_for
from monai_gpu.tracing.call import Call
from monai_gpu.tracing.history import Later, Record, fill
from monai_gpu.tracing.metadata import copy_item
from monai_gpu.tracing.reading import trace
from monai_gpu.tracing.registry import Decline, lowers
from monai_gpu.tracing.volumes import Volumes
from monai_gpu.tracing.wrapping import wrap_rows
from monai_gpu.utils.devices import full_precision


def array_under(call: Call, key: Hashable) -> Volumes:
    if type(column := call.get(key)) is not Volumes:
        raise Decline(f"key {key!r} is missing, or is no array")
    return column


def check_boxes(call: Call, keys: Sequence[Hashable], label_keys: Sequence[Hashable] = ()) -> None:
    """Decline unless MONAI's functions take the items for boxes and labels, so that all results have one rank."""
    for key in keys:
        if not all(len(shape) == 2 or shape == (0,) for shape in distinct(array_under(call, key).shape)):
            raise Decline(f"key {key!r} is no table of boxes")
    if any(not 0 < array_under(call, key).ndim < 3 for key in label_keys):
        raise Decline("its labels are no number or row for each box")


def read(call: Call, volumes: Volumes) -> Each:
    """Each row as a NumPy array if it is one, else as a plain tensor on the host. They are not to be written to."""
    if type(volumes.arrays) is Each:
        return volumes.arrays
    (start, *waiting), rows = volumes.ops, range(volumes.count)
    if not waiting and start.places is None:
        tensors = [start.op.tensor(row).cpu() for row in rows]
    elif all(type(entry.op) in (Tensors, Cast) for entry in volumes.resolved()):
        tensors = [
            reduce(torch.Tensor.to, [cast.dtype for cast, _ in casts], source.tensor(0).cpu())
            for (source, _), *casts in map(volumes.row_ops, rows)
        ]
    else:
        tensors = [row.cpu() for row in call.voxels(volumes, "its values are needed on the host")]
    return Each(map(torch.Tensor.numpy, tensors) if volumes.arrays else tensors)


def write(call: Call, key: Hashable, rows: Sequence[Any], like: Volumes) -> Volumes:
    """Put plain `rows` under `key`, with the metadata of `like` and bound for its device."""
    volumes: Any = trace(Each(rows))
    volumes.key, volumes.metadata = key, like.metadata and like.metadata.copy()
    if not volumes.arrays:
        volumes.to(like.device)
    call.put(key, volumes)
    return volumes


@full_precision()
def run_on_boxes(
    call: Call,
    keys: Sequence[Hashable],
    look: Callable[[Any], Any] = lambda _: None,
    others: dict[Any, Any] | None = None,
) -> list[Any]:
    """Have the step itself draw for each row, and work on its boxes and labels. It sees only the shapes of the images.

    Args:
        call: of one of the detection app's transforms.
        keys: of the items that it changes.
        look: takes the step after each row. What it gives is returned.
        others: the columns of anything else that the step reads.
    """
    t, given = call.transform, {key: array_under(call, key) for key in keys}
    images = *getattr(t, "image_keys", ()), *ensure_tuple(getattr(t, "box_ref_image_keys", ()))
    columns = {key: each(_hollow, array_under(call, key).shape) for key in images} | (others or {})
    columns |= {key: read(call, volumes) for key, volumes in given.items()}
    notes: dict[Hashable, dict[int, tuple[bool, Record]]] = {key: {} for key in keys}
    results: list[Any] = []

    def note(_: Any, key: Hashable, extra_info: Record) -> None:
        notes[key][len(results)] = getattr(step, "_do_transform", True), extra_info

    def run(row: int) -> Any:
        results.append(step({key: take(column, row) for key, column in columns.items()}))
        return look(step)

    step = copy.copy(t)
    vars(step).update(changes := {"image_keys": (), "push_transform": note})
    seen: list[Any] = each(run, Each(range(call.count)))
    vars(t).update({name: value for name, value in vars(step).items() if name not in changes})
    for key, like in given.items():
        volumes = write(call, key, [result[key] for result in results], like)
        if notes[key] and (header := call.header(t)):
            _record(call, volumes, header, notes[key])
    return seen


@lru_cache(256)
def _hollow(shape: Shape) -> torch.Tensor:
    return torch.empty(shape, device="meta")


def _record(call: Call, whole: Volumes, header: Record, notes: dict[int, tuple[bool, Record]]) -> None:
    """Record a step in the history of some rows of an item. One that is no MetaTensor has that under another key."""
    part = whole.only(Subset.of(np.array([row in notes for row in range(whole.count)])))
    fired, extras = map(Each, zip(*notes.values(), strict=True))
    extra = {name: Later(copy_item, Each(one[name] for one in extras)) for name in extras[0]}
    entry = part.entry(record_for(part, header | {"do_transforms": fired}, extra))
    if whole.metadata:
        whole.metadata.records.append(entry)
    else:
        name = call.transform.trace_key(whole.key)
        call.put(name, Each(fill(list(map(list, listed(call.group.data.get(name, ()), call.count))), [entry])))


@lowers(dt.StandardizeEmptyBoxd, dt.ConvertBoxModed, dt.ConvertBoxToStandardModed, dt.ClipBoxToImaged)
def box_step(t: Any, call: Call) -> None:
    keys, labels = [key for _, key in call.keys or ()], getattr(t, "label_keys", ())
    check_boxes(call, keys, labels)
    run_on_boxes(call, [*keys, *labels])


@lowers(dt.AffineBoxToImageCoordinated, dt.AffineBoxToWorldCoordinated)
def affine_box(t: Any, call: Call) -> None:
    check_boxes(call, keys := [key for _, key in call.keys or ()])
    if metadata := array_under(call, t.box_ref_image_keys).metadata:
        metas: Any = Each({"affine": affine} for affine in torch.from_numpy(metadata.current_affines()))
    elif type(metas := call.group.data.get(t.image_meta_key)) is not Each:
        raise Decline("its image has no affine")
    run_on_boxes(call, keys, others={t.image_meta_key: metas})


@full_precision()
def _converted(call: Call, key: Hashable, converter: Any, *arguments: Any) -> Volumes:
    """What `converter` makes of an item on the host, bound for the item's device."""
    given = array_under(call, key)
    rows = read(call, given)
    items = Each(wrap_rows(rows, given.metadata)) if given.metadata else rows
    volumes: Any = trace(each(converter, items, *arguments))
    volumes.to(given.device)
    return volumes


def _affines(call: Call, key: Hashable) -> Each | None:
    """Those of the images under `key`. It may hold bare matrices too."""
    if key is None:
        return None
    reference = array_under(call, key)
    if reference.metadata:
        return Each(torch.from_numpy(reference.metadata.current_affines()))
    if reference.ndim != 2:
        raise Decline(f"key {key!r} has no affine")
    return read(call, reference)


@lowers(mt.ApplyTransformToPointsd)
def apply_transform_to_points(t: Any, call: Call) -> None:
    keys = [key for _, key in call.keys or ()]
    if len(set(keys)) < len(keys) or {*keys} & {*t.refer_keys}:
        raise Decline("it refers to points that it changes")
    call.group.data |= {
        key: _converted(call, key, t.converter, _affines(call, t.refer_keys[slot])) for slot, key in call.keys or ()
    }


@lowers(mt.ApplyTransformToPoints, mt.ConvertBoxToPoints, mt.ConvertPointsToBoxes)
@lowers(mt.ConvertBoxToPointsd, mt.ConvertPointsToBoxesd)
def convert(t: Any, call: Call) -> None:
    name = getattr(t, "point_key", getattr(t, "box_key", None))
    for converted in [_converted(call, key, getattr(t, "converter", t)) for _, key, _ in call.items()]:
        call.put(name, converted)
