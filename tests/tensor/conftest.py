import warnings

import pytest


@pytest.fixture(autouse=True)
def no_quiet_fallback():
    """Code that fails to compile would run on NumPy, and pass. Host steps on the GPU are expected here."""
    warnings.filterwarnings("error", "symgraph is running on NumPy")
    warnings.filterwarnings("ignore", ".* has no GPU kernel")
