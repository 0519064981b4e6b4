"""Which steps, datasets, samplers and collate functions are known. All else is the user's code, and never moves."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import Any

import monai.data as md
import monai.transforms as mt
import torch.utils.data as tu

from monai_gpu.data.datasets.members import reads_as_stock
from monai_gpu.engine.order import draws_as_stock, is_library, is_monais, is_pure, module_of
from monai_gpu.engine.steps import CONTAINERS, bind, is_plain, walk
from monai_gpu.lowering.utility.lambdas import LAMBDAS, variables_of
from monai_gpu.tracing.registry import LOWERINGS, is_transform, kind_of
from monai_gpu.utils.generators import holds_global_generator
from monai_gpu.utils.objects import attributes_of, reach

# These write something, or look at the steps around them.
_UNMOVABLE = (mt.SaveImage, mt.DataStats, mt.WriteFileMapping, mt.Invertd, getattr(mt, "Invert", mt.Invertd))
_COLLATE_FUNCTIONS = (md.list_data_collate, md.pad_list_data_collate, md.utils.no_collation)
_COLLATE_FUNCTIONS += (tu.default_collate, tu.default_convert)  # type: ignore[assignment]
_TRANSFORM_MODULES = ("monai.transforms.", "monai.apps.detection.", "monai_gpu.")
_SAMPLER_MODULES = ("torch.utils.data.", "monai.data.samplers", "accelerate.data_loader", "builtins", "numpy")


def draws(step: Any) -> bool:
    """Whether `step` is random itself or, for a plain `Compose`, holds a step that is."""
    return any(map(draws, step.transforms)) if is_plain(step) else hasattr(step, "set_random_state")


def leaves_of(step: Any) -> list[Any]:
    """The steps inside a container, or else `step` itself."""
    if type(step) not in CONTAINERS:
        return [step]
    return [one.transform for _, one in walk([bind(step)]) if one.children is None]


def is_known_step(step: Any, parts: Sequence[Any]) -> bool:
    """Whether a step that reaches `parts` is MONAI's, ours, declared or pure, and so may run anywhere, on a copy."""
    if not all(map(is_transform, leaves_of(step))):
        return False
    vouched: dict[int, Any] = {}
    for part in filter(is_transform, parts):
        if kind_of(part) in LAMBDAS and is_pure(part) and not variables_of(part):
            vouched |= {id(one): one for one in reach(part)}
        elif not is_monais(part) and (type(part) in LOWERINGS or is_plain(part)):
            vouched |= {id(one): one for one in (part, *reach(type(part)))}
    others = [part for part in parts if id(part) not in vouched]
    code = list(filter(callable, others))
    may_draw = draws_as_stock([part for part in code if type(part) not in LOWERINGS])
    return all(map(_is_known_code, code)) and not (may_draw or any(map(holds_global_generator, others)))


def _is_known_code(part: Any) -> bool:
    if not is_transform(part):
        return is_library(part)
    is_stock = type(part) in LOWERINGS or module_of(part).startswith(_TRANSFORM_MODULES)
    return is_stock and not isinstance(part, (*LAMBDAS, *_UNMOVABLE))


def is_known_dataset(dataset: Any) -> bool:
    """Whether reading `dataset` runs none of the user's code, apart from its transforms."""
    if not reads_as_stock(dataset):
        return False
    attributes = attributes_of(dataset)
    sources = [attributes[name] for name in ("data", "dataset", "image_files", "labels") if name in attributes]
    if isinstance(dataset, tu.ConcatDataset | tu.ChainDataset | md.ZipDataset):
        sources = list(dataset.data if isinstance(dataset, md.ZipDataset) else dataset.datasets)
    code = [one for one in attributes.values() if callable(one) and not is_transform(one)]
    return all(is_known_dataset(source) for source in sources if source is not None) and all(map(is_library, code))


def is_known_sampler(sampler: Any) -> bool:
    """Whether `sampler` itself draws all that it takes from a global generator with its first index."""
    return module_of(sampler).startswith(_SAMPLER_MODULES) and hasattr(sampler, "__len__")


def is_known_collate(function: Any) -> bool:
    return any((function.func if type(function) is partial else function) is one for one in _COLLATE_FUNCTIONS)
