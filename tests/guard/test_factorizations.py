"""A factorisation that fails is a NaN to the guard, and still a LinAlgError to the program."""

import pickle

import numpy as np
import pytest

import symgraph
import symgraph.tensor as T
from symgraph.guard import NanGuardWarning

SINGULAR, SOUND = np.ones((2, 2), "float32"), np.float32([[2, 1], [1, 2]])
FACTORIZATIONS = {
    "cholesky": T.slinalg.cholesky,
    "inverse": T.nlinalg.matrix_inverse,
    "solve": lambda m: T.slinalg.solve(m, m),
    "triangular": lambda m: T.slinalg.solve_lower_triangular(m - 1, m),
    "scan": lambda m: symgraph.scan(lambda a: T.slinalg.cholesky(a) * 0 + m, outputs_info=m + T.eye(2), n_steps=3)[0],
}


def step_with(factorize, **options):
    m, total = T.matrix("m"), symgraph.shared(np.float32(0), "total")
    result = factorize(m)
    updates = [(total, total + result.sum())]
    return symgraph.function([m], result, updates=updates, mode=symgraph.NanGuardMode(**options)), total


@pytest.mark.parametrize("name", FACTORIZATIONS)
def test_the_error_is_of_both_kinds_and_changes_no_state(name, tmp_path):
    step, total = step_with(FACTORIZATIONS[name])
    with pytest.raises(np.linalg.LinAlgError) as raised:
        step(SINGULAR)
    report, copy = raised.value.report, pickle.loads(pickle.dumps(raised.value))
    assert isinstance(copy, symgraph.NanGuardError) and isinstance(copy, np.linalg.LinAlgError)
    assert (report.kind, report.filename, total.get_value()) == ("nan", __file__, 0)
    assert report.op in ("cholesky", "inverse", "solve") and report.scan_steps == ((1,) if name == "scan" else ())
    report.save(tmp_path / "call.zip")
    assert str(symgraph.guard.replay_bundle(tmp_path / "call.zip")) == str(report)


def test_only_the_failed_matrix_of_a_skipped_call_is_nan(backend):
    stack, count = T.tensor3("stack"), symgraph.shared(0, "count")
    mode = symgraph.NanGuardMode(action="skip")
    step = symgraph.function([stack], 2 * T.slinalg.cholesky(stack), updates=[(count, count + 1)], mode=mode)
    with pytest.warns(NanGuardWarning):
        factors = step(np.stack([SOUND, SINGULAR]))
    assert step.skipped and count.get_value() == 0 and np.isnan(factors[1]).all()
    np.testing.assert_allclose(factors[0], 2 * np.linalg.cholesky(SOUND), rtol=1e-6)


@pytest.mark.parametrize(("name", "factorize"), [("eigh", T.nlinalg.eigh), ("svd", T.nlinalg.svd)])
def test_an_iteration_that_does_not_converge_is_reported(name, factorize, monkeypatch):
    def give_up(*arguments, **options):
        raise np.linalg.LinAlgError("did not converge")

    monkeypatch.setattr(np.linalg, name, give_up)
    step, _ = step_with(lambda m: factorize(m)[1])
    with pytest.raises(symgraph.guard.FactorizationError) as raised:
        step(SOUND)
    assert (raised.value.report.op, raised.value.report.linalg_error) == (name, "did not converge")


def test_a_nan_in_the_operand_is_traced_further_back(report_of):
    step, _ = step_with(lambda m: T.slinalg.cholesky(T.sqrt(m)))
    assert report_of(step, -SOUND).op == "sqrt"


@pytest.mark.parametrize("mode", [symgraph.NanGuardMode(nan_is_error=False), "compare"])
def test_a_failure_that_is_not_reported_still_raises(mode):
    m = T.matrix("m")
    with pytest.raises(np.linalg.LinAlgError) as raised:
        symgraph.function([m], T.slinalg.cholesky(m), mode=mode)(SINGULAR)
    assert not isinstance(raised.value, symgraph.NanGuardError)
