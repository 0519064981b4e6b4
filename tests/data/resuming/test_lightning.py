"""A Lightning run that is restarted from a checkpoint goes on as an unbroken one."""

import multiprocessing

import pytest
import torch
from monai.data import CacheDataset, IterableDataset
from torch.utils.data import DistributedSampler

from monai_gpu import ThreadDataLoader
from tests.data.resuming.support import Counting, dataset, seen
from tests.data.support import seeded, shift

lightning = pytest.importorskip("lightning")
pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore::UserWarning")]


@pytest.fixture(autouse=True)
def _environment(monkeypatch):
    for name in ("PL_GLOBAL_SEED", "PL_SEED_WORKERS"):  # `seed_everything` sets them
        monkeypatch.setenv(name, "0")


class Model(lightning.LightningModule):
    def __init__(self, estimates=False):
        super().__init__()
        self.weight, self.estimates = torch.nn.Parameter(torch.ones(())), estimates
        self.steps, self.processes = [], 0

    def training_step(self, batch, index):
        self.steps.append((self.current_epoch, *seen([batch])[0]))
        self.processes += len(multiprocessing.active_children())
        return (self.weight * torch.rand(())) ** 2

    def configure_optimizers(self):
        if self.estimates:  # as for a schedule of the learning rate; it makes the loader's iterator early
            assert self.trainer.estimated_stepping_batches
        return torch.optim.SGD(self.parameters(), 0.1)


def fit(loader, epochs, resume=None, estimates=False, workers=False, **options):
    lightning.seed_everything(0, workers=workers, verbose=False)
    quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
    saves = "callbacks" in options
    trainer = lightning.Trainer(accelerator="cpu", max_epochs=epochs, enable_checkpointing=saves, **quiet, **options)
    trainer.fit(model := Model(estimates), loader, ckpt_path=resume)
    return trainer, model


def saving(folder, **when):
    return [lightning.pytorch.callbacks.ModelCheckpoint(folder, "{step}", save_top_k=-1, **when)]


def shuffled(generator=True):
    data = dataset(8, [shift()], [shift(), Counting()] if generator else None)
    return ThreadDataLoader(data, batch_size=2, shuffle=True, generator=seeded() if generator else None)


def distributed():
    return ThreadDataLoader(dataset(16), batch_size=2, sampler=DistributedSampler(range(16), 2, 0), generator=seeded())


@pytest.mark.parametrize("make", [shuffled, distributed])
@pytest.mark.parametrize("estimates", [False, True])
@pytest.mark.parametrize("step", [6, 8], ids=["within an epoch", "at its last batch"])
def test_from_a_step(make, estimates, step, tmp_path):
    whole = fit(make(), 4, callbacks=saving(tmp_path, every_n_train_steps=step))[1].steps
    assert fit(make(), 4, tmp_path / f"step={step}.ckpt", estimates)[1].steps == whole[step:]


@pytest.mark.parametrize("make", [shuffled, distributed])
@pytest.mark.parametrize("limit", [4, 3], ids=["whole epochs", "limit_train_batches"])
def test_from_the_end_of_an_epoch(make, limit, tmp_path):
    whole = fit(make(), 4, callbacks=saving(tmp_path), limit_train_batches=limit)[1].steps
    fit(make(), 2, limit_train_batches=limit)[0].save_checkpoint(tmp_path / "after.ckpt")
    for name in (f"step={2 * limit}.ckpt", "after.ckpt"):
        assert fit(make(), 4, tmp_path / name, limit_train_batches=limit)[1].steps == whole[2 * limit :]


@pytest.mark.parametrize("generator", [False, True])
@pytest.mark.parametrize("has_state", [False, True], ids=["no state in the checkpoint", "state"])
def test_no_epoch_is_replayed(generator, has_state, tmp_path):
    trainer, first = fit(shuffled(generator), 2)
    trainer.save_checkpoint(path := tmp_path / "last.ckpt")
    if not has_state:
        checkpoint = torch.load(path, weights_only=True)
        del checkpoint["loops"]["fit_loop"]["state_dict"]["combined_loader"]
        torch.save(checkpoint, path)
    steps = first.steps + fit(shuffled(generator), 6, path)[1].steps
    assert len({tuple(values) for _, _, values in steps}) == 24
    assert len({str([items for one, items, _ in steps if one == epoch]) for epoch in range(6)}) == 6


def test_a_loader_for_each_epoch_replays_none(tmp_path, monkeypatch):
    monkeypatch.setattr(Model, "train_dataloader", lambda self: shuffled(generator=False), raising=False)
    first = fit(None, 2, callbacks=saving(tmp_path), reload_dataloaders_every_n_epochs=1)[1].steps
    steps = first + fit(None, 5, tmp_path / "step=8.ckpt", reload_dataloaders_every_n_epochs=1)[1].steps
    assert len({tuple(values) for _, _, values in steps}) == 20


@pytest.mark.parametrize("step", [5, 7])
def test_a_loader_without_a_length(step, tmp_path):
    def make():
        return ThreadDataLoader(dataset(8, kind=IterableDataset), batch_size=2, generator=seeded())

    whole = fit(make(), 3, callbacks=saving(tmp_path, every_n_train_steps=step))[1].steps
    assert fit(make(), 3, tmp_path / f"step={step}.ckpt")[1].steps == whole[step:]


def test_the_batch_size_may_change_after_a_limited_epoch_but_not_within_one(tmp_path):
    fit(shuffled(), 1, callbacks=saving(tmp_path), limit_train_batches=2)
    other = ThreadDataLoader(dataset(8), batch_size=4)
    steps = fit(other, 2, tmp_path / "step=2.ckpt", limit_train_batches=2)[1].steps
    assert [len(items) for _, items, _ in steps] == [4, 4]
    fit(shuffled(), 1, callbacks=saving(tmp_path, every_n_train_steps=1))
    with pytest.raises(ValueError, match="batch_size 2"):
        fit(other, 2, tmp_path / "step=1.ckpt")


def test_seeding_the_workers_starts_none_for_a_cached_dataset():
    data = dataset(8, kind=lambda *arguments: CacheDataset(*arguments, progress=False))
    model = fit(ThreadDataLoader(data, num_workers=2), 1, workers=True)[1]
    assert (len(model.steps), model.processes) == (8, 0)
