"""`symgraph run`: the script's surroundings, and what is restored for it."""

import collections
import os
import pickle
import random
import subprocess
import sys
import zipfile

import numpy as np
import pytest

from symgraph.cli import main


def python2_array(data, shape):
    """A float32 array as Python 2 pickled it with protocol 2, its bytes in a `str`."""
    return (
        b"cnumpy.core.multiarray\n_reconstruct\ncnumpy\nndarray\nK\x00\x85U\x01b\x87R(K\x01K" + bytes([shape]) + b"\x85"
        b"cnumpy\ndtype\nU\x02f4K\x00K\x01\x87R(K\x03U\x01<NNNJ\xff\xff\xff\xffJ\xff\xff\xff\xffK\x00tb"
        b"\x89U" + bytes([len(data)]) + data + b"tb"
    )


def test_the_script_is_main_with_its_arguments_and_folder(command, write):
    write("sibling.py", "value = 3\n")
    source = """
        import pickle, sys, sibling, theano
        class Model: pass
        pickle.loads(pickle.dumps(Model()))
        print(__name__, sys.argv, sibling.value)
        sys.exit(7)
    """
    done = command(source, "--python2", "-h", "a b")
    assert (done.returncode, done.stdout) == (7, "__main__ ['script.py', '--python2', '-h', 'a b'] 3\n")


def test_a_traceback_starts_in_the_script(run):
    lines = run("def f():\n    1 / 0\nf()\n", fails=True).splitlines()
    assert lines[1].endswith('script.py", line 3, in <module>') and lines[-1].startswith("ZeroDivisionError")


def test_a_missing_script(capsys):
    assert main(["run", "absent.py"]) == 2
    assert "absent.py" in capsys.readouterr().err


def test_old_numpy_and_standard_library(run):
    source = """
        import collections, inspect, time
        import numpy as np
        assert np.float is float and np.int is int and np.Inf == np.inf and np.product([2, 3]) == 6
        assert np.cast['float32'](1).dtype == 'float32' and np.asscalar(np.ones(1)) == 1
        ragged = np.array([[1], [2, 3]])
        assert ragged.dtype == object and ragged[1] == [2, 3] and np.asarray([[1], []]).shape == (2,)
        assert np.array([np.ones((2, 1)), np.ones((2, 3))])[1].shape == (2, 3)
        assert np.array([1], copy=False) == 1 and np.linspace(0, 1, 3.).size == 3
        assert np.vstack(row for row in np.eye(2)).shape == (2, 2) and np.reshape([1], newshape=(1, 1)).ndim == 2
        assert np.fromstring(b'\\1', 'uint8') == 1 and np.fromstring('1 2', sep=' ').sum() == 3
        np.set_printoptions(threshold=np.nan)
        np.savez('saved', rows=[[1], [2, 3]], options={'a': 1})
        assert np.load('saved.npz')['options'].item() == {'a': 1}
        assert isinstance([], collections.Iterable) and inspect.getargspec(lambda a, **k: 0).keywords == 'k'
        time.clock()
        print([np.float64(.5)])
        np.array([[1], [2, 3]], dtype='float32')
    """
    lines = run(source, fails=True).splitlines()
    assert "line 17" in lines[1] and "inhomogeneous" in lines[-1]


@pytest.mark.parametrize("python2", [False, True])
def test_restorations_end_with_the_run(run, python2):
    def state():
        modules = [{**vars(module)} for module in (np, pickle, collections)]
        return modules, np.get_printoptions(), list(sys.path), sys.argv, sys.modules["__main__"], list(sys.meta_path)

    run("import numpy.lib, numpy.exceptions", python2=python2)
    before = state()
    run("import sys; sys.path.append('more'); 1 / 0", python2=python2, fails=True)
    assert state() == before and not hasattr(np, "float") and not hasattr(sys, "maxint")


def test_threads_and_exit_handlers_keep_the_restorations(command):
    source = """
        import atexit, threading, time, numpy
        atexit.register(lambda: print(numpy.int(2)))
        threading.Thread(target=lambda: time.sleep(.05) or print(numpy.float(1))).start()
    """
    assert command(source).stdout == "1.0\n2\n"


def test_python2_pickles(run, write):
    for name, data in ("plain", np.float32([0.3, -1]).tobytes()), ("like_text", b"\xc3\xa9\x00\x00"):
        write(name, b"\x80\x02" + python2_array(data, len(data) // 4) + b".")
    write("words", b"(dp0\nS'caf\\xc3\\xa9'\np1\nI3\ns.")
    source = """
        import cPickle as pickle
        print pickle.load(open('plain', 'rb')), pickle.load(open('words')), pickle.loads(open('words').read())
        print list(pickle.load(open('like_text')).tostring())
    """
    assert run(source, python2=True) == "[ 0.3 -1. ] {'café': 3} {'café': 3}\n[195, 169, 0, 0]\n"


def test_a_shared_variable_that_theano_pickled(run, write):
    def instance(module, name, /, **fields):
        items = b"".join(b"U" + bytes([len(key)]) + key.encode() + value for key, value in fields.items())
        return f"c{module}\n{name}\n".encode() + b")\x81}(" + items + b"ub"

    kind = instance("theano.tensor.type", "TensorType", dtype=b"U\x07float32", broadcastable=b"\x89\x85", name=b"N")
    storage = b"]" + python2_array(np.float32([1, 2]).tobytes(), 2) + b"a"
    container = instance("theano.gof.link", "Container", type=kind, storage=storage, strict=b"\x89", readonly=b"\x89")
    tag = b"(ctheano.gof.utils\nscratchpad\no}b"
    fields = {"type": kind, "container": container, "name": b"U\x01w", "owner": b"N", "index": b"N", "tag": tag}
    write("w.pkl", b"\x80\x02" + instance("theano.tensor.sharedvar", "TensorSharedVariable", **fields) + b".")
    source = """
        import cPickle, theano
        w = cPickle.load(open('w.pkl', 'rb'))
        theano.function([], updates={w: 2 * w})()
        print w, cPickle.loads(cPickle.dumps(w)).get_value()
    """
    assert run(source, python2=True) == "w [2. 4.]\n"


def test_pkl_utils_reads_theanos_archives_and_its_own(run, tmp_path):
    with zipfile.ZipFile(tmp_path / "old.zip", "w") as archive:
        archive.writestr("pkl", b"(Pndarray.layer.W\nPndarray.layer.W\nl.")
        with archive.open("layer.W", "w") as member:
            np.save(member, np.arange(3))
    source = """
        import numpy as np, theano
        from theano.misc import pkl_utils
        a, b = pkl_utils.load(open('old.zip'))
        with open('new.zip', 'w+') as f:
            pkl_utils.dump([theano.shared(a * 2., 'w'), theano.shared(a * 3.)], f)
        w, v = pkl_utils.load(open('new.zip', 'r'))
        theano.function([], updates={w: w + v})()
        print a is b, w, w.get_value(), np.load('new.zip')['array_1']
    """
    assert run(source, python2=True) == "True w [ 0.  5. 10.] [0. 3. 6.]\n"


@pytest.mark.parametrize(
    "name, is_theanos",
    [("theano.scalar.basic Tanh", True), ("theano.misc.frozendict frozendict", True), ("os Net", False)],
)
def test_a_pickle_of_theanos_graph_is_refused_with_advice(run, write, name, is_theanos):
    write("model.pkl", f"c{name} .".replace(" ", "\n").encode())
    error = run("import pickle\npickle.load(open('model.pkl', 'rb'))", fails=True)
    assert ("save the get_value() of each parameter" in error) == is_theanos


def test_the_file_that_asks_for_a_missing_gpu_is_named(command, write):
    write(".theanorc", "[global]\ndevice = gpu99\n")
    done = command("import theano\nx = theano.tensor.vector()\ntheano.function([x], 2 * x)", SYMGRAPH_FLAGS="")
    assert done.returncode == 1 and ".theanorc, line 2" in done.stderr.splitlines()[-1]


def test_unbuffered_output(write, tmp_path):
    write("script.py", "import os\nprint('step 1')\nos._exit(0)")
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONUNBUFFERED"}
    line = [sys.executable, "-m", "symgraph", "run", "-u", "script.py"]
    assert subprocess.check_output(line, cwd=tmp_path, env=environment, text=True, timeout=120) == "step 1\n"


@pytest.mark.parametrize(
    "use",
    [
        "theano.function([x], updates=[(b, b - T.grad(T.dot(x, w).sum() * b, b))])",
        "theano.scan(lambda h: T.dot(h, w), outputs_info=x, n_steps=2)",
        "theano.function([], x * 2, givens={x: w[0]})",
        "theano.ifelse.ifelse(b > 0, x, w[0])",
    ],
)
def test_a_weight_that_numpy_2_widened_is_named(run, use):
    source = f"""
        import numpy as np, theano, theano.tensor as T
        theano.config.floatX = 'float32'
        w = theano.shared(np.ones((2, 2), 'float32') / np.sqrt(2), 'w')
        x, b = T.vector('x'), theano.shared(np.float32(1))
        {use}
    """
    error = run(source, fails=True)
    assert "script.py:3" in error and "NumPy 2" in error


def test_names_that_other_libraries_dropped(command):
    source = """
        import numpy as np, scipy.misc
        from sklearn.cross_validation import train_test_split, KFold, StratifiedKFold
        from sklearn.externals import joblib
        from sklearn.grid_search import GridSearchCV
        print(scipy.misc.logsumexp([0.]), len(train_test_split([1, 2])), joblib.__name__)
        print(scipy.zeros(1), scipy.random is np.random, scipy.linalg is np.linalg, hasattr(scipy, 'nothing'))
        print(*(test for _, test in [*KFold(5, n_folds=2, random_state=1), *StratifiedKFold([0, 0, 1, 1], 2.0)]))
    """
    assert command(source).stdout == "0.0 2 joblib\n[0.] True False False\n[0 1 2] [3 4] [0 2] [1 3]\n"


# The expected values are SciPy 1.2's.
IMAGES = {
    "imsave('a.png', [[-1., 0., 1.]]) or imread('a.png')": [[0, 128, 255]],
    "imsave('a.png', np.array([[[0, 2, 4], [1, 3, 5]]])) or scipy.ndimage.imread('a.png')": [
        [[0, 102, 204], [51, 153, 255]]
    ],
    "toimage(np.uint8([[[9, 8, 7]]])).convert('P', palette=1).save('a.png') or imread('a.png')": [[[9, 8, 7]]],
    "fromimage(toimage(np.array([[-5., 7.4, 300.]]), cmin=0, cmax=255))": [[0, 7, 255]],
    "imresize(np.array([[1., 3.]]), (1, 4))": [[0, 64, 191, 255]],
    "imresize(np.array([[1., 3.]]), 2., 'nearest', 'F')": [[1, 1, 3, 3]] * 2,
    "imresize(np.full((2, 4), 9, 'uint8'), 50)": [[9, 9]],
    "imrotate(np.uint8([[1, 2], [3, 4]]), 90)": [[2, 4], [1, 3]],
}


@pytest.mark.parametrize("expression", IMAGES)
def test_images_through_scipy(run, expression):
    pytest.importorskip("PIL")
    source = f"import numpy as np, scipy.ndimage\nfrom scipy.misc import *\nprint(({expression}).tolist())"
    assert eval(run(source)) == IMAGES[expression]


def test_a_star_import_of_numpy_spares_pythons_own_names(run):
    assert run("from numpy import *\nprint(max(-1, 0), type(round(1.2)), Inf)") == "0 <class 'int'> inf\n"


def test_random_takes_arrays_and_numpy_seeds(run):
    source = """
        import random, numpy as np
        random.seed(np.int64(1))
        assert random.sample(np.arange(9), 4) == random.Random(np.int64(1)).sample(set(range(9)), 4)
        print(random.Random(1).sample(np.arange(9), 4))
    """
    assert run(source) == f"{random.Random(1).sample(range(9), 4)}\n"


def test_theanos_copy_of_six(run, write):
    write("six/__init__.py", "PY3 = True")
    write("six/moves.py", "xrange = range")
    source = "from theano.compat import six\nfrom theano.compat.six.moves import xrange\nprint(six.PY3, xrange(2))"
    assert run(source) == "True range(0, 2)\n"


def test_h5py_gives_back_the_bytes_that_it_was_given(run):
    pytest.importorskip("h5py")
    source = """
        import h5py
        attributes = h5py.File('a.h5', 'w').attrs
        attributes.update(one='é'.encode(), many=[b'a', b'bc'], text='é', number=1, none=[])
        assert not attributes['none'] and h5py.File('b.h5', 'w').create_dataset('x', data=3).value == 3
        print(attributes['one'], attributes['many'].tolist(), attributes['text'], attributes['number'])
    """
    assert run(source) == "b'\\xc3\\xa9' [b'a', b'bc'] é 1\n"


def test_yaml_needs_no_loader(run):
    pytest.importorskip("yaml")
    assert run("import yaml\nprint(yaml.load(yaml.dump({'shape': (1, 2)})))") == "{'shape': (1, 2)}\n"


def test_keras_can_flip_its_kernels(run, write):
    for name in ("__init__", "utils/__init__", "utils/conv_utils"):
        write(f"keras/{name}.py", "")
    source = """
        import numpy as np
        from keras.utils.conv_utils import convert_kernel
        print(convert_kernel(np.arange(8).reshape(2, 2, 1, 2)).ravel())
    """
    assert run(source) == "[6 7 4 5 2 3 0 1]\n"


def test_blocks_can_reach_a_loops_initial_state(run, write):
    write("blocks/__init__.py", "")
    write("blocks/bricks/__init__.py", "")
    source = """
        import theano
        def apply(start, return_initial_states):
            return theano.scan(lambda total: (total * 2, -total), outputs_info=[start, None], n_steps=2)[0]
    """
    write("blocks/bricks/recurrent.py", source)
    source = """
        import theano.tensor as T
        from blocks.bricks.recurrent import apply
        states, others = apply(T.constant(1.), True)
        assert isinstance(states.owner.op, T.subtensor.Subtensor)
        print(states.owner.inputs[0].eval(), states.eval(), others.eval(), apply(T.constant(1.), False)[0].eval())
    """
    assert run(source) == "[1. 2. 4.] [2. 4.] [-1. -2.] [2. 4.]\n"
