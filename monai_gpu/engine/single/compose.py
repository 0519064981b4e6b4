"""`Compose`, which works out once how each step runs: in a stretch, fused on its own, or by MONAI behind a guard."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Hashable, Iterator, Sequence
from copy import deepcopy
from functools import partial
from typing import Any, NamedTuple

import monai.transforms as mt
from monai.data import MetaObj
from monai.transforms import LazyTrait, apply_transform
from monai.transforms.compose import execute_compose
from monai.transforms.lazy.functional import apply_pending_transforms
from monai.transforms.traits import ThreadUnsafe

from monai_gpu import backends
from monai_gpu.engine import guards
from monai_gpu.engine.limits import check_limits
from monai_gpu.engine.single.samples import can_undo, undo_samples
from monai_gpu.engine.single.stretch import Stretch, can_fuse, raise_as_monai
from monai_gpu.engine.steps import Step, bind
from monai_gpu.integrations.private import without_short_name
from monai_gpu.lowering.io.loading import LOADERS
from monai_gpu.lowering.post.invert import RUNNING
from monai_gpu.tracing.chains import dictionary_steps, is_plain, keys_of, leaves_of, makes_patches, plain, steps_in
from monai_gpu.tracing.registry import LOWERINGS, kind_of
from monai_gpu.utils.devices import full_precision, is_lowered

_ONE_ITEM_OF_EACH = ("monai.transforms.spatial", "monai.transforms.croppad", "monai.transforms.intensity")


class _Way(NamedTuple):
    """How the step at `place` runs.

    Attributes:
        stretches: those that start here. The first that agrees to fuse the data takes the step.
        guard: gives the unfused step items that it may write to.
        mend: gives what is to be called in its place.
        apply: MONAI's `apply_transform`, or what takes its arguments and does the same for this step.
    """

    place: int
    step: Any
    stretches: list[Stretch]
    guard: guards.Guard | None
    mend: Callable[[Any], Any] | None
    apply: Callable[..., Any]


class _Plans(dict[Any, tuple[list[_Way], bool]]):
    """By the arguments of a call: the way of each of a chain's `steps`, and whether it has an `Invert(d)`.

    A stock `Compose` that has run as ours holds them too, so they are copied and pickled as None.
    """

    steps: tuple[Any, ...]

    def __reduce__(self) -> tuple[type[None], tuple[()]]:
        return type(None), ()


@mt.MapTransform.register  # MONAI opens only its own class of chain, but sets `allow_missing_keys` on all of these
@plain
class Compose(mt.Compose):
    """MONAI's `Compose`, with its arguments, seeds and results, that fuses the steps which gain from it.

    It works on one sample, wherever MONAI's does. On the CPU it uses `torch.get_num_threads()` threads, and after
    `CopyToDevice(d)` it runs on the device. A step runs as it is, without a warning, if it has no fused form, draws a
    dense random field or is lazy, or if the images are too small to gain. Unlike MONAI's, it reseeds its steps only in
    its constructor and in `set_random_state`.

    Example:
        >>> import torch
        >>> from monai.transforms import Flipd, ScaleIntensityRanged
        >>> chain = Compose([ScaleIntensityRanged("image", 0, 4, 0, 1), Flipd("image", 0)])
        >>> chain({"image": torch.ones(1, 64, 64, 64)})["image"].max().item()
        0.25
    """

    keys: frozenset[Hashable] = frozenset()  # which MONAI's log asks a dictionary transform for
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
        call = start, end, threading, lazy, self.log_stats
        plans = self._plans  # looked up here, as a call would cost a chain of plain functions a tenth more
        plan = plans.get(call) if plans is not None and plans.steps is self.transforms else None
        if plan is None and (plan := self._plan(*call)) is None:  # there is nothing to run, or the range is wrong
            return execute_compose(input_, self.transforms, start=start, end=end, overrides=self.overrides)
        ways, inverts = plan
        if inverts and self not in RUNNING.get():
            token = RUNNING.set((*RUNNING.get(), self))
            try:
                return Compose.__call__(self, input_, start, end, threading, lazy)
            finally:
                RUNNING.reset(token)
        maps, unpacks, logs, overrides = self.map_items, self.unpack_items, self.log_stats, self.overrides
        for place, step, stretches, guard, mend, apply in ways:
            for stretch in stretches:
                if place >= start:
                    input_, start = stretch(input_, self)
            if place < start:
                continue
            if guard is not None:
                input_ = guard(input_)
            is_copied = threading and isinstance(step, ThreadUnsafe)  # as in MONAI
            if mend is not None:
                step = mend(step)
            if is_copied:
                step = deepcopy(step)
            input_ = apply(step, input_, maps, unpacks, logs, lazy, overrides)
        if lazy is False:
            return apply_pending_transforms(input_, None, overrides, logs)
        return _exactly(apply_pending_transforms, input_, None, overrides, logs)

    def inverse(self, data: Any) -> Any:
        """Undo the chain for a sample or a list of them, in as few passes as it allows."""
        return undo_samples(self.flatten(), data) if can_undo(self, data) else super().inverse(data)

    def flatten(self) -> Compose:
        """The chain with nested ones opened, ours as well as MONAI's."""
        return _like(self, tuple(leaves_of(self)))

    @property
    def allow_missing_keys(self) -> Any:
        """That of each dictionary transform in the chain. It may be set to such a tuple, or to one value for all."""
        return tuple(step.allow_missing_keys for step in dictionary_steps(self))

    @allow_missing_keys.setter
    def allow_missing_keys(self, allowed: Any) -> None:
        steps = dictionary_steps(self) if hasattr(self, "transforms") else []
        for step, one in zip(steps, allowed if isinstance(allowed, tuple) else itertools.repeat(allowed), strict=False):
            step.allow_missing_keys = one

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name not in ("_tracing", "_plans")}

    def _plan(self, start: int, end: int | None, threading: bool, lazy: bool | None, logs: bool | str) -> Any:
        steps, known = tuple(self.transforms), self._plans
        if known is None or list(map(id, known.steps)) != list(map(id, steps)):
            check_limits(self)
            known = _Plans()
            known.steps, self._plans = steps, known
        if start is None or not 0 <= start < (len(steps) if end is None else end) <= len(steps):
            return None
        # Whether each step is lazy.
        flags = tuple(bool(getattr(step, "lazy", False)) for step in steps) if lazy is None else lazy
        if (key := (start, end, threading, flags, logs)) not in known:
            fuses = partial(can_fuse, threading=threading, lazy=lazy) if logs is False else lambda _: False
            ways = list(_find_ways(list(map(bind, steps[start:end])), start, fuses, lazy))
            known[key] = ways, any(kind_of(step) in guards.INVERTS for step in steps_in(self))
        return known[key]


def _find_ways(steps: list[Step], place: int, can_fuse: Callable[[Step], bool], lazy: bool | None) -> Iterator[_Way]:
    """For the `steps` of a chain from number `place` on."""
    patches: set[Hashable] = set()  # the keys under which patches may overlap
    for fuses, run in itertools.groupby(steps, can_fuse):
        own = list(run)
        guarded: set[Hashable] = set()  # the keys whose metadata is their own, after an earlier guard
        for offset, step in enumerate(own):
            transform, stretches = step.transform, []
            # What follows a loader may gain even if that does not.
            starts = not offset or any(kind_of(one.transform) in LOADERS for one in own[offset - 1 : offset + 1])
            if fuses and starts and (stretch := Stretch(own[offset:], place)).gain.is_possible:
                stretches.append(stretch)
            if fuses and (fault := guards.fault_of(transform)):
                stretches.append(Stretch([step], place, fault))
            metadata = set(() if is_plain(transform) else guards.writes_metadata(transform))
            voxels = set(guards.writes_voxels(transform))
            if step.children is None and isinstance(step.lowering, str):  # unknown code may write to a patch
                voxels, patches = voxels | patches, set()
            patches |= {key for one in steps_in(transform) if makes_patches(one) for key in keys_of(one)}
            guard = guards.Guard(metadata - guarded, voxels) if voxels or metadata - guarded else None
            apply = partial(_exactly, _apply) if guards.computes_coordinates(transform) else _apply
            called = fusing(transform) if is_plain(transform) else transform
            yield _Way(place, called, stretches, guard, _mend_for(step, lazy), apply)
            is_simple = type(transform).__module__.startswith(_ONE_ITEM_OF_EACH) and not makes_patches(transform)
            place, guarded = place + 1, guarded | metadata if is_simple else set()


def _apply(step: Any, data: Any, maps: Any, unpacks: bool, logs: Any, lazy: bool | None, overrides: Any) -> Any:
    """`apply_transform`. It is quicker for a dictionary in an eager chain, which pays for the guards."""
    if type(data) is not dict or lazy is not False or logs is not False:
        return apply_transform(step, data, maps, unpacks, logs, lazy, overrides)
    for item in data.values():
        if isinstance(item, MetaObj) and item.pending_operations:
            return apply_transform(step, data, maps, unpacks, logs, lazy, overrides)
    try:
        return step(data, **({"lazy": False} if isinstance(step, LazyTrait) else {}))
    except Exception as error:
        raise_as_monai(step, error)


def _exactly(function: Callable[..., Any], *arguments: Any) -> Any:
    """Call `function` without autocast and TF32."""
    return (full_precision()(function) if is_lowered() else function)(*arguments)


def _mend_for(step: Step, lazy: bool | None) -> Callable[[Any], Any] | None:
    """A container's own guard is for the metadata of all keys. Steps inside that need more run as chains of ours."""
    if step.children is None or is_plain(step.transform):
        return guards.mended if guards.needs_mending(step.transform) else None
    tests = guards.writes_voxels, guards.fault_of, guards.needs_mending, guards.computes_coordinates, makes_patches
    needs_more = any(test(one) for one in steps_in(step.transform) for test in tests)
    return partial(_with_our_steps, chains={}, lazy=lazy) if needs_more else None


def _with_our_steps(container: Any, chains: dict[int, Compose], lazy: bool | None) -> Any:
    """A stand-in for a `OneOf`, `SomeOf` or `RandomOrder` that runs each step as a chain of ours, kept in `chains`."""
    steps = []
    for step in container.transforms:
        if id(step) not in chains:
            chains[id(step)] = _like(container, (step,))
        is_lazy = isinstance(step, LazyTrait) and not is_plain(step) and (step.lazy if lazy is None else lazy)
        steps.append(step if is_lazy else chains[id(step)])  # a chain would end the run of lazy steps
    twin = object.__new__(type(container))
    twin.__dict__ = vars(container) | {"transforms": steps, "get_transform_info": container.get_transform_info}
    return twin


def _like(chain: mt.Compose, steps: tuple[Any, ...]) -> Compose:
    """A chain with the options of `chain` and other `steps`. The constructor would reseed those."""
    other = object.__new__(Compose)
    other.__dict__ = Compose.__getstate__(chain) | {"transforms": steps}  # type: ignore[arg-type]
    return other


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
