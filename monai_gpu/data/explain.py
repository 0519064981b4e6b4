"""A loader's plan in words: what the workers run, and what the device does."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import Any

from monai.utils import get_seed
from torch.utils.data import IterableDataset

from monai_gpu.batch.explain import explain_chain
from monai_gpu.batch.inputs import Samples
from monai_gpu.data.datasets.cache_reads import copy_windows
from monai_gpu.data.datasets.endings import Ending, Unfinished
from monai_gpu.data.datasets.members import cached_steps, head_of, is_resident, members, tail_number
from monai_gpu.data.datasets.split import SplitDataset
from monai_gpu.data.device.batch_maker import BatchMaker
from monai_gpu.data.device.parts import Rows, rows_by_tail
from monai_gpu.data.workers.reader import Item, Reader, Response
from monai_gpu.utils.default_device import without_default_device
from monai_gpu.utils.errors import name_step
from monai_gpu.utils.sizes import format_size


@without_default_device()
def explain_loader(
    split: SplitDataset,
    maker: BatchMaker,
    samples: Sequence[Any] | None,
    batch_size: int,
    workers: int,
    kind: str,
    budget: int,
) -> str:
    """Describe each distinct chain of the dataset, on ``samples`` or on the first items of a member that has it."""
    place = f"{workers} worker {kind}{'' if workers == 1 else 'es' if kind == 'process' else 's'}"
    parts = {(type(member), id(head_of(member))): member for member in members(split.dataset)}
    sections = []
    for member in parts.values():
        lines = [f"{type(member).__name__}, per sample, in {place if workers else 'the loader thread'}"]
        if is_resident(member) and maker.tails and not workers:
            lines[0] += " (every item is in memory, so workers are not needed)"
        ending = split.endings.get(id(member), Ending())
        lines += _head_lines(member, ending)
        if budget:
            lines.append(f"Up to {format_size(budget)} of these items stay on the device, and skip all this next time")
        if samples is not None:
            response = Response([Item(sample, i, tail_number(member)) for i, sample in enumerate(samples)], None, [], 0)
        else:
            response = _peek(split, member, batch_size)
        sections.append("\n".join([*lines, *_tail_lines(maker, response)]))
    return "\n\n".join(sections)


def _head_lines(member: Any, ending: Ending) -> list[str]:
    if not ending.chains:
        return [f"  (the dataset's own code{ending.unsure and f', which is not split, as {ending.unsure}'})"]
    cached, lines = cached_steps(member), []
    for head in ending.chains:
        steps = [one for one in head.transforms if getattr(one, "func", one) not in (copy_windows, Unfinished)]
        lines += [f"  {name_step(step)}{'  [cached]' if k < cached else ''}" for k, step in enumerate(steps)]
    lines = lines or ["  (no steps)"]
    if ending.reseeds and get_seed() is not None:
        lines.append(
            "Every item gets the same draws, as in MONAI: after set_determinism, `if self.transform:` seeds a Compose "
            "anew. Write `if self.transform is not None:`."
        )
    return lines


def _peek(split: SplitDataset, member: Any, batch_size: int) -> Response:
    if isinstance(member, IterableDataset):
        if not isinstance(getattr(member, "data", None), list | tuple):  # a stream may never give its items again
            return Response([], None, [], 0)
    else:
        batch_size = min(batch_size, len(member))
    reader = Reader(split.of_member(member), collate=None, drop_last=False)
    reader.begin(seed=0, worker=0)
    return reader.read(range(batch_size), cancelled=lambda: False) or Response([], None, [], 0)


def _tail_lines(maker: BatchMaker, response: Response) -> list[str]:
    lines = []
    if response.deferred:
        lines.append(
            f"The chain cannot be split at {name_step(response.deferred[0])}: the steps after it run per sample on the "
            "CPU, and the collated batch is copied. Pass them as device_transform= to run them on the device."
        )
    if maker.tails and (items := [item for item in response.items or () if item.sample is not None]):
        by_tail: dict[Any, Rows] = rows_by_tail(items) or {items[0].tail: [(0, item.sample) for item in items]}
        for tail, rows in by_tail.items():
            bound, samples = maker.chain_for(tail, [sample for _, sample in rows])
            chain = bound.compose
            plan = explain_chain(chain, partial(Samples.of, samples, bool(chain.map_items)), maker.options)
            if tail is not None and (reason := maker.tails[tail].cut.reason):
                lines.append(f"The boundary is here, because {reason}.")
            lines += ["Then on whole batches, in the loader thread", *(f"  {line}" for line in plan.splitlines())]
    elif maker.tails:
        lines.append("To see the device's steps, pass `samples`: this dataset is empty, or can only be read once.")
    elif maker.device is not None:
        lines.append(f"Then the collated batch is copied to {maker.device}.")
    elif not response.deferred:
        lines.append("Nothing is copied: add CopyToDeviced to the chain, or pass device=.")
    return lines
