"""Pastes labelled objects from one sample of a batch into another."""

from __future__ import annotations

import math
from collections.abc import Hashable, Sequence
from functools import reduce
from numbers import Integral, Real

import monai.transforms as mt
import torch
from monai.config import KeysCollection
from monai.utils import ensure_tuple

from monai_gpu import backends
from monai_gpu.core.executor import Work, execute
from monai_gpu.core.ops import Code, Filter, Pointwise
from monai_gpu.core.tensors import Tensors
from monai_gpu.engine.mixing.columns import MixedKey, Rows
from monai_gpu.engine.mixing.edits import Blend
from monai_gpu.tracing.taps import gaussian
from monai_gpu.transforms.mixing import PairMixing
from monai_gpu.utils.arrays import value_range
from monai_gpu.utils.memory import allocate
from monai_gpu.utils.transfer import upload_array


class RandCopyPasted(PairMixing, mt.MapTransform):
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
        PairMixing.__init__(self, prob)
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
