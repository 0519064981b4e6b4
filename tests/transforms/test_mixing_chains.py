"""Steps that need the whole batch, inside chains and loaders."""

import weakref

import monai.transforms as mt
import pytest
import torch
from monai.data import CacheDataset, Dataset, MetaTensor, decollate_batch, list_data_collate
from monai.data.utils import no_collation
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.data import ConcatDataset

from monai_gpu import (
    BatchCompose,
    CopyToDevice,
    CopyToDeviced,
    RandCopyPasted,
    RandCutMixd,
    RandMixUp,
    RandMixUpd,
    ThreadDataLoader,
    backends,
    check,
)
from monai_gpu.engine import collate
from monai_gpu.engine.engine import Options
from monai_gpu.engine.mixing import columns
from tests.parity.harness import assert_same, assert_untouched, independent, plain, run_chain, scan
from tests.transforms.test_mixing import (
    KEYS,
    assert_blended,
    assert_pasted,
    both_routes,
    cases,
    cut_mix,
    mix_up,
    run,
    stacked,
)
from tests.unfused import Unfused

PAIR = ("image", "label")


def paste(**options):
    return RandCopyPasted("image", "mask", **options)


class TestChains:
    @pytest.mark.parametrize("nested", [False, True])
    def test_other_steps_draw_and_record_as_without_mixing(self, nested):
        def steps(prob):
            crop, flip = mt.RandSpatialCropSamplesd(PAIR, 6, 2), mt.RandFlipd(PAIR, 0.5)
            inner = [flip, RandCutMixd(PAIR, prob=prob) if prob is not None else mt.RandFlipd(PAIR, 0.0)]
            later = mt.RandRotate90d(PAIR, 0.7)
            return [crop, mt.Compose([*inner, later])] if nested else [crop, *inner, later]

        samples = [scan((9, 12), seed) for seed in range(3)]
        unmixed, mixed = run(steps(0.0), samples), run(steps(1.0), samples)
        assert_same(unmixed, run(steps(None), samples), histories=False)
        assert torch.equal(mixed["image"].affine, unmixed["image"].affine)
        assert [len(one) for one in mixed["image"].applied_operations] == [3] * 6
        assert not torch.equal(mixed["image"], unmixed["image"])

    def test_later_steps_get_the_mixed_samples(self):
        samples = cases()
        batch = run([mix_up(), mt.Flipd("image", 1), mt.ShiftIntensityd("image", 5.0)], samples)
        assert_blended(batch, stacked(samples, "image").flip(3) + 5)

    def test_patches_are_partners_of_their_own(self):
        batch = run([mt.RandSpatialCropSamplesd(["image", "mask"], 5, 3), cut_mix(alpha=9)], cases(2))
        assert batch["vector"].shape == (6, 2)
        assert (batch["vector"].count_nonzero(1) == 2).any()
        torch.testing.assert_close(plain(batch["mask"]).float().mean((1, 2, 3)), plain(batch["vector"])[:, 1])

    def test_patches_of_pairs(self):
        pairs = [(one["mask"].float(), one["vector"]) for one in cases(3)]
        images, vectors = run([mt.RandSpatialCropSamples(4, 2), RandMixUp(), mt.ShiftIntensity(1.0)], pairs)
        assert (vectors.count_nonzero(1) == 2).any()
        torch.testing.assert_close(plain(images)[:, 0, 0, 0], vectors @ torch.arange(1.0, 4))

    def test_a_copy_is_not_mixed_and_shares_no_memory(self):
        samples = cases()
        steps = [mt.CopyItemsd("image", names="before"), mix_up(), mt.CopyItemsd("image", names="between"), mix_up()]
        batch = run([*steps, mt.CopyItemsd("image", names="after")], samples)
        assert_blended(batch, stacked(samples, "image"))
        assert torch.equal(batch["before"], stacked(samples, "image"))
        assert torch.equal(batch["between"], run(steps[:2], samples)["image"])
        assert torch.equal(batch["after"], batch["image"])
        assert batch["after"].data_ptr() != batch["image"].data_ptr()

    def test_steps_that_fall_back_on_both_sides(self):
        samples, double = cases(), mt.Lambdad("image", Unfused(lambda image: image.mul_(2)))
        before = independent(samples)
        assert_blended(
            BatchCompose([double, mix_up(), double])(samples), stacked(samples, "image") * 4, atol=1e-3, rtol=0
        )
        assert_untouched(samples, before)

    def test_a_collate_fn_gets_mixed_samples_nested_as_ever(self):
        def chain():
            return mt.Compose([mt.RandSpatialCropSamplesd(["image", "mask"], 5, 2), cut_mix()]).set_random_state(0)

        items = run_chain(chain(), cases(3), Options(), no_collation)
        assert [len(patches) for patches in items] == [2, 2, 2]
        assert_same(list_data_collate(items), run_chain(chain(), cases(3), Options()))

    @pytest.mark.parametrize("make", [mix_up, cut_mix, lambda: paste(sigma=1)])
    @pytest.mark.parametrize("steps", [[], [mt.Flipd("image", 0)]])
    @both_routes
    def test_channels_last_and_track_meta(self, make, steps):
        samples = [one | {"image": MetaTensor(one["image"])} for one in cases(3, (6, 7, 5))]
        batch = run([*steps, make()], samples, memory_format=torch.channels_last_3d, track_meta=False)
        want = run([*steps, make()], samples)
        assert (type(batch["image"]), type(want["image"])) == (torch.Tensor, MetaTensor)
        assert batch["image"].is_contiguous(memory_format=torch.channels_last_3d)
        torch.testing.assert_close(batch["image"], plain(want["image"]))

    def test_explain(self):
        chain = BatchCompose([mt.RandFlipd("image"), mix_up(), mt.ShiftIntensityd("image", 1.0)]).set_random_state(0)
        text, batch = chain.explain(cases()), chain(cases())
        assert "RandMixUpd(image, vector)  on the whole batch" in text
        assert text.index("1. RandFlipd") < text.index("2. RandMixUpd mixes") < text.index("3. ShiftIntensityd")
        assert torch.equal(batch["image"], chain.set_random_state(0)(cases())["image"])

    def test_class_numbers_that_are_floats_are_refused(self):
        samples = [one | {"mask": one["mask"].float()} for one in cases()]
        with pytest.raises(RuntimeError, match="key 'mask', whose float32 values look like class numbers"):
            BatchCompose(RandMixUpd(KEYS))(samples)
        for change in (lambda mask: mask.clamp(max=1), lambda mask: mask + 0.5):  # a binary mask; a distance map
            masks = [change(one["mask"]) for one in samples]
            batch = BatchCompose(RandMixUpd(["mask", "image"]))([{"mask": one, "image": one} for one in masks])
            assert torch.allclose(batch["mask"], batch["image"])
            assert not torch.equal(batch["mask"], torch.stack(masks))

    def test_explain_warns_that_monais_mixer_blends_a_label(self):
        samples = [one | {"mask": one["mask"].float()} for one in cases()]
        assert "'mask' looks like a label" in BatchCompose(mt.MixUpd("mask", 4)).explain(samples)
        assert "Warning" not in BatchCompose(cut_mix()).explain(samples)


class TestOneOf:
    @both_routes
    def test_each_sample_chooses_and_all_read_unmixed_partners(self):
        samples = cases(24)
        choices = [mix_up(), cut_mix(alpha=9), mt.ShiftIntensityd("image", 1000.0)]
        batch = run([mt.Flipd(["image", "mask"], 0), mt.OneOf(choices)], samples)
        images, seen = stacked(samples, "image").flip(2), set()
        for row, history in enumerate(batch["image"].applied_operations):
            choice = int(history[-1]["extra_info"]["index"])
            blended = torch.einsum("j,j...->...", plain(batch["vector"])[row], images)
            pasted = images.gather(0, plain(batch["mask"])[row].long().expand(1, 2, -1, -1))[0]
            torch.testing.assert_close(plain(batch["image"])[row], (blended, pasted, images[row] + 1000)[choice])
            assert (batch["vector"][row, row] == 1) == (choice == 2)
            seen.add(choice)
        assert seen == {0, 1, 2}

    @both_routes
    def test_two_rings_may_share_partners(self):
        samples = cases(12)
        for seed in range(8):
            batch = run([mt.Flipd("image", 0), mt.OneOf([mix_up(), mix_up(alpha=3, prob=0.8)])], samples, seed)
            assert_blended(batch, stacked(samples, "image").flip(2))

    def test_inverse_passes_over_the_mixing(self):
        samples = [scan((9, 12), seed) for seed in range(3)]
        chain = BatchCompose([mt.Flipd(PAIR, 0), mt.OneOf([RandMixUpd("image"), RandMixUpd("image", 2.0)])])
        back = chain.inverse(decollate_batch(chain(samples))[1])
        assert torch.equal(back["label"], samples[1]["label"])
        assert back["image"].applied_operations == []

    @pytest.mark.parametrize(
        "container",
        [
            mt.SomeOf([mix_up(), cut_mix()]),
            mt.RandomOrder([mix_up(), mt.Flipd("image")]),
            mt.OneOf([mt.Compose([mt.Flipd("image"), mix_up()]), cut_mix()]),
            mt.OneOf([mt.MixUpd("image", 5), cut_mix()]),
        ],
    )
    def test_what_has_no_one_point_in_the_chain_is_refused(self, container):
        with pytest.raises(ValueError, match=r"MixUpd\(.*\) needs the whole batch at one point.*Move it out"):
            run([container], cases())


class _Calls(TorchDispatchMode):
    """Counts the torch calls that are not views."""

    count = 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        self.count += not function.is_view
        return function(*args, **kwargs or {})


@pytest.mark.parametrize("make", [mix_up, cut_mix, lambda: paste(sigma=1)], ids=["mixup", "cutmix", "paste"])
class TestCost:
    @pytest.mark.parametrize("steps", [[], [mt.Flipd(["image", "mask"], 0)]])
    def test_each_key_is_stacked_once_and_that_is_the_result(self, make, steps, monkeypatch):
        made, allocate = [], collate.allocate_batch
        for module in (collate, columns):
            monkeypatch.setattr(module, "allocate_batch", lambda *args: made.append(allocate(*args)) or made[-1])
        batch = run([*steps, make()], cases())
        assert sorted(one.data_ptr() for one in made) == sorted(batch[key].data_ptr() for key in KEYS)

    def test_the_result_is_freed_without_the_garbage_collector(self, make):
        result = weakref.ref(run([mt.Flipd("image", 0), make()], cases())["image"].untyped_storage())
        assert result() is None

    def test_on_a_device_nothing_is_read_back_and_launches_do_not_grow(self, make, monkeypatch):
        def launches(count):
            samples = [{key: one[key].to("meta") for key in KEYS} for one in cases(count, (16, 16))]
            with _Calls() as calls, monkeypatch.context() as patch:
                # A kernel backend takes any number of jobs in one launch.
                patch.setattr(backends.load("torch"), "run", lambda jobs: setattr(calls, "count", calls.count + 1))
                batch = run([mt.Flipd(["image", "mask"], 0), make()], samples)
            assert batch["image"].is_meta
            return calls.count

        assert launches(3) == launches(12)
        assert run([CopyToDeviced(KEYS, "meta"), make()], cases(2))["image"].is_meta


class TestLoader:
    def test_a_cached_tail_mixes_anew_each_epoch_and_takes_short_batches(self):
        samples = cases(7)
        dataset = CacheDataset(samples, [CopyToDeviced(KEYS, "cpu"), mix_up()], progress=False)
        loader = ThreadDataLoader(dataset, batch_size=4)
        epochs = [list(loader), list(loader)]
        for batch in epochs[0] + epochs[1]:
            assert_blended(batch, stacked(samples, "image"))
            assert (batch["vector"].count_nonzero(1) == 2).all()
        assert [len(batch["image"]) for batch in epochs[0]] == [4, 3]
        assert not torch.equal(epochs[0][0]["vector"], epochs[1][0]["vector"])

    def test_each_tail_of_a_concat_dataset_mixes_all_its_samples(self):
        samples = cases(4)
        members = [Dataset(part, [CopyToDeviced(KEYS, "cpu"), mix_up()]) for part in (samples[:2], samples[2:])]
        (batch,) = ThreadDataLoader(ConcatDataset(members), batch_size=4, sampler=[0, 2, 1, 3])
        assert_blended(batch, stacked(samples, "image"))
        assert (batch["vector"] > 0).tolist() == [[True, True, False, False], [False, False, True, True]] * 2

    def test_device_transform_on_pairs(self):
        samples = cases(4)
        pairs = [(one["image"], one["vector"]) for one in samples]
        (batch,) = ThreadDataLoader(pairs, batch_size=4, device="cpu", device_transform=RandMixUp())
        assert_blended(dict(zip(("image", "vector"), batch, strict=True)), stacked(samples, "image"))
        assert (batch[1].diagonal() < 1).all()

    @pytest.mark.parametrize("step", [mix_up(), cut_mix(), paste(), RandMixUp()])
    def test_a_lone_sample_is_told_where_the_step_belongs(self, step):
        where = r"lone sample. Put it after CopyToDevice\(d\)"
        with pytest.raises(RuntimeError, match=where):
            step(cases(1)[0])
        dataset = CacheDataset(cases(2), [step, CopyToDevice("cpu")], progress=False)  # the cache stops before it
        with pytest.raises(RuntimeError, match=where):
            list(ThreadDataLoader(dataset, batch_size=2))

    def test_check_leaves_mixing_out_and_says_so(self):
        steps = [CopyToDeviced(KEYS, "cpu"), mt.RandFlipd("image", 0.5), mt.OneOf([mix_up(), cut_mix()])]
        report = check(steps, cases(2), batch_size=2)
        assert report.passed
        assert "RandCutMixd is left out" in str(report)


class _Louder(mt.MixUpd):
    def __call__(self, data):
        return {key: 2 * item for key, item in super().__call__(data).items()}


@pytest.mark.filterwarnings("ignore:Using a non-tuple sequence")
class TestStockMixers:
    MAKERS = {  # noqa: RUF012
        "MixUpd": lambda count: mt.MixUpd("image", count, 0.6),
        "CutMixd": lambda count: mt.CutMixd("image", count, label_keys="mask"),
        "CutOutd": lambda count: mt.CutOutd(["image", "mask"], count),
    }

    @pytest.mark.parametrize("size", [(9, 12), (6, 7, 5)])
    @pytest.mark.parametrize("name", MAKERS)
    @both_routes
    def test_they_equal_monai_on_the_collated_batch(self, name, size):
        make, flip, samples = self.MAKERS[name], mt.Flipd("image", 0), cases(5, size)
        stock = mt.Compose([make(5)]).set_random_state(0)
        ours = BatchCompose([flip, make(8)], strict=True).set_random_state(0)  # so these batches are short
        flipped = list_data_collate(
            [one | {"image": one["image"].flip(1)} for one in samples]
        )  # MetaTensors fail there
        for _ in range(4):
            got, want = ours(samples), stock(flipped)
            for key in KEYS:
                torch.testing.assert_close(plain(got[key]), plain(want[key]))

    @pytest.mark.parametrize("kind", [mt.MixUp, mt.CutMix, mt.CutOut])
    def test_array_forms(self, kind):
        images = stacked(cases(), "image")
        torch.testing.assert_close(run(kind(5), images), mt.Compose([kind(5)]).set_random_state(0)(images))

    @pytest.mark.parametrize("name", MAKERS)
    def test_they_run_on_a_device(self, name):
        assert run([CopyToDeviced(KEYS, "meta"), self.MAKERS[name](3)], cases(3))["image"].is_meta

    def test_cutmixd_needs_no_label_keys(self):
        want = run(mt.CutMixd("image", 5, label_keys="mask"), cases())["image"]
        assert not torch.equal(plain(want), plain(stacked(cases(), "image")))
        assert torch.equal(plain(run(mt.CutMixd("image", 5), cases())["image"]), plain(want))

    @both_routes
    def test_cutmixd_weights_a_class_vector_by_the_voxels_pasted(self):
        samples = [{"image": torch.full((1, 9, 12), float(row)), "vector": torch.eye(5)[row]} for row in range(5)]
        got = run(mt.CutMixd("image", 5, label_keys="vector"), samples)
        shares = torch.stack([plain(got["image"]).eq(row).flatten(1).float().mean(1) for row in range(5)], 1)
        assert (shares.amax(1) < 1).any()
        torch.testing.assert_close(plain(got["vector"]), shares)

    def test_mixupd_does_not_truncate_an_integer_mask(self):
        masks = [{"mask": torch.eye(5, dtype=torch.uint8)[row].view(5, 1, 1).expand(5, 3, 4)} for row in range(5)]
        torch.testing.assert_close(plain(run(mt.MixUpd("mask", 5), masks)["mask"]).sum(1), torch.ones(5, 3, 4))

    def test_a_subclass_is_called_on_the_batch(self):
        got = BatchCompose(_Louder("image", 5)).set_random_state(0)(cases())
        torch.testing.assert_close(got["image"], 2 * run(mt.MixUpd("image", 5), cases())["image"])
        with pytest.raises(RuntimeError, match="subclass"):
            run(_Louder("image", 5), cases())


def test_cutmix_after_a_resampling_pastes_the_resampled_partner():
    turn = mt.RandRotated("image", 1.0, prob=1.0)
    assert_pasted(run([turn, cut_mix()], cases()), plain(run([turn], cases())["image"]))
