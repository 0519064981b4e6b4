"""Every backend's programs, casts and moments against plain torch arithmetic."""

import math

import pytest
import torch

from monai_gpu import backends
from monai_gpu.backends.torch_backend import summarise
from monai_gpu.core.ops import Cast, Code, Measure, Measured, Pointwise, RandomStream, Statistic
from monai_gpu.core.views import View
from tests.backends import oracle
from tests.backends.harness import (
    DTYPES,
    any_bits,
    assert_close,
    check,
    noise,
    on_device,
    probe_for,
    run,
    voxels,
)

floats = pytest.mark.parametrize(
    "dtype", [torch.float32, pytest.param(torch.float64, marks=pytest.mark.slow)], ids=["float32", "float64"]
)
SPECIAL = [0.0, -0.0, 1.0, -1.0, 0.5, 1.5, 2.5, -0.5, -2.5, 0.49999997, 2**22 + 0.5, 2**23 + 1, 2**51 + 0.5, 2**52 + 1]
SPECIAL += [1e30, -1e30, math.inf, -math.inf, math.nan]

# Random123's known answers for Philox2x32-10: counter words, key, output words.
PHILOX = [
    ((0x00000000, 0x00000000), 0x00000000, (0xFF1DAE59, 0x6CD10DF2)),
    ((0xFFFFFFFF, 0xFFFFFFFF), 0xFFFFFFFF, (0x2C3F628B, 0xAB4FD7AD)),
    ((0x243F6A88, 0x85A308D3), 0x13198A2E, (0xDD7CE038, 0xF62A4C12)),
]


def with_special_values(dtype):
    x = voxels((2, 7, 23), dtype)
    x[:, 0, : len(SPECIAL)] = torch.tensor(SPECIAL, dtype=dtype)
    return x


@floats
def test_formulas_give_torch_s_very_numbers(engine, dtype):
    ops = [
        Pointwise(Code.SCALE, 0.3, 7.1),
        Pointwise(Code.SCALE, b=0.0),
        Pointwise(Code.SCALE_NONZERO, [1.0, -2.0], [3.0, 49.0], 4.0, -5.0),
        Pointwise(Code.CLAMP, -1.0, [2.0, math.inf]),
        Pointwise(Code.CLAMP, 3.0, -3.0),
        Pointwise(Code.CLAMP, [math.nan, -1e300], [1.0, 1e300]),
        Pointwise(Code.CLAMP, 0.0, math.nan),
        Pointwise(Code.THRESHOLD, 0.5),
        Pointwise(Code.REPLACE, -math.inf, 0.0, 1.0, 7.5),
        Pointwise(Code.REPLACE, [0.5, -3.0], [0.5, math.inf], 0.0, -2.0),
        Pointwise(Code.ROUND),
    ]
    check(engine, [(with_special_values(dtype), [op]) for op in ops], tolerance=0)


@floats
def test_power(engine, dtype):
    x = with_special_values(dtype).abs()
    x[:, 1] *= 1e-6
    ops = [Pointwise(Code.POWER, exponent) for exponent in (0.0, 0.5, 1.0, [0.7, 1.2], -0.75)]
    for found, op in zip(run(engine, [(x, [op]) for op in ops]), ops, strict=True):
        rtol = 100 * torch.finfo(dtype).eps
        torch.testing.assert_close(found, oracle.apply([op], x), rtol=rtol, atol=0, equal_nan=True)


def test_a_program_with_measured_and_per_channel_operands(engine):
    def chain(channel_wise):
        first, second = Measure(channel_wise, nonzero=True), Measure(not channel_wise)
        return [
            first,
            Pointwise(Code.SCALE_NONZERO, Measured(first, Statistic.MEAN), Measured(first, Statistic.STD_OR_ONE)),
            second,
            Pointwise(Code.SCALE, Measured(second, Statistic.MIN), Measured(second, Statistic.RANGE, 1.5, 0.25)),
            Pointwise(Code.POWER, [0.8, 1.0, 2.5]),
            Pointwise(Code.SCALE, c=Measured(second, Statistic.MAX, -2.0), d=Measured(first, Statistic.SAMPLE_STD)),
        ]

    x = voxels((3, 4, 5, 6)).clamp(min=0) * torch.tensor([1.0, 3, 9]).view(3, 1, 1, 1)
    check(engine, [(x, chain(True)), (x, chain(False)), (x, [])])


def test_scaling_by_the_range_gives_exactly_zero_to_one(engine):
    measure = Measure(channel_wise=True)
    scale = Pointwise(Code.SCALE, Measured(measure, Statistic.MIN), Measured(measure, Statistic.RANGE))
    x = torch.stack([torch.zeros(12), torch.arange(41.0, 53)], 1)[:, None]  # 41 * (1 / 41) is not 1
    assert run(engine, [(x, [measure, scale])])[0].flatten(1).tolist() == [[0, 1]] * 12


def test_noise_starts_from_philox_s_known_answers(engine):
    samples = []
    for (low, high), key, answer in PHILOX:
        counter = int.from_bytes((high << 32 | low).to_bytes(8, "little"), "little", signed=True)
        assert oracle.philox(counter, key) == answer
        samples.append((torch.zeros(1, 1, 1), [Pointwise(Code.NOISE, stream=RandomStream(key, counter, (0, 0, 0)))]))
    expected = [oracle.box_muller(*answer) for _, _, answer in PHILOX]
    assert [found.item() for found in run(engine, samples)] == pytest.approx(expected, abs=3e-6)


@floats
def test_noise_follows_its_voxel_through_views(engine, dtype):
    samples = []
    for shape in [(31, 37), (5, 6, 7)]:
        x, op = torch.zeros(3, *shape, dtype=dtype), noise((3, *shape))
        samples += [(x, [op]), (x, [op, View.rot90(shape, 3, (0, 1))])]
    check(engine, samples, tolerance=2e-6)


def cast_inputs(source, target):
    if not source.is_floating_point:
        return torch.cat([voxels((1, 4, 50), source), any_bits((1, 4, 50), source)])
    ties = [1 + 2**-8, 1 + 3 * 2**-8, 1 + 2**-11, 1 + 3 * 2**-11, 1 + 2**-11 + 2**-40, 65519, 65520, 3e-6, 1e-39]
    values = [0.0, -0.0, 0.9, -0.9, 1.5, -1.5, 127.9, 200.5, 255.9, 256, 300.7, -129, 40000, -40000, *ties]
    if target.is_floating_point or target is torch.bool:  # to an integer, these are undefined
        values += [3.4e38, 1e300, math.inf, -math.inf, math.nan]
    else:
        values.remove(65520)
    return torch.tensor([[values]], dtype=torch.float64).to(source)


@pytest.mark.slow
@pytest.mark.parametrize("source", DTYPES, ids=str)
def test_every_cast_is_torch_s(engine, source):
    skip_if_torch_is_the_gpu_s(engine)
    check(engine, [(cast_inputs(source, target), [Cast(target)]) for target in DTYPES], tolerance=0)


def test_casts_round_and_wrap_as_torch_does(engine):
    skip_if_torch_is_the_gpu_s(engine)
    pairs = [(torch.float32, target) for target in (torch.bfloat16, torch.float16, torch.uint8, torch.bool)]
    pairs += [(torch.bfloat16, torch.float32)]
    check(engine, [(cast_inputs(source, target), [Cast(target)]) for source, target in pairs], tolerance=0)


def test_big_int64_values_wrap_into_a_narrower_integer(engine):
    x = torch.tensor([[[2**31 + 5, 2**53 + 1, -(2**62) - 3, 2**63 - 1]]])
    assert run(engine, [(x, [Cast(torch.int32)])])[0].flatten().tolist() == [-(2**31) + 5, 1, -3, -1]


def skip_if_torch_is_the_gpu_s(engine):
    if engine.name == "torch" and engine.device.type != "cpu":
        pytest.skip("torch's own casts saturate on a GPU")


def measure(engine, sources, windows=None, channel_wise=True, nonzero=False):
    pairs = zip(sources, windows or [None] * len(sources), strict=True)
    probes = [probe_for(on_device(x, engine.device), window, nonzero=nonzero) for x, window in pairs]
    return summarise(backends.load(engine.name).moments(probes), channel_wise).cpu()


@pytest.mark.parametrize("nonzero", [False, True])
@pytest.mark.parametrize("channel_wise", [False, True])
def test_statistics_of_mixed_shapes_dtypes_and_windows(engine, channel_wise, nonzero):
    sources = [
        voxels((2, 9, 70, 5)).clamp(min=0),
        voxels((2, 3, 2100), torch.int64),
        voxels((5, 4, 2)).permute(2, 1, 0),
    ]
    windows = [View.of((3, 7, 66), (2, 0, 1), (3, 1, 68), (-1, 1, -1)), View.whole((3, 2100)), View.whole((4, 5))]
    for found, x, window in zip(
        measure(engine, sources, windows, channel_wise, nonzero), sources, windows, strict=True
    ):
        assert_close(found, oracle.statistics(oracle.apply([window], x), channel_wise, nonzero), tolerance=1e-7)


@pytest.mark.slow
def test_statistics_of_every_dtype_and_of_many_parts(engine, gpu_tiles):
    sources = [voxels((2, 5, 7), dtype) for dtype in DTYPES] + [voxels((2, 11, 33, 40))]
    sources.append(voxels((2, 5, 7), torch.int32) * 2**20 + 1)
    for found, x in zip(measure(engine, sources), sources, strict=True):
        expected = oracle.statistics(x, True, False)
        assert_close(found, expected, str(x.dtype), tolerance=1e-7)
        assert torch.equal(found[:, :2], expected[:, :2])


def test_a_small_spread_survives_a_large_mean(engine):
    x = 30000 + voxels((1, 40, 40, 40)) / 100
    assert_close(measure(engine, [x])[0, 0, Statistic.STD], x.double().std(correction=0))


@pytest.mark.parametrize("nonzero", [False, True])
def test_statistics_of_flat_nan_and_infinite_channels(engine, nonzero):
    x = voxels((4, 6, 7))
    x[0], x[1, 3, 3], x[2, 0, 0], x[3, 5, 6] = 0.1, math.nan, math.inf, -math.inf
    found = measure(engine, [x], nonzero=nonzero)[0]
    assert found[1].isnan().all()
    assert_close(found, oracle.statistics(x, True, nonzero), tolerance=1e-7)


def test_no_voxels_give_a_mean_of_zero_and_a_divisor_of_one(engine):
    found = measure(engine, [torch.zeros(1, 4, 4)], nonzero=True)[0, 0]
    assert found[[Statistic.MEAN, Statistic.STD, Statistic.STD_OR_ONE]].tolist() == [0, 0, 1]
