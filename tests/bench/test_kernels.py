import pytest

from monai_gpu.bench import kernels
from tests.backends.engines import TRITON_VERSION, needs_triton

pytestmark = needs_triton

# Instructions a voxel of the single-purpose kernels in docs/performance.md. A lean one may take half as many again.
SINGLE_PURPOSE = {
    ("btcv", "copy, float32, scale"): 17.0,
    ("btcv", "copy, uint8"): 16.4,
    ("brats", "copy, float32, scale_nonzero scale scale"): 19.1,
    ("rotate3d", "linear, float32"): 81.1,
    ("rotate3d", "nearest, uint8"): 41.9,
    ("blur", "sweep z of 9, float32"): 25.7,
    ("blur", "sweep y of 9, float32"): 25.6,
    ("blur", "sweep x of 9, float32"): 30.3,
}
LISTING = """
        /*0000*/                   LDC R1, c[0x0][0x28] ;      /* 0x00000a00ff017b82 */
                                                               /* 0x000fe20000000800 */
        /*0010*/               @P0 EXIT ;                      /* 0x000000000000094d */
        /*0020*/                   NOP ;                       /* 0x0000000000007918 */
        /*0030*/              @!P1 LDG.E R2, desc[UR4][R2.64] ;
        /*0040*/                   EXIT ;
        /*0050*/                   MUFU.RCP R3, R2 ;
        /*0060*/                   RET.REL.NODEC R4 0x0 ;
        /*0070*/                   BRA 0x70;
"""


def test_instructions_are_counted_up_to_the_last_exit_and_without_padding():
    from monai_gpu.backends.triton_backend import offline

    assert offline.count_instructions(LISTING) == 4


@pytest.mark.slow
@pytest.mark.timeout(900)
@pytest.mark.skipif(TRITON_VERSION not in ((3, 8), (3, 9)), reason="the counts are of these compilers")
def test_the_common_passes_stay_near_single_purpose_kernels():
    rows = kernels.measure(sorted({name for name, _ in SINGLE_PURPOSE}), general=False)
    found = {(row["workload"], row["kernel"]): row for row in rows}
    ratios = {name: found[name]["lean"] / count for name, count in SINGLE_PURPOSE.items()}
    assert {name: ratio for name, ratio in ratios.items() if not 0.5 < ratio <= 1.5} == {}
    assert [name for name in SINGLE_PURPOSE if found[name]["lean_spills"]] == []
