"""Follows a pure function that takes a whole dictionary, and makes each item of its result from one item of that."""

from __future__ import annotations

import copy
from collections.abc import Hashable
from functools import lru_cache
from typing import Any, NamedTuple

import torch
from monai.data import get_track_meta

from monai_gpu.lambdas.nodes import Node, parents, start_node
from monai_gpu.lambdas.purity import Pure, is_plain
from monai_gpu.lambdas.recording import Opaque, StandIn
from monai_gpu.lambdas.translation import Translation, follow, translation_of
from monai_gpu.tracing.registry import Decline


class Array(NamedTuple):
    """What a stand-in is made from."""

    kind: type
    dtype: torch.dtype
    shapes: tuple[tuple[int, ...], ...]  # one for all rows, or one for each


class Output(NamedTuple):
    """An item of the result: that under the key `source`, as it is or after `change`. A constant has no source."""

    source: Hashable
    change: Translation | None


def translate_sample(pure: Pure, forms: dict[Hashable, Any]) -> dict[Hashable, Output]:
    """`forms` has for each key an `Array`, or None or a bool as itself, or `...` for what can only be passed on."""
    result = _translate(pure, tuple(forms.items()), get_track_meta(), torch.get_default_dtype())
    if isinstance(result, str):
        raise Decline(result)
    return result


@lru_cache(64)
def _translate(pure: Pure, forms: tuple[tuple[Hashable, Any], ...], *_settings: Any) -> dict[Hashable, Output] | str:
    def items(function: Any) -> dict[Hashable, Output]:
        sample = {key: _stand_in(form) for key, form in forms}
        starts = {one.node: key for key, one in sample.items() if type(one) is StandIn}
        opaque = {id(one): key for key, one in sample.items() if type(one) is Opaque}
        if type(result := function(dict(sample))) is not dict or not is_plain(list(result)):
            raise Decline("its function takes the whole sample, and returns no dictionary")
        found, arrays = {}, [one for one in result.values() if type(one) is StandIn]
        if len(set(map(id, arrays))) < len(arrays):
            raise Decline("its function returns one array under two keys")
        for key, one in result.items():
            if id(one) in opaque:
                found[key] = Output(opaque[id(one)], None)
            elif type(one) is StandIn:
                start = _only_start(one.node)
                found[key] = Output(starts[start], None if one.node is start else translation_of(one))
            elif is_plain(one):
                found[key] = Output(None, Translation(None, [], value=copy.deepcopy(one)))
            else:
                raise Decline(f"its function returns a {type(one).__name__} of its own")
        return found

    return follow(pure, items)


def _stand_in(form: Any) -> Any:
    if type(form) is Array:
        return StandIn(start_node(form.dtype, form.shapes), form.kind)
    return Opaque("an item that is no array") if form is ... else form


def _only_start(node: Node) -> Node:
    nodes = [node]
    for one in nodes:
        nodes += [parent for parent in parents(one) if parent not in nodes]
    starts = [one for one in nodes if not one.name]
    if len(starts) > 1:
        raise Decline("its function computes with two items of the sample")
    return starts[0]
