"""Runs a program's source with MONAI's loader and with ours, or with ours whole and resumed."""

import io
import random
import tempfile
import traceback
import warnings
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import NamedTuple

import monai.data as md
import monai.transforms as mt
import numpy as np
import torch
from monai.utils import set_determinism

import monai_gpu
from monai_gpu.data.datasets.unfinished import Waiting
from tests.data.programs import users_code
from tests.data.programs.comparing import first_difference


class Verdict(NamedTuple):
    difference: str | None
    is_cut: bool = False  # whether our loader put a boundary into a chain
    is_valid: bool = True  # whether it works with MONAI's loader


def against_monai(source, scans):
    """`scans` is a folder for the files that programs read."""
    try:
        with _built(source, scans, stock=True) as stock:
            stock.train()
    except Exception:
        return Verdict(None, is_valid=False)
    try:
        with _built(source, scans) as ours:
            ours.train()
            is_cut = bool(ours.loader.boundaries())
    except Exception:
        return Verdict(traceback.format_exc())
    return Verdict(first_difference(ours.notes, stock.notes), is_cut)


def against_unbroken_run(source, scans):
    try:
        with _built(source, scans) as whole:
            is_cut = bool(whole.loader.boundaries())
            whole.train(checkpoint_by=random.Random(source).randint(1, 7))
        if (checkpoint := whole.checkpoint) is None:  # it had no batch
            return Verdict(None, is_cut)
        with _built(source, scans) as resumed:
            resumed.resume(checkpoint)
    except Exception:
        return Verdict(traceback.format_exc())
    difference = first_difference(resumed.notes, whole.notes[checkpoint.notes :])
    return Verdict(difference and f"Resumed after (epoch, step) {checkpoint.steps[-1]}, {difference}", is_cut)


class Checkpoint(NamedTuple):
    steps: list  # the epoch and number of each so far
    notes: int
    loader: bytes
    generators: tuple


class Run:
    """A program that has been built, with the training loop around its functions."""

    def __init__(self, source, names):
        self.notes, self.checkpoint, self._when = [], None, "the start"
        self._names = names | {"note": self._note}
        exec(compile(source, "<program>", "exec"), self._names)
        self.loader = self._names["loader"]

    def _note(self, value, what="a draw or item"):
        is_kept_result = isinstance(value, Waiting) and what != "the batch"
        self.notes.append((f"{what} of {self._when}", value.plain() if is_kept_result else value))

    def train(self, checkpoint_by=0, start=(0, 0)):
        """Keep a checkpoint of step number `checkpoint_by`, or of the last one before it."""
        steps = []
        for epoch in range(start[0], self._names["EPOCHS"]):
            first = start[1] if epoch == start[0] else 0
            if not first:
                self._when = f"epoch {epoch}"
                self._names["before_epoch"](epoch)
            for step, batch in enumerate(self.loader, first):
                self._when = f"epoch {epoch}, step {step}"
                self._note(batch, "the batch")
                steps.append((epoch, step))
                if self._names["after_step"](epoch, step, batch):
                    break
                if len(steps) <= checkpoint_by:
                    self._save(steps)
        self._when = "the end"
        self._note([draw() for draw in users_code.DRAWS.values()], "the draws")

    def _save(self, steps):
        torch.save(self.loader.state_dict(), file := io.BytesIO())
        generators = torch.get_rng_state(), np.random.get_state(), random.getstate()
        self.checkpoint = Checkpoint(list(steps), len(self.notes), file.getvalue(), generators)

    def resume(self, checkpoint):
        """As a careful script would: it makes its changes to the steps again, and restores the global generators."""
        for epoch, step in checkpoint.steps:
            if step == 0:
                self._names["before_epoch"](epoch)
            self._names["after_step"](epoch, step, None)
        self.notes.clear()
        setters = torch.set_rng_state, np.random.set_state, random.setstate
        for setter, state in zip(setters, checkpoint.generators, strict=True):
            setter(state)
        self.loader.load_state_dict(torch.load(io.BytesIO(checkpoint.loader), weights_only=True))
        self.train(start=(epoch, step + 1))

    def close(self):
        """Let go of the loader, which ends its persistent workers."""
        self.loader = None
        self._names.clear()


def _stock_loader(dataset, device=None, backend=None, **options):
    return md.DataLoader(dataset, **options)


@contextmanager
def _built(source, scans, stock=False):
    with ExitStack() as stack:
        stack.enter_context(warnings.catch_warnings())
        warnings.simplefilter("ignore")
        stack.callback(set_determinism, None)
        names = vars(users_code) | {
            "DataLoader": _stock_loader if stock else monai_gpu.DataLoader,
            "Compose": mt.Compose if stock else monai_gpu.Compose,
            "CopyToDevice": monai_gpu.CopyToDevice,
            "CopyToDeviced": monai_gpu.CopyToDeviced,
            "set_determinism": set_determinism,
            "at_exit": stack.callback,
            "KEYS": ("image", "label"),
            "SCANS": scans,
            "FOLDER": Path(stack.enter_context(tempfile.TemporaryDirectory())),
        }
        run = Run(source, names)
        try:
            yield run
        finally:
            stack.close()
            run.close()
