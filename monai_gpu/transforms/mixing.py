"""MixUp and CutMix, with a draw and a partner for each sample."""

from __future__ import annotations

import math
from collections.abc import Hashable, Sequence
from numbers import Real

import monai.transforms as mt
import numpy as np
import torch
from monai.config import KeysCollection
from monai.utils import ensure_tuple

from monai_gpu.core.ops import Cast
from monai_gpu.engine.mixing.columns import MixedKey, Rows
from monai_gpu.engine.mixing.edits import Blend, Paste
from monai_gpu.engine.steps import Mixing
from monai_gpu.tracing.chains import is_named_like_a_label
from monai_gpu.transforms.checks import probability
from monai_gpu.utils.errors import require

_SIDES = np.array([-1.0, 1.0])[:, None, None]
_ONE_HOT = (
    "Make them vectors first, with AsDiscreted(keys, to_onehot=number of classes), or for (image, class) tuples with "
    "AsDiscrete(to_onehot=...) as the dataset's label transform."
)


class PairMixing(Mixing):
    """A step that mixes some samples with one partner each."""

    backend = mt.RandFlip.backend

    def __init__(self, prob: float) -> None:
        mt.RandomizableTransform.__init__(self, probability(self, "prob", prob))

    def draw_pairs(self, count: int, chosen: Sequence[int]) -> tuple[np.ndarray, np.ndarray]:
        """Those of `chosen` that fire, and their partners.

        Partners follow each other in one random ring, so no sample is its own, and none is given to two others.
        """
        ring, gates, partners = self.R.permutation(count), self.R.random_sample(count), np.empty(count, np.int64)
        partners[ring[1:]], partners[ring[0]] = ring[:-1], ring[-1]
        rows = np.array(chosen if count > 1 else (), np.int64)
        rows = rows[gates[rows] < self.prob]
        return rows, partners[rows]

    def check_images(self, columns: Sequence[MixedKey], advice: str) -> None:
        """Refuse what is no 2D or 3D image, with `advice`, and images of unequal size."""
        for column in columns:
            if not 2 < len(column.shape) < 5 or 0 in column.shape:
                raise ValueError(
                    f"{type(self).__name__} needs 2D or 3D images after a channel axis, but {column} has shape "
                    f"{column.shape}. {advice}"
                )
            if column.size != columns[0].size:
                raise ValueError(
                    f"{type(self).__name__} pastes the same voxels in all keys, but {columns[0]} has size "
                    f"{columns[0].size} and {column} has {column.size}. Resample them to one size first."
                )


class _BetaMixing(PairMixing):
    def __init__(self, alpha: float = 1.0, prob: float = 1.0) -> None:
        super().__init__(prob)
        if not (isinstance(alpha, Real) and 0 < alpha < math.inf):
            raise ValueError(f"{type(self).__name__} got alpha={alpha!r}. Give a positive number, such as 0.2 or 1.")
        self.alpha: float = float(alpha)

    def _blend(self, column: MixedKey, blend: Blend) -> None:
        name = type(self).__name__
        if column.dtype.is_complex:
            raise TypeError(f"{name} cannot blend {column}, which is complex. Give it as two real channels.")
        is_image, dtype = len(column.shape) > 2, str(column.dtype).removeprefix("torch.")
        problem = (
            f"{name} cannot blend {column}, whose {dtype} values look like class numbers: halfway between classes 1 "
            f"and 3 is not class 2. {_ONE_HOT}"
        )
        if not column.dtype.is_floating_point:
            if _holds_classes(column):
                advice = " If it is an image, make it float32, with CopyToDeviced(dtype=...) or CastToTyped."
                raise TypeError(problem + advice * is_image)
        elif is_image and column.shape[0] == 1 and is_named_like_a_label(column.key):
            values = column.unmixed()
            require((values.amax() <= 1) | values.frac().any(), f"{problem} If it is an image, scale it first.")
        column.blend(blend)


def _holds_classes(column: MixedKey) -> bool:
    """Whether an integer column has class numbers, rather than one-hot classes or colours."""
    if not column.shape or column.shape[0] == 1:
        return column.dtype is not torch.bool
    if len(column.shape) > 2:
        return False
    # Several tasks' classes, or a mask without a channel axis. Values are only looked at where that costs no wait.
    as_given = [part for part in column.parts if all(type(one.op) is Cast for one in part.resolved()[1:])]
    sources = [part.ops[0].at(None) for part in as_given]
    stored = [source.stacked().numpy(force=True) for source in sources if source.device.type == "cpu"]
    return any(((values != 0) & (values != 1)).any() for values in stored)


class RandMixUp(_BetaMixing):
    """MixUp (Zhang et al., 2018): blend each sample with another of its batch.

    It belongs after `CopyToDevice` in the chain of one of our loaders, or in `BatchCompose`. Samples are images
    or `(image, class vector)` tuples, whose vectors get the images' weights. Floats keep their dtype. Integers with
    several channels become float32, and other integers are refused as class numbers.

    Args:
        alpha: the partner's share is drawn from `Beta(alpha, alpha)`. Smaller values mix less.
        prob: the chance that a sample is mixed.

    Example:
        >>> from monai_gpu import BatchCompose
        >>> images, classes = BatchCompose(RandMixUp())([(torch.rand(1, 8, 8), vector) for vector in torch.eye(3)])
        >>> classes.count_nonzero(1)
        tensor([2, 2, 2])
    """

    def mix(self, rows: Rows, chosen: Sequence[int]) -> None:
        mixed, partners = self.draw_pairs(len(rows), chosen)
        blend = Blend(mixed, partners, self.R.beta(self.alpha, self.alpha, len(mixed)))
        for column in rows.of(self) + rows.beside():
            self._blend(column, blend)


class RandMixUpd(RandMixUp, mt.MapTransform):
    """The dictionary form of `RandMixUp`: one weight and one partner for each sample, the same for all keys.

    Args:
        keys: images, one-hot masks, class vectors and regression targets.
        alpha: as in `RandMixUp`, like `prob`.
        allow_missing_keys: skip keys that no sample of the batch has.

    Example:
        >>> from monai_gpu import BatchCompose
        >>> samples = [{"image": torch.rand(1, 8, 8), "label": vector} for vector in torch.eye(3)]
        >>> BatchCompose(RandMixUpd(["image", "label"], alpha=0.4))(samples)["label"].shape
        torch.Size([3, 3])
    """

    def __init__(
        self, keys: KeysCollection, alpha: float = 1.0, prob: float = 1.0, allow_missing_keys: bool = False
    ) -> None:
        mt.MapTransform.__init__(self, keys, allow_missing_keys)
        RandMixUp.__init__(self, alpha, prob)


class RandCutMix(_BetaMixing):
    """CutMix (Yun et al., 2019) in 2D and 3D: paste a box from another sample of the batch into each sample.

    It belongs after `CopyToDevice` in the chain of one of our loaders, or in `BatchCompose`. Samples are images
    or `(image, class vector)` tuples, whose vectors are weighted by the share of voxels that was really pasted.

    Args:
        alpha: the box's share of the image is drawn from `Beta(alpha, alpha)`. Its centre may be anywhere, and what
            reaches past the border is cut off.
        prob: the chance that a sample is mixed.

    Example:
        >>> from monai_gpu import BatchCompose
        >>> BatchCompose(RandCutMix())(torch.rand(4, 1, 8, 8, 8)).shape
        torch.Size([4, 1, 8, 8, 8])
    """

    label_keys: tuple[Hashable, ...] = ()

    def mix(self, rows: Rows, chosen: Sequence[int]) -> None:
        labels = rows.named(self.label_keys, getattr(self, "allow_missing_keys", False)) + rows.beside()
        images = [column for column in rows.of(self) if column not in labels]
        images += [column for column in labels if math.prod(column.size) > 1]  # masks
        vectors = [column for column in labels if column not in images]
        self.check_images(images, "Name class vectors in label_keys, and give masks a channel axis.")
        if not images:
            return
        size, pairs = images[0].size, self.draw_pairs(len(rows), chosen)
        paste = Paste(*pairs, *self._draw_boxes(len(pairs[0]), size))
        shares = paste.sizes.prod(1) / math.prod(size)
        blend, pastes = Blend(*pairs, shares), paste.nonempty()
        for column in vectors:
            self._blend(column, blend)
        for column in images:
            column.pastes += pastes

    def _draw_boxes(self, count: int, size: tuple[int, ...]) -> tuple[np.ndarray, np.ndarray]:
        """The starts and the sizes of `count` boxes."""
        rank = max(len(size) - size.count(1), 1)  # a single slice is a 2D image
        shares, centres = self.R.beta(self.alpha, self.alpha, (count, 1)), self.R.random_sample((count, len(size)))
        reach = shares ** (1 / rank) / 2 + np.equal(size, 1)
        starts, stops = np.rint((centres + _SIDES * reach).clip(0, 1) * size).astype(np.int64)
        return starts, stops - starts


class RandCutMixd(RandCutMix, mt.MapTransform):
    """The dictionary form of `RandCutMix`: the same box in images and masks, which keep their dtypes.

    Args:
        keys: images and masks, all of one spatial size.
        alpha: as in `RandCutMix`, like `prob`.
        label_keys: class vectors and regression targets, which are weighted by the share of voxels really pasted. A
            mask that is named here gets the box, as in `keys`.
        allow_missing_keys: skip keys that no sample of the batch has.

    Example:
        >>> from monai_gpu import BatchCompose
        >>> samples = [{"image": torch.rand(1, 8, 8), "grade": vector} for vector in torch.eye(3)]
        >>> BatchCompose(RandCutMixd("image", label_keys="grade"))(samples)["grade"].shape
        torch.Size([3, 3])
    """

    def __init__(
        self,
        keys: KeysCollection,
        alpha: float = 1.0,
        prob: float = 1.0,
        label_keys: KeysCollection | None = None,
        allow_missing_keys: bool = False,
    ) -> None:
        mt.MapTransform.__init__(self, keys, allow_missing_keys)
        RandCutMix.__init__(self, alpha, prob)
        self.label_keys = () if label_keys is None else tuple(dict.fromkeys(ensure_tuple(label_keys)))


RandMixUpD = RandMixUpDict = RandMixUpd
RandCutMixD = RandCutMixDict = RandCutMixd
