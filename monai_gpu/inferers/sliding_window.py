"""`SlidingWindowInferer`."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import nullcontext, suppress
from typing import Any

import monai.inferers
import torch
from monai.data import MetaTensor, decollate_batch
from monai.data.utils import compute_importance_map
from monai.utils import BlendMode, PytorchPadMode
from tqdm import tqdm

from monai_gpu.core.rows import Each
from monai_gpu.engine.single.compose import Compose, fusing
from monai_gpu.inferers.boxes import Windows
from monai_gpu.inferers.postprocessing import IMAGE, KEYS_ADVICE, PRED, check_keys, streamable, trace_steps
from monai_gpu.inferers.stitching import Stitcher
from monai_gpu.integrations.private import without_short_name
from monai_gpu.tracing.chains import is_plain
from monai_gpu.tracing.metadata import Metadata
from monai_gpu.tracing.wrapping import wrap_batch
from monai_gpu.utils.devices import resolve_device, users_default_device, without_autocast, without_default_device
from monai_gpu.utils.errors import add_context, name_step
from monai_gpu.utils.transfer import upload


class SlidingWindowInferer(monai.inferers.SlidingWindowInferer):
    """MONAI's `SlidingWindowInferer`, with its arguments and results, that can finish predictions as it goes.

    Args:
        postprocessing: a `Compose`, or its steps, on the keys "image" and "pred". With it, a call returns what that
            makes of each sample's "pred": as a batch, or as a list if they cannot be stacked. Its leading activation,
            `Invertd` and `AsDiscreted` run on the scores that no later window touches, so only one layer of windows
            is held. The other steps run on their whole result.

    Example:
        >>> import torch
        >>> from monai.transforms import AsDiscreted
        >>> inferer = SlidingWindowInferer(16, postprocessing=[AsDiscreted("pred", argmax=True)])
        >>> inferer(torch.rand(1, 1, 20, 20, 60), torch.nn.Conv3d(1, 50, 1))[0].shape
        torch.Size([1, 20, 20, 60])
    """

    def __init__(
        self,
        roi_size: Sequence[int] | int,
        sw_batch_size: int = 1,
        overlap: Sequence[float] | float = 0.25,
        mode: BlendMode | str = BlendMode.CONSTANT,
        sigma_scale: Sequence[float] | float = 0.125,
        padding_mode: PytorchPadMode | str = PytorchPadMode.CONSTANT,
        cval: float = 0.0,
        sw_device: torch.device | str | None = None,
        device: torch.device | str | None = None,
        progress: bool = False,
        cache_roi_weight_map: bool = False,
        cpu_thresh: int | None = None,
        buffer_steps: int | None = None,
        buffer_dim: int = -1,
        with_coord: bool = False,
        postprocessing: Sequence[Callable[..., Any]] | Callable[..., Any] | None = None,
    ) -> None:
        windows = roi_size, sw_batch_size, overlap, mode, sigma_scale, padding_mode, cval, sw_device, device
        super().__init__(*windows, progress, cache_roi_weight_map, cpu_thresh, buffer_steps, buffer_dim, with_coord)
        self.postprocessing: Any = postprocessing
        self._explanation = "It has not been called yet. Call it on a batch first."
        if postprocessing is not None:
            self.postprocessing = postprocessing if is_plain(postprocessing) else Compose(postprocessing)
            check_keys(self.postprocessing)

    def __call__(self, inputs: torch.Tensor, network: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """Run `network` on the windows of the batch `inputs`. Further arguments go to it, as in MONAI."""
        if self.postprocessing is None:
            return super().__call__(inputs, network, *args, **kwargs)
        if not (reason := self._obstacle(inputs, kwargs)):
            with without_default_device():
                preds = self._stream(inputs, network, args, dict(kwargs))
            if preds is not None:
                return _collate(preds)
            reason = "the network gives several outputs, or one of another size than its input"
        self._explanation = f"All scores were held, as {reason}."
        samples = zip(_samples(inputs), _samples(super().__call__(inputs, network, *args, **kwargs)), strict=True)
        return _collate([self._finish({IMAGE: image, PRED: pred}, 0) for image, pred in samples])

    def explain(self) -> str:
        """Tell which steps the last call streamed and how many scores it held, and why the other steps had to wait."""
        if self.postprocessing is None:
            return "All scores are held, as there is no postprocessing."
        return self._explanation

    def _obstacle(self, inputs: torch.Tensor, kwargs: dict[str, Any]) -> str | None:
        steps = self.postprocessing.transforms
        if not streamable(steps):
            first = f", but with {name_step(steps[0])}" if steps else ""
            return f"the postprocessing starts with no activation, Invertd or AsDiscreted on the channels{first}"
        if inputs.ndim not in (4, 5) or not inputs.is_floating_point() or not inputs.numel():
            return "the inputs are no batch of 2D or 3D floating-point images"
        return "the network is given a condition" if "condition" in kwargs else None

    def _stream(
        self, inputs: torch.Tensor, network: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> list[Any] | None:
        """Each sample's finished prediction, or None if the network's first output cannot be streamed."""
        device, buffer_steps = kwargs.pop("device", self.device), kwargs.pop("buffer_steps", self.buffer_steps)
        kwargs.pop("buffer_dim", None)
        if device is None and self.cpu_thresh is not None and inputs.shape[2:].numel() > self.cpu_thresh:
            device = "cpu"
        device, sw_device = (resolve_device(one or inputs.device) for one in (device, self.sw_device))
        windows = Windows(tuple(inputs.shape[2:]), self.roi_size, self.overlap)
        padded = windows.pad(inputs.as_subclass(torch.Tensor), self.padding_mode, self.cval)
        batches, classes = windows.batches(len(inputs), self.sw_batch_size), 0

        def predict(indices: list[list[slice]]) -> Iterator[torch.Tensor]:
            """The scores of each of these windows. If the first batch has no such scores, `classes` stays 0."""
            nonlocal classes
            (batch,) = upload([torch.cat([padded[tuple(index)] for index in indices])], sw_device)
            given = (batch, indices) if self.with_coord else (batch,)
            with users_default_device():
                outputs = network(*given, *args, **kwargs)
            if bar is not None:
                bar.update()
            shape = outputs.shape if torch.is_tensor(outputs) and outputs.ndim == batch.ndim else (0, 0)
            if shape == (len(batch), classes or shape[1], *windows.shape):
                classes = shape[1]
                return iter(outputs.as_subclass(torch.Tensor).detach())
            if classes:
                raise ValueError("The network gave a later window scores of another kind or shape than the first.")
            return iter(())

        with tqdm(total=len(batches)) if self.progress else nullcontext() as bar:
            scores = itertools.chain(predict(batches[0]), itertools.chain.from_iterable(map(predict, batches[1:])))
            if not classes:
                return None
            preds, lines = [], []
            for image in _samples(inputs):
                with without_autocast():
                    streamed = trace_steps(self.postprocessing, image, classes, device)
                stitcher = Stitcher(windows, streamed.pred)
                free = torch.cuda.mem_get_info(sw_device)[0] if sw_device.type == "cuda" else 0
                has_room = math.prod(stitcher.held) * padded.itemsize <= free / 2
                place = sw_device if has_room or (buffer_steps or 0) > 0 else device
                voxels = stitcher.run(scores, self._weights(windows, padded.dtype, place), padded.dtype, place)
                lines.append(self._describe(streamed.count, streamed.reason, stitcher, windows, place))
                if streamed.count < len(self.postprocessing.transforms):
                    preds.append(self._finish(streamed.sample(voxels), streamed.count))
                else:
                    preds.append(streamed.wrap(voxels))
        self._explanation = "\n".join(dict.fromkeys(lines))
        return preds

    def _weights(self, windows: Windows, dtype: torch.dtype, device: torch.device) -> torch.Tensor | None:
        if (weights := self.roi_weight_map) is None:
            if self.mode == BlendMode.CONSTANT:
                return None
            weights = compute_importance_map(windows.shape, self.mode, self.sigma_scale)
        return upload([weights.to(dtype).reshape(windows.shape)], device)[0]

    def _finish(self, sample: dict[str, Any], start: int) -> Any:
        """The prediction after the steps from `start` on."""
        with without_autocast(), users_default_device():
            try:
                result = fusing(self.postprocessing)(sample, start)
            except RuntimeError as error:
                if isinstance(error.__cause__, KeyError):
                    add_context(error, f"It raised {error.__cause__!r}. {KEYS_ADVICE}")
                raise
        if not (isinstance(result, dict) and PRED in result):
            raise ValueError(f"The postprocessing must return a dictionary that still has the key {PRED!r}.")
        return result[PRED]

    def _describe(self, count: int, reason: str, stitcher: Stitcher, windows: Windows, device: torch.device) -> str:
        names, axis = list(map(name_step, self.postprocessing.transforms)), windows.axis
        text = (
            f"Streamed along axis {axis}, holding {stitcher.held[axis + 1]} of {windows.padded[axis]} slices on "
            f"{device}: {', '.join(names[:count]) or 'no step'}."
        )
        if count < len(names):
            text += f"\nOn the whole result: {', '.join(names[count:])}. {names[count]} cannot be streamed: {reason}."
        return text


def _samples(batch: Any) -> list[Any]:
    """A batch that `image[None]` made is not collated, so each of its samples has all its metadata."""
    if isinstance(batch, Mapping):
        return [dict(zip(batch, outputs, strict=True)) for outputs in _samples(list(batch.values()))]
    if not isinstance(batch, torch.Tensor):
        return list(map(list, zip(*map(_samples, batch), strict=True)))
    return list(decollate_batch(batch) if getattr(batch, "is_batch", False) else batch.detach())


class _Uneven(list):
    """Predictions that cannot be stacked. As a scalar, `decollate_batch` takes them apart by sample, not by channel."""

    ndim = 0

    def item(self) -> list[Any]:
        return list(self)


def _collate(preds: list[Any]) -> Any:
    """One batch of `preds`, which takes no copy of a single one."""
    forms = {(type(one), one.shape, one.dtype, one.device) if torch.is_tensor(one) else None for one in preds}
    if len(forms) == 1 and None not in forms:
        plain = [one.as_subclass(torch.Tensor) for one in preds]
        batch = torch.stack(plain) if len(plain) > 1 else plain[0][None]
        if not isinstance(preds[0], MetaTensor):
            return batch
        with suppress(TypeError, RuntimeError):  # their metadata cannot be collated
            return wrap_batch(batch, [Metadata.of(Each(map(vars, preds)), type(preds[0]))], [])
    return _Uneven(preds)


__dir__ = without_short_name(globals(), "SlidingWindowInferer")
