"""`Compose`."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import monai.transforms as mt
from monai.transforms.compose import execute_compose

from monai_gpu import backends
from monai_gpu.batch.inverse.walk import leaves_of, undo_chain
from monai_gpu.batch.limits import check_limits
from monai_gpu.batch.single.gain import inverse_gains
from monai_gpu.batch.single.inverse import can_undo, undo_samples
from monai_gpu.batch.single.stretch import Stretch, can_fuse
from monai_gpu.batch.steps import bind, is_plain, plain
from monai_gpu.lowering.io.loading import LOADERS
from monai_gpu.tracing.registry import LOWERINGS, kind_of
from monai_gpu.utils.bundles import without_short_name


@plain
class Compose(mt.Compose):
    """MONAI's `Compose`, with its arguments, seeds and results, that fuses the steps which gain from it.

    It works on one sample, wherever MONAI's does. On the CPU it uses `torch.get_num_threads()` threads, and after
    `CopyToDevice(d)` it runs on the device. A step runs as it is, without a copy or a warning, if it has no fused
    form, draws a dense random field or is lazy, or if the images are too small to gain.

    Example:
        >>> import torch
        >>> from monai.transforms import Flipd, ScaleIntensityRanged
        >>> chain = Compose([ScaleIntensityRanged("image", 0, 4, 0, 1), Flipd("image", 0)])
        >>> chain({"image": torch.ones(1, 64, 64, 64)})["image"].max().item()
        0.25
    """

    _plans: _Plans | None = None

    def __init__(
        self,
        transforms: Sequence[Callable[..., Any]] | Callable[..., Any] | None = None,
        map_items: bool | int = True,
        unpack_items: bool = False,
        log_stats: bool | str = False,
        lazy: bool | None = False,
        overrides: dict[Any, Any] | None = None,
    ) -> None:
        super().__init__(transforms, map_items, unpack_items, log_stats, lazy, overrides)
        _prepare_for(self)

    def __call__(
        self, input_: Any, start: int = 0, end: int | None = None, threading: bool = False, lazy: bool | None = None
    ) -> Any:
        lazy = self._lazy if lazy is None else lazy
        plans, plan = self._plans, None  # looked up here, as a call would cost a chain of plain functions a tenth more
        if plans is not None and plans.steps is self.transforms and self.log_stats is False:
            plan = plans.by_call.get((start, end, threading, lazy))
        steps, stretches = plan or self._plan(start, end, threading, lazy)
        maps, unpacks = self.map_items, self.unpack_items
        for stretch in stretches:
            if start > stretch.start:
                continue
            if start < stretch.start:
                input_ = execute_compose(
                    input_, steps, maps, unpacks, start, stretch.start, lazy, self.overrides, threading
                )
            input_, start = stretch(input_, self)
        return execute_compose(
            input_, steps, maps, unpacks, start, end, lazy, self.overrides, threading, self.log_stats
        )

    def inverse(self, data: Any) -> Any:
        """Undo the chain for a sample or a list of them, in as few passes as it allows if that gains."""
        if not (inverse_gains(self) and can_undo(self, data)):
            return super().inverse(data)
        return undo_samples(data, partial(undo_chain, self, list(leaves_of(self))))

    def flatten(self) -> Compose:
        """The chain with nested ones opened, ours as well as MONAI's."""
        steps = [
            one
            for step in self.transforms
            for one in (fusing(step).flatten().transforms if self._opens(step) else [step])
        ]
        return Compose(steps, self.map_items, self.unpack_items, self.log_stats, self._lazy, self.overrides)

    def _opens(self, step: Any) -> bool:
        return is_plain(step) and step.map_items == self.map_items

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name not in ("_tracing", "_plans")}

    def _plan(self, start: int, end: int | None, threading: bool, lazy: bool | None) -> _Plan:
        members, known = tuple(self.transforms), self._plans
        if known is None or list(map(id, known.steps)) != list(map(id, members)):
            check_limits(self)
            known = self._plans = _Plans(members)
        if self.log_stats is not False:
            return members, []
        # Whether each step is lazy.
        flags = tuple(bool(getattr(step, "lazy", False)) for step in members) if lazy is None else lazy
        if (key := (start, end, threading, flags)) not in known.by_call:
            known.by_call[key] = _make_plan(members, start, end, threading, lazy)
        return known.by_call[key]


_Plan = tuple[tuple[Any, ...], list[Stretch]]


class _Plans:
    """The plans for a chain's `steps`, by the arguments of a call.

    A stock `Compose` that has run as ours holds them too, so they are copied and pickled as None.
    """

    __slots__ = ("by_call", "steps")

    def __init__(self, steps: tuple[Any, ...]) -> None:
        self.steps = steps
        self.by_call: dict[Any, _Plan] = {}

    def __reduce__(self) -> tuple[type[None], tuple[()]]:
        return type(None), ()


def _make_plan(members: tuple[Any, ...], start: int, end: int | None, threading: bool, lazy: bool | None) -> _Plan:
    """The steps for MONAI to run, and the stretches of them that may be fused."""
    end = len(members) if end is None else end
    if start is None or not 0 <= start <= end <= len(members):
        return members, []  # MONAI says what is wrong
    steps, stretches = list(map(bind, members[start:end])), []
    for fuses, run in itertools.groupby(steps, lambda step: can_fuse(step, threading, lazy)):
        own = list(run)
        # What follows a loader may gain even if that does not, and is judged by the sizes that were loaded.
        loads = [place for place, step in enumerate(own) if kind_of(step.transform) in LOADERS]
        for place in sorted({0, *loads, *(place + 1 for place in loads)} - {len(own)}) if fuses else ():
            stretch = Stretch(own[place:], start + place)
            stretches += [stretch] * stretch.gain.is_possible
        start += len(own)
    return tuple(fusing(step) if is_plain(step) else step for step in members), stretches


def fusing(chain: mt.Compose) -> Compose:
    """A plain `chain` as one of ours. The two share all their attributes, and nothing is reseeded."""
    if isinstance(chain, Compose):
        return chain
    twin = object.__new__(Compose)
    twin.__dict__ = vars(chain)
    _prepare_for(twin)
    return twin


def _prepare_for(chain: Compose) -> None:
    """Set up the CPU kernels now, or each epoch's forked workers would spend most of a second on that."""
    if any(type(step) in LOWERINGS or isinstance(step, mt.Compose) for step in chain.transforms):
        backends.prepare_host()


__dir__ = without_short_name(globals(), "Compose")
