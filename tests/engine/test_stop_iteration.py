"""A StopIteration from a step must not pass for the end of an epoch, or of a batch."""

import monai.transforms as mt
import pytest
import torch

from monai_gpu import BatchCompose, RandMixUpd
from monai_gpu.core.rows import Each, each


def stop(*_, **__):
    raise StopIteration


class StoppingMixUp(mt.MixUpd):
    __call__ = stop


class StoppingMixer(RandMixUpd):
    mix = stop


class StoppingSequence(list):
    __len__ = stop


def stopping(step, method):
    setattr(step, method, stop)
    return step


STEPS = {
    "a fallback": stop,
    "in a choice": mt.OneOf([mt.Lambdad("image", stop)]),
    "in a lowering's loop over rows": stopping(mt.RandSpatialCropSamplesd("image", 2, 2), "randomize"),
    "a subclass of a stock mixer": StoppingMixUp("image", 2),
    "a subclass of our mixer": StoppingMixer("image", prob=1.0),
    "in collation": lambda sample: sample | {"other": StoppingSequence()},
}


@pytest.mark.parametrize("name", STEPS)
def test_as_torchs_collate_fn_it_is_an_error(name):
    data = [{"image": torch.ones(1, 4, 4)} for _ in range(4)]
    with pytest.raises(RuntimeError, match="StopIteration"):
        list(torch.utils.data.DataLoader(data, 2, collate_fn=BatchCompose([STEPS[name]])))


def test_the_error_names_the_step_and_the_sample():
    left = iter([1.0])
    step = mt.Lambdad("image", lambda image: image + next(left))
    with pytest.raises(RuntimeError, match=r"(?s)StopIteration.*Lambdad\(image\) on sample 1"):
        BatchCompose([step])([{"image": torch.ones(1, 4, 4)}] * 3)


def test_no_row_goes_missing_in_a_loop_over_rows():
    left = iter([1])
    with pytest.raises(StopIteration):
        each(lambda *_: next(left), 0, Each([1, 2]))
