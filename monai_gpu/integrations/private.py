"""The private names of other libraries that the package uses. Losing one is a fallback or an error that names it.

Those that a lowering reads are not here: it lists them under `needs`, and without one the transform itself runs.
At the end is how other libraries find our objects: `get_worker_info()` in our workers, and a bundle's short names.
"""

from __future__ import annotations

import inspect
import pkgutil
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

import torch
from isal import igzip
from torch.utils.data import default_collate

MEMBERS = {
    "torch:Tensor": "_version",
    "monai.data:MetaObj": "_meta _applied_operations _pending_operations _is_batch",
    "monai.transforms:LazyTransform": "_lazy",
    "monai.transforms:RandomizableTransform": "_do_transform",
    "monai.transforms:NormalizeIntensity": "_mean _std",
    "monai.transforms.regularization.array:Mixer": "_params",
    "monai.data:Dataset": "_transform",
    "monai.data:CacheDataset": "_cache _hash_keys _load_cache_item _fill_cache",
    "monai.data:SmartCacheDataset": "_start_pos",
    "monai.data:PersistentDataset": "_cachecheck _pre_transform _post_transform",
    "monai.data:ImageDataset": "_seed",
    "nibabel.dataobj_images:DataobjImage": "_dataobj",
}
"""For each class, the private attributes of its instances. `require` checks them."""


def find(path: str, instead: Any = None) -> Any:
    """What `path` names, as "module:name". If that is gone, `instead`, or without one an error."""
    try:
        return pkgutil.resolve_name(path)
    except (ImportError, AttributeError):
        if instead is None:
            raise _lost(path) from None
        return instead


def _lost(path: str) -> ImportError:
    library = path.partition(":")[0].partition(".")[0]
    version = getattr(sys.modules.get(library), "__version__", "as installed")
    return ImportError(
        f"monai_gpu needs {path.replace(':', '.')}, which {library} {version} does not have. Upgrade monai_gpu, or "
        f"install an earlier {library}."
    )


@cache
def require(kind: type) -> None:
    """Raise unless the instances of `kind` have all `MEMBERS` that are listed for it and for its parents."""
    for path, names in MEMBERS.items():
        if (owner := find(path)) in kind.__mro__:
            # The attributes that its methods use tell without making an instance.
            methods = [inspect.unwrap(one) for one in vars(owner).values() if inspect.isfunction(one)]
            for name in names.split():
                if not (hasattr(owner, name) or any(name in method.__code__.co_names for method in methods)):
                    raise _lost(f"{path}.{name}")


for _essential in "monai.data:MetaTensor", "monai.transforms:Compose", "monai.transforms:RandomizableTransform":
    require(find(_essential))

# The package cannot do without these.
DisableTorchFunctionSubclass = find("torch._C:DisableTorchFunctionSubclass")
function_modes = find("torch.overrides:_get_current_function_mode_stack")
pop_function_mode = find("torch.overrides:_pop_mode")
push_function_mode = find("torch.overrides:_push_mode")
DeviceContext = find("torch.utils._device:DeviceContext")
pin_memory = find("torch.utils.data._utils.pin_memory:pin_memory")
WorkerInfo = find("torch.utils.data._utils.worker:WorkerInfo")
register_container = find("torch.utils._pytree:register_pytree_node")
torch_fetch = find("torch.utils.data._utils.fetch")  # from where a stock loader calls `collate_fn`
torch_worker = find("torch.utils.data._utils.worker")
find("torch.utils.data._utils.worker:_worker_info")  # which `get_worker_info()` returns

# Without these it only takes more time or memory.
has_cuda_context = find("torch._C:_cuda_hasPrimaryContext", lambda _: True)
free_pinned_memory = find("torch._C:_host_emptyCache", lambda: None)
collate_functions = find("torch.utils.data._utils.collate:default_collate_fn_map", {torch.Tensor: default_collate})
process_reducers = find("multiprocessing.reduction:ForkingPickler._extra_reducers", {})
open_gzip = find("isal.isal_zlib:_GzipReader", igzip.open)  # which is the same behind a buffer that copies

_monai_gpu_worker = threading.local()
_worker_info = None


def _get_worker_info() -> Any:
    return getattr(_monai_gpu_worker, "info", None) or _worker_info  # runs with the globals of torch's module


def become_worker(info: Any) -> None:
    """Be the worker `info` in this whole process."""
    torch_worker._worker_info = info


def in_worker_process() -> bool:
    """Thread workers have a worker info too, but live in the process that owns the device."""
    return torch_worker._worker_info is not None and torch.multiprocessing.parent_process() is not None


@contextmanager
def thread_worker(info: Any) -> Iterator[None]:
    """Be the worker `info` in this thread, or with None no thread worker."""
    if info is not None:
        # torch has one variable for the whole process, and modules import the function by name: so its code changes.
        vars(torch_worker)["_monai_gpu_worker"] = _monai_gpu_worker
        torch_worker.get_worker_info.__code__ = _get_worker_info.__code__
    outer, _monai_gpu_worker.info = getattr(_monai_gpu_worker, "info", None), info
    try:
        yield
    finally:
        _monai_gpu_worker.info = outer


def without_short_name(namespace: dict[str, Any], *names: str) -> Callable[[], list[str]]:
    """A module's `__dir__` that hides classes which are named like MONAI's.

    A bundle looks for a short `_target_` in every module whose name begins with "monai", and so in ours too.
    """
    return lambda: [other for other in namespace if other not in names]
