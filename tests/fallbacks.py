"""A pytest plugin: no test may pass because torch stood in for a faster backend.

A backend that gives way warns once in a process, and the test that meets the warning may filter or catch it. So the
warning is noted where it is issued, and from then on every test fails.
"""

import warnings

import pytest

WARNING = "monai_gpu uses its slower"
_unexpected = []


def pytest_configure(config):
    config.addinivalue_line("filterwarnings", f"error:{WARNING}")  # forked workers inherit this
    warn = warnings.warn

    def noting(message, category=None, stacklevel=1, *args, **kwargs):
        if str(message).startswith(WARNING):
            _unexpected.append(str(message))
        warn(message, category, max(stacklevel, 1) + 1, *args, **kwargs)

    warnings.warn = noting
    config.add_cleanup(lambda: setattr(warnings, "warn", warn))


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call(item):
    count = len(_unexpected)
    try:
        result = yield
    finally:
        if item.get_closest_marker("backend_falls_back"):
            del _unexpected[count:]
    if _unexpected:
        pytest.fail(f"A backend gave way in this test or an earlier one: {_unexpected[0]}", pytrace=False)
    return result
