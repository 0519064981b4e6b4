"""Whatever goes wrong reaches the loop, leaves nothing running, and costs no later batch."""

import gc
import itertools
import os
import pickle
import signal
import subprocess
import sys
import threading
import time
import traceback
from functools import partial
from pathlib import Path

import pytest
import torch
from monai.data import CacheDataset, Dataset
from monai.transforms import Compose, Lambdad, LoadImaged
from torch.utils.data import ConcatDataset, Subset

from monai_gpu import CopyToDeviced, DataLoader, ThreadDataLoader
from tests.data.support import KEYS, Hooked, ids, running, shift, write_scans, zeros

MODES = {
    "inline": {},
    "threads": {"num_workers": 2, "use_thread_workers": True},
    "processes": {"num_workers": 2},
    "persistent": {"num_workers": 2, "persistent_workers": True},
}
every_mode = pytest.mark.parametrize("mode", MODES.values(), ids=MODES)
linux = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")


@pytest.fixture(autouse=True)
def nothing_left_running():
    before = running()
    gc.disable()  # clean-up must not depend on the cycle collector
    yield
    gc.enable()
    assert running() <= before


def fail_at_7(error):
    def hook(i):
        if i == 7:
            raise error
        return i

    return hook


class NeedsTwo(Exception):
    """Pickles, but does not unpickle."""

    def __init__(self, what, code):
        super().__init__(f"{what} is bad")
        self.code = code


@every_mode
def test_error_arrives_after_the_good_batches_and_the_next_epoch_is_whole(mode, tmp_path):
    flag = tmp_path / "broken"
    flag.touch()
    fail = fail_at_7(ValueError("boom"))
    with ThreadDataLoader(Hooked(16, lambda i: flag.exists() and fail(i)), batch_size=2, **mode) as loader:
        before, epoch = running(), iter(loader)
        assert ids(itertools.islice(epoch, 3)) == list(range(6))
        with pytest.raises(ValueError, match=r"boom\nFailed to load item 7") as caught:
            next(epoch)
        assert "in hook" in "".join(traceback.format_exception(caught.value))
        assert running() == before
        assert ids(epoch) == list(range(8, 16))  # as in MONAI, the loop may skip that batch
        flag.unlink()
        assert ids(loader) == list(range(16))


@pytest.mark.parametrize("workers", [0, 1])
def test_corrupt_file_is_named_with_its_step_and_cause(workers, tmp_path):
    files = write_scans(tmp_path, 3, (16, 16, 16))
    os.truncate(files[2]["image"], 5000)
    scans = Dataset(files, Compose([LoadImaged(KEYS, reader="NibabelReader"), CopyToDeviced(KEYS, "cpu")]))
    dataset = ConcatDataset([Subset(scans, [0]), Subset(scans, [2, 1])])
    text = r"item 1 \(.*image2.nii.gz, .*label2.nii.gz\) at step LoadImaged\(image, label\): EOFError"
    with pytest.raises(RuntimeError, match=text) as caught:
        list(ThreadDataLoader(dataset, num_workers=workers))
    cause = caught.value
    while cause.__cause__ and not isinstance(cause, EOFError):
        cause = cause.__cause__
    assert isinstance(cause, EOFError)


def test_error_in_the_tail_names_the_item_its_file_and_the_step(scans):
    def reject(image):
        if "image2" in image.meta["filename_or_obj"]:
            raise ArithmeticError("rejected")
        return image

    steps = [LoadImaged(KEYS, ensure_channel_first=True), CopyToDeviced(KEYS, "cpu"), Lambdad("image", reject)]
    with pytest.raises((ArithmeticError, RuntimeError), match=r"item 2 \(.*image2") as caught:
        list(ThreadDataLoader(Dataset(scans, Compose(steps)), batch_size=2))
    assert "Lambdad" in str(caught.value)


def test_errors_that_do_not_pickle_keep_their_type():
    class Local(KeyError):
        pass

    for error in (NeedsTwo("scan", 3), Local("scan")):
        with pytest.raises(type(error), match="scan") as caught:
            list(ThreadDataLoader(Hooked(8, fail_at_7(error)), batch_size=8, num_workers=1))
        assert getattr(caught.value, "code", None) == getattr(error, "code", None)


@pytest.mark.parametrize("workers", [0, 1])
def test_stop_iteration_does_not_end_the_epoch_quietly(workers):
    with pytest.raises(RuntimeError, match=r"(?s)StopIteration.*item 7"):
        list(ThreadDataLoader(Hooked(16, fail_at_7(StopIteration())), num_workers=workers))

    def collate(samples):
        raise StopIteration

    with pytest.raises(RuntimeError, match="StopIteration"):
        list(ThreadDataLoader(Hooked(4), num_workers=workers, collate_fn=collate))


def test_stop_iteration_does_not_cut_a_batch_short():
    with pytest.raises(RuntimeError, match=r"(?s)StopIteration.*item 7"):
        list(DataLoader(Hooked(16, fail_at_7(StopIteration())), batch_size=8))


def test_collate_error_names_the_batch():
    data = zeros(8)
    data[7]["x"] = torch.zeros(1, 3, 3)
    with pytest.raises(RuntimeError, match="Failed to collate item 6, item 7"):
        list(ThreadDataLoader(Dataset(data), batch_size=2))


def test_errors_in_the_sampler_and_in_worker_init_fn_arrive():
    def sampler():
        yield from range(4)
        raise LookupError("no more")

    with pytest.raises(LookupError, match="no more"):
        list(ThreadDataLoader(Hooked(8), sampler=sampler()))
    for mode in ("threads", "processes"):
        with pytest.raises(ZeroDivisionError):
            list(ThreadDataLoader(Hooked(8), worker_init_fn=lambda worker: 1 / 0, **MODES[mode]))


def test_item_that_cannot_be_sent_is_an_error():
    dataset = Dataset([{"lock": threading.Lock()}])
    with pytest.raises(TypeError, match="must be picklable"):
        list(ThreadDataLoader(dataset, num_workers=1, collate_fn=list))


def test_none_is_a_batch_like_any_other():
    loader = ThreadDataLoader(Hooked(6), batch_size=2, collate_fn=lambda batch: None if batch[0]["i"] == 2 else batch)
    assert [batch is None for batch in loader] == [False, True, False]


@pytest.mark.parametrize(
    ("die", "text"),
    [
        (lambda: os._exit(0), "exited unexpectedly with code 0"),
        (lambda: os.kill(os.getpid(), signal.SIGKILL), "killed by SIGKILL.*out of memory"),
    ],
)
def test_dead_worker_is_reported(die, text):
    with pytest.raises(RuntimeError, match=f"DataLoader worker 1 .*{text}"):
        list(ThreadDataLoader(Hooked(16, lambda i: i == 7 and die()), batch_size=2, num_workers=2))


def test_timeout_names_the_items_and_ends_the_stuck_worker():
    loader = ThreadDataLoader(Hooked(4, lambda i: time.sleep(60)), batch_size=2, num_workers=1, timeout=0.1)
    with pytest.raises(RuntimeError, match=r"timed out .* items \[0, 1\]"):
        list(loader)


@linux
@every_mode
def test_break_leaks_nothing_and_leaves_no_stale_batch(mode):
    with ThreadDataLoader(Hooked(16), batch_size=2, **mode) as loader:
        list(loader)
        before = running(), len(list(Path("/proc/self/fd").iterdir()))
        for _ in range(3):
            for batch in loader:
                assert ids([batch]) == [0, 1]
                break
            for thread in running() - before[0] if "persistent_workers" in mode else ():
                thread.join(60)  # it finishes what the workers were given, as the next epoch's draws follow from that
            assert (running(), len(list(Path("/proc/self/fd").iterdir()))) == before
        assert ids(loader) == list(range(16))


@every_mode
def test_two_live_epochs_are_both_whole(mode):
    with ThreadDataLoader(Hooked(8), batch_size=2, **mode) as loader:
        first, second = zip(*zip(loader, loader, strict=True), strict=True)
    assert ids(first) == ids(second) == list(range(8))


def test_close_stops_a_running_epoch_and_dropping_the_loader_its_workers():
    before = running()
    loader = ThreadDataLoader(Hooked(64), **MODES["persistent"])
    epoch = iter(loader)
    next(epoch)
    loader.close()
    assert running() == before
    with pytest.raises(RuntimeError, match="closed"):
        next(epoch)
    assert len(list(loader)) == 64
    assert len(running() - before) == 2
    assert len(list(pickle.loads(pickle.dumps(loader)))) == 64
    del loader, epoch


def test_workers_are_released_with_the_last_batch():
    before = running()
    epoch = iter(ThreadDataLoader(Hooked(2), num_workers=1, repeats=2))
    assert ids(itertools.islice(epoch, 3)) == [0, 0, 1]
    assert running() == before
    assert ids(epoch) == [1]


def test_ctrl_c_interrupts_a_stuck_read():
    released = threading.Event()

    def stick(i):
        signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
        released.wait(60)

    before = running()
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            list(ThreadDataLoader(Hooked(4, lambda i: i == 1 and (time.sleep(0.05) or stick(i)))))
    finally:
        signal.signal(signal.SIGINT, previous)
    (thread,) = running() - before  # a thread cannot be killed, but it ends with its item
    released.set()
    thread.join()


def test_workers_leave_ctrl_c_to_the_parent():
    dataset = Hooked(4, lambda i: os.kill(os.getpid(), signal.SIGINT))
    assert ids(ThreadDataLoader(dataset, num_workers=1)) == [0, 1, 2, 3]


def test_fork_waits_for_a_thread_that_holds_a_lock():
    lock, holding = threading.Lock(), threading.Event()

    def hold(i):
        with lock:
            holding.set()
            time.sleep(0.1)

    def use(i):
        assert not lock.locked()

    with ThreadDataLoader(Hooked(3, hold)) as training:
        epoch = iter(training)
        next(epoch)
        holding.clear()
        holding.wait()
        assert len(list(torch.utils.data.DataLoader(Hooked(1, use), num_workers=1))) == 1
        assert ids(epoch) == [1, 2]


@pytest.mark.parametrize(("mode", "queued"), [("inline", 0), ("threads", 2 * 3), ("processes", 2 * 3)])
def test_read_ahead_fills_its_bound_and_stops_there(mode, queued, tmp_path):
    def count(i):
        (tmp_path / str(i)).touch()

    options = MODES[mode] | ({"prefetch_factor": 3} if queued else {})
    with ThreadDataLoader(Hooked(100, count), buffer_size=2, **options) as loader:
        epoch = iter(loader)
        next(epoch)
        while len(list(tmp_path.iterdir())) < 1 + 3 + queued:
            time.sleep(0.01)
        time.sleep(0.1)
        assert len(list(tmp_path.iterdir())) == 1 + 3 + queued


@every_mode
def test_each_item_comes_once_and_len_counts_repeats(mode):
    with ThreadDataLoader(Hooked(11), batch_size=4, shuffle=True, repeats=2, **mode) as loader:
        batches = list(loader)
    assert len(loader) == len(batches) == 6
    assert ids(batches[::2]) == ids(batches[1::2])
    assert sorted(ids(batches[::2])) == list(range(11))
    assert list(ThreadDataLoader(Dataset([]), **mode)) == []


def test_out_of_order_overtakes_a_slow_item(tmp_path):
    def wait_for_the_loop(i):
        while i == 0 and not (tmp_path / "go").exists():
            time.sleep(0.01)

    epoch = iter(ThreadDataLoader(Hooked(8, wait_for_the_loop), num_workers=2, in_order=False))
    first = ids([next(epoch)])
    (tmp_path / "go").touch()
    assert first == [1]
    assert sorted(first + ids(epoch)) == list(range(8))


def test_transforms_see_the_loops_grad_mode_and_autocast():
    seen = set()
    loader = ThreadDataLoader(
        Hooked(2, lambda i: seen.add((torch.is_grad_enabled(), torch.is_autocast_enabled("cpu"))))
    )
    with torch.no_grad(), torch.autocast("cpu"):
        list(loader)
    assert seen == {(False, True)}
    list(loader)
    assert seen == {(False, True), (True, False)}


@pytest.mark.parametrize(
    ("arguments", "error", "text"),
    [
        ({"buffer_size": 0}, ValueError, "buffer_size"),
        ({"repeats": 1.5}, ValueError, "repeats"),
        ({"num_workers": 1, "prefetch_factor": 0}, ValueError, "prefetch_factor"),
        ({"timeout": 1}, ValueError, "num_workers"),
        ({"device": "gpu"}, ValueError, "'gpu' is not a device"),
        ({"device_transform": "flip"}, TypeError, "device_transform must be"),
        ({"backend": "opencl"}, ValueError, "opencl"),
    ],
)
def test_bad_arguments_are_refused_at_once(arguments, error, text):
    with pytest.raises(error, match=text):
        ThreadDataLoader(Hooked(2), **arguments)


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine without CUDA")
def test_missing_gpu_is_reported_before_any_worker_starts():
    loader = ThreadDataLoader(Dataset(zeros(2), CopyToDeviced("x", "cuda")), num_workers=1)
    with pytest.raises(RuntimeError, match=r"(?s)no CUDA device.*CopyToDeviced"):
        iter(loader)


@pytest.mark.slow
@linux
@pytest.mark.parametrize("workers", [0, 2])
def test_memory_is_flat_over_10000_batches(workers, request):
    request.addfinalizer(partial(torch.set_num_threads, torch.get_num_threads()))
    torch.set_num_threads(1)  # on a busy machine, thread pools make tiny batches very slow

    def usage():
        resident = int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE")
        return resident, sys.getallocatedblocks(), len(list(Path("/proc/self/fd").iterdir()))

    steps = Compose([shift(), CopyToDeviced("x", "cpu"), shift()])
    dataset = CacheDataset([{"x": torch.zeros(1, 128, 128)}], steps, progress=False)
    loader = ThreadDataLoader(dataset, sampler=itertools.repeat(0, 10_500), num_workers=workers)
    early, late = (usage() for k, _ in enumerate(loader) if k in (400, 10_400))
    resident, objects, handles = (after - before for before, after in zip(early, late, strict=True))
    assert resident < 20e6  # the batches add up to 655 MB
    assert objects < 5000  # less than one for each batch
    assert handles <= 3


@pytest.mark.slow
def test_exit_with_live_epochs_is_quiet():
    script = """
import torch
from monai_gpu import ThreadDataLoader
from tests.data.support import Hooked
m = torch.ones(200, 200)
busy = Hooked(64, lambda i: [m @ m for _ in range(100)])
modes = [{"num_workers": 2, "persistent_workers": True}, {"num_workers": 2, "use_thread_workers": True}, {}]
epochs = [iter(ThreadDataLoader(busy, **mode)) for mode in modes]
print([int(next(epoch)["i"]) for epoch in epochs])
"""
    root = Path(__file__).parents[3]
    done = subprocess.run([sys.executable, "-c", script], cwd=root, capture_output=True, encoding="utf-8", check=False)
    assert (done.returncode, done.stdout, done.stderr) == (0, "[0, 0, 0]\n", "")


@pytest.mark.slow
@linux
def test_workers_do_not_outlive_a_killed_parent():
    script = """
import multiprocessing, os, time
from monai_gpu import ThreadDataLoader
from tests.data.support import Hooked
epoch = iter(ThreadDataLoader(Hooked(8, lambda i: i and time.sleep(600)), num_workers=2))
next(epoch)
print(len(multiprocessing.active_children()), flush=True)
os._exit(0)
"""
    root = Path(__file__).parents[3]
    # The workers inherit the pipe, so it only closes once they are gone.
    assert subprocess.check_output([sys.executable, "-c", script], cwd=root, encoding="utf-8", timeout=120) == "2\n"
