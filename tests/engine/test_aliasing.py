"""Rows stay apart and in line, whatever a user's function reuses or returns."""

import monai.transforms as mt
import pytest
import torch
from monai.data import MetaTensor, list_data_collate

from monai_gpu import BatchCompose

SAMPLES = [{"image": torch.full((1, 4, 4), float(number)), "id": number} for number in range(3)]
NUMBERS = [0, 1, 2]


def values(images):
    return images.amax((1, 2, 3)).tolist()


def add_in_place(sample):
    sample["image"] += 1
    return sample


def test_a_function_may_reuse_its_dictionary():
    reused = {}
    batch = BatchCompose([lambda sample: reused.update(sample) or reused, mt.Flipd("image")])(SAMPLES)
    assert batch["id"].tolist() == values(batch["image"]) == NUMBERS


def test_a_function_may_reuse_its_list_and_the_buffers_in_it():
    reused = [{"patch": torch.empty(1, 4, 4)} for _ in range(2)]

    def cut(sample):
        for patch in reused:
            patch["patch"].copy_(sample["image"])
        return reused

    assert values(BatchCompose([cut, mt.Flipd("patch")])(SAMPLES)["patch"]) == [0, 0, 1, 1, 2, 2]


@pytest.mark.parametrize("later", [mt.Flipd("new"), mt.ConcatItemsd(["new", "image"], "both")])
def test_a_function_may_reuse_a_buffer_under_a_new_key(later):
    buffer = torch.empty(1, 4, 4)
    batch = BatchCompose([lambda sample: sample | {"new": buffer.copy_(sample["image"])}, later])(SAMPLES)
    assert values(batch["new"]) == NUMBERS


def test_overlapping_patches_of_a_fallback_are_each_written_to_once():
    samples = [{"image": torch.zeros(1, 4, 4), "weights": torch.ones(1, 4, 4)}]
    crop = type("OwnCrop", (mt.RandWeightedCropd,), {})("image", "weights", (3, 3), num_samples=3)
    batch = BatchCompose([crop, add_in_place])(samples)
    assert batch["image"].unique().tolist() == [1]


def test_patches_that_a_function_looks_up_are_not_written_to():
    table = [{"image": torch.zeros(1, 4, 4)}]
    assert values(BatchCompose([lambda sample: table, add_in_place])(SAMPLES)["image"]) == [1, 1, 1]
    assert not table[0]["image"].any()


@pytest.mark.parametrize("channels", [(3, 2), (2, 3)])
@pytest.mark.parametrize("mixed", [[], [mt.Flip(0)]])
def test_images_of_a_tuple_with_unequal_numbers_of_patches_are_refused(channels, mixed):
    samples = [tuple(torch.zeros(count, 4, 4) for count in channels)] * 2
    with pytest.raises(ValueError, match=r"sample 0 .* different numbers of patches"):
        BatchCompose([mt.SplitDim(0), *mixed])(samples)


def test_a_sample_that_alone_becomes_an_empty_list_is_not_dropped():
    with pytest.raises(TypeError, match="a list of sample 1, but not of sample 0"):
        BatchCompose([lambda sample: [] if sample["id"] == 1 else sample])(SAMPLES)


def test_nested_metadata_of_a_collated_batch_is_copied():
    batch = list_data_collate([MetaTensor(torch.zeros(1, 4, 4), meta={"info": {"spacing": 2.0}})] * 2)
    BatchCompose(mt.Flip())(batch).meta["info"]["spacing"] *= 5
    assert batch.meta["info"]["spacing"].tolist() == [2, 2]


def test_each_patch_gets_its_own_copy_of_an_item():
    steps = [mt.RandSpatialCropSamplesd("image", 2, 2), mt.CopyItemsd("tags", names="copy")]
    seen = []
    BatchCompose([*steps, lambda patch: seen.append(patch["copy"]) or patch["image"]])([SAMPLES[0] | {"tags": {1}}])
    assert seen == [{1}, {1}]
    assert seen[0] is not seen[1]


def test_a_record_does_not_share_the_axes_of_its_flip():
    flip = mt.Flip([0])
    BatchCompose(flip)([torch.zeros(1, 4, 4)]).applied_operations[0][0]["extra_info"]["axes"].append(1)
    assert flip.spatial_axis == [0]
