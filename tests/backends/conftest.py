from dataclasses import replace

import pytest

from symgraph.backends.c import module
from symgraph.backends.plan.segment import Segment


@pytest.fixture
def modules(monkeypatch):
    """The programs that the test translates to C."""
    found, create = [], module.CModule.__init__
    monkeypatch.setattr(module.CModule, "__init__", lambda self, *given: found.append(self) or create(self, *given))
    return found


@pytest.fixture
def verified(monkeypatch):
    """Every program is verified and starts from poisoned memory. None falls back on NumPy."""
    create = Segment.__init__

    def poisoned(self, graph, options, device):
        create(self, graph, replace(options, poison=True), device)

    monkeypatch.setattr(Segment, "__init__", poisoned)
    monkeypatch.setattr("symgraph.backends.notices.Notices.fell_back", lambda _, reason, node: pytest.fail(reason))
