"""What the programs' imagined author wrote: data, steps, datasets, samplers and collate functions."""

import copy
import random
from collections import namedtuple

import monai.data as md
import monai.transforms as mt
import nibabel
import numpy as np
import torch
import torch.utils.data as tu

DRAWS = {"torch": lambda: float(torch.rand(())), "numpy": np.random.rand, "random": random.random}
Example = namedtuple("Example", ["sample", "index"])


def seed_globals(seed):
    torch.manual_seed(seed)
    np.random.seed(seed)
    random.seed(seed)


# Data


def volume(number, size, rank, dtype, kind="numpy", classes=40):
    voxels = np.random.default_rng([number, classes]).uniform(0, classes, (1, *[size] * rank))
    voxels = voxels > classes / 2 if dtype == "bool" else voxels.astype(dtype)
    if kind == "meta":
        return md.MetaTensor(torch.from_numpy(voxels), affine=torch.diag(torch.tensor([1.0 + number, 2, 3, 1])))
    return voxels if kind == "numpy" else torch.from_numpy(voxels)


def images(count, size, rank, dtype, kind, classes=40, ragged=False):
    return [volume(number, size + ragged * (number % 3), rank, dtype, kind, classes) for number in range(count)]


def scans(folder, count, size, rank, dtype, classes=40):
    """NIfTI files, which the programs of a run share."""
    paths = [folder / f"{size}-{rank}-{dtype}-{classes}-{number}.nii" for number in range(count)]
    for number, path in enumerate(paths):
        if not path.exists():
            voxels = volume(number, size, rank, dtype, classes=classes)[0]
            nibabel.save(nibabel.Nifti1Image(voxels, np.diag([1.0 + number, 2, 3, 1])), path)
    return list(map(str, paths))


def records(images, labels):
    return [
        {"image": image, "label": label, "id": number, "age": 60.5 + number, "name": f"case {number}"}
        for number, (image, label) in enumerate(zip(images, labels, strict=True))
    ]


def archive(path, records):
    np.savez(path, **{key: np.stack([record[key] for record in records]) for key in ("image", "label")})
    return str(path)


# Steps


def on_image(sample, function):
    if isinstance(sample, list):
        return [on_image(patch, function) for patch in sample]
    return {**sample, "image": function(sample["image"])} if isinstance(sample, dict) else function(sample)


def marked(sample, number):
    """With a number between 0 and 1 written into a copy of the image, whatever its class and dtype."""

    def mark(image):
        image = copy.deepcopy(image)
        image[0, 1] = int(number * 100)
        return image

    return on_image(sample, mark)


def copied(sample):
    return copy.deepcopy(sample)


def write_in_place(sample):
    (sample["image"] if isinstance(sample, dict) else sample)[0, 2] = 1
    return sample


class OwnDraw(mt.RandomizableTransform):
    def __call__(self, sample):
        self.randomize(None)
        return marked(sample, self.R.rand() * self._do_transform)


class GlobalDraw:
    def __init__(self, generator):
        self.generator = generator

    def __call__(self, sample):
        return marked(sample, DRAWS[self.generator]())


class Counting:
    def __init__(self):
        self.calls = 0

    def __call__(self, sample):
        self.calls += 1
        return marked(sample, self.calls % 100 / 100)


class Marking(mt.Transform):
    """Not random, and so it is cached."""

    number = 0.25

    def __call__(self, sample):
        return marked(sample, self.number)


class WithMetadata:
    def __init__(self, chain):
        self.chain = chain

    def __call__(self, image, metadata):
        return self.chain(image), {"shape": metadata["spatial_shape"]}


# Hand-written datasets, each with one habit


class Returning(tu.Dataset):
    def __init__(self, data, transform):
        self.data, self.transform = data, transform

    def __len__(self):
        return len(self.data)

    def __getitem__(self, index):
        return self.transform(self.data[index])


class InTuple(Returning):
    def __getitem__(self, index):
        return self.transform(self.data[index]), index % 3, 0.5 * index


class InNamedTuple(Returning):
    def __getitem__(self, index):
        return Example(self.transform(self.data[index]), index)


class InDict(Returning):
    def __getitem__(self, index):
        return {"sample": self.transform(self.data[index]), "target": torch.full((1, 4, 4), float(index))}


class Touching(Returning):
    def __getitem__(self, index):
        return marked(self.transform(self.data[index]), 0.5)


class TouchingSome(Returning):
    def __getitem__(self, index):
        sample = self.transform(self.data[index])
        return marked(sample, 0.5) if index % 5 == 4 else sample


class Memoising(Returning):
    def __init__(self, data, transform):
        super().__init__(data, transform)
        self.memo = {}

    def __getitem__(self, index):
        if index not in self.memo:
            self.memo[index] = self.transform(self.data[index])
        return self.memo[index]


class TwoViews(Returning):
    def __getitem__(self, index):
        return self.transform(self.data[index]), self.transform(self.data[index])


class SecondTry(Returning):
    def __getitem__(self, index):
        sample = self.transform(self.data[index])
        return self.transform(self.data[index]) if index % 4 == 3 else sample


class Forgiving(Returning):
    """It takes the next item for one that is broken."""

    def __getitem__(self, index):
        try:
            return self.transform(self.data[index if index % 4 != 1 else len(self)])
        except IndexError:
            return self[index - 1]


class SeedingEach(Returning):
    def __getitem__(self, index):
        self.transform.set_random_state(seed=index)
        return self.transform(self.data[index])


class SeedingGlobals(Returning):
    def __getitem__(self, index):
        np.random.seed(index)
        return self.transform(self.data[index])


class Editing(Returning):
    def __getitem__(self, index):
        self.transform.transforms[-1].prob = index % 2
        return self.transform(self.data[index])


class Aliasing(Returning):
    """It holds a step under another name, and sets it through that."""

    def __init__(self, data, transform):
        super().__init__(data, transform)
        self.last = transform.transforms[-1]

    def __getitem__(self, index):
        self.last.prob = index % 2
        return self.transform(self.data[index])


class Reporting(Aliasing):
    """It tells whether the last step fired."""

    def __getitem__(self, index):
        return self.transform(self.data[index]), bool(getattr(self.last, "_do_transform", True))


class Picking(Returning):
    def __getitem__(self, index):
        return self.transform(self.data[random.randrange(len(self))])


class Stepping(Returning):
    def __getitem__(self, index):
        sample = self.data[index]
        for step in self.transform.transforms:
            sample = mt.apply_transform(step, sample)
        return sample


class Fetching(Returning):
    def __getitems__(self, indices):
        return [self[index] for index in sorted(indices)]


class Buffering(Returning):
    def __init__(self, data, transform):
        super().__init__(data, transform)
        self.buffer = copy.deepcopy(data[0])

    def __getitem__(self, index):
        if isinstance(self.buffer, dict):
            self.buffer["image"][:], self.buffer["id"] = self.data[index]["image"], index
        else:
            self.buffer[:] = self.data[index]
        return self.transform(self.buffer)


class TwoStages(Returning):
    def __init__(self, data, first, second):
        super().__init__(data, first)
        self.second = second

    def __getitem__(self, index):
        return self.second(self.transform(self.data[index]))


class WeakAndStrong(TwoStages):
    def __getitem__(self, index):
        return {"weak": self.transform(self.data[index]), "strong": self.second(self.data[index])}


class Wrapping(tu.Dataset):
    def __init__(self, data, transform):
        self.inner = md.Dataset(data, transform)

    def __len__(self):
        return len(self.inner)

    def __getitem__(self, index):
        return self.inner[index]


class IndexedCache(md.CacheDataset):
    def __getitem__(self, index):
        return super().__getitem__(index), index


class MarkingCache(md.CacheDataset):
    def _transform(self, index):
        return marked(super()._transform(index), 0.75)


class Oversampling(md.CacheDataset):
    def __getitem__(self, index):
        return super().__getitem__(index // 2)


class Streaming(tu.IterableDataset):
    def __init__(self, data, transform):
        self.data, self.transform = data, transform

    def share(self):
        worker = tu.get_worker_info()
        return self.data[:] if worker is None else self.data[worker.id :: worker.num_workers]

    def __iter__(self):
        return map(self.transform, self.share())


class Shuffling(Streaming):
    def __iter__(self):
        share = self.share()
        random.shuffle(share)
        for number, record in enumerate(share):
            yield self.transform(record), number


class Reversing(Streaming):
    """It makes three samples, and then hands them out from the last."""

    def __iter__(self):
        share = self.share()
        for start in range(0, len(share), 3):
            yield from reversed([self.transform(record) for record in share[start : start + 3]])


class Filtering(Streaming):
    def __iter__(self):
        for number, record in enumerate(self.share()):
            sample = self.transform(record)
            if number % 4 != 2:
                yield sample


def twice(record):
    return [record, record]


# Samplers


class DrawingSampler(tu.Sampler):
    """It draws each index when it is asked for it, from a global generator or else from its own."""

    def __init__(self, count, generator=None):
        self.count, self.name, self.own = count, generator, np.random.RandomState(count)

    def __len__(self):
        return self.count

    def __iter__(self):
        for _ in range(self.count):
            yield int(self.count * DRAWS.get(self.name, self.own.rand)())


class GrowingBatches:
    def __init__(self, count):
        self.count = count

    def __iter__(self):
        start, size = 0, 3
        while start < self.count:
            yield list(range(start, min(start + size, self.count)))
            start, size = start + size, size + 1


# Collate functions


def collate_with_size(items):
    return md.list_data_collate(items), len(items)


def collate_reversed(items):
    return md.list_data_collate(items[::-1])


class DrawingCollate(GlobalDraw):
    def __call__(self, items):
        return md.list_data_collate(items), DRAWS[self.generator]()


class CountingCollate(Counting):
    def __call__(self, items):
        self.calls += 1
        return md.list_data_collate(items), self.calls


# The loop


def scribble(batch):
    """Write to a batch, as a loop may that normalises in place."""
    if isinstance(batch, dict | list | tuple):
        for part in batch.values() if isinstance(batch, dict) else batch:
            scribble(part)
    elif isinstance(batch, torch.Tensor) and batch.dtype != torch.bool:
        batch.add_(1)
