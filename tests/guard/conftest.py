import pytest

import symgraph


@pytest.fixture(autouse=True)
def guarded_float32(request, restore_flags):
    """Functions are guarded, and run on NumPy unless the test asks for a back end."""
    symgraph.config.floatX, symgraph.config.mode = "float32", "nanguard"
    if "backend" not in request.fixturenames and "native" not in request.fixturenames:
        symgraph.config.cc = ""


@pytest.fixture(params=["c", pytest.param("cuda", marks=pytest.mark.cuda)])
def native(request):
    symgraph.config.device = {"c": "cpu", "cuda": "cuda"}[request.param]
    return request.param


@pytest.fixture
def report_of():
    def call(function, *arguments):
        with pytest.raises(symgraph.NanGuardError) as raised:
            function(*arguments)
        assert "unexplained" not in raised.value.report.causes, raised.value
        assert len(str(raised.value).splitlines()) <= 50
        return raised.value.report

    return call
