"""From MONAI's transforms to ops and history records, in folders named as MONAI's. Importing them registers them."""

from monai_gpu.lowering.croppad import crops, foreground, label_crops, pads  # noqa: F401
from monai_gpu.lowering.intensity import artefacts, dropout, normalisation, scaling  # noqa: F401
from monai_gpu.lowering.post import activations, discrete  # noqa: F401
from monai_gpu.lowering.spatial import (  # noqa: F401
    deformations,
    flips,
    resizes,
    spacing,
    warps,
)
from monai_gpu.lowering.utility import items  # noqa: F401
