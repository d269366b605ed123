import warnings

import pytest
from serving import serving
from tiny_models import write_tiny_model

import truetile
from truetile.runtime.device import cpu_as


@pytest.fixture(autouse=True)
def legacy_endpoint():
    """OpenAI's client warns of each call to /v1/completions."""
    warnings.filterwarnings("ignore", "deprecated$", DeprecationWarning)


@pytest.fixture(scope="session")
def model(tmp_path_factory):
    return write_tiny_model(tmp_path_factory.mktemp("served"), num_hidden_layers=1)


@pytest.fixture
def engine(model, references):
    """A fresh one, which no server drives yet."""
    return truetile.load(model, device="cpu")


@pytest.fixture(scope="module")
def served(model):
    with cpu_as(None):
        engine = truetile.load(model, device="cpu")
    with serving(engine) as endpoint:
        yield endpoint
