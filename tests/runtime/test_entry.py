"""Entry: which arguments it takes, what it gives back, and how it fails."""

import gc
import sys
import weakref

import numpy as np
import pytest


@pytest.fixture
def doubled(bind):
    return bind("doubled", [("float64", (2, 3), False)], [("float64", (2, 3))], [6], arena_bytes=48)


def test_a_call_gives_a_list_of_new_arrays(doubled):
    x = np.arange(6.0).reshape(2, 3)
    (first,), (second,) = doubled(x), doubled(x + 1)
    assert first.tolist() == [[0, 2, 4], [6, 8, 10]]
    assert second.tolist() == [[2, 4, 6], [8, 10, 12]]
    assert first.flags.owndata and first.flags.writeable


def test_a_read_only_input_is_taken(doubled):
    x = np.ones((2, 3))
    x.flags.writeable = False
    assert (doubled(x)[0] == 2).all()


MISFITS = {
    "list": [[0.0] * 3] * 2,
    "none": None,
    "dtype": np.zeros((2, 3), "float32"),
    "dtype of the same size": np.zeros((2, 3), "int64"),
    "byte order": np.zeros((2, 3), np.dtype("float64").newbyteorder()),
    "shape": np.zeros((3, 2)),
    "rank": np.zeros((2, 3, 1)),
    "Fortran order": np.zeros((2, 3), order="F"),
    "reversed": np.zeros((2, 3))[::-1],
    "broadcast": np.broadcast_to(0.0, (2, 3)),
    "unaligned": np.zeros(49, "uint8")[1:].view("float64").reshape(2, 3),
    "subclass": np.ma.zeros((2, 3)),
}


@pytest.mark.parametrize("name", MISFITS)
def test_an_argument_that_does_not_fit_gives_none(doubled, name):
    assert doubled(MISFITS[name]) is None


def test_the_wrong_number_of_arguments_gives_none(doubled):
    x = np.zeros((2, 3))
    assert doubled() is None
    assert doubled(x, x) is None
    with pytest.raises(TypeError, match="keywords"):
        doubled(x=x)


def test_another_name_for_the_same_dtype_fits(bind):
    assert bind("nothing", [("int64", (), False)])(np.zeros((), np.longlong)) == []


def test_a_written_input_must_be_writable_and_overlap_no_other(bind):
    entry = bind("doubled", [("float64", (4,), False), ("float64", (4,), True)], [], [4], arena_bytes=32)
    memory = np.arange(8.0)
    assert entry(memory[:4], memory[:4]) is None
    assert entry(memory[:4], memory[3:7]) is None
    assert entry(memory[3:7], memory[:4]) is None
    assert entry(memory[:4], np.frombuffer(bytes(32))) is None
    assert entry(memory[:4], memory[4:]) == []
    assert memory.tolist() == [0, 1, 2, 3, 0, 2, 4, 6]


def test_many_arguments(bind):
    entry = bind("sum_of_inputs", [("float64", (), False)] * 500, [("float64", ())], [500])
    assert entry(*[np.array(float(index)) for index in range(500)]) == [sum(range(500))]


def test_empty_arrays(bind):
    (result,) = bind("doubled", [("float64", (0, 3), False)], [("float64", (0, 3))], [0])(np.zeros((0, 3)))
    assert result.shape == (0, 3)


@pytest.mark.parametrize("slots", [1, 4])
def test_status_slot_zero_raises(bind, runtime, slots):
    with pytest.raises(runtime.KernelError) as raised:
        bind("set_status", sizes=[0, 2**40 + 7], status_slots=slots)()
    assert raised.value.args == (2**40 + 7,)


def test_other_status_slots_start_at_zero_and_come_back_last(bind):
    entry = bind("set_status", results=[("int8", (5,))], sizes=[2, 9], status_slots=4)
    for _ in range(2):
        result, status = entry()
        assert result.shape == (5,) and status.tolist() == [0, 0, 9, 0]


def test_poison_shows_what_was_never_written(bind):
    seen, unwritten = bind("look_at_arena", [], [("uint64", (2,)), ("float32", (3,))], arena_bytes=8, poison=True)()
    assert seen[0] % 64 == 0 and seen[1] == 2**64 - 1
    assert np.isnan(unwritten).all()


@pytest.mark.parametrize(
    "error, options",
    [
        (ValueError, {"results": [("float32", (3, -1))]}),
        (ValueError, {"results": [("float32", (2**40, 2**40))]}),
        (ValueError, {"results": [("float32", (2**70,))]}),
        (MemoryError, {"results": [("float32", (2**58,))]}),
        (ValueError, {"sizes": [2**63]}),
        (ValueError, {"arena_bytes": -1}),
        (MemoryError, {"arena_bytes": 2**52}),
        (MemoryError, {"arena_bytes": 2**80}),
        (MemoryError, {"scratch_bytes": 2**52, "threads": 200}),
        (TypeError, {"results": [("object", (3,))]}),
        (TypeError, {"inputs": [("float32", (3,))]}),
        (TypeError, {"inputs": None}),
        (TypeError, {"sizes": [1.5]}),
    ],
)
def test_absurd_descriptions_raise(bind, error, options):
    with pytest.raises(error):
        bind("nothing", **options)()


def test_the_library_lives_as_long_as_the_entry(runtime):
    class Library:
        pass

    library = Library()
    reference = weakref.ref(library)
    entry = runtime.Entry(1, library, [], [], [], 0, 0, 1, 1, False)
    del library
    gc.collect()
    assert reference() is not None
    del entry
    assert reference() is None


def test_calls_keep_no_references(doubled):
    x = np.zeros((2, 3))
    before = sys.getrefcount(x), sys.getallocatedblocks()
    for _ in range(20_000):
        doubled(x)
        doubled(x, x)
    assert sys.getrefcount(x) == before[0]
    assert sys.getallocatedblocks() < before[1] + 1000
