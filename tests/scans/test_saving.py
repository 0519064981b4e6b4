"""NIfTI files that a chain saves, against those of MONAI's."""

import gzip
import os
import pickle
import subprocess
import sys

import monai.transforms as mt
import nibabel
import numpy as np
import pytest
import torch
from monai.data import MetaTensor

from monai_gpu import BatchCompose, Compose
from monai_gpu.lowering.io import saving
from tests.parity.harness import assert_same
from tests.scans.test_loading import AFFINE, OBLIQUE


@pytest.fixture(params=[0, 1 << 30], ids=["large", "small"])
def any_size(request, monkeypatch):
    monkeypatch.setattr(saving, "WORTH_A_KERNEL", request.param)


def prediction(shape=(1, 19, 17, 6), dtype=torch.float32):
    voxels = (torch.rand(shape, generator=torch.Generator().manual_seed(0), dtype=torch.float64) * 120).to(dtype)
    meta = {"filename_or_obj": "scans/ct.nii.gz", "original_affine": AFFINE, "spatial_shape": np.array(shape[1:])}
    return MetaTensor(voxels, torch.from_numpy(OBLIQUE), meta)


def saver(folder, **options):
    return mt.SaveImaged("pred", output_dir=folder, print_log=False, **options)


def contents(folder):
    files = {path.relative_to(folder): path for path in folder.rglob("*") if path.is_file()}
    return {
        name: (gzip.decompress if name.suffix == ".gz" else bytes)(path.read_bytes()) for name, path in files.items()
    }


CASES = {
    "scores": (prediction, {}),
    "not compressed": (prediction, {"output_ext": ".nii"}),
    "narrowed": (prediction, {"output_dtype": np.uint8}),
    "widened": (lambda: prediction(dtype=torch.uint8), {}),
    "its own dtype": (lambda: prediction(dtype=torch.int16), {"output_dtype": None}),
    "doubles": (lambda: prediction(dtype=torch.float64), {"output_dtype": torch.float64}),
    "halves": (lambda: prediction(dtype=torch.float16), {}),
    "a mask": (lambda: prediction() > 60, {"output_dtype": np.uint8}),
    "channels": (lambda: prediction((3, 19, 17, 6)), {}),
    "2D": (lambda: prediction((1, 19, 17)), {}),
    "2D with channels": (lambda: prediction((2, 19, 17)), {}),
    "not squeezed": (lambda: prediction((1, 19, 17, 1)), {"squeeze_end_dims": False}),
    "transposed": (lambda: prediction().transpose(1, 3), {}),
    "resampled": (prediction, {"resample": True}),
    "no metadata": (lambda: prediction().as_tensor(), {}),
    "an array": (lambda: prediction().numpy(), {}),
    "by ITK": (prediction, {"writer": "ITKWriter"}),
    "another format": (prediction, {"output_ext": ".nrrd"}),
}


@pytest.mark.parametrize(("make", "options"), CASES.values(), ids=list(CASES))
def test_names_and_bytes_are_monais(make, options, tmp_path, any_size):
    results = []
    for kind, folder in (Compose, "ours"), (mt.Compose, "stock"):
        chain = kind([saver(tmp_path / folder, **options)])
        results.append([chain({"pred": make()}) for _ in range(2)])
    assert_same(*results)
    assert contents(tmp_path / "ours") == contents(tmp_path / "stock") != {}


def test_a_volume_that_is_transposed_in_tiles(tmp_path):
    for kind, folder in (Compose, "ours"), (mt.Compose, "stock"):
        kind([mt.SaveImage(tmp_path / folder, output_ext=".nii", print_log=False)])(prediction((1, 130, 101, 83)))
    assert contents(tmp_path / "ours") == contents(tmp_path / "stock") != {}


def test_the_step_stays_the_users_own(tmp_path):
    chain = Compose([step := saver(tmp_path, savepath_in_metadict=True)])
    chain({"pred": prediction()})
    step.set_options(init_kwargs={"output_dtype": np.uint8})
    path = pickle.loads(pickle.dumps(chain))({"pred": prediction()})["pred"].meta["saved_to"]
    assert path == str(tmp_path / "ct" / "ct_trans.nii.gz")
    assert nibabel.load(path).get_data_dtype() == np.uint8


def test_a_link_is_written_through(tmp_path):
    (link := tmp_path / "ct_trans.nii.gz").symlink_to(tmp_path / "elsewhere.nii.gz")
    Compose([saver(tmp_path, separate_folder=False)])({"pred": prediction()})
    assert link.is_symlink()
    assert nibabel.load(tmp_path / "elsewhere.nii.gz").shape == (19, 17, 6)


def test_a_file_keeps_its_permissions(tmp_path, monkeypatch):
    save, path = Compose([saver(tmp_path, separate_folder=False)]), tmp_path / "ct_trans.nii.gz"
    path.touch(0o600)
    mode = path.stat().st_mode
    save({"pred": prediction()})
    assert path.stat().st_mode == mode
    before = contents(tmp_path)
    monkeypatch.setattr(os, "access", lambda *_: False)  # root may write to any file
    with pytest.raises(RuntimeError) as caught:
        save({"pred": prediction() + 1})
    assert "write-protected" in str(caught.value.__cause__)
    assert contents(tmp_path) == before


@pytest.mark.skipif(sys.platform == "win32", reason="limits the size of files as Unix does")
@pytest.mark.parametrize("suffix", [".nii", ".nii.gz"])
@pytest.mark.parametrize("batched", [False, True])
def test_a_full_disk_leaves_the_earlier_file(suffix, batched, tmp_path):
    import resource

    steps = [saver(tmp_path, output_ext=suffix)]
    save = (lambda sample: BatchCompose(steps)([sample])) if batched else Compose(steps)
    save({"pred": prediction()})
    before, limits = contents(tmp_path), resource.getrlimit(resource.RLIMIT_FSIZE)
    large = {"pred": prediction((1, 128, 128, 128))}
    resource.setrlimit(resource.RLIMIT_FSIZE, (4 << 20, limits[1]))
    try:
        with pytest.raises(RuntimeError) as caught:
            save(large)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert "File too large" in f"{caught.value} {caught.value.__cause__}"
    assert contents(tmp_path) == before


KILLED = """
import os, nibabel, torch, monai.transforms as mt, monai_gpu
nibabel.arraywriters.array_to_file = lambda *_, **__: os._exit(9)
monai_gpu.Compose([mt.SaveImage()])(torch.ones(1, 4, 4, 4))
"""


@pytest.mark.slow
def test_a_killed_job_leaves_no_nifti_file(tmp_path):
    script = f"import os; os.chdir({str(tmp_path)!r})"
    assert subprocess.run([sys.executable, "-c", f"import monai_gpu; {script}{KILLED}"], check=False).returncode == 9
    assert [path.suffix for path in tmp_path.rglob("*") if path.is_file()] == [".partial"]
