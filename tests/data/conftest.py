import pytest
from monai.utils import set_determinism

from tests.data.support import write_scans


@pytest.fixture(autouse=True)
def _forked(forked):
    """Most datasets here hold closures, which MONAI's loader could not send either. Other methods are named."""


@pytest.fixture(scope="session")
def scans(tmp_path_factory):
    return write_scans(tmp_path_factory.mktemp("scans"))


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
def device(request):
    return request.param


@pytest.fixture
def determinism():
    yield set_determinism
    set_determinism(None)
