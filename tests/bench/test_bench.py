import dataclasses
import json
import sys
from pathlib import Path
from unittest import mock

import monai.transforms as mt
import numpy as np
import pytest
import torch
from monai.data import get_track_meta

from monai_gpu import BatchCompose, backends
from monai_gpu.bench import batches, comparing, host, loaders, memory, training, workloads
from monai_gpu.bench.comparing import OURS, Bench, Contender, Table
from monai_gpu.bench.peers import PEERS, Peer, problem_with
from monai_gpu.bench.workloads import Chance, Outline, plain
from monai_gpu.checks.compare import compare, with_ties_moved
from monai_gpu.checks.synthetic import KEYS, pair
from monai_gpu.cli import bench as command
from monai_gpu.cli.main import main
from monai_gpu.tracing.registry import draws_dense_field
from monai_gpu.utils.memory import allocate
from tests.data.simulated_cuda import CUDA, simulated_gpu
from tests.parity.harness import stock_batch

CPU = torch.device("cpu")
TINY = Bench(CPU, threads=(1,), workers=1, rounds=1, layers=2, small=True)
each_peer = pytest.mark.parametrize("peer", PEERS, ids=lambda peer: peer.name)
on_linux = pytest.mark.skipif(sys.platform != "linux", reason="only Linux tells")


def test_contenders_take_turns_and_the_warm_up_does_not_count():
    clock = iter([99, 99, 99, 5, 10, 10, 40, 9, 90])
    contenders = dict.fromkeys("ab", lambda: {"ms": next(clock), "mb": None})
    assert dataclasses.replace(TINY, rounds=None).compare(contenders, 3, warm_up=1, case="x") == [
        {"case": "x", "contender": "a", "ms": 9, "vs_ours": 1, "mb": None},
        {"case": "x", "contender": "b", "ms": 40, "vs_ours": 4, "mb": None},
    ]


def test_each_number_of_threads_gets_its_columns():
    contenders = {"a": lambda: {"ms": 6 / torch.get_num_threads()}, "b": lambda: {"ms": 6}}
    rows = dataclasses.replace(TINY, threads=(1, 3)).compare_at_threads(contenders, 1)
    assert rows[1] == {"contender": "b", "ms@1": 6, "vs_ours@1": 1, "ms@3": 6, "vs_ours@3": 3}


def test_threads_are_restored():
    before = torch.get_num_threads()
    with comparing.using_threads(before + 1):
        assert torch.get_num_threads() == before + 1
    assert torch.get_num_threads() == before


@on_linux
@pytest.mark.parametrize(
    "make",
    [
        lambda n: np.ones(n, np.uint8),
        lambda n: torch.ones(n, dtype=torch.uint8),
        lambda n: allocate((n,), torch.uint8, CPU).zero_(),
    ],
    ids=["numpy", "torch", "reused by us"],
)
def test_the_peak_sees_a_temporary_of_any_library(make):
    make(20_000_000)
    assert comparing.timed(CPU, lambda: float(make(20_000_000)[0])).peak_mb() == pytest.approx(20, abs=3)


def test_a_table_lines_up_and_shows_gaps():
    table = Table("title", [{"name": "a", "ms": 1234.5, "mb": None}, {"name": "bb", "ms": 0.01234}], ["note"])
    assert str(table).splitlines() == [
        "title",
        "",
        "| name |     ms |  mb |",
        "| ---  |    --- | --- |",
        "| a    |   1234 |   - |",
        "| bb   | 0.0123 |   - |",
        "",
        "note",
    ]


def test_missing_peers_are_named_in_one_line(monkeypatch):
    for module in ("kornia", "kornia.augmentation", "cv2"):
        monkeypatch.setitem(sys.modules, module, None)
    monkeypatch.setattr(command, "PEERS", [peer for peer in PEERS if peer.name in ("kornia", "OpenCV")])
    assert command.describe_machine(CPU)["left out"].startswith(
        "kornia (not installed), OpenCV (not installed); pip install"
    )


def test_bad_input_is_refused_before_anything_runs(tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(command, "PEERS", [])
    assert main(["bench", "host", "rotate"]) == main(["bench", "--json", str(tmp_path / "no" / "out.json")]) == 2
    out, errors = capsys.readouterr()
    assert not out
    assert "there is no section 'rotate'" in errors
    assert "out.json: cannot be written" in errors


def test_a_failing_section_does_not_stop_the_others(tmp_path, monkeypatch):
    monkeypatch.setattr(command, "PEERS", [])
    monkeypatch.setattr(command, "SECTIONS", {"bad": lambda _: 1 / 0, "good": lambda _: Table("title", [{"ms": 2.0}])})
    assert main(["bench", "--json", str(tmp_path / "out.json")]) == 1
    report = json.loads((tmp_path / "out.json").read_text())
    assert (report["failed"], report["sections"]["good"]["rows"]) == (["bad"], [{"ms": 2.0}])


@pytest.mark.parametrize(
    ("name", "section"), [("threads", "rotate3d"), ("transport", "epochs"), ("device_cache", "epochs")]
)
def test_a_name_that_stands_for_another_section_runs_that(name, section, monkeypatch, capsys):
    monkeypatch.setattr(command, "PEERS", [])
    monkeypatch.setitem(command.SECTIONS, section, lambda _: Table("title"))
    assert main(["bench", name]) == 0
    assert f"{section}: title" in capsys.readouterr().out


def test_the_manual_lists_every_section():
    page = (Path(__file__).parents[2] / "docs" / "commands.md").read_text("utf-8")
    assert [name for name in command.SECTIONS if f"`{name}`" not in page] == []


@pytest.mark.slow
def test_a_peer_that_does_less_work_is_left_out(monkeypatch):
    lazy = Peer("idle", "torch", lambda _: Contender(lambda samples: samples[0]), None)
    monkeypatch.setattr(batches, "PEERS", [lazy])
    contenders, notes = batches.enter(workloads.load("rotate3d", small=True), CPU)
    assert "idle" not in contenders
    assert any(note.startswith("idle failed: it gave {'image': (1, 32, 32, 32)") for note in notes)


@pytest.mark.slow
@pytest.mark.parametrize("name", workloads.NAMES)
def test_we_are_timed_on_monais_result(name):
    workload = workloads.load(name, small=True)
    samples = workload.samples(CPU)
    ours, stock = (
        [step for step in make(workload.outline.size) if not draws_dense_field(step)]
        for make in (workload.own or workload.steps, workload.steps)
    )
    got = plain(BatchCompose(ours, strict=True).set_random_state(0)(samples))

    def run_stock():
        return plain(stock_batch(mt.Compose(stock).set_random_state(0), samples))

    want = run_stock()
    assert got["image"].shape[2:] == workload.outline.size
    differences = compare(
        {key: item.to(want[key].dtype) for key, item in got.items()}, want, with_ties_moved(run_stock)
    )
    assert [str(one) for one in differences if one.problem] == []


def run(contender, samples):
    return plain(dataclasses.replace(contender, samples=samples).result())


def need(peer):
    if problem := problem_with(peer.library):
        pytest.skip(f"{peer.name} is {problem}")


@pytest.mark.slow
@each_peer
@pytest.mark.parametrize("size", [(40, 48), (24, 28, 32)])
@pytest.mark.parametrize("step", ["rotate", "zoom", "flips"])
def test_a_peer_moves_image_and_label_together_and_each_sample_its_own_way(peer, size, step):
    need(peer)
    amounts = {"rotate": Chance(1, 0.2, 1.0), "zoom": Chance(1, 1.3, 1.8), "flips": (0, 1)}
    outline = Outline(tuple(side - 4 for side in size), **{step: amounts[step]})
    if not peer.has(outline):
        pytest.skip(f"{peer.name} has no {len(size)}D transforms")
    label = torch.zeros(1, *size, dtype=torch.uint8)
    label[:, 6:16, 8:20] = 4
    batch = run(peer.build(outline), [{"image": label.float(), "label": label.clone()} for _ in range(16)])
    assert batch["label"].dtype == torch.uint8
    assert batch["label"].unique().tolist() == [0, 4]
    assert (batch["image"] != batch["image"].round()).any() == (step != "flips")
    assert ((batch["image"] > 2) != (batch["label"] > 2)).sum() < 0.1 * batch["label"].count_nonzero()
    assert len(batch["label"].unique(dim=0)) > 1


@pytest.mark.slow
@each_peer
@pytest.mark.parametrize("step", ["blur", "scale", "shift", "noise", "gamma"])
def test_a_peer_applies_an_intensity_step_to_the_image_alone(peer, step):
    need(peer)
    outline = Outline((12, 12, 12), **{step: Chance(1, 0.6, 0.8)})
    if not peer.has(outline):
        pytest.skip(f"{peer.name} has no {step}")
    sample = plain(pair((12, 12, 12)))
    batch = run(peer.build(outline), [sample])
    assert torch.equal(batch["label"][0], sample["label"])
    assert not torch.allclose(batch["image"][0], sample["image"])


@pytest.mark.slow
def test_both_sides_of_huge_give_the_same_kind_of_batch():
    sizes = memory.Sizes((500, 600), (32, 32), 8)
    source = memory.make_source(3, sizes.source)
    sides = [memory.our_loader(source, sizes, 1, CPU, crop_in_workers) for crop_in_workers in (False, True)]
    if not problem_with("torchvision"):
        sides.append(memory.torchvision_loader(source, sizes, 1, CPU))
    for loader in sides:
        first, *_ = loader
        image, label = (first[key] for key in KEYS)
        assert (image.shape, label.shape) == ((8, 3, 32, 32), (8, 1, 32, 32))
        assert (image.dtype, label.dtype) == (torch.float16, torch.uint8)
        assert image.is_contiguous(memory_format=torch.channels_last)
        assert label[..., 14:18, 14:18].flatten(1).any(1).all()


@pytest.mark.slow
def test_launches_do_not_grow_with_the_batch():
    pytest.importorskip("triton")
    rows = host.launches(TINY).rows
    for chain, waits in (("ten steps", 0), ("btcv", 1)):
        own = [row for row in rows if row["chain"] == chain]
        assert 0 < own[-1]["triton_kernels"] <= own[1]["triton_kernels"]
        # Many affines are stacked on the host by one call of torch's for each key, and a few by NumPy.
        assert own[-1]["torch_ops"] <= own[-2]["torch_ops"] <= own[1]["torch_ops"] + len(KEYS)
        assert {row["waits"] for row in own} == {waits}


@pytest.fixture
def one_tiny_job(monkeypatch):
    """`training` with a network that notes each input's shape and the global settings, and may be told to raise."""
    job, seen = training._jobs(small=True)[0], mock.Mock(return_value=None)

    def network():
        model = torch.nn.Conv3d(1, 2, 1)
        model.register_forward_pre_hook(lambda _, x: seen(x[0].shape, get_track_meta(), torch.backends.cudnn.benchmark))
        return model

    monkeypatch.setattr(training, "_jobs", lambda small: [dataclasses.replace(job, network=network)])
    return seen


@pytest.mark.slow
def test_training_feeds_one_network_alike_from_every_loader(one_tiny_job, monkeypatch):
    monkeypatch.setattr(training, "usable_cores", lambda: 4)
    rows = training.training(dataclasses.replace(TINY, small=False)).rows  # a CPU shrinks it regardless
    assert (rows[0]["loader"], rows[-1]["loader"], len(rows)) == ("no loading", "MONAI, 2 workers", 6)
    assert [row["vs_no_loading"] for row in rows] == [row["ms"] / rows[0]["ms"] for row in rows]
    steps = [((8, 1, 16, 16, 16), "GPU cache" not in row["loader"], True) for row in rows for _ in range(2)]
    assert [call.args for call in one_tiny_job.call_args_list] == steps
    assert (get_track_meta(), torch.backends.cudnn.benchmark) == (True, False)


@pytest.mark.slow
def test_training_raises_a_steps_error_and_restores_the_global_settings(one_tiny_job):
    one_tiny_job.side_effect = lambda shape, tracks, tunes: None if tracks else 1 / 0
    with pytest.raises(ZeroDivisionError):
        training.training(TINY)
    assert (get_track_meta(), torch.backends.cudnn.benchmark) == (True, False)


def test_training_times_the_steps_that_start_in_three_seconds_after_the_warm_up(monkeypatch):
    taken = []
    monkeypatch.setattr(training, "time", mock.Mock(perf_counter=lambda: sum(taken)))
    bench = dataclasses.replace(TINY, small=False)
    assert training._milliseconds(bench, taken.append, iter([9, 9, 1, 1, 2.5, 7]), warm_up=2) == 1500


@pytest.fixture
def fake_cuda(monkeypatch):
    monkeypatch.setattr(backends, "choose", lambda name, device: "torch")
    monkeypatch.setattr(torch.Tensor, "pin_memory", lambda tensor, *_: tensor)  # as MONAI's loader asks for
    counters = {"memory_allocated": lambda _: 100, "max_memory_allocated": lambda _: 2_000_100}
    with simulated_gpu() as gpu:
        fakes = {
            "synchronize": mock.Mock(side_effect=lambda _: gpu.synchronize()),
            "reset_peak_memory_stats": mock.Mock(),
        }
        with mock.patch.multiple(torch.cuda, **fakes, **counters):
            yield dataclasses.replace(TINY, device=CUDA)


def test_on_cuda_the_device_is_waited_for_and_the_allocator_is_asked(fake_cuda):
    work = mock.Mock(side_effect=torch.cuda.synchronize.assert_called_once)
    comparing.milliseconds(CUDA, work)
    assert (work.call_count, torch.cuda.synchronize.call_count) == (1, 2)
    assert comparing.timed(CUDA, work.reset_mock).peak_mb() == 2
    torch.cuda.reset_peak_memory_stats.assert_called_once_with(CUDA)


@pytest.mark.parametrize("way", host.COPIES)
def test_every_way_to_copy_delivers_the_samples(way, fake_cuda):
    samples = [torch.rand(1, 3, 4) for _ in range(3)]
    arrived = host.COPIES[way](samples, fake_cuda.device)
    assert all(
        one.is_cuda and torch.equal(one.cpu().view(1, 3, 4), sent) for one, sent in zip(arrived, samples, strict=True)
    )


@pytest.mark.slow
def test_the_cuda_sections_run_on_a_simulated_device(fake_cuda):
    assert len(host.copies(fake_cuda).rows) == 3 * len(host.COPIES)
    rows = {row["contender"]: row for row in batches.race("rotate3d", fake_cuda).rows}
    assert {OURS, "MONAI", "torch by hand", batches.FLOOR} <= set(rows)
    assert rows["MONAI"]["peak_mb"] == 2
    contenders, _ = batches.enter(workloads.load("rotate3d", small=True), CUDA)
    assert all(plain(contenders[name].result())["image"].is_cuda for name in (OURS, "MONAI", batches.FLOOR))
    assert ("TorchIO (on the CPU)" in rows) == (not problem_with("torchio"))
    assert len(loaders.epochs(dataclasses.replace(fake_cuda, workers=0)).rows) == 12


@pytest.mark.slow
@pytest.mark.timeout(900)
@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
def test_a_tiny_run_of_every_section(device, tmp_path, capsys):
    file = tmp_path / "figures.json"
    assert main(["bench", "--small", "--rounds", "1", "--threads", "1", "--device", device, "--json", str(file)]) == 0
    sections = json.loads(file.read_text())["sections"]
    assert list(sections) == list(command.SECTIONS)
    assert {name for name in sections if not sections[name]["rows"]} <= {
        "copies" if device == "cpu" else "",
        "launches",
    }
    for name in workloads.NAMES:
        rows = sections[name]["rows"]
        assert (rows[0]["contender"], rows[0]["vs_ours@1"], rows[1]["contender"]) == (OURS, 1, "MONAI")
        assert all(row["vs_ours@1"] == pytest.approx(row["ms@1"] / rows[0]["ms@1"]) for row in rows)
        assert [note for note in sections[name]["notes"] if "failed" in note and "MONAI lazy" not in note] == []
    assert len({(row["job"], row["loader"]) for row in sections["training"]["rows"] if row["ms"] > 0}) == 4 * 6
    for name in ("jobs", "scans", "artefacts", "nnunet", "epochs", "placement"):
        assert [row["contender"] for row in sections[name]["rows"][:2]] == [OURS, "MONAI"]
    ours, stock = sections["jobs"]["rows"][2:]
    assert stock["vs_ours"] == pytest.approx(stock["outside_s"] / ours["outside_s"])
    assert ours["network_s"] > 0
    assert "do not quote" in capsys.readouterr().out
