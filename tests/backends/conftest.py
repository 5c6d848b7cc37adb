import pytest

from symgraph.backends.c import module


@pytest.fixture
def modules(monkeypatch):
    """The programs that the test translates to C."""
    found, create = [], module.CModule.__init__
    monkeypatch.setattr(module.CModule, "__init__", lambda self, *given: found.append(self) or create(self, *given))
    return found
