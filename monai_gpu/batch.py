"""Opens the `Compose` and `BatchCompose` that release 0.1.0 pickled, as in checkpoints. Only `pickle` imports this."""

import sys

from monai_gpu.engine import compose, engine, single
from monai_gpu.engine.single import compose as single_compose

for moved in (compose, engine, single, single_compose):
    sys.modules[moved.__name__.replace("monai_gpu.engine", __name__, 1)] = moved
