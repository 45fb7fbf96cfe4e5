import atexit
import os
import shutil
import tempfile

from tests.hub.stand_in import Hub

# Set before the libraries read them. No test sees the user's token or cache, or any hub but the stand-in, and
# parallel tests get a core each.
HUB, HOME = Hub(), tempfile.mkdtemp()
atexit.register(shutil.rmtree, HOME, ignore_errors=True)
for name in [name for name in os.environ if name.startswith(("HF_", "HUGGING"))]:
    del os.environ[name]
os.environ |= {
    "HF_ENDPOINT": HUB.url,
    "HF_HOME": HOME,
    "HF_HUB_OFFLINE": "1",
    "HF_HUB_DISABLE_XET": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "HF_HUB_DISABLE_PROGRESS_BARS": "1",
    "HF_DATASETS_DISABLE_PROGRESS_BARS": "1",
    "GRADIO_ANALYTICS_ENABLED": "False",
    "WANDB_MODE": "offline",
    "WANDB_ERROR_REPORTING": "false",
    "OMP_NUM_THREADS": "1",
    "GLOO_SOCKET_IFNAME": "lo",
}

import pytest  # noqa: E402
import torch  # noqa: E402
from hypothesis import settings  # noqa: E402

from m4.distributed.devices import exact_convolutions  # noqa: E402
from tests.runs import write_config, write_documents  # noqa: E402
from tests.tiny import Backbones  # noqa: E402

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=40, database=None)
settings.load_profile("seeded")


def pytest_addoption(parser):
    parser.addoption("--cuda", action="store_true", help="run the tests that take a device, and only those, on the GPU")


def pytest_configure(config):
    if not config.getoption("--cuda"):
        os.environ["CUDA_VISIBLE_DEVICES"] = ""
    elif not torch.cuda.is_available():
        raise pytest.UsageError("--cuda: torch sees no GPU.")


def pytest_collection_modifyitems(config, items):
    if config.getoption("--cuda"):
        config.hook.pytest_deselected(items=[item for item in items if "device" not in item.fixturenames])
        items[:] = [item for item in items if "device" in item.fixturenames]


@pytest.fixture
def device(request):
    """Where runs and commands go by themselves: with --cuda the GPU, which is hidden otherwise."""
    with exact_convolutions():
        yield torch.device("cuda", 0) if request.config.getoption("--cuda") else torch.device("cpu")


@pytest.fixture(scope="session")
def stand_in():
    return HUB


@pytest.fixture(scope="session")
def backbones(tmp_path_factory):
    return Backbones(tmp_path_factory.mktemp("backbones"))


@pytest.fixture
def config(tmp_path, backbones):
    """A run of ten steps on interleaved documents."""
    return write_config(tmp_path / "run.yaml", backbones, write_documents(tmp_path / "documents"))
