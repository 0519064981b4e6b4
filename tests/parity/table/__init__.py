"""A row for each lowered transform and each family of its arguments. Rows drive the array and dictionary forms."""

import importlib
import pkgutil

ROWS = [
    row
    for module in pkgutil.iter_modules(__path__, f"{__name__}.")
    for row in getattr(importlib.import_module(module.name), "ROWS", ())
]
