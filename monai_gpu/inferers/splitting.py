"""Divides an evaluator's post-processing between `SlidingWindowInferer` and the evaluator."""

from __future__ import annotations

import copy
from collections.abc import Iterator, Sequence
from typing import Any

import monai.transforms as mt
from monai import config
from monai.data import get_track_meta

from monai_gpu.engine.single.compose import fusing
from monai_gpu.engine.steps import is_plain
from monai_gpu.inferers.postprocessing import IMAGE, PRED, streamable
from monai_gpu.tracing.chains import on_keys, steps_in

# They cannot be streamed, but need only the prediction, and may stand before `Invertd`.
_CLEANING = (mt.KeepLargestConnectedComponentd, mt.FillHolesd, mt.RemoveSmallObjectsd, mt.LabelFilterd)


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
    if type(step) is mt.Invertd and (PRED in step.orig_keys or not _keeps_history_in_image(step.transform)):
        return False
    return IMAGE not in step.keys and (type(step) in _CLEANING or streamable([on_keys(step, {PRED})]) > 0)


def _keeps_history_in_image(chain: Any) -> bool:
    """Otherwise it is under a key of its own, which the inferer does not get."""
    drops_it = any(isinstance(step, mt.FromMetaTensord) for step in steps_in(chain))
    return get_track_meta() and not config.USE_META_DICT and not drops_it


def _misleads_inverse(part: Sequence[Any], other: Sequence[Any]) -> bool:
    """Whether an `Invertd` would lose the steps that tell it that "pred" has classes, and not intensities."""

    def has(steps: Sequence[Any], *kinds: type[mt.MapTransform]) -> bool:
        return any(isinstance(leaf, kinds) and PRED in leaf.keys for step in steps for leaf in steps_in(step))

    classifying = mt.Activationsd, mt.AsDiscreted
    return has(part, mt.Invertd) and not has(part, *classifying) and has(other, *classifying)


def _chain_of(steps: Sequence[Any], like: Any) -> mt.Compose:
    """With the options of `like`. Passing the steps to a constructor would reseed them."""
    chain = copy.copy(like) if is_plain(like) else mt.Compose()
    chain.transforms = tuple(steps)
    return fusing(chain)
