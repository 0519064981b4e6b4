"""From MONAI's transforms to ops and history records, in folders named as MONAI's. Importing them registers them."""

import importlib
import pkgutil

for _module in pkgutil.walk_packages(__path__, f"{__name__}."):
    importlib.import_module(_module.name)
