import os

os.environ["QNN_SDK_ROOT"] = ""  # keeps ExecuTorch from downloading the SDK

import pytest
import torch
from hypothesis import settings

torch.set_num_threads(1)  # the tests run in several processes
# Qualcomm's backend turns this off on some CPUs, which would move calibrated scales by a bit.
torch.backends.mkldnn.enabled = False
settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


@pytest.fixture(autouse=True)
def in_temporary_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Recipes are slow to build, so the tests that share them run in one process."""
    for item in items:
        if "recipe" in item.fixturenames:
            item.add_marker(pytest.mark.xdist_group("recipes"))
