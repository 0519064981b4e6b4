"""Run the integrations in examples/ as a user would, and check what they print."""

import json
import re
import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = pytest.mark.slow
EXAMPLES = Path(__file__).parents[2] / "examples"


def run(folder, *arguments):
    command = [sys.executable, *map(str, arguments)]
    done = subprocess.run(command, cwd=folder, capture_output=True, encoding="utf-8", check=False)
    assert done.returncode == 0, done.stderr
    return done.stdout


def check_training(output, ranks):
    """Each epoch gives every item to exactly one rank, in a new order, and the network learns."""
    epochs = [[], [], []]
    for epoch, loss, items in re.findall(r"epoch (\d) loss (\S+) items (\[.*?\])", output):
        epochs[int(epoch)].append((json.loads(items), float(loss)))
    for reports in epochs:
        assert [len(items) for items, _ in reports] == [16 // ranks] * ranks
        assert sorted(i for items, _ in reports for i in items) == list(range(16))
    assert len({tuple(items) for reports in epochs for items, _ in reports}) == 3 * ranks
    assert max(loss for _, loss in epochs[-1]) < min(loss for _, loss in epochs[0])


def test_ddp(tmp_path):
    torchrun = ["-m", "torch.distributed.run", "--standalone", "--local-addr", "127.0.0.1", "--nproc-per-node", 2]
    check_training(run(tmp_path, *torchrun, EXAMPLES / "train_ddp.py"), ranks=2)


def test_lightning(tmp_path):
    check_training(run(tmp_path, EXAMPLES / "train_lightning.py", "--devices", 2), ranks=2)


def test_ignite(tmp_path):
    check_training(run(tmp_path, EXAMPLES / "train_ignite.py"), ranks=1)


def test_bundle(tmp_path):
    output = run(tmp_path, "-m", "monai.bundle", "run", "--config_file", EXAMPLES / "bundle/configs/train.yaml")
    losses = [float(loss) for loss in re.findall(r"Iter: \d/8 -- loss: (\S+)", output)]
    assert len(losses) == 3 * 8
    assert sum(losses[-8:]) < sum(losses[:8])
    assert "8 batches in" in output


def test_classifier(tmp_path):
    output = run(tmp_path, EXAMPLES / "train_classifier.py")
    assert "classes [0, 1, 2]" in output
    accuracies = re.findall(r"epoch \d+ loss \S+ accuracy (\S+)", output)
    assert float(accuracies[-1]) > 0.8  # guessing gets a third


def test_particles(tmp_path):
    output = run(tmp_path, EXAMPLES / "train_particles.py")
    errors, reuse = zip(*re.findall(r"epoch \d error (\S+) pixels, reuse (\S+)", output), strict=True)
    assert len(errors) == 4
    assert float(errors[-1]) < 1  # always guessing the centre misses by 8.6
    assert float(reuse[-1]) > 1
