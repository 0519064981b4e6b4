"""Backends under threads, autocast, huge tensors and the meta device, and beside each other."""

import math
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

from monai_gpu import backends
from monai_gpu.backends.torch_backend import geometry, summarise
from monai_gpu.core.backend import Job, Probe
from monai_gpu.core.ops import Cast, Code, Measure, Measured, Padding, Pointwise, Statistic, Warp
from monai_gpu.core.tensors import Tensors
from monai_gpu.core.views import View
from tests.backends import oracle
from tests.backends.engines import TORCH
from tests.backends.harness import (
    assert_close,
    blur,
    check,
    job_for,
    noise,
    padded,
    plan_for,
    probe_for,
    run,
    skew,
    voxels,
)


def every_sampler(shape):
    warps = [skew(shape, shape, linear, Padding.REFLECTION) for linear in (False, True)]
    return [View.flip(shape, (0, 2)), padded(shape, 1, 0), *warps, blur(shape, 2), blur(shape, 7)]


def test_threads_do_not_disturb_each_other(engine):
    def work(seed):
        shape = (9 + seed, 20)
        check(engine, [(voxels((2, *shape), seed=seed), [skew(shape, shape, True, Padding.BORDER, seed)])])

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(work, range(8)))


def test_a_rotation_large_enough_for_several_threads_equals_the_reference(engine):
    shape, (cos, sin) = (20, 80, 90), (math.cos(0.6), math.sin(0.6))
    matrix = np.array([[1, 0, 0, 0.3], [0, cos, -sin, 30], [0, sin, cos, -15], [0, 0, 0, 1]])
    x = voxels((1, *shape))
    samples = [(x, [Warp(shape, matrix, linear, Padding.MIRROR)]) for linear in (True, False)]
    (image, label), (true_image, true_label) = run(engine, samples), run(TORCH, samples)
    assert_close(image, true_image, tolerance=1e-4)
    assert (label != true_label).double().mean() < 1e-4  # points within float32's rounding of a tie


def test_autocast_and_the_default_dtype_change_nothing(engine):
    shape = (4, 5, 6)
    samples = [(voxels((2, *shape)), [op, noise((2, *op.shape))]) for op in every_sampler(shape)[3:]]
    expected = run(engine, samples)
    torch.set_default_dtype(torch.float64)
    try:
        with torch.autocast(engine.device.type, torch.bfloat16), torch.inference_mode():
            found = run(engine, samples)
    finally:
        torch.set_default_dtype(torch.float32)
    assert all(map(torch.equal, found, expected))


def test_a_sample_does_not_depend_on_its_batch(engine):
    samples = [(voxels((2, *shape)), [blur(shape, width)]) for shape in [(4, 5, 6), (9, 3)] for width in (2, 7)]
    for together, sample in zip(run(engine, samples), samples, strict=True):
        assert torch.equal(together, run(engine, [sample])[0])


def test_torch_runs_on_the_meta_device():
    """So it neither waits for a device nor leaves a tensor behind on the CPU."""
    backend, shape = backends.load("torch"), (4, 5, 6)
    source = torch.empty(2, *shape, dtype=torch.int16, device="meta")
    for op in every_sampler(shape):
        measure = Measure(channel_wise=True, nonzero=True)
        stream = noise((2, *op.shape)).stream
        codes = [code for code in Code if code not in (Code.GAIN, Code.CURVE)]  # tests/parity has those on meta
        program = [Pointwise(code, Measured(measure, Statistic.MEAN), [1.0, 2.0], stream=stream) for code in codes]
        reduction, stage = plan_for(source, [measure, op, *program])
        result = summarise(backend.moments([Probe(Tensors.of([source]), reduction)]), True)
        assert result.is_meta
        assert result.shape == (1, 2, len(Statistic))
        target = Tensors.of([torch.empty(2, *op.shape, device="meta")])
        backend.run([Job(Tensors.of([source]), stage, target, {measure: Tensors.of_batch(result)})])


@pytest.mark.parametrize("shape", [(7, 9), (1, 5, 6)], ids=str)
def test_the_linear_warp_for_mps_follows_grid_sample(monkeypatch, shape):
    monkeypatch.setattr(geometry, "_linear", geometry._linear_by_taps)
    check(TORCH, [(voxels((2, *shape)), [skew(shape, shape, True, padding)]) for padding in Padding])


def test_torch_warps_in_slabs(monkeypatch):
    monkeypatch.setattr(geometry, "_SLAB_VOXELS", 70)
    check(TORCH, [(voxels((2, 5, 5, 6)), [op]) for op in every_sampler((5, 5, 6))[2:4]])


@pytest.mark.slow
@pytest.mark.parametrize("axis", range(4))
def test_indexing_past_two_to_the_31(engine, axis):
    """Both tensors reach that far along `axis`. Only a few of their pages are ever touched."""

    def spread_out(shape):
        strides = list(torch.empty(shape).stride())
        strides[axis] = 2**31 // (shape[axis] - 1) + 4096
        return torch.empty_strided(shape, strides, dtype=torch.uint8, device=engine.device)

    backend, shape = backends.load(engine.name), (5, 6, 7)
    x = voxels((3, *shape), torch.uint8)
    source = spread_out(x.shape).copy_(x)
    for op in every_sampler(shape):
        ops = [op, Cast(torch.uint8)]
        target = spread_out((3, *op.shape))
        backend.run([job_for(source, ops, target)])
        assert torch.equal(target.cpu().contiguous(), run(engine, [(x, ops)])[0])
    moments = backend.moments([probe_for(source)])
    assert_close(summarise(moments, True)[0].cpu(), oracle.statistics(x, True, False), tolerance=1e-7)
