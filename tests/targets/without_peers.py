"""A pytest plugin for testing an installed wheel without onnxruntime and the other peers.

A test is skipped at the point where it asks for one of them.
"""

import sys

import pytest

ABSENT = {"onnxruntime", "dask", "distributed", "joblib", "pandas", "tokenizers", "jinja2"}


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call():
    try:
        return (yield)
    except ModuleNotFoundError as error:
        if error.name not in ABSENT:
            raise
        pytest.skip(f"needs {error.name}")


pytest_runtest_setup = pytest_runtest_call


class Module(pytest.Module):
    def collect(self):
        try:
            return super().collect()
        except self.CollectError as error:
            if (name := getattr(error.__cause__, "name", None)) not in ABSENT:
                raise
            pytest.skip(f"needs {name}", allow_module_level=True)


def pytest_pycollect_makemodule(module_path, parent):
    return Module.from_parent(parent, path=module_path)


def pytest_report_header():
    import ortpy
    from ortpy._kernels.runtime.core import TARGET

    assert ortpy.__file__.startswith(sys.prefix), "the installed wheel is what must be tested"
    return f"{ortpy.__file__}\n{TARGET}"
