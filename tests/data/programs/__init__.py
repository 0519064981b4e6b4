"""Random training programs, with `monai.data.DataLoader` as the oracle.

A seed gives the source of one small program: a chain, a dataset, a loader and a loop. It runs once with MONAI's loader
and once with ours, and every batch and every draw of the loop must agree. In the second mode, our loader's state is
taken at a random step, and a freshly built program must go on from there as the unbroken run did.

    python -m tests.data.programs START COUNT [--resume]    # the long mode; it prints each program that differs
    python -m tests.data.programs --file edited.py          # one that was printed, and then cut down by hand

These differences are allowed, and so no program is written that would show one:

- Dense random fields have MONAI's distribution, but not its values.
- The streams that MONAI repeats by accident, as listed in docs/seeding.md. Such a program seeds its chains itself.
- MONAI's constructor rewinds torch's generator, so the loader is built right after seeding.
- MONAI's own faults: changing a dataset's items or a header's `pixdim` in place, and reseeding a chain in `len(chain)`.
  Without `image_key`, its label crops take all of a uint8 tensor for background. A `RandAffine` that does not fire
  records the last sample's matrix.
  Nor do its persistent workers see a record replaced or a `SmartCacheDataset` move on.
- With workers, a step of the user's after an explicit boundary runs in the main process, as does a `collate_fn`. So
  there is no such step, and no `collate_fn` that keeps state or there shares a global generator with the workers.
- Such a step of an iterable dataset runs once its batch is read, and so takes global draws in another order.
- A chain's result that a hand-written dataset keeps is of a subclass of `dict` or `list`.
- After an explicit boundary, the patches of an `ImageDataset` each get the class, where MONAI's batch has a list.

A program that is to be resumed also keeps to what a state holds. Its dataset and `collate_fn` remember nothing, and its
sampler has a generator of its own. Its loop changes no setting that running workers would not see, and does nothing in
the middle of a stream, which is read again from its start.
"""
