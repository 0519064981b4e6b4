"""From MONAI's samples to the columns of a picture."""

from __future__ import annotations

from collections.abc import Hashable
from typing import Any

import numpy as np
import torch
from monai.data import MetaTensor, decollate_batch

from monai_gpu.cli.picture import Column
from monai_gpu.utils.errors import InputError


def samples_of(batch: Any) -> list[Any]:
    samples: list[Any] = decollate_batch(batch)
    return samples


def column(title: str, sample: Any, image_key: Hashable | None, label_key: Hashable | None) -> Column:
    image = image_of(sample, image_key)
    pixels = _to_numpy(image)
    if pixels.ndim not in (3, 4) or not pixels.size:
        raise InputError(f"the chain gives an image of shape {pixels.shape}, not a channel axis and two or three more")
    label = None if label_key is None or label_key not in sample else _to_numpy(sample[label_key])
    if label is not None and label.shape == pixels.shape[1:]:
        label = label[None]
    if label is not None and label.shape[1:] != pixels.shape[1:]:
        title, label = f"{title} (label of another size)", None
    spacing = np.ones(pixels.ndim - 1)
    if (affine := affine_of(image)) is not None:
        lengths = np.linalg.norm(affine[:-1, :-1], axis=0)[: len(spacing)]
        if len(lengths) == len(spacing) and (lengths > 0).all():
            spacing = lengths
    return Column(title, pixels, label, spacing.tolist())


def image_of(sample: Any, key: Hashable | None) -> Any:
    if key is not None and key not in sample:
        raise InputError(f"the chain drops the key '{key}', so there is no image to draw")
    return sample if key is None else sample[key]


def affine_of(image: Any) -> np.ndarray | None:
    return image.affine.cpu().numpy() if isinstance(image, MetaTensor) else None


def _to_numpy(array: Any) -> np.ndarray:
    return torch.as_tensor(array).as_subclass(torch.Tensor).detach().cpu().float().numpy()
