"""The parity tests must test the fast backend, and fail where torch stands in for it."""

import subprocess
import sys
from pathlib import Path
from xml.etree import ElementTree

import monai.transforms as mt
import pytest

from monai_gpu import BatchCompose, CopyToDeviced
from tests.backends.engines import ENGINES
from tests.parity.harness import KEYS, scan

BROKEN_RUN = """
import sys, pytest
sys.modules["numba"] = None
sys.exit(pytest.main(sys.argv[1:]))
"""


@pytest.mark.parametrize("engine", ENGINES)
def test_the_backend_that_is_asked_for_is_used(engine):
    chain = BatchCompose([CopyToDeviced(KEYS, engine.device), mt.Flipd(KEYS)], backend=engine.name)
    assert f"{engine.device}, {engine.name}" in chain.explain([scan((5, 6))])


@pytest.mark.slow
@pytest.mark.parametrize("warnings", [[], ["-W", "ignore"]], ids=["warnings raise", "warnings are ignored"])
def test_every_parity_test_fails_without_numba(warnings, tmp_path):
    test, report = "tests/parity/test_hard_inputs.py::test_other_containers", tmp_path / "report.xml"
    command = [sys.executable, "-c", BROKEN_RUN, test, "-p", "no:cacheprovider", f"--junitxml={report}", *warnings]
    done = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, encoding="utf-8", check=False)
    cases = list(ElementTree.parse(report).iter("testcase"))
    assert len(cases) > 1, done.stdout
    for case in cases:
        assert "torch backend on cpu, not numba" in case.find("failure").get("message"), done.stdout
