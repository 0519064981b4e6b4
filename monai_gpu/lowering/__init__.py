"""From MONAI's transforms to ops and history records, in folders named as MONAI's. Importing them registers them."""

from monai_gpu.lowering.croppad import crops, foreground, label_crops, pads  # noqa: F401
from monai_gpu.lowering.intensity import artefacts, dropout, masking, normalisation, percentiles, scaling  # noqa: F401
from monai_gpu.lowering.io import loading  # noqa: F401
from monai_gpu.lowering.post import activations, discrete, inverse_warps, inverses  # noqa: F401
from monai_gpu.lowering.spatial import deformations, fixed_warps, flips, resizes, spacing, warps  # noqa: F401
from monai_gpu.lowering.utility import (  # noqa: F401
    axes,
    channel_first,
    indices,
    items,
    labels,
)
