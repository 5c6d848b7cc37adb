import pytest


@pytest.fixture
def device():
    from symgraph.backends.cuda.device import get_device

    return get_device()
