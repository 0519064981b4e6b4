"""Small items, such as boxes, their labels and points, on the host. Only the end of the chain sends them on."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from functools import reduce
from typing import Any

import torch

from monai_gpu.core.ops import Cast
from monai_gpu.core.rows import Each, Subset, distinct, each, listed
from monai_gpu.core.tensors import Tensors
from monai_gpu.tracing.call import Call
from monai_gpu.tracing.history import Later, Record, fill, record
from monai_gpu.tracing.metadata import copy_item
from monai_gpu.tracing.reading import Uneven, trace
from monai_gpu.tracing.registry import Decline
from monai_gpu.tracing.volumes import Volumes
from monai_gpu.utils.precision import full_precision


def array_under(call: Call, key: Hashable) -> Volumes:
    if type(column := call.get(key)) is not Volumes:
        raise Decline(f"key {key!r} is missing, or is no array")
    return column


def size_under(call: Call, key: Hashable) -> Any:
    """The spatial size of the image that boxes refer to."""
    return each(lambda shape: shape[1:], array_under(call, key).shape)


def check_boxes(call: Call, keys: Sequence[Hashable]) -> None:
    """Decline unless MONAI's functions take the items for boxes, so that all their results have one rank."""
    for key in keys:
        if not all(len(shape) == 2 or shape == (0,) for shape in distinct(array_under(call, key).shape)):
            raise Decline(f"key {key!r} is no table of boxes")


def check_labels(call: Call, keys: Sequence[Hashable]) -> None:
    if any(not 0 < array_under(call, key).ndim < 3 for key in keys):
        raise Decline("its labels are no number or row for each box")


def one_by_one(call: Call) -> None:
    """Have the group split into rows, as a draw decides which keys each gets, or which types."""
    if call.count > 1:
        raise Uneven(range(call.count))


def read(call: Call, volumes: Volumes) -> Each:
    """Each row as a NumPy array if it is one, else as a plain tensor on the host. They are not to be written to."""
    if type(volumes.arrays) is Each:
        return volumes.arrays
    tensors = _tensors(call, volumes)
    return Each(tensor.numpy() for tensor in tensors) if volumes.arrays else tensors


def _tensors(call: Call, volumes: Volumes) -> Each:
    (start, *waiting), rows = volumes.ops, range(volumes.count)
    if not waiting and start.places is None:
        return Each(start.op.tensor(row).cpu() for row in rows)
    if any(type(entry.op) not in (Tensors, Cast) for entry in volumes.resolved()):
        return Each(row.cpu() for row in call.voxels(volumes, "its values are needed on the host"))
    return Each(
        reduce(torch.Tensor.to, [cast.dtype for cast, _ in casts], source.tensor(0).cpu())
        for (source, _), *casts in map(volumes.row_ops, rows)
    )


def write(call: Call, key: Hashable, rows: Sequence[Any], like: Volumes) -> Volumes:
    """Put plain `rows` under `key`, with the metadata of `like` and bound for its device."""
    volumes: Any = trace(Each(rows))
    volumes.key, volumes.metadata = key, like.metadata and like.metadata.copy()
    if not volumes.arrays:
        volumes.to(like.device)
    call.put(key, volumes)
    return volumes


@full_precision()
def change(
    call: Call, key: Hashable, function: Callable[..., Any], *arguments: Any, rows: Subset | None = None
) -> None:
    """Replace an item by `function` of it and of `arguments` in some `rows`. `arguments` have values for those only."""
    volumes = array_under(call, key)
    items = Each(read(call, volumes))
    places = range(call.count) if rows is None else rows.rows.tolist()
    for place, item in zip(places, each(function, Each(items[place] for place in places), *arguments), strict=True):
        items[place] = item
    write(call, key, items, volumes)


def select(call: Call, box_key: Hashable, label_keys: Sequence[Hashable], function: Any, argument: Any) -> None:
    """Replace boxes and their labels by what `function` keeps of them."""
    columns = [array_under(call, key) for key in (box_key, *label_keys)]
    boxes, *labels = (read(call, volumes) for volumes in columns)
    kept = each(function, boxes, Each([one[row] for one in labels] for row in range(call.count)), argument)
    results = zip(*((own, *others) for own, others in kept), strict=True)
    for key, rows, volumes in zip((box_key, *label_keys), results, columns, strict=True):
        write(call, key, rows, volumes)


def note(call: Call, key: Hashable, header: Record | None, extra: Record, rows: Subset | None = None) -> None:
    """Record a step in the history of some `rows` of an item. One that is no MetaTensor has that under another key."""
    if header is None or (rows is not None and not rows):
        return
    whole = array_under(call, key)
    part = whole if rows is None else whole.only(rows)
    own = {name: Later(copy_item, value) if type(value) is Each else value for name, value in extra.items()}
    entry = part.entry(record(header, each(lambda shape: shape[1:], part.shape), own))
    if whole.metadata:
        whole.metadata.records.append(entry)
    else:
        name = call.transform.trace_key(key)
        call.put(name, Each(fill(list(map(list, listed(call.group.data.get(name, ()), call.count))), [entry])))


def prepare_notes(call: Call, keys: Sequence[Hashable]) -> None:
    """Split the group if a step that fires for only some rows would add a key for their history to those alone."""
    t = call.transform
    if call.header(t) and any(not call.get(key).metadata and t.trace_key(key) not in call.group.data for key in keys):
        one_by_one(call)
