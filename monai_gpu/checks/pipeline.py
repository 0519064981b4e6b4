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
from monai.transforms import Compose, Cropd, MapTransform, MultiSampleTrait, RandomizableTransform

from monai_gpu.batch.compose import BatchCompose
from monai_gpu.batch.limits import check_limits
from monai_gpu.batch.steps import is_mixing
from monai_gpu.checks.artefacts import known_cause, remove_artefacts
from monai_gpu.checks.chains import (
    Step,
    describe_item,
    first_random,
    flat_copy,
    leaves,
    place_boundaries,
    run_steps,
    with_steps,
)
from monai_gpu.checks.compare import Difference, compare
from monai_gpu.checks.errors import ChainError, one_line
from monai_gpu.checks.report import Report
from monai_gpu.checks.seeding import find_global_draws, global_seed
from monai_gpu.tracing.clone import clone_chain
from monai_gpu.tracing.registry import draws_dense_field
from monai_gpu.transforms.device import Boundary, CopyToDevice, CopyToDeviced
from monai_gpu.utils.arrays import is_numeric
from monai_gpu.utils.devices import DeviceLike, synchronize
from monai_gpu.utils.errors import name_step

Batch = list[tuple[str, Any]]  # samples as they reach the boundary, each after the name of its item
_ROUNDS = 3
_MOST_ENTRIES = 6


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
        steps = (_suggest_boundary(report, chain, start, batches[0][0][1], device), *steps)
    tail = _Tail(with_steps(chain, steps), start - (found is None), batches, seed)
    report.add("data", f"items: {min(len(data), count * batch_size)}, batches: {count} of {batch_size}, on {device}")

    unmixed = tail.changed(lambda step: Compose() if is_mixing(step) else step)
    exact = unmixed.changed(_leave_out)
    for step in leaves(tail.chain):
        name = name_step(step, with_keys=False)
        if is_mixing(step):
            reason = "it needs a batch, and stock MONAI runs a chain on one sample at a time"
            report.add("note", f"{name} is left out of the comparison and the timing: {reason}.")
        elif draws_dense_field(step):
            reason = "its random field has MONAI's distribution, but other values"
            report.add("note", f"{name} is left out of the comparison: {reason}.")
        elif type(step).__module__.startswith("monai_gpu.") and not isinstance(step, Boundary):
            report.add("note", f"{name} is not MONAI's, so the stock side runs it too, one sample at a time.")
    try:
        _report_parity(report, "values", exact)
        _report_rare_steps(report, exact)
        samples = [[sample for _, sample in batch] for batch in batches]
        for message in find_global_draws(unmixed.changed(_always_fire).seeded(), samples, seed):
            report.add("seeding", message)
        if report.passed:
            _report_speed(report, unmixed, device)
    except ChainError:
        raise
    except Exception as error:
        report.add("values", f"monai_gpu fails where stock MONAI does not: {one_line(error)}", False)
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


def _suggest_boundary(report: Report, chain: Compose, index: int, sample: Any, device: torch.device) -> Boundary:
    boundary: Boundary = CopyToDevice(device)
    code = "CopyToDevice()"
    if isinstance(sample, Mapping):
        named = {key for step in leaves(chain) if isinstance(step, MapTransform) for key in step.keys}
        arrays = [key for key, value in sample.items() if is_numeric(value)]
        keys = [key for key in arrays if key in named or sample[key].ndim > 2]  # not lists of crop centres
        if not keys:
            raise ChainError(f"no image is loaded before step {index}, the first random one; start with LoadImaged")
        boundary, code = CopyToDeviced(keys, device), f"CopyToDeviced({keys})"
    if index == len(chain.transforms):
        text = f"The chain has none, and no random step, so there is little to speed up. End it with {code}."
    else:
        step = chain.transforms[index]
        name = name_step(step, with_keys=False)
        text = f"The chain has none. Put {code} before step {index}, {name}, as this check does."
        if isinstance(step, (Cropd, MultiSampleTrait)):
            text += "\nIf the volumes are not cached, put it after that step, so that workers send only the crops."
    report.add("boundary", text)
    return boundary


@dataclass(frozen=True)
class _Tail:
    """The steps from the boundary on, and the batches to try them on. ``offset`` is the first one's number.

    With ``artefacts``, MONAI's known ones are taken out of its side, and those that it meets are added there.
    """

    chain: Compose
    offset: int
    batches: list[Batch]
    seed: int
    artefacts: set[str] | None = None

    def changed(self, change: Callable[[Step], Step]) -> _Tail:
        def visit(step: Step) -> Step:
            return with_steps(step, map(visit, step.transforms)) if isinstance(step, Compose) else change(step)

        return replace(self, chain=with_steps(self.chain, map(visit, self.chain.transforms)))

    def prefix(self, length: int) -> _Tail:
        return replace(self, chain=with_steps(self.chain, self.chain.transforms[:length]))

    def seeded(self) -> Compose:
        return clone_chain(self.chain).set_random_state(self.seed)

    def differences(self) -> list[Difference]:
        """The worst difference for each entry of a batch."""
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
        found.sort(key=lambda difference: (difference.problem is not None, difference.largest))
        return sorted({one.name: one for one in found}.values(), key=lambda one: one.name)

    def _run_stock(self, chain: Compose, batch: Batch) -> Any:
        outputs = [run_steps(chain, copy.deepcopy(sample), name, offset=self.offset) for name, sample in batch]
        with _as_chain_error(batch):
            return list_data_collate(outputs)


@contextmanager
def _as_chain_error(batch: Batch) -> Iterator[None]:
    """Around stock MONAI's work, so that its failures are not put down to this package."""
    try:
        yield
    except Exception as error:
        names = ", ".join(dict.fromkeys(name for name, _ in batch))
        cause = one_line(error)
        hint = "; crop or pad to one size, or use batch size 1" if "equal size" in cause else ""
        raise ChainError(f"{names}: stock MONAI cannot make a batch of these ({cause}){hint}") from error


def _leave_out(step: Step) -> Step:
    return _with_prob(step, 0.0) if draws_dense_field(step) else step  # it may still crop or convert


def _is_gated(step: Step) -> bool:
    return isinstance(step, RandomizableTransform) and 0 < getattr(step, "prob", 1) < 1


def _always_fire(step: Step) -> Step:
    return _with_prob(step, 1.0) if _is_gated(step) else step


def _with_prob(step: Any, prob: float) -> Step:
    twin: Any = clone_chain(step)
    twin.prob = prob
    return twin


def _report_parity(report: Report, topic: str, tail: _Tail) -> None:
    differences = tail.differences()
    if any(difference.problem for difference in differences):
        corrected = replace(tail, artefacts=set())
        remaining = corrected.differences()
        for artefact in sorted(corrected.artefacts or ()):
            tail, differences = corrected, remaining
            report.add("artefact", f"{artefact}\nThis known artefact is taken out of MONAI's side below.")
    if not differences:
        raise ChainError("the chain gives no tensor or array, so there is nothing to compare")
    # A chain that keeps its metadata under keys of its own has dozens of tiny entries.
    shown = [one for one in differences if one.problem or one.largest or len(differences) <= _MOST_ENTRIES]
    for difference in shown:
        report.add(topic, str(difference), difference.problem is None)
    if len(shown) < len(differences):
        report.add(topic, f"identical entries: {len(differences) - len(shown)}", True)
    if any(difference.problem for difference in differences):
        report.add("cause", _first_to_differ(tail))


def _report_rare_steps(report: Report, tail: _Tail) -> None:
    """A few batches may never meet a step with ``prob=0.1``, so compare again with every step firing."""
    if report.passed and any(map(_is_gated, leaves(tail.chain))):
        try:
            _report_parity(report, "prob=1", tail.changed(_always_fire))
        except ChainError as error:
            report.add("prob=1", f"not compared, as stock MONAI fails when every step fires: {error}")


def _first_to_differ(tail: _Tail) -> str:
    for index, step in enumerate(tail.chain.transforms):
        try:
            if any(difference.problem for difference in tail.prefix(index + 1).differences()):
                name = name_step(step, with_keys=False)
                return (
                    f"The results part at step {tail.offset + index}, {name}. If it is your own, it may keep "
                    "state or draw from a generator\nthat `set_random_state` does not reach. If it is MONAI's, this is "
                    f"a fault in monai_gpu: please report it.{known_cause(step)}"
                )
        except ChainError:  # sizes may differ until a later crop
            continue
    return "The difference did not come back on a second run, so some step draws from an unseeded generator."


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
