"""A loader's plan in words: what the workers run, and what the device does."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import Any

from torch.utils.data import IterableDataset, Subset

from monai_gpu.data.datasets.chains import DatasetChain
from monai_gpu.data.datasets.copies import Copies
from monai_gpu.data.datasets.members import head_of, reads_as_stock
from monai_gpu.data.datasets.plan import Plan
from monai_gpu.data.datasets.unfinished import Item
from monai_gpu.data.device.batch_maker import BatchMaker, rows_by_tail
from monai_gpu.data.device.tail import Tails
from monai_gpu.data.placement import plan_for
from monai_gpu.data.wiring import Wiring
from monai_gpu.data.workers.reader import Reader
from monai_gpu.data.workers.tasks import Response
from monai_gpu.engine.explain import explain_chain
from monai_gpu.engine.inputs import Samples
from monai_gpu.utils.devices import without_default_device
from monai_gpu.utils.errors import name_step
from monai_gpu.utils.generators import GLOBAL_SLOTS, Turn
from monai_gpu.utils.memory import format_size
from monai_gpu.utils.settings import Settings

_THREADS = {False: "the loop's thread", True: "the loader thread"}


@without_default_device()
def explain_loader(wiring: Wiring, samples: Sequence[Any] | None) -> str:
    """Describe each distinct chain of the dataset, on ``samples`` or on the first items of a member that has it."""
    workers, batch_size = wiring.count_workers(wiring.loader.num_workers), wiring.loader.batch_size or 1
    wiring.equip(plan := plan_for(wiring, workers), with_cache=False)
    maker, kind, sections = wiring.maker, wiring.kind_of_workers() if workers else "none", []
    is_ahead = bool(workers) or wiring.may_read_ahead()
    place = _THREADS[is_ahead]
    if kind != "none":
        place = f"{workers} worker {kind}{'' if workers == 1 else 'es' if kind == 'process' else 's'}"
    elif workers:
        place += " (every item is in memory, so workers are not needed)"
    for member in {(type(member), id(head_of(member))): member for member in plan.members}.values():
        chains = plan.chains_of(member) if reads_as_stock(member) else list(plan.by_compose.values())
        lines = [f"{type(member).__name__}, per sample, in {place}"]
        settings = Settings([*plan.datasets, *plan.stateful.keepers.values()])
        with settings.restored(), Turn({**GLOBAL_SLOTS, **plan.stateful.slots}):
            response, settled = _peek(plan, member, chains, batch_size, samples)
            lines += _head_lines(member, chains, settled)
            if budget := wiring.budget and format_size(wiring.budget):
                lines.append(f"Up to {budget} of these items stay on the device, and skip all this next time")
            lines += _tail_lines(maker, response, bool(settled), _THREADS[is_ahead and not maker.in_the_loop])
        sections.append("\n".join(lines))
    return "\n\n".join(sections)


def _head_lines(member: Any, chains: list[DatasetChain], settled: set[int]) -> list[str]:
    lines = [] if chains and reads_as_stock(member) else ["  (the dataset's own code)"]
    for chain in chains:
        steps = chain.steps if chain.number in settled else chain.steps[: chain.start]
        lines += [f"  {name_step(step)}{'  [cached]' if k < chain.cached else ''}" for k, step in enumerate(steps)]
    if settled:
        lines.append(
            "The chain runs whole, as your code uses its result or its steps, calls it inside `try` or `with`, or gets "
            "no dictionary from it."
        )
    return lines or ["  (no steps)"]


def _peek(
    plan: Plan, member: Any, chains: list[DatasetChain], batch_size: int, samples: Sequence[Any] | None
) -> tuple[Response, set[int]]:
    """The first items of `member`, and the chains that did not stop for them."""
    if samples is not None:
        tail = next((chain.number for chain in (plan.appended, *chains) if chain and chain.cut), None)
        return Response([Item(sample, index, tail) for index, sample in enumerate(samples)]), set()
    if isinstance(member, IterableDataset):
        if not isinstance(getattr(member, "data", None), list | tuple):  # a stream may never give its items again
            return Response([]), set()
        first: Any = member
    else:
        first = Subset(member, range(batch_size := min(batch_size, len(member))))
    (reader := Reader(plan.replaced(dataset=first), None)).begin(Copies(plan))
    try:
        return reader.read(range(batch_size), bool), reader.reading.settled
    except Exception:
        if reads_as_stock(member):
            raise
        return Response([]), set()  # its indices may be anything, or it may need a worker


def _tail_lines(maker: BatchMaker, response: Response, is_settled: bool, thread: str) -> list[str]:
    plan, lines = maker.plan, []
    if response.deferred:
        lines.append(
            f"The chain cannot be split at {name_step(response.deferred[0])}: the steps after it run per sample on the "
            "CPU, and the collated batch is copied. Pass them as device_transform= to run them on the device."
        )
    if by_tail := rows_by_tail([item for item in response.items or () if item.sample is not None]):
        assert maker.target is not None
        for number, rows in by_tail.items():
            bound, samples = Tails(plan, Copies(plan)).chain(number, [part.sample for part in rows], maker.target)
            chain, cut = bound.compose, plan.chains[number].cut
            steps = explain_chain(chain, partial(Samples.of, samples, bool(chain.map_items)), maker.options)
            lines += [f"The boundary is here, because {cut.reason}."] if cut and cut.is_automatic else []
            lines += [f"Then on whole batches, in {thread}", *(f"  {line}" for line in steps.splitlines())]
    elif plan.cut_chains and not (response.items or is_settled):
        lines.append("To see the device's steps, pass `samples`: this dataset is empty, or cannot be read here.")
    elif maker.target is not None and not response.deferred:
        lines.append(f"Then the collated batch is copied to {maker.target}.")
    elif not response.deferred:
        lines.append("Nothing is copied: add CopyToDeviced to the chain, or pass device=.")
    return lines
