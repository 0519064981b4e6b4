"""Our inverses beside MONAI's on random chains: `python -m tests.post.fuzz START COUNT`."""

import logging
import math
import random
import sys
import traceback
import warnings
from contextlib import ExitStack, contextmanager, nullcontext
from functools import partial
from unittest import mock

import monai.transforms as mt
import numpy as np
import torch
from monai.data import MetaTensor, decollate_batch, list_data_collate

from monai_gpu import BatchCompose, Compose
from monai_gpu.core import executor
from monai_gpu.tracing.chains import dictionary_steps, missing_keys_allowed
from tests.parity.harness import (
    KEYS,
    assert_same,
    assert_untouched,
    assert_values,
    independent,
    plain,
    with_ties_moved,
    wrong_voxels,
)

PADDINGS = ("zeros", "border", "reflection")
TURNING = ("Rotate", "RandRotate", "Affine", "RandAffine")  # their labels may differ from MONAI's at ties


def _step(r, rank):
    """The name and the arguments of a transform. A pair is a value for the image and one for the label."""

    def size(low=4, high=16):
        return [r.randint(low, high) for _ in range(rank)]

    def angles():
        return [
            r.choice([0, 0, math.pi / r.choice([2, 2, 4, 6]), r.uniform(-1, 1)]) for _ in range(1 if rank == 2 else 3)
        ]

    warps = {"mode": (r.choice(["bilinear", "bilinear", "nearest"]), "nearest"), "padding_mode": r.choice(PADDINGS)}
    aligned, gate = {"align_corners": r.random() < 0.3}, {"prob": r.choice([0.6, 1.0])}
    linear = r.choice(["bilinear" if rank == 2 else "trilinear", "area", "nearest"])
    zooms = {"mode": (linear, r.choice(["nearest", "nearest-exact"]))}
    zooms["align_corners"] = (r.choice([None, True, False]) if "linear" in linear else None, None)
    plane, keep = r.sample(range(rank), 2), {"keep_size": r.random() < 0.6}
    pixdim = [r.choice([0.7, 1, 1.5, 2, 3]) for _ in range(rank)]
    scales = [r.choice([1, 1, 0.5, 1.5, 1.1]) for _ in range(rank)]
    shifts, grid = [r.choice([0, 0, 0.5, 2, 1.3]) for _ in range(rank)], r.choice([None, size()])
    affine = {
        "shear_params": r.choice([None, None, [0.5]]),
        "scale_params": scales,
        "translate_params": shifts,
        "spatial_size": grid,
        **warps,
        **aligned,
    }
    rand_affine = {"scale_range": [r.choice([0, 0.2])], "spatial_size": grid, **warps, **gate}
    divisible = {"k_divisible": r.choice([1, 4])}
    steps = [
        ("CenterSpatialCrop", {"roi_size": size()}),
        ("CenterScaleCrop", {"roi_scale": 0.8}),
        ("SpatialCrop", {"roi_start": size(0, 2), "roi_end": size(6)}),
        ("RandSpatialCrop", {"roi_size": size()}),
        ("CropForeground", {"margin": r.choice([0, 3]), "allow_smaller": r.random() < 0.5, **divisible}),
        ("SpatialPad", {"spatial_size": size(8, 20), "method": r.choice(["end", "symmetric"])}),
        ("BorderPad", {"spatial_border": size(0, 3), "mode": r.choice(["constant", "edge"])}),
        ("DivisiblePad", {"k": 4}),
        ("ResizeWithPadOrCrop", {"spatial_size": size()}),
        ("Flip", {"spatial_axis": r.choice([None, 0, -1, plane])}),
        ("RandFlip", {"spatial_axis": r.choice([None, 0, 1]), **gate}),
        ("RandAxisFlip", gate),
        ("Rotate90", {"k": r.randint(0, 4), "spatial_axes": plane}),
        ("RandRotate90", {"spatial_axes": plane, **gate}),
        ("Orientation", {"axcodes": r.choice(["RAS", "LPS", "ALI"])[:rank], "labels": ["LR", "PA", "IS"]}),
        *[("Spacing", {"pixdim": pixdim, "diagonal": r.random() < 0.2, **warps, **aligned})] * 4,
        ("Resize", {"spatial_size": size(), **zooms}),
        ("Zoom", {"zoom": r.uniform(0.7, 1.5), **zooms, **keep}),
        ("RandZoom", {"min_zoom": 0.7, "max_zoom": 1.4, **zooms, **keep, **gate}),
        ("Rotate", {"angle": angles(), **warps, **aligned, **keep}),
        ("RandRotate", {"range_x": 0.5, "range_z": r.choice([0, 0.5]), **warps, **aligned, **keep, **gate}),
        ("Affine", {"rotate_params": angles(), **affine}),
        ("RandAffine", {"rotate_range": angles(), **rand_affine}),
        ("NormalizeIntensity", {"nonzero": r.random() < 0.5}),
        ("Transpose", {"indices": [0, *r.sample(range(1, rank + 1), rank)]}),
        ("Lambda", {"func": abs, **r.choice([{}, {"inv_func": torch.neg}])}),
        ("EnsureType", {}),
        ("ResampleToMatch", {"key_dst": "grid", **warps}),
    ]
    return r.choice(steps)


def _transform(name, arguments, bare):
    if not bare:
        extra = {"source_key": "label"} if name == "CropForeground" else {}
        return getattr(mt, name + "d")("image" if name.startswith("Norm") else KEYS, **arguments, **extra)
    if name == "ResampleToMatch":
        return mt.Identity()
    extra = {"image_only": True} if name == "Affine" else {}
    return getattr(mt, name)(**{key: one[0] if type(one) is tuple else one for key, one in arguments.items()}, **extra)


def _chain(r, rank, bare, names, depth=0):
    steps = []
    for _ in range(r.randint(1, 3 if depth else 4)):
        if depth < 2 and r.random() < 0.12:
            kind = r.choice([mt.Compose, mt.OneOf, mt.SomeOf, mt.RandomOrder])
            names.append(f"{kind.__name__}[")
            steps.append(kind(_chain(r, rank, bare, names, depth + 1)))
            names.append("]")
        else:
            name, arguments = _step(r, rank)
            names.append((name, arguments))
            steps.append(_transform(name, arguments, bare))
    return steps


def _sample(r, size, affine, generator):
    image = torch.rand(1, *size, generator=generator) * 100 - 20
    label = torch.randint(0, 4, (1, *size), generator=generator).to(r.choice([torch.uint8, torch.float32]))
    label[:, :2] = label[..., -1:] = 0
    meta = {"pixdim": np.ones(8, np.float32), "filename_or_obj": "scan.nii"}
    items = {"image": image, "label": label}
    grid = MetaTensor(
        torch.zeros(1, *[9] * len(size)), affine @ torch.diag(torch.tensor([1.5, 1.0, 1.0, 1.0])).double()
    )
    return {key: MetaTensor(one, affine.clone(), independent(meta)) for key, one in items.items()} | {"grid": grid}


def _affine(r, rank):
    affine = torch.diag(torch.tensor([*(r.choice([1, 1, -1, 0.8, -2.5, 2]) for _ in range(3)), 1], dtype=torch.float64))
    affine[:3, 3] = torch.tensor([r.choice([0, r.uniform(-90, 90)]) for _ in range(3)])
    if r.random() < 0.3:
        affine[:rank] = affine[r.sample(range(rank), rank)]
    if r.random() < 0.2:
        affine = torch.as_tensor(mt.utils.create_rotate(3, [0, 0, 0.2])) @ affine
    return affine


def _outcome(function):
    try:
        return function()
    except Exception as error:
        return error


def _root(error):
    return _root(error.__cause__) if error.__cause__ else error


class Case:
    """A random chain with samples that it has run on, and a way to undo it."""

    def __init__(self, seed):
        self.r = r = random.Random(seed)
        self.generator, self.names = torch.Generator().manual_seed(seed), []
        rank, self.bare = r.choice([2, 3]), r.random() < 0.15
        steps = _chain(r, rank, self.bare, self.names)
        lazy = r.random() < 0.08
        self.chain = mt.Compose(steps, lazy=lazy).set_random_state(seed)
        size, affine = [r.randint(8, 15) for _ in range(rank)], _affine(r, rank)
        samples = [_sample(r, size, affine, self.generator) for _ in range(r.choice([1, 3]))]
        self.samples = [sample["image"] for sample in samples] if self.bare else samples
        self.way = r.choice(["inverse", "batch inverse", "invert", "invert", "batch invert"])
        self.options = {"nearest_interp": r.random() < 0.4}
        self.backend, self.chunk = r.choice(["numba", "numba", "torch"]), r.choice([1, 1 << 24])
        self.before, self.after = (r.choice([None, None, "softmax", "sigmoid"]) for _ in range(2))
        self.reduces, self.by_us = r.random() < 0.6, r.random() < 0.3 and not lazy

    def __str__(self):
        shown = "way", "bare", "options", "backend", "chunk", "before", "after", "reduces", "by_us"
        return "\n".join(
            [*map(str, self.names), f"lazy={self.chain.lazy}", *(f"{one}={getattr(self, one)}" for one in shown)]
        )

    def _forward(self):
        if self.by_us:
            return [decollate_batch(BatchCompose(self.chain)([sample]))[0] for sample in self.samples]
        return [independent(self.chain(sample)) for sample in self.samples]

    def _predict(self, sample):
        image = sample if self.bare else sample["image"]
        scores = MetaTensor(torch.randn(3, *image.shape[1:], generator=self.generator))
        return scores.copy_meta_from(image) if self.bare else sample | {"pred": scores}

    def _post(self, reduces):
        def make(name, **arguments):
            return getattr(mt, name)(**arguments) if self.bare else getattr(mt, name + "d")("pred", **arguments)

        before, after = ([make("Activations", **{name: True})] if name else [] for name in (self.before, self.after))
        invert = make("Invert", transform=self.chain, **self.options, **({} if self.bare else {"orig_keys": "image"}))
        return [*before, invert, *after, *[make("AsDiscrete", argmax=True)] * reduces]

    @contextmanager
    def _as_intended(self):
        """MONAI's `Invertd` misses the label inside a `OneOf`, and its 1.6 gives classes the image's intensities."""

        def only_pop(transform, scores):
            transform.pop_transform(scores)
            return scores

        with ExitStack() as stack:
            allowing = mock.patch("monai.transforms.post.dictionary.allow_missing_keys_mode")
            stack.enter_context(allowing).side_effect = lambda _: missing_keys_allowed(dictionary_steps(self.chain))
            if not self.bare or self.before or self.after or self.reduces:
                stack.enter_context(mock.patch.object(mt.NormalizeIntensity, "inverse", only_pop, create=True))
            yield

    def run(self):
        """Returns what happened, or raises."""
        samples = _outcome(self._forward)
        if isinstance(samples, Exception):
            return "no forward"
        inverts, batched = self.way.endswith("invert"), self.way.startswith("batch")
        samples = list(map(self._predict, samples)) if inverts else samples
        given = _outcome(lambda: list_data_collate(independent(samples)))
        batched = batched and not isinstance(given, Exception)

        def stock(reduces=self.reduces):
            function = mt.Compose(self._post(reduces)) if inverts else self.chain.inverse
            with self._as_intended() if inverts else nullcontext():
                results = [function(independent(sample)) for sample in samples]
            return list_data_collate(results) if batched else results

        def ours():
            if not inverts:
                return BatchCompose(self.chain, backend=self.backend).inverse(given if batched else samples)
            if batched:
                return BatchCompose(self._post(self.reduces), backend=self.backend)(given)
            return list(map(Compose(self._post(self.reduces)), samples))

        before, want = independent([given] if batched else samples), _outcome(stock)
        with mock.patch.object(executor, "CONTEST_VOXELS", self.chunk):
            got = _outcome(ours) if isinstance(want, Exception) else ours()
        assert_untouched([given] if batched else samples, before)
        if isinstance(want, Exception):
            assert isinstance(got, Exception), f"MONAI raises {_root(want)!r}"
            is_same = type(got) is type(want) and str(_root(got)).startswith(str(_root(want)))
            assert batched or is_same, f"{_root(got)!r}, not {_root(want)!r}"
            return "both raise"
        turns = any(name[0] in TURNING for name in self.names)
        values = self._classes(partial(stock, False)) if inverts and self.reduces else _values
        try:
            assert_same(got, want, values=values)
        except AssertionError:
            if not turns:
                raise
            assert_same(got, want, tied=with_ties_moved(stock), values=values)
            return "equal but for ties"
        return "equal"

    def _classes(self, stock_scores):
        """A comparison under which, of two interpolated scores that are equal but for rounding, either may win."""
        found = stock_scores()
        found = [found] if not isinstance(found, list) else found
        scores = [plain(one if self.bare else one["pred"]) for one in found]

        def compare(got, want, name, tied):
            if not (self.bare or "pred" in name):
                return _values(got, want, name, tied)
            own = scores[0] if got.is_batch else scores[int(name.split("[")[1][0])][None]
            picked = own.gather(1, plain(got).long().view(len(own), 1, *own.shape[2:]))
            close = (own.amax(1, keepdim=True) - picked < 1e-4).view(got.shape) & (plain(got) != plain(want))
            assert not (self.options["nearest_interp"] and close.any()) or close.sum() <= 2, name
            assert close.double().mean() < 0.1, f"{name}: {close.double().mean():.1%} of voxels have other near-ties"
            return _values(torch.where(close, plain(want), plain(got)), want, name, tied)

        return compare


def _values(got, want, name, tied):
    """As `assert_values`, but in images so small a tie or two, enlarged by a later step, are more than its share."""
    if tied:
        wrong, unexplained = wrong_voxels(got, want, 1e-3 * float(plain(want).abs().max()), tied)
        if wrong.double().mean() <= 0.01 and not unexplained.any():
            return
    assert_values(got, want, name, tied)


if __name__ == "__main__":
    logging.disable()
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    start, count = map(int, sys.argv[1:])
    outcomes = {}
    for seed in range(start, start + count):
        case = Case(seed)
        try:
            outcome = case.run()
        except Exception:
            outcome = "FAILED"
            print(f"seed {seed}\n{case}\n{traceback.format_exc(-2)}", flush=True)
        outcomes[outcome] = outcomes.get(outcome, 0) + 1
    print(outcomes)
    sys.exit("FAILED" in outcomes)
