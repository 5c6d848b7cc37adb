"""`symgraph run --python2`. The expected values are those that Python 2.7 defines."""

import functools
import os
import re
import sys

import pytest


@pytest.fixture
def run2(run):
    return functools.partial(run, python2=True)


EXPRESSIONS = {
    "(np.ones(1, 'f') / np.sqrt(2)).dtype.name, (np.int64(2) * np.ones(1, 'f')).dtype.name": "('float32', 'float32')",
    "(np.ones(1, 'f') * np.ones(1)).dtype.name, (np.ones(1, 'i') * np.sqrt(2)).dtype.name": "('float64', 'float64')",
    "__import__('math').floor(7.5) / 2, __import__('math').ceil(2)": "(3.5, 2.0)",
    "np.ones(2) == None, np.ones(2) != None, list(np.array([1, None]) == None)": "(False, True, [False, True])",
    "np.zeros((round(1.6), 3.)).reshape(3., -1).shape": "(3, 2)",
    "np.arange(5)[round(.6):np.ceil(2.5)].tolist(), {1.5: 2}[float(1.5)]": "([1, 2], 2)",
    "np.eye(2)[[slice(None), 1]].tolist(), np.eye(2)[list([1, 1])].shape": "([0.0, 1.0], (2, 2))",
    "7 / 2, -7 / 2, 7 / 2., 7L / 2, True / 2": "(3, -4, 3.5, 3, 0)",
    "(np.arange(4) / 2).tolist(), np.int32(7) / 2, np.float32(7) / 2": "([0, 0, 1, 1], 3, 3.5)",
    "([3, 5] / np.array([2, 2])).tolist()": "[1, 2]",
    "0777, 0xffL, 1 <> 2, `1 + 1`, ur'a\\b'": "(511, 255, True, '2', 'a\\\\b')",
    "'C:\\Users\\new'": "'C:\\\\Users\\new'",
    "range(2) + range(1), zip([1], [2])[0], map(str, [1]) + filter(None, [0, 2])": "([0, 1, 0], (1, 2), ['1', 2])",
    "map(None, [1, 2], [3]), filter(str.isdigit, 'a1')": "([(1, 3), (2, None)], '1')",
    "{1: 2}.keys() + {1: 2}.values() + {1: 2}.items()": "[1, 2, (1, 2)]",
    "list({1: 2}.iteritems()), {1: 2}.has_key(1), {1: 2}.itervalues().next()": "([(1, 2)], True, 2)",
    "round(2.5), round(-0.5), round(2.675, 2), round(1250, -2)": "(3.0, -1.0, 2.67, 1300.0)",
    "None < 0, 1 > None, None >= None, 5 < 'a', max(None, -1), cmp(1, 2)": "(True, True, True, True, -1, -1)",
    "sorted([1, 3, 2], lambda a, b: b - a), sorted('ba', key=ord, reverse=True)": "([3, 2, 1], ['b', 'a'])",
    "map(lambda (a, b): a + b, [(1, 2)]), [x for x, y in (1, 0), (2, 0) if x]": "([3], [1, 2])",
    "reduce(max, xrange(3)), long(2)": "(2, 2)",
    "isinstance('a', basestring), isinstance('a', unicode), unicode('a', 'utf8')": "(True, True, 'a')",
    "'a'.decode('utf-8').encode('utf-8') + '!', u'\\xe9a'.encode('ascii', 'ignore')": "('a!', 'a')",
    "'a,b'.translate(None, ','), string.join(['a', 'b'])": "('ab', 'a b')",
    "u'\\xe9'.encode('latin1').decode('latin1'), 010L, 00, 010.5": "('é', 8, 0, 10.5)",
    "list(itertools.izip('a', 'b'))": "[('a', 'b')]",
    "'%.1f %d' % (np.ones(1), np.ones((1, 1))), float(np.ones(1)), int(np.ones(1))": "('1.0 1', 1.0, 1)",
    "sys.maxint == sys.maxsize, (lambda: 0).func_name, random.sample(set([4]), 1)": "(True, '<lambda>', [4])",
}


def test_expressions(run2):
    lines = [f"print repr(({expression}))" for expression in EXPRESSIONS]
    printed = run2("\n".join(["import itertools, random, string, sys", "import numpy as np", *lines]))
    assert dict(zip(EXPRESSIONS, printed.splitlines(), strict=True)) == EXPRESSIONS


def test_print_statement(run2):
    source = """
        import sys
        print 'a', 1,
        print 'b'
        print
        print ('a', 1)
        print >>sys.stdout, 'c'
        print('%d') % 3
    """
    assert run2(source) == "a 1 b\n\n('a', 1)\nc\n3\n"
    assert run2("import sys\nprint >>sys.stdout, 'valid Python 3'\nprint\n") == "valid Python 3\n\n"


def test_future_imports_are_respected(run2):
    source = "from __future__ import (division,\n print_function)\nprint(1 / 2, 1L, end='!')"
    assert run2(source) == "0.5 1!"


def test_division_in_place(run2):
    source = """
        import numpy as np
        class Box:
            def halve(self):
                self.__n = 7
                self.__n /= 2
                return self.__n
        calls = []
        def index():
            calls.append(1)
            return 0
        n, items, array = 7, [7], np.array([[7, 9]])
        alias = array
        n /= 2
        items[index()] /= 2
        array[:, 1:] /= 2
        array /= 2
        print n, items, len(calls), alias.tolist(), Box().halve()
    """
    assert run2(source) == "3 [3] 1 [[3, 2]] 3\n"


def test_symbolic_integers_divide_as_integers(run2):
    source = """
        import theano, theano.tensor as T
        x = T.vector()
        print theano.function([x], [x[:x.shape[0] / 2], x / 2])([1, 2, 3])
    """
    assert run2(source) == "[array([1.]), array([0.5, 1. , 1.5])]\n"


def test_tabs_go_to_the_next_multiple_of_eight(run2):
    source = b"def f():\n        if 1:\n\t\treturn '\t'\n  \treturn 2\nprint repr(f())"
    assert run2(source) == "'\\t'\n"


def test_source_encodings_and_line_ends(run2):
    assert run2(b"# coding: latin-1\r\nprint u'\xe9'\r\n") == "é\n"
    assert run2(b"\xef\xbb\xbfprint 1") == "1\n"


def test_statements(run2):
    source = """
        try:
            raise ValueError, 'bad'
        except (KeyError, ValueError), error:
            pass
        print error.message
        exec 'a = 1'
        def f((x, y), z):
            from math import *
            count = floor(x + y + z)
            global count
        f((1, 2), .5)
        squares = [i * i for i in range(3)]
        print a, int(count), i, squares
        def pairs(items):
            while True:
                yield items.next(), items.next()
        print list(pairs(iter('abc')))
    """
    assert run2(source) == "bad\n1 3 2 [0, 1, 4]\n[('a', 'b')]\n"


def test_classes(run2):
    source = """
        class Meta(type):
            tag = 'meta'
        class Counter(object):
            __metaclass__ = Meta
            n = 0
            def __iter__(self): return self
            def next(self):
                self.n += 1
                if self.n > 2: raise StopIteration
                return self.n
            def __nonzero__(self): return False
            def __div__(self, other): return 'divided'
            def __eq__(self, other): return self is other
        class Version:
            def __init__(self, n): self.n = n
            def __cmp__(self, other): return cmp(self.n, other.n)
        class Table(dict):
            def keys(self): return 'own'
        c = Counter()
        print Counter.tag, list(c), bool(c), c / 2, len({c: 1}), Version(1) < Version(2), Table().keys()
    """
    assert run2(source) == "meta [1, 2] False divided 1 True own\n"


def test_local_imports_are_translated_and_nothing_is_written(run2, write, tmp_path):
    write("lib/__init__.py", "from sizes import half\nimport sizes\n")
    write("lib/sizes.py", "import cPickle, string\nhalf = 5 / 2\n")
    write("elsewhere/commands.py", "print 'far'\n")
    source = """
        import sys
        sys.path.append('elsewhere')
        import commands, imp, lib, statistics
        assert imp.load_source('settings', 'lib/sizes.py').half == 2
        print lib.half, lib.sizes.half, statistics.median([1, 2])
    """
    assert run2(source) == "far\n2 2 1.5\n"
    assert not list(tmp_path.rglob("*.pyc"))


def test_installed_modules_are_translated_only_if_they_must_be(run2, write, tmp_path, monkeypatch):
    write("installed/modern.py", "half = 5 / 2\n")
    write("installed/ancient.py", "half = 5L / 2\n")
    monkeypatch.setattr(sys, "path", [*sys.path, str(tmp_path / "installed")])
    assert run2("import modern, ancient\nprint modern.half, ancient.half") == "2.5 2\n"


def test_python3_modules_beside_the_script_are_left_alone(run2, write):
    write("vendored.py", "half = 5 / 2\n")
    write("vendored-1.0.dist-info/RECORD", "vendored.py,,\n")
    write("typed.py", "half: float = 5 / 2\n")
    write("plain.py", "half = 5 / 2\n")
    assert run2("import vendored, typed, plain\nprint vendored.half, typed.half, plain.half") == "2.5 2.5 2\n"


def test_files_hold_text_in_any_mode(run2):
    source = """
        import cPickle, csv, gzip, struct, StringIO
        import numpy as np
        for opener, name in (open, 'a.txt'), (gzip.open, 'a.gz'):
            with opener(name, 'wb') as f:
                f.write('a,b\\n')
                print >>f, 'c,d'
            print [line.split(',')[0] for line in opener(name, 'rb')], list(csv.reader(opener(name, 'rb')))[1],
            print opener(name, 'r').readline().strip(), opener(name, 'rb').read().split('\\n'),
            print opener(name, 'rb').readlines()[1].strip()
        for opener, mode in (open, ''), (file, 'b'), (gzip.open, 'b'):
            with opener('p', 'w' + mode) as f:
                cPickle.dump(np.arange(2), f)
                cPickle.dump('second', f, 0)
            f = opener('p', 'r' + mode)
            print cPickle.load(f), cPickle.load(f)
        open('n', 'wb').write(struct.pack('>i', 7))
        np.save(open('x.npy', 'w'), np.ones(1))
        print struct.unpack('>i', open('n', 'rb').read(4)), np.load(open('x.npy')), open('a.txt', 'rU').next(),
        memory = StringIO.StringIO()
        print >>memory, 'kept',
        print memory.getvalue().strip()
    """
    lines = "['a', 'c'] ['c', 'd'] a,b ['a,b', 'c,d', ''] c,d\n"
    assert run2(source).split() == (2 * lines + 3 * "[0 1] second\n" + "(7,) [1.] a,b\nkept\n").split()


def test_traceback_shows_the_users_text_and_line(run2):
    source = """
        def f((a, b)):
            print \\
               a
            print 'é', 0L, b.missing, 2
        f((1, 2))
    """
    lines = run2(source, fails=True).splitlines()
    assert lines[1].endswith("line 5, in <module>") and lines[-4].endswith("line 4, in f")
    assert lines[-3].strip() == "print 'é', 0L, b.missing, 2"
    assert lines[-2] == " " * lines[-3].index("b.missing") + "^" * len("b.missing")


def test_traceback_through_an_import_has_only_the_users_frames(run2, write):
    write("broken.py", "print 1 / 0\n")
    assert re.findall(r'(\w+)\.py", line', run2("import broken", fails=True)) == ["script", "broken"]


def test_the_guard_points_into_the_untranslated_line(run2):
    source = """
        import theano, theano.tensor as T
        def model((x, y)):
        \tprint 'building'; return 1L + (x /
        \t\ty)
        x = T.vector('x')
        try:
            theano.function([x], model((x, x)), mode='NanGuardMode')([0.])
        except AssertionError, error:
            print error.report.lineno
            print error
    """
    lines = run2(source).splitlines()
    assert lines[1] == "3"
    (row,) = (n for n, line in enumerate(lines) if line.strip().startswith("print 'building'"))
    assert lines[row + 1].index("^") == lines[row].index("x /")


def test_a_real_syntax_error_names_its_line(run2):
    assert "line 2\n    x = = 1" in run2("print 'a'\nx = = 1\n", fails=True)


@pytest.mark.parametrize(
    "source",
    ["print 'a'", "if 1:\n\tx = 1\n        y = 2", "import cPickle", "xrange(1)", "{}.iteritems()", "{}.keys()[0]"],
)
def test_python2_without_the_option_suggests_it(run, source):
    assert "--python2" in run(source.encode(), fails=True)


def test_the_suggestion_covers_imports_and_spares_other_errors(run, write):
    write("old.py", "print 'a'\n")
    assert "--python2" in run("import old", fails=True)
    assert "--python2" not in run("x = = 1", fails=True)
    assert "--python2" not in run("undefined", fails=True)


def test_arrays_are_assigned_to_through_floats(run2):
    source = """
        import numpy as np
        a, n = np.array([2, 4, 7]), round(1.2)
        a[:n] = 0; a[n] += 1; a[2 * n] /= 2
        print a.tolist()
        a[3 * n]
    """
    error = run2(source, fails=True)
    assert "index 3 is out of bounds" in error and "During handling" not in error
    assert run2(source.replace("a[3 * n]", "")) == "[0, 5, 3]\n"


def test_exec_translates_its_text(run2):
    assert run2("names = {}\nexec 'print 7 / 2; y = range(2)' in names\nprint names['y']") == "3\n[0, 1]\n"
    assert run2("from __future__ import division\nexec 'print 7 / 2'") == "3.5\n"


def test_modules_leak_the_modules_that_they_imported(run2):
    assert run2("from Queue import heapq, Queue\nprint heapq.nlargest(1, [1, 3]), Queue().empty()") == "[3] True\n"
    assert "cannot import name 'nothing'" in run2("from Queue import nothing", fails=True)


def test_an_empty_entry_in_pythonpath_is_the_programs_folder(run2, write, monkeypatch, tmp_path):
    write("halving.py", "half = 7 / 2\n")
    monkeypatch.setenv("PYTHONPATH", os.pathsep + "elsewhere")
    monkeypatch.setattr(sys, "path", [sys.path[0], str(tmp_path), *sys.path])
    assert run2("import halving\nprint halving.half") == "3\n"


def test_hashes_take_text(run2):
    source = """
        import hashlib
        from hashlib import md5
        running = hashlib.new('md5', 'a')
        twin = running.copy()
        running.update('bc')
        print running.hexdigest(), twin.hexdigest()[:8], md5('abc').hexdigest()[:8]
    """
    assert run2(source) == "900150983cd24fb0d6963f7d28e17f72 0cc175b9 90015098\n"  # from RFC 1321
