"""The CPU kernels give one result on any number of threads, whoever calls them."""

import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from monai_gpu.backends.numba_backend import counting, threads
from monai_gpu.core.ops import Code, Measure, Measured, Padding, Pointwise, Statistic
from monai_gpu.core.searches import Search, Selection
from monai_gpu.core.views import View
from tests.backends.engines import NUMBA
from tests.backends.harness import blur, run, skew, voxels

SHAPE = (70, 90, 100)
on_linux = pytest.mark.skipif(sys.platform != "linux", reason="torch's threads are joined on Linux only")


def results(count):
    before = torch.get_num_threads()
    torch.set_num_threads(count)
    try:
        x, measure = voxels((1, *SHAPE)), Measure()
        chains = [[View.flip(SHAPE, (1,))], [skew(SHAPE, SHAPE, True, Padding.BORDER)], [blur(SHAPE, 3)]]
        chains.append([measure, Pointwise(Code.SCALE, Measured(measure, Statistic.MEAN))])
        counts = counting.count(Search((x > 0).to(torch.uint8), x, 50.0), [Selection(0, 1, 1, True, True)])[:, :-1]
        return [*run(NUMBA, [(x, ops) for ops in chains]), torch.from_numpy(counts)]
    finally:
        torch.set_num_threads(before)


@pytest.fixture
def pool_runs(monkeypatch):
    runs, real = [], threads._run_on_pool
    monkeypatch.setattr(threads, "_run_on_pool", lambda work, count: runs.append(count) or real(work, count))
    return runs


@on_linux
def test_the_main_thread_joins_torchs_team(pool_runs):
    assert threading.current_thread() is threading.main_thread()
    assert all(map(torch.equal, results(3), results(1)))
    assert not pool_runs


def test_other_threads_use_the_pool(pool_runs):
    with ThreadPoolExecutor(1) as caller:
        found = caller.submit(results, 3).result()
    assert all(map(torch.equal, found, results(1)))
    assert set(pool_runs) == {3}


FORK = """
import os, signal, sys
import monai.transforms as mt, numpy as np, torch

def flips():
    from monai_gpu import BatchCompose
    x = np.arange(100**3, dtype=np.float32).reshape(1, 100, 100, 100)
    return np.array_equal(BatchCompose(mt.Flip(0), track_meta=False)([x])[0].numpy(), x[:, ::-1])

torch.set_num_threads(2)
torch.ones(1 << 20).exp()
assert sys.argv[1] == "after" or flips()
if os.fork() == 0:
    signal.alarm(120)
    os._exit(0 if flips() else 1)
assert os.wait()[1] == 0
"""


@on_linux
@pytest.mark.slow
@pytest.mark.parametrize("first_use", ["before", "after"])
def test_a_forked_child_does_not_wait_for_its_parents_threads(first_use):
    subprocess.run([sys.executable, "-c", FORK, first_use], check=True)
