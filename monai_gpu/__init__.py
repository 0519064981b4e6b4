"""Batched, fused, on-device augmentation for ordinary MONAI chains."""

from typing import TYPE_CHECKING

from monai_gpu import extend as extend
from monai_gpu.checks import check as check
from monai_gpu.data.continuous import ContinuousDataLoader as ContinuousDataLoader
from monai_gpu.data.dataloader import DataLoader as DataLoader
from monai_gpu.data.dataloader import ThreadDataLoader as ThreadDataLoader
from monai_gpu.engine.compose import BatchCompose as BatchCompose
from monai_gpu.engine.single.compose import Compose as Compose
from monai_gpu.inferers.postprocessing import split_postprocessing as split_postprocessing
from monai_gpu.inferers.sliding_window import SlidingWindowInferer as SlidingWindowInferer
from monai_gpu.transforms.device import CopyToDevice as CopyToDevice
from monai_gpu.transforms.device import CopyToDeviceD as CopyToDeviceD
from monai_gpu.transforms.device import CopyToDeviced as CopyToDeviced
from monai_gpu.transforms.device import CopyToDeviceDict as CopyToDeviceDict
from monai_gpu.transforms.device import copy_to_device as copy_to_device
from monai_gpu.transforms.erase import RandErase as RandErase
from monai_gpu.transforms.erase import RandEraseD as RandEraseD
from monai_gpu.transforms.erase import RandErased as RandErased
from monai_gpu.transforms.erase import RandEraseDict as RandEraseDict
from monai_gpu.transforms.mixing import RandCopyPasteD as RandCopyPasteD
from monai_gpu.transforms.mixing import RandCopyPasted as RandCopyPasted
from monai_gpu.transforms.mixing import RandCopyPasteDict as RandCopyPasteDict
from monai_gpu.transforms.mixing import RandCutMix as RandCutMix
from monai_gpu.transforms.mixing import RandCutMixD as RandCutMixD
from monai_gpu.transforms.mixing import RandCutMixd as RandCutMixd
from monai_gpu.transforms.mixing import RandCutMixDict as RandCutMixDict
from monai_gpu.transforms.mixing import RandMixUp as RandMixUp
from monai_gpu.transforms.mixing import RandMixUpD as RandMixUpD
from monai_gpu.transforms.mixing import RandMixUpd as RandMixUpd
from monai_gpu.transforms.mixing import RandMixUpDict as RandMixUpDict
from monai_gpu.transforms.rotate_flip import RandRotateFlip as RandRotateFlip
from monai_gpu.transforms.rotate_flip import RandRotateFlipD as RandRotateFlipD
from monai_gpu.transforms.rotate_flip import RandRotateFlipd as RandRotateFlipd
from monai_gpu.transforms.rotate_flip import RandRotateFlipDict as RandRotateFlipDict
from monai_gpu.transforms.rotate_flip import rotation_input_size as rotation_input_size
from monai_gpu.transforms.valid_crop import RandValidCrop as RandValidCrop
from monai_gpu.transforms.valid_crop import RandValidCropD as RandValidCropD
from monai_gpu.transforms.valid_crop import RandValidCropd as RandValidCropd
from monai_gpu.transforms.valid_crop import RandValidCropDict as RandValidCropDict

__version__ = "0.2.0"

if not TYPE_CHECKING:  # type checkers take an `as` for an export
    __all__ = [name for name, value in globals().items() if callable(value) or name == "extend"]
