"""With a GPU the kernels run on it. Without one they run in Triton's interpreter."""

import gc
import os
import tempfile

import pytest

if "PYTEST_XDIST_WORKER" in os.environ:  # read at import, here and in each process that a test starts
    os.environ["OMP_NUM_THREADS"] = os.environ["OPENBLAS_NUM_THREADS"] = "1"

import torch

HAS_GPU = torch.cuda.is_available()
if not HAS_GPU:
    os.environ["TRITON_INTERPRET"] = "1"
if "PYTEST_XDIST_WORKER" in os.environ:
    torch.set_num_threads(1)
_TABLES = tempfile.TemporaryDirectory()  # so that no test, and no process that one starts, meets the user's own
os.environ["TRUETILE_TABLES"] = _TABLES.name


def pytest_configure(config):
    """A worker that runs out of tests takes another's. `addopts` could say so only where xdist is installed."""
    if config.getoption("dist", None) == "load":
        config.option.dist = "worksteal"


def pytest_collection_modifyitems(items):
    items.sort(key=lambda item: item.get_closest_marker("long") is None)


def pytest_collection_finish():
    """Spare the garbage collector from walking torch, Triton and transformers again and again."""
    gc.collect()
    gc.freeze()


def pytest_unconfigure():
    gc.unfreeze()  # or Triton's bindings would report their objects as leaked


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not HAS_GPU:
        pytest.skip("needs a GPU")


@pytest.fixture(scope="session")
def device():
    """Where the kernels run."""
    return torch.device("cuda:0" if HAS_GPU else "cpu")


@pytest.fixture
def own_tables(tmp_path, monkeypatch):
    """An empty folder for the user's tuning tables, which is forgotten afterwards."""
    from truetile.planning import reread_tables

    monkeypatch.setenv("TRUETILE_TABLES", str(tmp_path / "tables"))
    reread_tables()
    yield tmp_path / "tables"
    reread_tables()


@pytest.fixture
def references():
    """Run ops on CPU tensors as the PyTorch references."""
    from truetile.runtime.device import cpu_as

    with cpu_as(None):
        yield


@pytest.fixture(params=["kernel", "reference"])
def anywhere(request, device):
    """A device for a test that must hold of the kernels and of the references alike."""
    if request.param == "kernel":
        return device
    request.getfixturevalue("references")
    return torch.device("cpu")


@pytest.fixture
def poisoned(monkeypatch):
    """Fill every fresh buffer with NaN or a wild integer, so that an element nobody wrote shows."""

    def poisoning(make):
        def made(*arguments, **options):
            tensor = make(*arguments, **options)
            wild = float("nan") if tensor.is_floating_point() else 1 if tensor.element_size() == 1 else 0x7A7A
            return tensor.fill_(wild)

        return made

    for owner, name in ((torch, "empty"), (torch, "empty_like"), (torch.Tensor, "new_empty")):
        monkeypatch.setattr(owner, name, poisoning(getattr(owner, name)))
