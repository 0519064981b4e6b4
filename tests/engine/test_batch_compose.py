from collections import namedtuple

import monai.transforms as mt
import nibabel as nib
import numpy as np
import pytest
import torch
from monai.data import MetaTensor, decollate_batch, list_data_collate, pad_list_data_collate, set_track_meta
from monai.data.utils import no_collation

from monai_gpu import BatchCompose, CopyToDevice, CopyToDeviced, RandRotateFlipd, backends
from monai_gpu.engine.engine import Options
from monai_gpu.tracing.registry import LOWERINGS
from monai_gpu.utils import memory
from tests.parity.harness import (
    KEYS,
    assert_same,
    assert_untouched,
    assert_values,
    check_parity,
    independent,
    plain,
    run_chain,
    scan,
    stock_batch,
)
from tests.unfused import Unfused

MODES = ("bilinear", "nearest")


def scans(size=(12, 12, 10), count=3):
    return [scan(size, seed) for seed in range(count)]


def typical():
    return [
        mt.RandSpatialCropd(KEYS, (10, 10, 8)),
        mt.RandRotated(KEYS, 0.4, 0.4, prob=0.7, mode=MODES),
        mt.RandFlipd(KEYS, 0.5, 0),
        mt.RandScaleIntensityd("image", 0.2, 1.0),
    ]


@pytest.fixture
def launches(monkeypatch):
    """The number of rows in each call to the CPU backend."""
    backend, sizes = backends.load("numba"), []
    run = backend.run
    monkeypatch.setattr(backend, "run", lambda jobs: (sizes.append(sum(len(job.source) for job in jobs)), run(jobs)))
    return sizes


class TestFusion:
    @pytest.mark.parametrize("count", [2, 20])
    def test_a_typical_chain_is_one_launch(self, launches, count):
        BatchCompose([*typical(), mt.CastToTyped(KEYS, (torch.float16, torch.uint8))])(scans(count=count))
        assert launches == [2 * count]

    def test_no_call_goes_through_the_dispatch_of_metatensor(self, monkeypatch):
        samples, calls, counts = scans(), [], []
        dispatch, backend = MetaTensor.__torch_function__.__func__, backends.load("numba")
        run = backend.run

        def counted(cls, function, *args, **kwargs):
            calls.append(function)
            return dispatch(cls, function, *args, **kwargs)

        def watched(jobs):
            before = len(calls)
            run(jobs)
            assert len(calls) == before

        BatchCompose(typical())(samples)  # one-time probes of MONAI's behaviour
        monkeypatch.setattr(MetaTensor, "__torch_function__", classmethod(counted))
        monkeypatch.setattr(backend, "run", watched)
        for repeats in (1, 5):
            chain = BatchCompose([RandRotateFlipd(KEYS, mode=MODES), *(s for _ in range(repeats) for s in typical())])
            calls.clear()
            chain(samples)
            counts.append(len(calls))
        assert counts == [0, 0]
        samples[0]["image"].sum()
        assert calls

    @pytest.mark.parametrize(
        ("steps", "most"),
        [
            ([mt.RandCropByPosNegLabeld(KEYS, "label", 8, num_samples=2), mt.Flipd(KEYS)], 8),
            ([mt.SpatialPadd(KEYS, 44), mt.RandSpatialCropd(KEYS, 8)], 8),
            ([mt.RandSpatialCropd(KEYS, 8), mt.NormalizeIntensityd("image")], 8),
            ([RandRotateFlipd(KEYS, spatial_size=8)], 16),
        ],
    )
    def test_only_windows_cross_to_the_device(self, uploads, steps, most):
        BatchCompose([CopyToDeviced(KEYS, "meta"), *steps]).set_random_state(0)(scans((40, 40, 40), 2))
        assert 0 < max(max(shape[1:]) for shape in uploads) <= most

    @pytest.mark.parametrize("side", [9, 400])
    def test_gradients_flow_as_through_monai(self, side):
        def steps():
            shift = mt.RandScaleIntensityFixedMean(1.0, 0.5)
            return [mt.RandRotate(1.0, prob=1.0), shift, mt.RandGaussianSmooth(prob=1.0), mt.ScaleIntensity()]

        images = torch.rand(2, 1, side, side, generator=torch.Generator().manual_seed(0)).requires_grad_()
        chain = mt.Compose(steps()).set_random_state(0)
        batches = BatchCompose(steps()).set_random_state(0)(images), torch.stack([chain(one) for one in images])
        ours, stock = (torch.autograd.grad(batch.square().sum(), images)[0] for batch in batches)
        assert_values(ours, stock)

    def test_autocast_changes_nothing(self):
        want = BatchCompose(typical(), backend="torch").set_random_state(0)(scans())
        with torch.autocast("cpu"):
            got = BatchCompose(typical(), backend="torch").set_random_state(0)(scans())
        assert torch.equal(got["image"], want["image"])


class Doubling(mt.RandFlipd):
    def __call__(self, data, lazy=None):
        return {**super().__call__(data, lazy), "image": data["image"] * 2}


def scribble(data):
    data["image"].add_(1)
    data["image"].meta["pixdim"][0] = 9
    data["notes"]["seen"].append(True)
    data["boxes"] += 1
    return data


class OwnCrop(mt.RandWeightedCropd):
    pass


class TestFallback:
    @pytest.mark.parametrize(
        "make",
        [
            lambda: mt.Lambdad("image", Unfused(lambda image: image.clamp_(0, 9))),
            lambda: Doubling(KEYS, 0.5),
            lambda: mt.SavitzkyGolaySmoothd("image", 3, 1),
            lambda: mt.RandAffined(KEYS, prob=1.0, rotate_range=0.3, mode=(3, 0), padding_mode="nearest"),
            lambda: mt.SpatialPadd(KEYS, 13, mode="median"),
            lambda: OwnCrop(KEYS, "label", (6, 6, 6), num_samples=2),
            lambda: mt.Lambdad("label", np.asarray, track_meta=False),
        ],
    )
    def test_unknown_steps_give_monais_result_or_a_strict_error(self, make):
        check_parity(lambda: [mt.RandFlipd(KEYS, 0.5), make(), mt.RandFlipd(KEYS, 0.5, 1)], scans(), strict=False)
        with pytest.raises(RuntimeError, match=rf"{type(make()).__name__}.* one sample at a time, because"):
            BatchCompose([make()], strict=True)(scans())

    def test_fusion_resumes(self, launches):
        BatchCompose([dict, dict, *typical()])(scans(count=5))
        assert launches == [5, 5, 10]

    def test_a_function_cannot_write_to_the_input(self):
        samples = [{**one, "notes": {"seen": []}, "boxes": np.zeros((2, 6))} for one in scans()]
        check_parity(lambda: [scribble], samples, strict=False)
        patches = BatchCompose([dict, mt.RandSpatialCropSamplesd(KEYS, 6, 2), scribble])(samples)
        assert patches["boxes"].unique().tolist() == [1]

    def test_a_function_may_reuse_its_buffer(self):
        buffer = torch.empty(2, 12, 12, 10)
        batch = BatchCompose([mt.Lambdad("image", lambda x: buffer.copy_(plain(x))), mt.Flipd("image", 0)])(scans())
        assert torch.equal(plain(batch["image"]), torch.stack([plain(one["image"]).flip(1) for one in scans()]))

    def test_a_lowering_that_misses_an_attribute_falls_back(self, monkeypatch):
        monkeypatch.setitem(LOWERINGS, mt.Flipd, LOWERINGS[mt.Flipd]._replace(needs=("flipper._gone",)))
        assert "no attribute `flipper._gone`" in BatchCompose([mt.Flipd(KEYS)]).explain(scans())
        check_parity(lambda: [mt.Flipd(KEYS)], scans(), strict=False)

    def test_missing_keys_use_up_the_same_draws(self):
        samples = [scans()[0], {"image": scans()[1]["image"]}, scans()[2]]
        make = lambda: mt.Compose([mt.RandAffined("label", prob=1.0, rotate_range=1.0, allow_missing_keys=True)])  # noqa: E731
        got = run_chain(make().set_random_state(0), samples, Options(strict=True), no_collation)
        assert_same(got[2], stock_batch(make().set_random_state(0), samples, no_collation)[2])

    def test_one_transform_used_twice_draws_in_monais_order(self):
        check_parity(lambda: [flip := mt.RandFlipd(KEYS, 0.5, 0), mt.Rotate90d(KEYS), flip], scans(count=6))


class TestInputs:
    def test_a_collated_batch_equals_its_samples(self):
        samples = [mt.Flipd(KEYS, 0)(one) | {"sizes": [1, 2, 3], "more": {"age": 4.5}} for one in scans()]
        batch = list_data_collate(samples)
        before = independent(batch)
        got = BatchCompose(typical(), strict=True).set_random_state(0)(batch | {"epoch": 3, "none": None})
        assert (got.pop("epoch"), got.pop("none")) == (3, None)
        assert_same(got, BatchCompose(typical()).set_random_state(0)(samples))
        assert_untouched([batch], [before])

    def test_a_bare_tensor_is_a_batch(self):
        images = torch.rand(3, 1, 4, 5)
        assert torch.equal(plain(BatchCompose([mt.Flip(0)])(images)), images.flip(2))

    def test_collated_images_and_classes_are_no_two_samples(self):
        images, classes = torch.rand(3, 1, 4, 5), torch.arange(3)
        assert_same(BatchCompose([mt.Flip(0)], track_meta=False)([images, classes]), [images.flip(2), classes])

    def test_a_missing_channel_axis_is_named(self):
        with pytest.raises(ValueError, match=r"(?s)EnsureChannelFirst.*RandSpatialCrop on sample 0"):
            BatchCompose([mt.RandSpatialCrop((4, 4, 4))])([torch.rand(8, 8, 8)])

    def test_a_lone_sample_is_refused(self):
        with pytest.raises(ValueError, match="'image' that is one sample"):
            BatchCompose(typical())(scans()[0])
        with pytest.raises(ValueError, match="empty list"):
            BatchCompose(typical())([])

    def test_the_class_of_a_pair_follows_its_image(self):
        pair = namedtuple("pair", "image grade")
        samples = [pair(torch.rand(1, 9, 9), grade) for grade in (4, 7)]
        batch = BatchCompose([mt.RandSpatialCropSamples(5, 2)])(samples)
        assert (batch.image.shape, batch.grade.tolist()) == ((4, 1, 5, 5), [4, 4, 7, 7])
        assert BatchCompose([CopyToDevice("meta")])(samples).grade.is_meta

    def test_a_pair_of_images_is_never_augmented_apart(self):
        with pytest.raises(ValueError, match="no longer line up"):
            BatchCompose([mt.RandFlip(0.5)])([(torch.rand(1, 4, 4), torch.rand(1, 4, 4))])

    def test_keys_may_end_at_different_sizes(self):
        batch = check_parity(lambda: [mt.CenterSpatialCropd("label", 4), mt.RandFlipd(KEYS, 0.5)], scans())
        assert (batch["image"].shape[-1], batch["label"].shape[-1], batch["name"][2]) == (10, 4, "case 2")

    def test_the_batch_shares_no_memory_with_the_input(self):
        samples = scans(count=1)
        before = independent(samples)
        batch = BatchCompose([])(samples)
        batch["image"].zero_()
        batch["image"].affine.zero_()
        assert_untouched(samples, before)

    @pytest.mark.parametrize("collate", [pad_list_data_collate, no_collation])
    def test_a_collate_function_gets_the_finished_samples(self, collate):
        make = lambda: mt.Compose([mt.RandRotate90d(KEYS, 0.5, spatial_axes=(1, 2))]).set_random_state(1)  # noqa: E731
        assert_same(run_chain(make(), scans(count=5), Options(), collate), stock_batch(make(), scans(count=5), collate))


class TestErrors:
    def test_unequal_outputs_name_the_step_and_both_shapes(self):
        chain = BatchCompose([mt.RandRotate90d(KEYS, 0.5), mt.Flipd(KEYS)]).set_random_state(0)
        with pytest.raises(RuntimeError, match=r"'image'.*RandRotate90d") as error:
            chain(scans((6, 8), 8))
        assert "(2, 6, 8)" in str(error.value)
        assert "(2, 8, 6)" in str(error.value)

    def test_a_fallback_is_named_too(self):
        with pytest.raises(RuntimeError, match=r"after Lambdad\(image\)"):
            BatchCompose([mt.Lambdad("image", lambda x: x[:, : int(x.max() * 1e3) % 5 + 1])])(scans(count=6))

    def test_an_error_keeps_its_type_and_names_step_and_sample(self):
        samples = scans()
        del samples[2]["label"]
        with pytest.raises(KeyError, match=r"(?s)RandSpatialCropd needs the key 'label'.*allow_missing_keys.*sample 2"):
            BatchCompose(typical())(samples)

    def test_a_label_out_of_range_is_not_silently_dropped(self):
        with pytest.raises(RuntimeError, match=r"to_onehot=2\) needs the labels of key 'label'"):
            BatchCompose([mt.AsDiscreted("label", to_onehot=2)])(scans())

    @pytest.mark.skipif(memory.free_host_bytes() == float("inf"), reason="free memory is known on Linux only")
    def test_an_output_that_cannot_fit_is_refused(self):
        with pytest.raises(MemoryError, match=r"\(3, 2, 9000, 9000, 9000\).*GiB"):
            BatchCompose([mt.Resized("image", (9000,) * 3)])(scans())

    @pytest.mark.parametrize("option", [{"backend": "cuda"}, {"memory_format": "nhwc"}])
    def test_unknown_options(self, option):
        with pytest.raises(ValueError, match=f"{next(iter(option))}=.* is unknown"):
            BatchCompose([], **option)


class TestMetadata:
    def test_track_meta_false_gives_the_same_values_as_plain_tensors(self):
        make = lambda: [*typical(), mt.Spacingd("image", (2, 2, 2)), mt.CenterSpatialCropd("image", 4)]  # noqa: E731
        want = BatchCompose(make()).set_random_state(0)(scans())
        got = BatchCompose(make(), track_meta=False).set_random_state(0)(scans())
        for key in KEYS:
            assert type(got[key]) is torch.Tensor
            assert torch.equal(got[key], plain(want[key]))

    def test_the_global_switch(self):
        samples = scans()
        set_track_meta(False)
        try:
            got = BatchCompose(typical()).set_random_state(0)(samples)
            assert_same(got, stock_batch(mt.Compose(typical()).set_random_state(0), samples))
        finally:
            set_track_meta(True)
        assert type(got["image"]) is torch.Tensor

    @pytest.mark.parametrize(("size", "layout"), [((6, 7), torch.channels_last), ((6, 7, 8), torch.channels_last_3d)])
    def test_channels_last(self, size, layout):
        make = lambda **options: BatchCompose([RandRotateFlipd("image")], **options).set_random_state(0)  # noqa: E731
        got = make(memory_format=layout)(scans(size))["image"]
        assert got.is_contiguous(memory_format=layout)
        assert torch.equal(got, make()(scans(size))["image"])

    def test_invertd_and_saveimaged_on_real_files(self, tmp_path):
        nib.save(nib.Nifti1Image(np.random.rand(14, 12, 9).astype("f4"), np.diag([2, -1.5, 3, 1])), tmp_path / "a.nii")
        head = [mt.LoadImaged("image", ensure_channel_first=True), mt.ResizeWithPadOrCropd("image", 12)]
        saved = []
        for side in ("ours", "stock"):
            tail = [mt.RandZoomd("image", 1.0, 0.7, 0.8), mt.OneOf([mt.Flipd("image", 0)]), mt.Rotate90d("image")]
            whole = mt.Compose([*head, *tail])
            samples = [mt.Compose(head)({"image": tmp_path / "a.nii"})]
            before = independent(samples)
            chain = mt.Compose(tail).set_random_state(0)
            batch = BatchCompose(chain)(samples) if side == "ours" else stock_batch(chain, samples)
            (item,) = decollate_batch(batch | {"pred": batch["image"] * 2})
            item = mt.Invertd("pred", whole, orig_keys="image")(item)
            mt.SaveImaged("pred", output_dir=tmp_path / side, separate_folder=False, print_log=False)(item)
            whole.inverse({"image": item["image"]})
            assert_untouched(samples, before)
            saved.append(nib.load(tmp_path / side / "a_trans.nii.gz"))
        assert saved[0].shape == (14, 12, 9)
        np.testing.assert_allclose(saved[0].affine, saved[1].affine, atol=1e-4)
        np.testing.assert_allclose(saved[0].get_fdata(), saved[1].get_fdata(), atol=1e-4)

    def test_a_compose_is_not_reseeded(self):
        chain = mt.Compose(typical()).set_random_state(5)
        assert_same(BatchCompose(chain)(scans()), BatchCompose(typical()).set_random_state(5)(scans()))


class TestExplain:
    def test_it_shows_passes_fallbacks_and_blended_labels(self):
        steps = [
            CopyToDeviced(KEYS, "meta"),
            mt.RandRotated(KEYS, 0.3, prob=0.01),
            mt.RandFlipd(KEYS, 0.01),
            mt.Lambdad("image", Unfused(abs)),
            mt.NormalizeIntensityd("image"),
        ]
        text = BatchCompose(steps, strict=True).explain(scans())
        assert "copy from cpu to meta" in text
        assert "RandRotated + RandFlipd -> 2x12x12x10 float32 [meta, torch], early because Lambdad(image) needs" in text
        assert "falls back to one sample at a time: its function is an object of class Unfused" in text
        assert "statistics for NormalizeIntensityd" in text
        assert "Warning: 'label' looks like a label, but RandRotated interpolates it" in text

    @pytest.mark.parametrize("container", [mt.OneOf, lambda steps: mt.SomeOf(steps, num_transforms=1)])
    def test_it_warns_whichever_branch_is_drawn(self, container):
        for seed in range(6):
            chain = BatchCompose([container([mt.RandFlipd(KEYS), mt.Flipd(KEYS), mt.RandRotated(KEYS, 0.3)])])
            assert "RandRotated interpolates it" in chain.set_random_state(seed).explain(scans())

    def test_it_uses_up_no_draws_and_is_silent_about_sound_labels(self):
        chain = BatchCompose(typical()).set_random_state(0)
        assert "Warning" not in chain.explain(scans())
        assert_same(chain(scans()), BatchCompose(typical()).set_random_state(0)(scans()))
        assert chain.transforms[1].prob == 0.7
