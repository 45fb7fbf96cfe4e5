import os

# Set before the libraries read them: no test reaches the hub, and parallel tests get a core each.
os.environ |= {"HF_HUB_OFFLINE": "1", "HF_HUB_DISABLE_PROGRESS_BARS": "1", "OMP_NUM_THREADS": "1"}
os.environ |= {"CUDA_VISIBLE_DEVICES": "", "GLOO_SOCKET_IFNAME": "lo"}

import pytest
from hypothesis import settings

from tests.runs import write_config, write_documents
from tests.tiny import Backbones

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=40, database=None)
settings.load_profile("seeded")


@pytest.fixture(scope="session")
def backbones(tmp_path_factory):
    return Backbones(tmp_path_factory.mktemp("backbones"))


@pytest.fixture
def config(tmp_path, backbones):
    """A run of ten steps on interleaved documents."""
    return write_config(tmp_path / "run.yaml", backbones, write_documents(tmp_path / "documents"))
