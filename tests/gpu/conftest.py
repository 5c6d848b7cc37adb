import pytest

from symgraph import config


@pytest.fixture
def device():
    from symgraph.backends.cuda.device import get_device

    return get_device()


@pytest.fixture
def on_gpu():
    """Functions compile for the GPU, in float32. The pool is off, since it would hide overruns and stale reads."""
    config.device, config.floatX, config.cuda.pool = "cuda", "float32", False


@pytest.fixture
def no_fallback(monkeypatch):
    """A call that ran on the interpreter would agree with the interpreter."""
    from symgraph.backends.plan.segment import Segment

    monkeypatch.setattr(Segment, "_interpret", lambda *_: pytest.fail("the call ran on NumPy"))
