"""What a row of the table is."""

from dataclasses import dataclass, field

import monai.transforms as mt
import torch

from tests.parity.harness import KEYS, SIZES, scan


class PerKey(tuple):
    """An argument with a value for the image and one for the label. The array form takes the image's."""

    __slots__ = ()


class ByRank(tuple):
    """An argument with a value for 2D and one for 3D."""

    __slots__ = ()


@dataclass
class Row:
    name: str  # of the array form
    arguments: dict = field(default_factory=dict)
    keys: tuple = KEYS
    ranks: tuple = (2, 3)
    forms: tuple = ("array", "dict")
    sizes: dict = field(default_factory=lambda: SIZES)
    dtype: torch.dtype = torch.float32
    unequal: bool = False  # whether the samples may differ in size
    batches: bool = True  # whether the results are of one size
    inverse: bool = True
    items: dict = field(default_factory=dict)  # what else the samples hold
    reads_back: bool = False  # whether it needs voxels on the host
    graded: bool = True  # whether the samples hold a plain number too

    def __str__(self):
        return f"{self.name}-{'-'.join(self.arguments)}"

    def kind(self, form):
        return getattr(mt, self.name + "d" * (form == "dict"))

    def transform(self, form, rank):
        arguments = {}
        for name, value in self.arguments.items():
            value = value[rank - 2] if isinstance(value, ByRank) else value
            arguments[name] = (tuple(value) if form == "dict" else value[0]) if isinstance(value, PerKey) else value
        if form == "dict":
            return self.kind(form)(self.keys, **arguments)
        sample = scan(self.sizes[rank])
        for name in ("label", "image"):
            if arguments.pop(f"{name}_key", None):
                arguments[name] = sample[name]
        return self.kind(form)(**arguments)

    def samples(self, form, rank):
        grows = self.unequal and form == "dict"
        sizes = [
            tuple(side + 3 * index * grows for side in self.sizes[rank]) for index in range(3 if self.batches else 1)
        ]
        scans = [scan(size, seed, dtype=self.dtype) | self.items for seed, size in enumerate(sizes)]
        for one in [] if self.graded else scans:
            del one["grade"]
        return scans if form == "dict" else [one["image"] for one in scans]


class InvertRow(Row):
    """Its samples have been through the chain that it inverts, and name no step of it, as if read from a cache."""

    def chain(self, form, rank):
        rows = Row("CenterSpatialCrop", {"roi_size": 10}), Row("Resize", {"spatial_size": (12,) * rank}), Row("Flip")
        return mt.Compose([row.transform(form, rank) for row in rows])

    def transform(self, form, rank):
        keys = [self.keys] if form == "dict" else []
        return self.kind(form)(*keys, self.chain(form, rank), **self.arguments)

    def samples(self, form, rank):
        return mt.reset_ops_id(self.chain(form, rank)(super().samples(form, rank)))


def intensity(name, dtype=torch.float32, **arguments):
    return Row(name, arguments, keys=("image",), dtype=dtype)
