"""MixUp, CutMix and copy-paste, with a draw and a partner for each sample."""

from __future__ import annotations

import math
from collections.abc import Hashable, Sequence
from functools import reduce
from numbers import Integral, Real

import monai.transforms as mt
import numpy as np
import torch
from monai.config import KeysCollection
from monai.utils import ensure_tuple

from monai_gpu import backends
from monai_gpu.core.executor import Work, execute
from monai_gpu.core.ops import Cast, Code, Filter, Pointwise
from monai_gpu.core.tensors import Tensors
from monai_gpu.engine.mixing.columns import MixedKey, Rows
from monai_gpu.engine.mixing.edits import Blend, Paste
from monai_gpu.engine.steps import Mixing
from monai_gpu.tracing.chains import is_named_like_a_label
from monai_gpu.tracing.taps import gaussian
from monai_gpu.transforms.checks import probability
from monai_gpu.utils.arrays import value_range
from monai_gpu.utils.errors import require
from monai_gpu.utils.memory import allocate
from monai_gpu.utils.transfer import upload_array

_SIDES = np.array([-1.0, 1.0])[:, None, None]
_ONE_HOT = (
    "Make them vectors first, with AsDiscreted(keys, to_onehot=number of classes), or for (image, class) tuples with "
    "AsDiscrete(to_onehot=...) as the dataset's label transform."
)


class _PairMixing(Mixing):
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


class _BetaMixing(_PairMixing):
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


class RandCopyPasted(_PairMixing, mt.MapTransform):
    """Copy-paste (Ghiasi et al., 2021): give each sample the chosen classes of another sample of its batch.

    Voxels keep their place, and the label is overwritten wherever the partner has one of the classes. It belongs after
    `CopyToDeviced` in the chain of one of our loaders, or in `BatchCompose`.

    Args:
        keys: the images.
        label_key: the label, with class numbers in one channel or with a channel for each class. It is never blended,
            also if it is in `keys`.
        classes: the class numbers or channels to paste. None is all but 0, for a label of one channel.
        prob: the chance that a sample is pasted into.
        sigma: the Gaussian, in voxels, with which the images fade from the partner's to their own around what is
            pasted: one for all axes, or one for each. Labelled voxels are always the partner's alone, so that a small
            lesion does not fade. Integer images become float32 unless it is 0.
        mask_keys: further masks, which are pasted like the label.
        allow_missing_keys: skip those of `keys` and `mask_keys` that no sample of the batch has.

    Example:
        >>> from monai_gpu import BatchCompose
        >>> samples = [{"image": torch.rand(1, 4, 4), "label": torch.eye(4)[None] * number} for number in (0, 2)]
        >>> BatchCompose(RandCopyPasted("image", "label", classes=2, sigma=1))(samples)["label"].sum((1, 2, 3))
        tensor([8., 8.])
    """

    def __init__(
        self,
        keys: KeysCollection,
        label_key: Hashable,
        classes: Sequence[int] | int | None = None,
        prob: float = 1.0,
        sigma: Sequence[float] | float = 0.0,
        mask_keys: KeysCollection | None = None,
        allow_missing_keys: bool = False,
    ) -> None:
        mt.MapTransform.__init__(self, keys, allow_missing_keys)
        _PairMixing.__init__(self, prob)
        name = type(self).__name__
        if isinstance(label_key, list | tuple):
            raise ValueError(f"{name} got label_key={label_key!r}. Give one key, and the others as mask_keys.")
        self.label_key, self.mask_keys = label_key, () if mask_keys is None else ensure_tuple(mask_keys)
        given = ensure_tuple(sorted(classes) if isinstance(classes, set | frozenset) else classes)
        if classes is not None and not (given and all(isinstance(one, Integral) for one in given)):
            raise ValueError(f"{name} got classes={classes!r}. Give a whole number or several, or None for all but 0.")
        self.classes = None if classes is None else tuple(dict.fromkeys(map(int, given)))
        self.sigma = ensure_tuple(sigma)
        if not (self.sigma and all(isinstance(one, Real) and 0 <= float(one) < math.inf for one in self.sigma)):
            raise ValueError(f"{name} got sigma={sigma!r}. Give 0 or more voxels, once or for each axis.")

    def mix(self, rows: Rows, chosen: Sequence[int]) -> None:
        label = rows.column(self.label_key)
        masks = list(dict.fromkeys([label, *rows.named(self.mask_keys, self.allow_missing_keys)]))
        images = [column for column in rows.of(self) if column not in masks]
        self._check(label, masks + images)
        for column in images if any(self.sigma) else ():
            column.make_float()
        mixed, partners = self.draw_pairs(len(rows), chosen)
        if not len(mixed):
            return
        pasted = self._structures(label.unmixed()).index_select(0, upload_array(partners, label.device)).contiguous()
        faded = self._fade(pasted, rows.backend) if images and any(self.sigma) else pasted
        for column in masks + images:
            column.blends.append(Blend(mixed, partners, pasted if column in masks else faded))

    def _check(self, label: MixedKey, columns: list[MixedKey]) -> None:
        name = type(self).__name__
        self.check_images(columns, "Add a channel axis with EnsureChannelFirstd.")
        for column in columns:
            if column.device != label.device:
                raise ValueError(
                    f"{name} needs its keys on one device, but {label} is on {label.device} and {column} is on "
                    f"{column.device}. Name both in CopyToDeviced."
                )
        if len(self.sigma) not in (1, len(label.size)):
            raise ValueError(f"{name} has sigma={self.sigma}, but the images are {len(label.size)}D.")
        channels = label.shape[0]
        if channels > 1 and not (self.classes and all(0 <= one < channels for one in self.classes)):
            raise ValueError(
                f"{name} has classes={self.classes}, but {label} has {channels} channels, of which any might be the "
                f"background. Give the channels to paste, from 0 to {channels - 1}."
            )

    def _structures(self, labels: torch.Tensor) -> torch.Tensor:
        """Where each sample has one of the classes."""
        if self.classes is None:
            return labels.to(torch.bool)  # only ever read through a copy
        if labels.shape[1] > 1:
            return reduce(torch.logical_or, (labels[:, one : one + 1].to(torch.bool) for one in self.classes))
        low, high = value_range(labels.dtype)  # torch would wrap another number, and find another class
        if not (held := [one for one in self.classes if low <= one <= high]):
            raise ValueError(f"{type(self).__name__} has classes={self.classes}, which no {labels.dtype} label holds.")
        return reduce(torch.Tensor.logical_or_, (labels == one for one in held))

    def _fade(self, pasted: torch.Tensor, backend: str | None) -> torch.Tensor:
        """1 where pasted, and falling off outside. A blurred edge is at a half, so doubling it leaves no step."""
        size = pasted.shape[2:]
        sigmas = self.sigma * (len(size) // len(self.sigma))
        # The padding of a single slice would only dilute it.
        taps = tuple(gaussian(n, sigma if sigma and n > 1 else 1e-3) for n, sigma in zip(size, sigmas, strict=True))
        ops = Filter(taps), Pointwise(Code.SCALE, c=2.0), Pointwise(Code.CLAMP, 0.0, 1.0)
        shares = allocate(tuple(pasted.shape), torch.float32, pasted.device)
        work = Work.of(Tensors.of_batch(pasted.view(torch.uint8)), ops, Tensors.of_batch(shares))
        execute([work], pasted.device, backends.provider(backend))
        return shares.masked_fill_(pasted, 1.0)


RandCopyPasteD = RandCopyPasteDict = RandCopyPasted
RandMixUpD = RandMixUpDict = RandMixUpd
RandCutMixD = RandCutMixDict = RandCutMixd
