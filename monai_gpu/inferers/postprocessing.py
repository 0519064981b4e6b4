"""Reads the user's post-processing: which leading steps an inferer can run on a box of the scores, and as which ops."""

from __future__ import annotations

import copy
import itertools
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple, NoReturn

import monai.transforms as mt
import torch
from monai import config
from monai.data import MetaTensor, get_track_meta

from monai_gpu.core.ops import Warp
from monai_gpu.core.rows import Each
from monai_gpu.core.tensors import Tensors
from monai_gpu.engine.runner import Runner
from monai_gpu.engine.single.compose import fusing
from monai_gpu.engine.single.samples import SampleFallbacks
from monai_gpu.engine.single.stretch import Sharing
from monai_gpu.engine.steps import bind
from monai_gpu.inferers.boxes import can_cut
from monai_gpu.tracing.chains import is_plain, leaves_of, on_keys, steps_in
from monai_gpu.tracing.context import Context
from monai_gpu.tracing.group import Group
from monai_gpu.tracing.metadata import Metadata
from monai_gpu.tracing.volumes import Volumes
from monai_gpu.tracing.wrapping import wrap_rows
from monai_gpu.utils.errors import name_step

IMAGE, PRED = "image", "pred"
KEYS_ADVICE = (
    f"The postprocessing of SlidingWindowInferer is given only the keys {IMAGE!r} and {PRED!r}. Rename the keys of its "
    "steps, or run those that need another after the inferer."
)
_WHOLE = "it needs the whole image"
_OBLIQUE = "it resamples between grids that are oblique to each other, or with splines"
_ON_CHANNELS = (mt.Activationsd, mt.AsDiscreted)
_STREAMED = (*_ON_CHANNELS, mt.Invertd, mt.EnsureTyped, mt.CastToTyped, mt.ToDeviced, mt.Identityd)
# They cannot be streamed, but need only the prediction, and may stand before `Invertd`.
_CLEANING = (mt.KeepLargestConnectedComponentd, mt.FillHolesd, mt.RemoveSmallObjectsd, mt.LabelFilterd)
_ADDING_NO_KEY = (*_STREAMED, *_CLEANING, mt.MapLabelValued, mt.Lambdad, mt.SqueezeDimd, mt.SaveImaged)


def streamable(steps: Sequence[Any]) -> int:
    """How many leading `steps` of a post-processing chain can run on slabs of the scores, if the scan allows it."""
    return len(list(itertools.takewhile(_streams, steps)))


def _streams(step: Any) -> bool:
    if is_plain(step):
        return all(map(_streams, step.transforms))
    if type(step) in _ON_CHANNELS and (step.converter.kwargs.get("dim") or not step.converter.kwargs.get("keepdim", 1)):
        return False
    return type(step) in _STREAMED and _needed(step) <= {IMAGE, PRED}


def _needed(step: Any) -> set[Any]:
    """The keys that a dictionary transform needs. Without one of its `orig_keys`, `Invertd` would only warn."""
    needed = set() if step.allow_missing_keys else set(step.keys)
    if type(step) is mt.Invertd:
        needed |= {source for key, source in zip(step.keys, step.orig_keys, strict=True) if key in (IMAGE, PRED)}
    return needed


def check_keys(chain: mt.Compose) -> None:
    """Refuse steps that need another key, as far as it is known that no earlier step makes that."""
    known = {IMAGE, PRED}
    for step in leaves_of(chain):
        if type(step) is mt.CopyItemsd:
            known |= set(step.names)
        elif type(step) not in _ADDING_NO_KEY:
            return
        if missing := _needed(step) - known:
            raise ValueError(f"{name_step(step)} needs the key {min(missing, key=str)!r}. {KEYS_ADVICE}")


class Streamed(NamedTuple):
    """What the first `count` steps of a chain make of a sample, and the `reason` why the next cannot join them."""

    count: int  # type: ignore[assignment]
    columns: dict[str, Any]
    reason: str

    @property
    def pred(self) -> Volumes:
        return self.columns[PRED]

    def wrap(self, voxels: torch.Tensor) -> torch.Tensor:
        """The prediction after those steps, given its `voxels`."""
        return wrap_rows([voxels], self.pred.metadata)[0] if self.pred.metadata else voxels

    def sample(self, voxels: torch.Tensor) -> dict[str, Any]:
        image = SampleFallbacks(Context(), Sharing([])).finished(Group([(0,)], self.columns[IMAGE]), "").data[0]
        return {IMAGE: image, PRED: self.wrap(voxels)}


class _NeedsAll(Exception):
    """A step needs all of its input at once, for the reason that is the message."""


def _refuse(_: Any, reason: str | None) -> None:
    if reason is not None:
        raise _NeedsAll(reason or _WHOLE)


class _WithoutVoxels(Context):
    def compute(self, *_: Any, **__: Any) -> NoReturn:
        raise _NeedsAll(_WHOLE)

    def settle(self, volumes: Volumes, reason: str, any_order: bool = False) -> NoReturn:
        raise _NeedsAll(reason)


def _stand_in(image: torch.Tensor, classes: int, device: torch.device) -> Volumes:
    """MONAI's scores for `image`, without voxels that a lowering could read. A MetaTensor's are always float32."""
    is_tracked = isinstance(image, MetaTensor)
    scores = torch.empty(classes, *image.shape[1:], dtype=torch.float32 if is_tracked else image.dtype, device="meta")
    volumes = Volumes(Tensors.of([scores]))
    volumes.metadata = Metadata.of(Each([vars(image)]), MetaTensor) if is_tracked else None
    volumes.to(device)
    return volumes


def trace_steps(chain: mt.Compose, image: torch.Tensor, classes: int, device: torch.device) -> Streamed:
    """Lower as many steps as can be cut into boxes, for the scores of so many `classes` on `device`."""
    runner = Runner(SampleFallbacks(_WithoutVoxels(watch=_refuse, watch_step=_refuse)))
    columns, count = {IMAGE: Each([image]), PRED: _stand_in(image, classes, device)}, streamable(chain.transforms)
    for number, step in enumerate(chain.transforms[:count]):
        own = {key: copy.deepcopy(one) if type(one) is Volumes else one for key, one in columns.items()}
        try:
            (group,) = runner.sequence([bind(step)], chain, [Group([(0,)], own)], 1)
        except _NeedsAll as error:
            return Streamed(number, columns, str(error))
        if type(result := group.data[PRED]) is not Volumes or result.arrays:
            return Streamed(number, columns, "it gives no tensor")
        ops = [(op, any(type(one) in _ON_CHANNELS for one in steps)) for op, steps in result.row_ops(0)[1:]]
        if uncut := [op for op, by_voxel in ops if not can_cut(op, by_voxel)]:
            is_oblique = type(uncut[0]) is Warp or getattr(uncut[0], "resamples", False)
            return Streamed(number, columns, _OBLIQUE if is_oblique else _WHOLE)
        columns = group.data
    return Streamed(count, columns, "only an activation, Invertd, AsDiscreted or a cast is streamed")


def split_postprocessing(postprocessing: Any) -> tuple[Any, Any]:
    """Divide an evaluator's chain into the steps for `SlidingWindowInferer`, and those that must run after it.

    The first part has the leading activation, `Invertd`, `AsDiscreted` and filters of components, on "pred" alone. The
    second has what those do to other keys, such as "label", and all later steps. One after the other, they give what
    the chain does. The chain is not changed.

    Returns:
        Two chains, or None and `postprocessing` itself if no step can move.

    Example:
        >>> from monai.transforms import AsDiscreted, Compose
        >>> chain = Compose([AsDiscreted(["pred", "label"], argmax=[True, False], to_onehot=3)])
        >>> [part.transforms[0].keys for part in split_postprocessing(chain)]
        [('pred',), ('label',)]
    """
    steps = list(_opened(postprocessing))
    moved, kept = [], []
    while steps and _can_move(steps[0]):
        step = steps.pop(0)
        moved += [on_keys(step, {PRED})] if PRED in step.keys else []
        kept += [on_keys(step, others)] if (others := set(step.keys) - {PRED}) else []
    kept += steps
    if not streamable(moved) or _misleads_inverse(moved, kept) or _misleads_inverse(kept, moved):
        return None, postprocessing
    return _chain_of(moved, postprocessing), _chain_of(kept, postprocessing)


def _opened(step: Any) -> Iterator[Any]:
    """A chain with options of its own stays whole."""
    if is_plain(step) and step.map_items and not (step.unpack_items or step.lazy):
        for inner in step.transforms:
            yield from _opened(inner)
    else:
        yield step


def _can_move(step: Any) -> bool:
    """Whether what `step` does to the prediction needs only the image, and what it does to other keys neither."""
    if not (isinstance(step, mt.MapTransform) and type(step) is getattr(mt, type(step).__name__, None)):
        return False
    if type(step) is mt.Invertd:  # the inferer gets the image's history only if that is under no key of its own
        drops_history = any(isinstance(one, mt.FromMetaTensord) for one in steps_in(step.transform))
        if PRED in step.orig_keys or drops_history or config.USE_META_DICT or not get_track_meta():
            return False
    return IMAGE not in step.keys and (type(step) in _CLEANING or _streams(on_keys(step, {PRED})))


def _misleads_inverse(part: Sequence[Any], other: Sequence[Any]) -> bool:
    """Whether an `Invertd` would lose the steps that tell it that "pred" has classes, and not intensities."""

    def has(steps: Sequence[Any], *kinds: type[mt.MapTransform]) -> bool:
        return any(isinstance(leaf, kinds) and PRED in leaf.keys for step in steps for leaf in steps_in(step))

    return has(part, mt.Invertd) and not has(part, *_ON_CHANNELS) and has(other, *_ON_CHANNELS)


def _chain_of(steps: Sequence[Any], like: Any) -> mt.Compose:
    """With the options of `like`. Passing the steps to a constructor would reseed them."""
    chain = copy.copy(like) if is_plain(like) else mt.Compose()
    chain.transforms = tuple(steps)
    return fusing(chain)
