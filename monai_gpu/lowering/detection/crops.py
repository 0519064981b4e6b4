"""Crops around boxes. The centres are drawn without a mask of the whole image."""

from __future__ import annotations

import itertools
import math
from typing import Any

import numpy as np
import torch
from monai.apps.detection.transforms import dictionary as dt
from monai.apps.detection.transforms.box_ops import select_labels
from monai.data.box_utils import spatial_crop_boxes
from monai.utils import fall_back_tuple

from monai_gpu.core.rows import Each, Shape, each, take
from monai_gpu.core.views import View
from monai_gpu.lowering.croppad.crops import box_around, check_fits, crop
from monai_gpu.lowering.detection import host
from monai_gpu.tracing import locations
from monai_gpu.tracing.arguments import fit
from monai_gpu.tracing.call import Call, repeat_rows
from monai_gpu.tracing.history import push
from monai_gpu.tracing.registry import Decline, lowers
from monai_gpu.tracing.volumes import Volumes


def _union(boxes: np.ndarray, size: Shape) -> np.ndarray:
    mask = np.zeros(size, bool)
    for box in boxes.tolist():
        mask[tuple(map(slice, box[: len(size)], box[len(size) :]))] = True
    return mask


def _sides(boxes: np.ndarray, size: Shape) -> tuple[locations.Locations, locations.Locations]:
    """The voxels inside any of `boxes` and those outside. Planes differ only where a box starts or ends."""
    starts, stops, others = boxes[:, 0], boxes[:, len(size)], np.delete(boxes, [0, len(size)], 1)

    def plane(index: int) -> np.ndarray:
        return _union(others[(starts <= index) & (index < stops)], size[1:])

    counts, area = np.zeros(size[0], np.int64), math.prod(size[1:])
    for start, stop in itertools.pairwise(np.union1d(starts, stops).tolist()):
        counts[start:stop] = np.count_nonzero(plane(start))
    return locations.Locations(counts, area, plane), locations.Locations(area - counts, area, lambda i: ~plane(i))


def _indices(call: Call, key: Any) -> Any:
    column = None if key is None else call.get(key)
    return host.read(call, column) if type(column) is Volumes else column


def _bright(t: Any, call: Call, size: Any) -> Any:
    """Each row's image that the background must be bright in, with the threshold. None if there is none."""
    if not t.thresh_image_key:
        return None
    image = host.array_under(call, t.thresh_image_key)
    if image.size != size or not isinstance(t.image_threshold, int | float | np.integer | np.floating):
        raise Decline("its thresh_image has another size, or its image_threshold is no number")
    threshold = each(locations.exact_threshold, t.image_threshold, image.dtype, bool(image.arrays))
    voxels = call.voxels(image, "a crop reads it, which waits for the device")
    return each(lambda rows, value: (rows.cpu(), locations.rounded_down(value, rows.dtype)), voxels, threshold)


def _crop_boxes(boxes: Any, labels: list[Any], window: View) -> tuple[Any, Any]:
    cropped, kept = spatial_crop_boxes(boxes, window.starts.tolist(), (window.starts + window.shape).tolist())
    return cropped, select_labels(labels, kept)


@lowers(dt.RandCropBoxByPosNegLabeld)
def rand_crop_box_by_pos_neg_label(t: Any, call: Call) -> None:
    host.check_boxes(call, [t.box_keys])
    host.check_labels(call, t.label_keys)
    if len({key for _, key in call.keys or ()}) < len(t.image_keys):
        raise Decline("it lacks one of its images, or names one twice")
    images = call.images(any_dtypes=True)
    check_fits(images, size := images[0].size)
    roi, bright = each(fit, t.spatial_size_, size), _bright(t, call, size)

    def draw(boxes: Any, size: Shape, fg: Any, bg: Any, bright: Any) -> Any:
        t.spatial_size = fall_back_tuple(t.spatial_size_, size)
        if fg is None or bg is None:
            around = t.generate_fg_center_boxes_np(boxes, size)
            if bright:
                mask, sides = torch.from_numpy(_union(around, size)), locations.foreground_and_background(1, True)
                fg, bg = locations.locate(mask[None], bright[0], bright[1], sides, call.context.backend)
            else:
                fg, bg = _sides(around, size)
        t.randomize(boxes, size, fg, bg)
        return t.centers

    given = t.fg_indices_key, t.bg_indices_key
    centres = each(draw, host.read(call, call.get(t.box_keys)), size, *(_indices(call, key) for key in given), bright)
    for key in filter(None, given):
        call.group.data.pop(key, None)
    rows = np.arange(call.count).repeat(t.num_samples)
    window = box_around(np.array(list(itertools.chain(*centres)), np.int64), take(roi, rows), take(size, rows))
    repeat_rows(call, t.num_samples)
    call.count = len(rows)
    # The record's id is that of no step with an inverse, so that those of earlier steps refuse it as they do MONAI's.
    header = {"class": "SpatialCrop", "id": id(t), "tracing": True, "do_transforms": True}
    for key in t.image_keys:
        push(image := call.get(key), crop(image, window, header if call.context.records else None))
    host.select(call, t.box_keys, t.label_keys, _crop_boxes, Each(map(window.for_rows, range(len(rows)))))
