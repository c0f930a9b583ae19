import os
import sys
from pathlib import Path

import pytest
import stacks
from hypothesis import settings

os.environ["QNN_SDK_ROOT"] = ""  # keeps ExecuTorch from downloading the SDK
settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")

QUICK = Path(__file__).resolve().with_name("quick")
# With None in sys.modules, importing a package raises ImportError.
BLOCKED = dict.fromkeys(["torch", "torchao", "executorch"])


def pytest_configure(config):
    paths = [Path(config.invocation_params.dir, argument).resolve() for argument in config.args]
    if all(path.is_relative_to(QUICK) for path in paths):
        sys.modules.update(BLOCKED)
        return
    import torch
    from haste import hasten

    hasten()
    torch.set_num_threads(1)  # the tests run in several processes
    # Qualcomm's backend turns this off on some CPUs, which would move calibrated scales by a bit.
    torch.backends.mkldnn.enabled = False


@pytest.fixture(autouse=True)
def in_temporary_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture(autouse=True)
def quick_tests_have_no_torch(request, monkeypatch):
    """This holds too when they run in one process with the tests that have imported it."""
    if request.path.resolve().is_relative_to(QUICK):
        for name in BLOCKED:
            monkeypatch.setitem(sys.modules, name, None)


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Recipes are slow to build, so the tests that share them run in one process."""
    for item in items:
        if "recipe" in item.fixturenames:
            item.add_marker(pytest.mark.xdist_group("recipes"))
        if reason := stacks.obstacle(item.nodeid.partition("@")[0]):
            expected = pytest.RaisesExc(check=stacks.is_no_crash_of_ours)
            item.add_marker(pytest.mark.xfail(reason=reason, strict=True, raises=expected))
