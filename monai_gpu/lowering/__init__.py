"""From MONAI transforms to ops and history records. The only code that reads MONAI's internals."""

# Importing a family of lowerings registers it.
from monai_gpu.lowering import (  # noqa: F401
    artefacts,
    crops,
    deformations,
    dropout,
    flips,
    intensity,
    label_crops,
    normalisation,
    pads,
    plumbing,
    resizes,
    warps,
)
from monai_gpu.lowering.registry import draws_dense_field

__all__ = ["draws_dense_field"]
