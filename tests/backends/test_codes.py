"""What a backend has no code for is refused, and nothing is written."""

from types import SimpleNamespace

import pytest

from monai_gpu import backends
from monai_gpu.core.ops import Code, Padding, Pointwise
from tests.backends.harness import job_for, on_device, skew, voxels

SHAPE = (5, 8)


def assert_refused(engine, job, message):
    job.target.tensor(0).fill_(7)
    with pytest.raises(NotImplementedError, match=message):
        backends.load(engine.name).run([job])
    assert (job.target.tensor(0) == 7).all()


@pytest.fixture
def source(engine):
    return on_device(voxels((2, *SHAPE)), engine.device)


@pytest.mark.parametrize("code", [max(Code) + 1, 128 + Code.SCALE, -1])
def test_an_unknown_opcode(engine, source, code):
    job = job_for(source, [Pointwise(Code.ROUND), Pointwise(code)])
    assert_refused(engine, job, f"unknown opcode {code}")


@pytest.mark.parametrize("linear", [False, True])
def test_an_unknown_padding(engine, source, linear):
    job = job_for(source, [skew(SHAPE, SHAPE, linear, len(Padding))])
    assert_refused(engine, job, f"unknown padding {len(Padding)}")


def test_an_unknown_sampler(engine, source):
    job = job_for(source, [])
    job.stage.sampler = SimpleNamespace(shape=SHAPE)
    assert_refused(engine, job, "unknown sampler 'SimpleNamespace'")
