"""Runs chains on the samples of one batch, and collates the results."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import monai.transforms as mt
import torch
from monai.data import get_track_meta, list_data_collate

from monai_gpu import backends
from monai_gpu.core.rows import Each
from monai_gpu.engine.collate import Collator
from monai_gpu.engine.fallback import Fallbacks
from monai_gpu.engine.inputs import Samples, aligned, beside_images, is_image
from monai_gpu.engine.limits import check_limits
from monai_gpu.engine.materialize import as_lists, as_patches, is_empty, pack
from monai_gpu.engine.mixing.mixer import mix, sections
from monai_gpu.engine.order import Order
from monai_gpu.engine.runner import Before, Runner
from monai_gpu.engine.steps import Step, bind, identities, walk
from monai_gpu.tracing.chains import is_plain
from monai_gpu.tracing.context import Context
from monai_gpu.tracing.group import Group, evenly, in_order
from monai_gpu.tracing.history import Record
from monai_gpu.utils.errors import stop_iteration_is_an_error
from monai_gpu.utils.objects import rebuilt

_MEMORY_FORMATS = (None, torch.contiguous_format, torch.channels_last, torch.channels_last_3d)


@dataclass(frozen=True)
class Options:
    """The options of `BatchCompose`, which the loaders share."""

    lazy: bool = False
    strict: bool = False
    backend: str | None = None
    track_meta: bool | None = None
    memory_format: torch.memory_format | None = None

    def __post_init__(self) -> None:
        if self.backend is not None and self.backend not in backends.NAMES:
            raise ValueError(f"backend={self.backend!r} is unknown. Use one of {backends.NAMES}, or None for the best.")
        if self.memory_format not in _MEMORY_FORMATS:
            raise ValueError(f"memory_format={self.memory_format!r} is unknown. Use one of {_MEMORY_FORMATS}.")


class Chain:
    """A `Compose` with its steps bound to their lowerings. Their arguments and generators are read for each batch.

    Attributes:
        mixes: whether a step needs the whole batch.
        is_random: whether a step draws.
        keys: all that its steps name.
        headers: for `Context`.
        reported: what was warned of.
    """

    def __init__(self, compose: mt.Compose) -> None:
        check_limits(compose)
        root = bind(compose)
        self.compose, self.mixes, self._identities = compose, root.mixes, identities(compose)
        self.steps = list(root.children or ()) if is_plain(compose) else [root]
        transforms = [step.transform for _, step in walk(self.steps)]
        self.is_random = any(isinstance(one, mt.Randomizable) and not is_plain(one) for one in transforms)
        self.order = Order(self.steps)
        self.headers: dict[int, tuple[Any, Record]] = {}
        self.reported: set[str] = set()

    @property
    def keys(self) -> set[Any]:
        return {key for _, step in walk(self.steps) for key in getattr(step.transform, "keys", ())}

    def is_current(self) -> bool:
        """Whether the `Compose` still holds the steps that were bound."""
        return self._identities == identities(self.compose)


class Engine:
    """One batch's way through its chain, or through several that each have some of its samples.

    It draws from the chains' own transforms, and never reseeds them.

    Args:
        options: how to run them.
        describe: names a sample in errors, given its number.
        reported: what was warned of in earlier batches.

    Attributes:
        traced: the samples with their ops waiting.
    """

    def __init__(
        self, options: Options, describe: Callable[[int], str] = "sample {}".format, reported: set[str] | None = None
    ) -> None:
        follows = get_track_meta()
        tracks = follows if options.track_meta is None else bool(options.track_meta)
        self.options, self.context = options, Context(options.backend, tracks or follows, tracks)
        fallbacks = Fallbacks(self.context, options.strict, set() if reported is None else reported)
        self.runner = Runner(fallbacks, describe)
        self.collator = Collator(self.context, options.memory_format, describe, fallbacks.resized_by)
        self.traced = Samples([])

    @stop_iteration_is_an_error
    def trace(self, chain: Chain, samples: Samples, before: Before | None = None) -> None:
        """Draw for `samples`, and add them to `traced`. `before` is called again after a mixing step."""
        context, lazy = self.context, self.options.lazy or chain.compose.lazy
        context.lazy, context.overrides, context.headers = lazy is not False, chain.compose.overrides, chain.headers
        self.runner.fallbacks.lazy = lazy
        for section in sections(chain.steps) if chain.mixes else [chain.steps]:
            if isinstance(section, list):
                self._trace_each(chain, section, samples, before)
            else:
                self.runner.in_turn = bool(chain.order.turns([section]).stop)
                mix(section, samples, self.runner, self.collator)
        traced = self.traced
        traced.groups = in_order(traced.groups + samples.groups) if traced.groups else samples.groups
        for place, groups in samples.beside.items():
            traced.beside[place] = in_order(traced.beside[place] + groups) if place in traced.beside else groups
        traced.tuples |= samples.tuples

    def trace_inverse(self, chain: Chain, samples: Samples) -> None:
        """Make `traced` what the chain's inverse makes of `samples`. Of tuples, the items with a history are undone."""
        tracked = {place: own for place, own in samples.beside.items() if getattr(own[0].data, "metadata", None)}
        samples.groups = self.runner.undo(chain.compose, samples.groups)
        samples.beside |= {place: self.runner.undo(chain.compose, groups) for place, groups in tracked.items()}
        self.traced = samples

    def _trace_each(self, chain: Chain, steps: Sequence[Step], samples: Samples, before: Before | None) -> None:
        """Run `steps`, which are for the images of a tuple. MONAI would try them on its class too."""
        if not steps and not samples.beside:
            return
        runner, compose, places = self.runner, chain.compose, {0: samples.groups}
        for place, groups in samples.beside.items():
            groups = [part for group in groups for part in group.split(is_image(group))]
            samples.beside[place] = [group for group in groups if not is_image(group)[0]]
            if images := [group for group in groups if is_image(group)[0]]:
                places[place] = images
        if len(places) > 1 and chain.is_random:
            raise ValueError(
                f"{runner.describe(list(places.values())[1][0].paths[0][0])} is a tuple of several images, and a "
                "random chain would draw anew for each, so they would no longer line up. Use dictionaries and "
                "dictionary transforms."
            )
        turns = slice(0, len(steps)) if before else chain.order.turns(steps, len(places))
        runner.in_turn = False
        if turns.stop:
            places = {place: runner.sequence(steps[: turns.start], compose, own, 1) for place, own in places.items()}
            places = runner.take_turns(steps[turns], compose, places, before)
        for place, groups in places.items():
            places[place] = runner.sequence(steps[turns.stop :], compose, groups, 1)
            self.context.end_runs(*places[place])
        samples.groups = places.pop(0)
        for place, groups in places.items():
            samples.beside[place] = sorted(as_patches(samples.beside[place] + groups), key=lambda group: group.paths[0])

    @stop_iteration_is_an_error
    def collate(self, collate_fn: Callable[..., Any] | None = None) -> Any:
        """The batch of what was traced, in memory of its own. `list_data_collate` is fused with the chain."""
        traced, fallbacks = self.traced, self.runner.fallbacks
        traced.groups = as_patches(traced.groups)
        if fallbacks.left_device:
            traced.groups = [part for group in traced.groups for part in evenly(fallbacks.send_back, group)]
        if collate_fn not in (None, list_data_collate):
            return self.on_batch(collate_fn, self._samples())
        groups = self._rows_of_batch()
        like = traced.tuples.get(groups[0].paths[0][0])
        if traced.tuples and len({len(traced.tuples.get(path[0], ())) for one in groups for path in one.paths}) > 1:
            raise ValueError(
                "The samples cannot be batched: they are tuples of different lengths, or only some are tuples."
            )
        batch = self.collator(groups)
        if like is not None:
            columns = [batch, *(self.collator(aligned(traced.beside[place], groups)) for place in range(1, len(like)))]
            batch = getattr(like, "_make", list)(columns)
        self.collator.flush()
        is_tuple = like is not None or (type(groups[0].data) is Each and isinstance(groups[0].data[0], tuple))
        return beside_images(batch) if is_tuple else batch

    def _rows_of_batch(self) -> list[Group]:
        """Like MONAI, take the first sample's word for whether samples are lists of patches."""
        groups, describe, kept, deepest = self.traced.groups, self.runner.describe, [], 0
        for group in groups:
            depth = len(group.paths[0])
            if (depth > 1 or is_empty(group)) and not (len(groups[0].paths[0]) > 1 or is_empty(groups[0])):
                raise TypeError(
                    f"The samples cannot be batched: the chain made a list of {describe(group.paths[0][0])}, but not "
                    f"of {describe(groups[0].paths[0][0])}. Return a list of patches for every sample, or for none."
                )
            if depth > 1 or not is_empty(group):
                kept.append(group)
                deepest = max(deepest, depth)
        if not kept:
            raise ValueError("The chain left no sample in this batch: it returned an empty list for each.")
        return pack(kept, 2, self.context) if deepest > 2 else kept

    @stop_iteration_is_an_error
    def on_batch(self, collate_fn: Callable[..., Any], samples: list[Any]) -> Any:
        """`collate_fn(samples)`, which may have been written for samples on the host."""
        return self.runner.fallbacks.on_batch("collate_fn", collate_fn, samples)

    def _samples(self) -> list[Any]:
        """The finished samples, or where a step made patches of one, their list."""
        traced, paths = self.traced, [path for group in self.traced.groups for path in group.paths]

        def finished(groups: list[Group]) -> list[Any]:
            return [sample for group in groups for sample in self.collator.samples(group)]

        rows = finished(traced.groups)
        others = {}
        for place, groups in traced.beside.items():
            groups = aligned(groups, traced.groups)
            others[place] = dict(zip((path for group in groups for path in group.paths), finished(groups), strict=True))
        for row, path in enumerate(paths):
            if (like := traced.tuples.get(path[0])) and not (isinstance(rows[row], list) and not rows[row]):
                rows[row] = rebuilt(like, [rows[row], *(others[place][path] for place in range(1, len(like)))])
        return list(as_lists(paths, rows, 1)[1])

    def device_data(self) -> list[Any] | None:
        """All that the collated batch's metadata may hold on a device, or None if code not ours had a hand in it."""
        return None if self.runner.fallbacks.ran else self.context.in_metadata
