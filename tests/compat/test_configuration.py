"""`THEANO_FLAGS`, `.theanorc` and `theano.config`."""

import warnings

import pytest

from symgraph import config
from symgraph.compat import configuration
from symgraph.flags import FlagError


@pytest.fixture(autouse=True)
def fresh(monkeypatch):
    monkeypatch.setattr(configuration, "_noticed", set())
    monkeypatch.setattr(configuration, "_obsolete_values", dict(configuration.OBSOLETE_FLAGS))


@pytest.fixture
def read(write):
    """Reads an rc file and a value of THEANO_FLAGS, and gives the warnings."""

    def read_both(rc="", flags=""):
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            configuration.read_environment({"THEANORC": str(write("rc", rc)), "THEANO_FLAGS": flags})
        return [str(warning.message) for warning in caught]

    return read_both


def test_theanos_words(read):
    rc = "[global]\ndevice = gpu1\nfloatX = float64\ncxx =\n[NanGuardMode]\nbig_is_error = True\n"
    assert read(rc, "floatX=float32,mode=NanGuardMode") == []
    assert (config.device, config.floatX, config.mode, config.cc) == ("cuda1", "float32", "nanguard", "")
    assert config.nanguard.big_is_error


def test_obsolete_flags_get_one_notice(read):
    rc = """
        [global]
        optimizer_excluding = cudnn:stabilize
        optimizer_including = conv_gemm
        base_compiledir = /nowhere
        [lib]
        cnmem = 0.8
        [nvcc]
        fastmath = True
    """
    (notice,) = read(rc, "cuda.root=/usr/local/cuda,lib.cnmem=1")
    for name in (
        "optimizer_excluding=cudnn",
        "optimizer_including=conv_gemm",
        "lib.cnmem",
        "nvcc.fastmath",
        "cuda.root",
    ):
        assert notice.count(name) == 1
    assert (config.optimizer_excluding, config.optimizer_including) == ("stabilize", "")
    assert config.base_compiledir != "/nowhere" and read(rc) == []


@pytest.mark.parametrize("section", ["global", "nvcc", "mode", "DebugMode"])
def test_a_misplaced_guard_is_an_error_with_the_hint(read, section):
    with pytest.raises(FlagError, match=r"line 2.*write mode=nanguard"):
        read(f"[{section}]\nNanGuardMode = True\n")


def test_other_mistakes(read):
    assert "Did you mean floatX" in read("[nvcc]\nfloatX = float32\n")[0]
    assert "Did you mean device" in read(flags="devcie=cpu")[0]
    with pytest.raises(FlagError, match="THEANO_FLAGS"):
        read(flags="floatX=half")


def test_precedence(read):
    config.set("mode", "nanguard", "SYMGRAPH_FLAGS")
    config.set("floatX", "float32", "/home/me/.symgraphrc, line 1")
    config.set("optimizer", "none", "/home/me/.symgraphrc, line 2")
    read("floatX = float64\n", "mode=FAST_RUN,optimizer=fast_compile")
    assert (config.mode, config.floatX, config.optimizer) == ("nanguard", "float32", "fast_compile")


def test_flags_are_read_from_home_when_theano_is_imported(command, write):
    write(".theanorc", "[global]\nfloatX = float32\n[lib]\ncnmem = 1\n")
    source = """
        import os
        os.environ['THEANO_FLAGS'] = 'mode=NanGuardMode'
        import theano.tensor as T, symgraph
        print(T.vector().dtype, symgraph.config.mode)
    """
    done = command(source, THEANO_FLAGS="floatX=float64")
    assert done.stdout == "float32 nanguard\n"
    assert "script.py:3" in done.stderr and done.stderr.count("lib.cnmem") == 1


def test_theano_config(theano):
    theano.config.floatX = "float32"
    assert theano.config.mode == "FAST_RUN" and theano.config.mode != "FAST_COMPILE"
    theano.config.NanGuardMode.inf_is_error = False
    assert config.floatX == "float32" and not config.nanguard.inf_is_error
    assert theano.config.dnn.conv.algo_fwd == "small" and theano.config.cuda.root == "" and theano.config.cuda.pool
    with pytest.warns(UserWarning, match="exception_verbosity"):
        theano.config.exception_verbosity = "high"
    assert theano.config.exception_verbosity == "high" and not hasattr(theano.config, "nothing")
    with pytest.raises(AttributeError, match="Did you mean floatX"):
        theano.config.flaotX = "float64"


@pytest.mark.filterwarnings("ignore:These Theano flags")
def test_change_flags(theano):
    @theano.configparser.change_flags(floatX="float32", allow_gc=False)
    def inside():
        return theano.config.floatX, theano.config.allow_gc

    assert inside() == inside() == ("float32", False)
    assert (theano.config.floatX, theano.config.allow_gc) == ("float64", True)
