"""Make a transform of your own fast, and test that it still gives what its own code does.

A declaration is for exactly one class, not for its subclasses. The class's own code must stay right, as it runs
wherever fusing does not apply or gains nothing.
"""

from monai_gpu.extend.declarations import as_parent, assert_same, lowering, on_batch
from monai_gpu.extend.images import Image, Images

__all__ = ["Image", "Images", "as_parent", "assert_same", "lowering", "on_batch"]
