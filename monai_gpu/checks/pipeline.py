"""Run a user's chain in stock MONAI and in ``BatchCompose`` with one seed, and compare results and speed."""

from __future__ import annotations

import copy
import statistics
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any

import torch
from monai.data import list_data_collate
from monai.transforms import Compose, MapTransform

from monai_gpu.batch.compose import BatchCompose
from monai_gpu.batch.limits import check_limits
from monai_gpu.checks.artefacts import remove_artefacts
from monai_gpu.checks.chains import (
    Step,
    describe_item,
    first_random,
    flat_copy,
    leaves,
    map_steps,
    place_boundaries,
    run_steps,
    with_steps,
)
from monai_gpu.checks.compare import Difference, compare
from monai_gpu.checks.errors import ChainError, one_line, stock_failure
from monai_gpu.checks.parity import Comparison, always_fire, report_crash, report_parity, without_mixing, worst
from monai_gpu.checks.report import Report
from monai_gpu.checks.seeding import find_global_draws, global_seed
from monai_gpu.tracing.clone import clone_chain
from monai_gpu.transforms.device import Boundary, CopyToDevice, CopyToDeviced
from monai_gpu.utils.arrays import is_numeric
from monai_gpu.utils.devices import DeviceLike, synchronize

Batch = list[tuple[str, Any]]  # samples as they reach the boundary, each after the name of its item
_ROUNDS = 3


def check_pipeline(
    transforms: Step | Sequence[Step], data: Sequence[Any], device: DeviceLike, batch_size: int, count: int, seed: int
) -> Report:
    report = Report()
    if isinstance(transforms, BatchCompose):
        transforms = transforms.transforms
    chain = flat_copy(transforms).set_random_state(seed)
    check_limits(chain)
    if getattr(transforms, "lazy", False) is not False:
        report.add("note", "The chain is lazy. Both sides run it eagerly here, since lazy results differ by design.")
    found = chain.get_index_of_first(lambda step: isinstance(step, Boundary))
    start = first_random(chain) if found is None else found
    device = place_boundaries(chain, device)
    with global_seed(seed):
        batches = _run_head(chain, start, data, batch_size, count)
    steps = chain.transforms[start:]
    if found is None:
        steps = (_boundary_for(chain, start, batches[0][0][1], device), *steps)
    tail = _Tail(with_steps(chain, steps), batches, seed, offset=start - (found is None))
    report.add("data", f"items: {min(len(data), count * batch_size)}, batches: {count} of {batch_size}, on {device}")

    report_parity(report, tail)
    unmixed = tail.changed(without_mixing)
    try:
        samples = [[sample for _, sample in batch] for batch in batches]
        for message in find_global_draws(unmixed.changed(always_fire).seeded(), samples, seed):
            report.add("seeding", message)
        if report.passed:
            _report_speed(report, unmixed, device)
    except ChainError:
        raise
    except Exception as error:
        report_crash(report, error)
    report.add("plan", _plan(tail))
    return report


def _run_head(chain: Compose, end: int, data: Sequence[Any], batch_size: int, count: int) -> list[Batch]:
    cacheable = min(first_random(chain), end)
    items = []
    for index in range(min(len(data), batch_size * count)):
        item = copy.deepcopy(data[index])  # MONAI's steps may write in place
        name = describe_item(item, index)
        items.append((name, run_steps(chain, item, name, end=cacheable)))
    batches: list[Batch] = [[] for _ in range(count)]
    for index in range(batch_size * count):
        name, samples = items[index % len(items)]
        for sample in samples:
            made = run_steps(chain, copy.deepcopy(sample), name, cacheable, end) if cacheable < end else [sample]
            batches[index // batch_size] += [(name, one) for one in made]
    return batches


def _boundary_for(chain: Compose, index: int, sample: Any, device: torch.device) -> Boundary:
    if not isinstance(sample, Mapping):
        return CopyToDevice(device)
    named = {key for step in leaves(chain) if isinstance(step, MapTransform) for key in step.keys}
    arrays = [key for key, value in sample.items() if is_numeric(value)]
    keys = [key for key in arrays if key in named or sample[key].ndim > 2]  # not lists of crop centres
    if not keys:
        raise ChainError(f"no image is loaded before step {index}, the first random one; start with LoadImaged")
    return CopyToDeviced(keys, device)


@dataclass(frozen=True)
class _Tail(Comparison):
    """The steps from the boundary on, and the batches to try them on."""

    chain: Compose
    batches: list[Batch]
    seed: int

    @property
    def steps(self) -> Sequence[Step]:
        return tuple(self.chain.transforms)

    def changed(self, change: Callable[[Step], Step]) -> _Tail:
        return replace(self, chain=map_steps(self.chain, change))

    def prefix(self, length: int) -> _Tail:
        return replace(self, chain=with_steps(self.chain, self.chain.transforms[:length]))

    def apart(self) -> _Tail:
        return replace(self, batches=[[sample] for batch in self.batches for sample in batch])

    def seeded(self) -> Compose:
        return clone_chain(self.chain).set_random_state(self.seed)

    def differences(self) -> list[Difference]:
        stock, ours = self.seeded(), BatchCompose(self.seeded()).set_random_state(self.seed)
        if self.artefacts is not None:
            remove_artefacts(stock, self.artefacts.add)
        found: list[Difference] = []
        for index, batch in enumerate(self.batches):
            before = [sample for _, sample in batch]
            samples = copy.deepcopy(before)
            with global_seed((self.seed + index) % 2**32):
                want = self._run_stock(stock, batch)
            with global_seed((self.seed + index) % 2**32):
                found += compare(ours(samples), want)
            if any(change.problem or change.largest for change in compare(samples, before)):
                found.append(Difference("input", "was modified"))
        return worst(found)

    def _run_stock(self, chain: Compose, batch: Batch) -> Any:
        outputs = [run_steps(chain, copy.deepcopy(sample), name, offset=self.offset) for name, sample in batch]
        with _as_chain_error(batch):
            return list_data_collate(outputs)


@contextmanager
def _as_chain_error(batch: Batch) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        raise stock_failure((name for name, _ in batch), error) from error


def _plan(tail: _Tail) -> str:
    try:
        return BatchCompose(tail.seeded()).explain([sample for _, sample in tail.batches[0]])
    except Exception as error:  # the samples may be of a kind that cannot be read as a batch
        return f"cannot be shown: {one_line(error)}"


def _report_speed(report: Report, tail: _Tail, device: torch.device) -> None:
    stock, ours = tail.seeded(), BatchCompose(tail.seeded()).set_random_state(tail.seed)

    def milliseconds(run: Callable[[Batch, list[Any]], Any]) -> float:
        total = 0.0
        for batch in tail.batches:
            samples = copy.deepcopy([sample for _, sample in batch])  # stock MONAI may write in place
            synchronize(device)
            started = time.perf_counter()
            run(batch, samples)
            synchronize(device)
            total += time.perf_counter() - started
        return 1e3 * total / len(tail.batches)

    def run_stock(batch: Batch, samples: list[Any]) -> Any:
        with _as_chain_error(batch):
            return list_data_collate([stock(sample) for sample in samples])

    with global_seed(tail.seed):  # the first round compiles kernels and warms caches
        rounds = [
            (milliseconds(run_stock), milliseconds(lambda _, samples: ours(samples))) for _ in range(_ROUNDS + 1)
        ][1:]
    slow, fast = map(statistics.median, zip(*rounds, strict=True))
    report.speedup = statistics.median(before / after for before, after in rounds)
    threads = f", {torch.get_num_threads()} threads" if device.type == "cpu" else ""
    report.add(
        "speed",
        f"{report.speedup:.1f}x stock MONAI from the boundary on: {slow:.1f} -> {fast:.1f} ms a batch "
        f"(both on {device}{threads})",
    )
