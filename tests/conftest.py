import gc
import os
import tempfile
from pathlib import Path

import pytest

# These are set before any library reads them, and subprocesses inherit them.
_cache_root = tempfile.TemporaryDirectory(prefix="mmseq2set-tests-")
os.environ["HF_DATASETS_CACHE"] = f"{_cache_root.name}/datasets"
os.environ["HF_MODULES_CACHE"] = f"{_cache_root.name}/modules"
os.environ["MMSEQ2SET_CACHE"] = f"{_cache_root.name}/features"
os.environ["HF_UPDATE_DOWNLOAD_COUNTS"] = "0"
os.environ["ORT_DISABLE_TELEMETRY"] = "1"
os.environ["HF_HUB_ETAG_TIMEOUT"] = "300"  # httpcore2 overflows on a very large inherited value
if "PYTEST_XDIST_WORKER" in os.environ:
    os.environ["OMP_NUM_THREADS"] = "1"  # each worker has one core
# Tests run on the CPU, whose tolerances they assume. `MMSEQ2SET_TEST_CUDA=1 ./run test -k cuda` runs those for a GPU.
if not os.environ.get("MMSEQ2SET_TEST_CUDA"):
    os.environ["CUDA_VISIBLE_DEVICES"] = ""


@pytest.fixture(scope="module", autouse=True)
def freeze_surviving_objects():
    """Exempt the imported libraries from garbage collection, which Accelerate runs in full after every training run."""
    gc.collect()
    gc.freeze()


def pytest_unconfigure():
    gc.unfreeze()  # extension modules report frozen objects as leaks


@pytest.fixture(scope="session")
def real_data():
    """The directory of real data sets, which the project may not redistribute."""
    if not os.environ.get("MMSEQ2SET_TEST_DATA"):
        pytest.skip("MMSEQ2SET_TEST_DATA is not set")
    return Path(os.environ["MMSEQ2SET_TEST_DATA"]).resolve()


@pytest.fixture(scope="session")
def text_encoder(tmp_path_factory):
    """The directory of a tiny random BERT, whose vocabulary is `tiny.VOCABULARY`."""
    from tiny import save_tiny_bert

    return save_tiny_bert(tmp_path_factory.mktemp("bert"))
