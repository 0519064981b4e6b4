"""Batched, fused, on-device augmentation for ordinary MONAI chains."""

from monai_gpu import extend
from monai_gpu.checks import check
from monai_gpu.data.continuous import ContinuousDataLoader
from monai_gpu.data.dataloader import DataLoader, ThreadDataLoader
from monai_gpu.engine.compose import BatchCompose
from monai_gpu.engine.single.compose import Compose
from monai_gpu.inferers.postprocessing import split_postprocessing
from monai_gpu.inferers.sliding_window import SlidingWindowInferer
from monai_gpu.transforms.copy_paste import RandCopyPasteD, RandCopyPasted, RandCopyPasteDict
from monai_gpu.transforms.device import CopyToDevice, CopyToDeviceD, CopyToDeviced, CopyToDeviceDict, copy_to_device
from monai_gpu.transforms.erase import RandErase, RandEraseD, RandErased, RandEraseDict
from monai_gpu.transforms.mixing import (
    RandCutMix,
    RandCutMixD,
    RandCutMixd,
    RandCutMixDict,
    RandMixUp,
    RandMixUpD,
    RandMixUpd,
    RandMixUpDict,
)
from monai_gpu.transforms.rotate_flip import (
    RandRotateFlip,
    RandRotateFlipD,
    RandRotateFlipd,
    RandRotateFlipDict,
    rotation_input_size,
)
from monai_gpu.transforms.valid_crop import RandValidCrop, RandValidCropD, RandValidCropd, RandValidCropDict

__version__ = "0.2.0"

__all__ = [
    "BatchCompose",
    "Compose",
    "ContinuousDataLoader",
    "CopyToDevice",
    "CopyToDeviceD",
    "CopyToDeviceDict",
    "CopyToDeviced",
    "DataLoader",
    "RandCopyPasteD",
    "RandCopyPasteDict",
    "RandCopyPasted",
    "RandCutMix",
    "RandCutMixD",
    "RandCutMixDict",
    "RandCutMixd",
    "RandErase",
    "RandEraseD",
    "RandEraseDict",
    "RandErased",
    "RandMixUp",
    "RandMixUpD",
    "RandMixUpDict",
    "RandMixUpd",
    "RandRotateFlip",
    "RandRotateFlipD",
    "RandRotateFlipDict",
    "RandRotateFlipd",
    "RandValidCrop",
    "RandValidCropD",
    "RandValidCropDict",
    "RandValidCropd",
    "SlidingWindowInferer",
    "ThreadDataLoader",
    "check",
    "copy_to_device",
    "extend",
    "rotation_input_size",
    "split_postprocessing",
]
