"""A program while it is being written."""

import random
from dataclasses import dataclass, field


class Dice(random.Random):
    def chance(self, probability):
        return self.random() < probability

    def one_of(self, *options):
        return self.choice(options)

    def weighted(self, weights):
        return self.choices(list(weights), list(weights.values()))[0]


@dataclass
class Draft:
    """The lines so far, and what the later ones must know of them."""

    dice: Dice
    resumable: bool
    count: int  # of records
    batch_size: int | None
    workers: int
    persistent: bool
    explicit_boundary: bool
    lines: list = field(default_factory=list)
    chains: list = field(default_factory=list)  # their names
    changes: list = field(default_factory=list)  # statements that change a step's settings
    edits: list = field(default_factory=list)  # statements that change a record
    upkeep: list = field(default_factory=list)  # statements that the dataset needs before each epoch
    seeds_itself: bool = False  # MONAI would repeat a stream, so the program seeds its chains
    has_dictionaries: bool = False  # or else its chains take bare images
    is_stream: bool = False
    is_ragged: bool = False  # items may differ in shape
    has_flat_items: bool = False  # dictionaries of images and numbers, or lists of them

    def add(self, *lines):
        self.lines += lines
