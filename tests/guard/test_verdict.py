"""When the guard stops, and which element it follows."""

import tracemalloc

import numpy as np
import pytest

import symgraph
import symgraph.tensor as T
from symgraph.control import ifelse
from symgraph.guard import diagnosis
from symgraph.guard.replay import blocks, cache
from symgraph.guard.replay.interpreter import Resources
from symgraph.tensor.signal.pool import pool_2d

NAN, INF = np.float32(np.nan), np.float32(np.inf)
INDICES = np.array([2, 0, 2])


def floats(*values):
    return np.array(values, "float32")


def running_total(x):
    return symgraph.scan(lambda row, total: total + row, sequences=x, outputs_info=T.zeros_like(x[0]))[0]


ROUTES = {
    "slice": lambda x: x[::-1, 1:3],
    "reshape": lambda x: x.T.reshape((2, 6))[1],
    "take": lambda x: x[INDICES],
    "take pairs": lambda x: x[INDICES, INDICES - 1],
    "join": lambda x: T.concatenate([x[:1] * 2, x[1:, ::-1]])[::2],
    "set": lambda x: T.set_subtensor(x[1:, ::2], x[0, :2]),
    "set rows": lambda x: T.set_subtensor(x[INDICES], x[::-1]),
    "inc rows": lambda x: T.inc_subtensor(T.zeros_like(x)[INDICES], x)[2],
    "inc": lambda x: T.inc_subtensor(x[0], x[2])[0],
    "reduce": lambda x: x.sum(axis=0)[1:] + x.max(axis=1)[0],
    "cumsum": lambda x: x.cumsum(axis=1)[:2, 1],
    "dot": lambda x: T.dot(x[:2], x[:, :2].T.reshape((2, 3))[:, :1].repeat(2, axis=0))[0],
    "softmax": lambda x: T.nnet.softmax(x)[1, 0],
    "switch": lambda x: T.switch(np.eye(3, 4), x, 0),
    "pool": lambda x: pool_2d(x, (2, 2), ignore_border=True),
    "overlap": lambda x: T.grad((pool_2d(x, (2, 2), True, (1, 1), mode="sum")[0] ** 2).sum(), x)[:, 0],
    "scan": lambda x: running_total(x)[1, :2],
    "backwards": lambda x: symgraph.scan(lambda row: row[1:] * 2, sequences=x, go_backwards=True)[0][:2],
    "branch": lambda x: ifelse(x.shape[0] > 2, x[1] * 2, x[0] * 3),
    "argmax": lambda x: x.argmax(axis=1)[1],
    "comparison": lambda x: T.dot(T.cast(x > 0.5, "float32"), floats(1, 1, 0, 1))[INDICES],
    "comparison in a scan": lambda x: running_total(T.cast(x > 0.5, "float32"))[1, :2],
    "comparison in a branch": lambda x: ifelse(x.shape[0] > 2, x[1] > 0.5, x[0] > 0.5),
    "index": lambda x: T.as_tensor_variable(floats(5, 7))[T.cast(x[1] > 0.5, "int64")][:3],
}


@pytest.mark.parametrize("route", ROUTES)
def test_stops_for_just_the_elements_that_the_result_depends_on(route, report_of):
    x = T.fmatrix("x")
    data = np.random.default_rng(0).uniform(0.1, 0.9, (3, 4)).astype("float32")
    # The log gives each element a birth of its own, which the report must find.
    plain = symgraph.function([x], ROUTES[route](x), mode="fast_compile")
    guarded = symgraph.function([x], ROUTES[route](T.log(T.exp(x) - 0.25 + 0.25 * T.sgn(x + 50) ** 3)))
    for index in np.ndindex(data.shape):
        low, high, bad = data.copy(), data.copy(), data.copy()
        low[index], high[index], bad[index] = -3, 3, -100
        if np.array_equal(plain(low), plain(high)):
            guarded(bad)
        else:
            assert report_of(guarded, bad).index == index


STOPS = {
    "comparison": lambda x: x > 0,
    "argmin": lambda x: x.argmin(),
    "median": lambda x: T.sort(x)[1],
    "integer cast": lambda x: T.cast(x, "int32"),
    "switch": lambda x: T.switch(x, 1.0, 2.0),
    "ifelse": lambda x: ifelse(x.sum() > 0, x.shape[0], 2 * x.shape[0]),
    "mask": lambda x: T.arange(3)[(x > 0).nonzero()].sum(),
}
QUIET = {
    "replaced": lambda x: T.switch(T.isnan(x), 0, x),
    "compared with itself": lambda x: T.switch(T.neq(x, x), 0, x),
    "compared with inf": lambda x: T.switch(abs(x) < INF, x, 0),
    "and": lambda x: (x > 0) & ~T.isnan(x),
    "times": lambda x: (x > 0) * (1 - T.isnan(x)),
    "equal sides": lambda x: T.switch(x > 0, 1, T.switch(T.isnan(x), 1, 2)),
    "only its shape": lambda x: T.zeros_like(x) + x.shape[0],
}


@pytest.mark.parametrize("name", STOPS)
def test_a_nan_that_decides_stops(name, report_of):
    x = T.fvector("x")
    report = report_of(symgraph.function([x], STOPS[name](x)), floats(1, NAN, 2))
    assert (report.kind, report.phase, report.variable, report.index) == ("nan", "input", "x", (1,))


@pytest.mark.parametrize("name", QUIET)
def test_a_nan_that_is_dealt_with_does_not(name):
    x = T.fvector("x")
    assert np.isfinite(symgraph.function([x], QUIET[name](x))(floats(1, NAN, 2))).all()


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_an_absorbed_overflow_stops_only_if_the_result_is_wrong(dtype, report_of):
    x, top = T.vector("x", dtype), T.scalar("top", dtype)
    f = symgraph.function([x, top], top / (x * x + x))
    huge = np.array([2 * np.finfo(dtype).max ** 0.5], dtype)
    assert f(huge, 1) == 0
    assert f(np.array([np.inf], dtype), huge[0]) == 0
    assert report_of(f, huge, huge[0]).kind == "inf"


def test_strict_stops_at_any_intermediate(report_of):
    x = T.fvector("x")
    out = T.switch(x > 0, T.log(x), 0)
    symgraph.function([x], out)(floats(-1, 1))
    report = report_of(symgraph.function([x], out, mode=symgraph.NanGuardMode(strict=True)), floats(-1, 1))
    assert report.op == "log" and "strict" in report.reaches


def test_each_kind_can_be_allowed(report_of):
    x = T.fvector("x")

    def compiled(*kinds):
        return symgraph.function([x], 2 * x, mode=symgraph.NanGuardMode(*kinds))

    compiled(False, True, False)(floats(NAN, 1e20))
    compiled(True, False, False)(floats(INF, 1e20))
    assert report_of(compiled(False, True, False), floats(NAN, INF)).kind == "inf"
    big = report_of(compiled(True, True, True), floats(1, 6e9))
    assert (big.kind, big.phase) == ("big", "forward")
    assert report_of(compiled(True, True, True), floats(1, 2e10)).variable == "x"


def test_an_allowed_inf_is_not_blamed_for_its_nan(report_of):
    x = T.fvector("x")
    grown = T.exp(x)
    f = symgraph.function([x], T.sin(grown), mode=symgraph.NanGuardMode(inf_is_error=False))
    report = report_of(f, floats(100))
    assert (report.kind, report.op) == ("nan", "sin") and "exp(100)" in str(report)


def test_harmless_trips_stop_being_replayed_and_real_ones_are_still_caught(backend, monkeypatch, report_of):
    x, y = T.fvector("x"), T.fvector("y")
    levels, _ = symgraph.scan(lambda a, b: T.switch(T.isnan(b), 0, a > b), sequences=[x, y])
    f = symgraph.function([x, y], [levels, T.sqrt(x) < 1])
    for _ in range(2):
        f(floats(1, 2), floats(NAN, 1))
    with monkeypatch.context() as patch:
        patch.setattr(diagnosis, "CheckedReplay", None)
        assert f(floats(1, 2), floats(0, NAN))[0].tolist() == [1, 0]
    assert report_of(f, floats(NAN, 2), floats(1, NAN)).variable == "x"
    assert report_of(f, floats(-1, 2), floats(1, NAN)).op == "sqrt"


def test_large_elementwise_results_are_never_stored(monkeypatch, report_of):
    monkeypatch.setattr(blocks, "LARGE", 1 << 16)
    monkeypatch.setattr(blocks, "_BLOCK", 1 << 12)
    monkeypatch.setattr("symgraph.guard.remedies.trials._MOST_ELEMENTS", 1 << 14)
    x = T.fvector("x")
    gaps = x.dimshuffle(0, "x") - x
    f = symgraph.function([x], T.exp(2 * gaps).sum(axis=0) + T.exp(gaps).max(axis=1))
    data = np.zeros(700, "float32")
    data[650] = 50
    report_of(f, data)  # imports and prepares
    watched = type(f.guard._diagnoser(f.guard.subject)).diagnose

    def measured(*arguments):
        tracemalloc.start()
        try:
            return watched(*arguments)
        finally:
            peaks.append(tracemalloc.get_traced_memory()[1])
            tracemalloc.stop()

    peaks = []
    monkeypatch.setattr(diagnosis.Diagnoser, "diagnose", measured)
    assert report_of(f, data).index == (650, 0)
    assert peaks[0] < 700 * 700 * 4 / 2


def test_a_replay_that_may_keep_nothing_finds_the_same(monkeypatch, report_of):
    x = T.fmatrix("x")
    states, _ = symgraph.scan(lambda row, h: 30 * h + row, sequences=x, outputs_info=x[0])
    f = symgraph.function([x], (states[-1] - states[-2]).sum())
    data = np.ones((60, 3), "float32")
    roomy = report_of(f, data)
    monkeypatch.setattr(cache, "_SMALL_BYTES", 0)
    monkeypatch.setattr(diagnosis, "resources_for", lambda *_: Resources(room=0))
    frugal = report_of(f, data)
    assert frugal.scan_steps == (26,) and (frugal.why, frugal.subgraph) == (roomy.why, roomy.subgraph)


@pytest.mark.parametrize(("stage", "knows_the_line"), [("CheckedReplay", False), ("explain", True)])
def test_still_raises_when_memory_runs_out(stage, knows_the_line, monkeypatch):
    def exhausted(*arguments):
        raise MemoryError

    monkeypatch.setattr(diagnosis, stage, exhausted)
    x, w = T.fvector("x"), symgraph.shared(floats(1), name="w")
    with pytest.raises(symgraph.NanGuardError, match="(?s)ran out of memory.*the update of 'w'") as raised:
        symgraph.function([x], [], updates=[(w, T.log(x))])(floats(-1))
    assert (raised.value.report.filename == __file__) == knows_the_line
    assert w.get_value() == 1


class Counted(symgraph.Op):
    """Returns its input plus the number of times that it has run."""

    itypes = otypes = [T.fvector]

    def __init__(self):
        self.runs = 0

    def perform(self, node, inputs, outputs):
        self.runs += 1
        outputs[0][0] = inputs[0] + self.runs


def test_host_steps_run_once_and_their_results_are_replayed(backend, report_of, capsys, tmp_path):
    x, op = T.fmatrix("x"), Counted()
    rows, _ = symgraph.scan(lambda row: T.sqrt(3 - op(row)), sequences=x)
    f = symgraph.function([x], symgraph.printing.Print("rows")(rows).sum())
    report = report_of(f, np.zeros((5, 1), "float32"))
    assert op.runs == 5 and capsys.readouterr().out.count("rows") == 1
    assert (report.op, report.scan_steps) == ("sqrt", (3,))
    report.save(tmp_path / "call.zip")
    assert str(symgraph.guard.replay_bundle(tmp_path / "call.zip")) == str(report)


def test_a_users_op_can_be_the_birth(report_of):
    x, op = T.fvector("x"), Counted()
    op.runs = np.nan
    report = report_of(symgraph.function([x], op(x) * 2), floats(1))
    assert report.causes == ("host",) and "Counted" in str(report)
