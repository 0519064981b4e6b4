import monai.transforms as mt
import torch
from monai.data import MetaTensor

from monai_gpu import BatchCompose


def test_keys_share_their_moved_affines_only_if_those_are_equal_and_never_their_memory():
    keys, affine = ("a", "b", "c"), torch.diag(torch.tensor([0.3, 0.7, 1.1, 1.0], dtype=torch.float64))
    sample = {key: MetaTensor(torch.zeros(1, 3, 4, 5), affine=affine.clone()) for key in keys}
    sample["c"].affine[0, 3] = 1e-9
    flip = mt.RandFlipd(keys, 1.0, 0)
    chain = BatchCompose([flip])
    for axis in (0, 0, 1):
        flip.flipper.spatial_axis = axis
        got, want = chain([sample]), flip(sample)
        for key in keys:
            assert torch.equal(got[key].meta["affine"][0], want[key].affine)
            got[key].meta["affine"].zero_()
