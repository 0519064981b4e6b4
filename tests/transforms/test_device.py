from collections import OrderedDict, namedtuple

import monai.transforms as mt
import numpy as np
import pytest
import torch
from monai.data import CacheDataset, DataLoader, Dataset, MetaTensor

import monai_gpu
from monai_gpu import BatchCompose, CopyToDevice, CopyToDeviced, copy_to_device
from tests.parity.harness import KEYS, assert_same, independent, scan

VALUES = np.arange(24).reshape(2, 3, 4)
read_only = VALUES.astype("f4")
read_only.flags.writeable = False
ARRAYS = {
    "big-endian": VALUES.astype(">i2"),
    "negative strides": VALUES[:, ::-1, ::-2],
    "read-only": read_only,
    "uint16": VALUES.astype("u2") + 65_000,
    "bool": VALUES > 5,
    "field of a record": np.rec.fromarrays([VALUES.astype("u1"), VALUES.astype("f4")])["f1"],
    "no axes": np.array(3.5),
    "empty": np.zeros((0, 6)),
}
no_gpu = pytest.mark.skipif(torch.cuda.is_available(), reason="there is a GPU")


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("name", ARRAYS)
def test_awkward_arrays_keep_values_and_dtype(name):
    array = ARRAYS[name]
    results = [
        copy_to_device(array, "cpu"),
        CopyToDevice("cpu")(array),
        CopyToDeviced("x", "cpu")({"x": array})["x"],
        BatchCompose([CopyToDevice("cpu")], strict=True)([array])[0],
    ]
    for result in results:
        assert result.numpy().dtype == array.dtype.newbyteorder("=")
        np.testing.assert_array_equal(result.numpy(), array)


def test_nesting_is_kept_and_other_values_pass():
    point = namedtuple("point", "x name")
    data = OrderedDict(a=[torch.ones(2), (np.ones(2), 3)], b=point(torch.ones(1), "p"), c=np.array(["x"]), d=None)
    moved = copy_to_device(data, "meta")
    assert (type(moved), type(moved["a"][1]), type(moved["b"])) == (OrderedDict, tuple, point)
    assert all(one.is_meta for one in (moved["a"][0], moved["a"][1][0], moved["b"].x))
    assert (moved["a"][1][1], moved["b"].name, moved["c"][0], moved["d"]) == (3, "p", "x", None)
    assert not data["a"][0].is_meta


@pytest.mark.parametrize("device", ["meta", pytest.param("cuda", marks=pytest.mark.cuda)])
def test_metadata_is_kept_on_the_host_and_not_shared(device):
    sample = mt.Flipd(KEYS)(scan((4, 5)))
    before = independent(sample)
    moved = CopyToDeviced(KEYS, device, dtype=("float16", None))(sample)
    image = moved["image"]
    assert (type(image), image.device.type, image.dtype) == (MetaTensor, device, torch.float16)
    assert (moved["label"].dtype, moved["name"]) == (torch.uint8, "case 0")
    assert torch.equal(image.affine, sample["image"].affine)
    assert image.applied_operations.pop()["class"] == "Flip"
    assert_same(sample, before)


def test_the_default_is_the_accelerator_or_the_cpu():
    assert CopyToDevice()(torch.ones(1)).is_cuda == torch.cuda.is_available()


def test_caches_stop_before_it_and_seeds_do_not_shift():
    shift = lambda: mt.RandShiftIntensityd("x", 1.0, prob=1.0)  # noqa: E731
    sample = {"x": torch.zeros(1, 2, 2)}
    with_it, without = mt.Compose([CopyToDeviced("x", "cpu"), shift()]), mt.Compose([shift()])
    assert torch.equal(with_it.set_random_state(1)(sample)["x"], without.set_random_state(1)(sample)["x"])
    dataset = CacheDataset([sample], [CopyToDeviced("x", "meta"), mt.Flipd("x")], progress=False)
    assert dataset._cache[0]["x"].is_cpu
    assert dataset[0]["x"].is_meta


def test_in_a_stock_worker_it_names_our_loader():
    dataset = Dataset([{"x": torch.ones(1)}], CopyToDeviced("x", "cuda"))
    with pytest.raises(RuntimeError, match=r"CopyToDeviced\(keys=\['x'\]\).*monai_gpu.DataLoader") as error:
        next(iter(DataLoader(dataset, num_workers=1, timeout=60)))
    assert "re-initialize CUDA" not in str(error.value)


@no_gpu
def test_cuda_without_a_gpu():
    boundary = CopyToDeviced("x", "cuda")
    for run in (boundary, lambda sample: BatchCompose([boundary])([sample])):
        with pytest.raises(RuntimeError, match=r"(?s)no CUDA device.*device=None.*CopyToDeviced\(keys=\['x'\]\)"):
            run({"x": torch.ones(1)})


def test_bad_arguments():
    with pytest.raises(ValueError, match=r"(?s)'gpu' is not a device. Use \"cuda\".*CopyToDeviced"):
        CopyToDeviced("x", "gpu")
    with pytest.raises(ValueError, match="3 values of `dtype`"):
        CopyToDeviced(KEYS, dtype=[None] * 3)
    with pytest.raises(ValueError, match="'float33' is not a dtype"):
        CopyToDevice(dtype="float33")
    with pytest.raises(KeyError, match=r"CopyToDeviced needs the key 'label'.*allow_missing_keys"):
        CopyToDeviced(KEYS)({"image": torch.ones(1)})
    with pytest.raises(TypeError, match="array form, CopyToDevice"):
        CopyToDeviced(KEYS)(torch.ones(1))
    assert CopyToDeviced(KEYS, allow_missing_keys=True)({"other": 1}) == {"other": 1}


def test_dictionary_transforms_have_monais_aliases():
    names = [name for name in monai_gpu.__all__ if name.endswith("d") and name[0].isupper()]
    assert "CopyToDeviced" in names
    for name in names:
        assert getattr(monai_gpu, name) is getattr(monai_gpu, name[:-1] + "D") is getattr(monai_gpu, name[:-1] + "Dict")
