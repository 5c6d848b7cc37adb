"""Reports on whole JAX programs. The line that a report must name ends in `# here`."""

import functools
import subprocess
import sys

import numpy as np
import pytest

import symgraph

jax = pytest.importorskip("jax")
jnp, lax = jax.numpy, jax.lax

from symgraph.jax import checked, explain  # noqa: E402

X = np.float32([4, 0, 1])


def blamed(phase, fn, *args, **kwargs):
    report = explain(fn, *args, **kwargs)
    assert report.phase == phase and report.stack[0].text.endswith("# here"), str(report)
    assert "unexplained" not in report.causes and "T." not in str(report)
    return report


def length(x):
    with jax.named_scope("outer"), jax.named_scope("inner"):
        return jnp.linalg.norm(x[:, None] * np.ones(2, "float32"), axis=1).sum()  # here


def looped(x):
    return lax.scan(lambda total, row: (total + length(row), None), 0.0, x[:, None])[0]


DERIVATIVES = {
    "grad": jax.grad(length),
    "jit inside": jax.grad(jax.jit(length)),
    "checkpoint": jax.grad(jax.checkpoint(length)),
    "scan": jax.grad(looped),
    "cond": jax.grad(lambda x: lax.cond(x[0] > 0, length, jnp.sum, x)),
    "forward mode": jax.jacfwd(length),
    "forward mode in a scan": jax.jacfwd(looped),
    "hessian": jax.hessian(length),
}


@pytest.mark.parametrize("label", DERIVATIVES)
def test_a_slope_belongs_to_the_gradient_and_a_value_to_the_forward_pass(label):
    fn = jax.jit(DERIVATIVES[label])
    report = blamed("gradient", fn, X)
    assert report.scope == "outer/inner" and report.causes[0] == "steep"
    if "forward" not in label and label != "hessian":
        assert report.remedies[0].verdict == "right" and "jnp." in report.remedies[0].text
        np.testing.assert_allclose(report.remedies[0].outputs[0], np.sqrt(2) * np.sign(X), 1e-5)
    assert explain(fn, X + 1) is None


@pytest.mark.parametrize("derivative", [jax.grad, jax.jacfwd, lambda f: jax.grad(jax.checkpoint(f))])
def test_a_bad_value_under_a_derivative_is_of_the_forward_pass(derivative):
    def loss(x):
        return jnp.sqrt(x - 1).sum()  # here

    assert blamed("forward", jax.jit(derivative(loss)), X + 0.5).index == (1,)


def test_a_value_that_is_selected_away_is_said_to_reach_only_the_gradient():
    def loss(x, limit):
        return jnp.where(x > limit, jnp.sqrt(x - 0.5), 0).sum()  # here

    dropped, kept = (blamed("forward", jax.grad(loss), X, limit) for limit in (0.5, -1))
    assert "loss is finite" in dropped.why[-1] and "loss is finite" not in str(kept)


def test_a_remedys_gradient_is_jaxs_where_the_function_also_closes_over_its_argument():
    def step(x):
        return jax.grad(lambda w: (jnp.sqrt(w * w) * x).sum())(x)  # here

    np.testing.assert_allclose(blamed("gradient", step, X).remedies[0].outputs[0], X)


def test_a_fused_multiply_add():
    def fn(a, b):
        return jnp.sqrt(a * a - b * b)  # here

    x = np.linspace(0.1, 1, 16, dtype="float32")
    if np.isfinite(jax.jit(fn)(x, x)).all():
        pytest.skip("XLA does not fuse these on this processor")
    assert "rounded once" in str(blamed("forward", jax.jit(fn), x, x))


def test_the_line_inside_a_custom_gradient_is_named_even_after_jit_has_cached_it():
    def backward(root, slope):
        return (slope / (2 * root),)  # here

    root = jax.custom_vjp(lambda x: jnp.sqrt(x))
    root.defvjp(lambda x: (root(x), root(x)), backward)
    step = jax.jit(jax.named_scope("step")(jax.grad(lambda x: root(x).sum())))
    step(X)
    report = blamed("gradient", step, X)
    assert report.scope == "step" and all(remedy.outputs is None for remedy in report.remedies)


def test_bad_data_is_named_by_its_path_or_by_the_name_that_closes_over_it():
    bad = np.float32([1, np.nan, 1])
    report = explain(lambda scale, params: scale * params["layers"][1], 2, params={"layers": [X, bad]})
    assert (report.phase, report.variable, report.index) == ("input", "params['layers'][1]", (1,))
    assert explain(jax.jit(lambda x: x * bad), X).variable == "bad"


def test_draws_in_a_loop_are_jaxs_own_and_replay_without_jax(tmp_path):
    def walk(key, level):
        def step(level, key):
            return level + jax.random.normal(key), jnp.log(level)  # here

        return lax.scan(step, level, jax.random.split(key, 40))[1]

    key, walk = jax.random.key(2), jax.jit(walk)
    report = blamed("forward", walk, key, 1.0)
    assert report.scan_steps == (np.isnan(walk(key, 1.0)).argmax(),)
    report.save(tmp_path / "call.zip")
    script = """if True:
        import sys; sys.modules["jax"] = None
        import symgraph.guard; print(symgraph.guard.replay_bundle(sys.argv[1]))
        import symgraph.jax"""
    done = subprocess.run([sys.executable, "-c", script, tmp_path / "call.zip"], capture_output=True, text=True)
    assert done.stdout == f"{report}\n" and "symgraph[jax]" in done.stderr


def test_a_large_call_saves_the_opaque_steps_that_its_report_did_not_need(tmp_path, monkeypatch):
    monkeypatch.setattr("symgraph.guard.replay.interpreter._SMALL_WORK", -1)

    def fn(x, y):
        return jnp.log(x @ x - 1e4).sum(), lax.zeta(y + 2, y + 1)  # here

    report = blamed("forward", jax.jit(fn), np.ones((4, 4), "float32"), X)
    assert not all(report.evidence.hosts.runs)
    report.save(tmp_path / "call.zip")
    assert symgraph.guard.replay_bundle(tmp_path / "call.zip").why == report.why


def test_a_primitive_with_no_rule_is_named():
    def fn(x):
        return 2 * lax.zeta(x, x)  # here

    assert "JAX's op zeta" in blamed("forward", fn, X).why[0]


def test_static_and_donated_arguments():
    @functools.partial(jax.jit, static_argnums=(1, 2), donate_argnums=0)
    def fn(x, scale, name):
        return getattr(jnp, name)(x * scale)  # here

    x = jnp.asarray(X)
    assert blamed("forward", fn, x, 100.0, "exp").kind == "inf" and not x.is_deleted()


def test_python_may_read_values_outside_jit():
    def fn(x):
        return jnp.log(x[x < float(x.max())]) if x.sum() > 0 else x  # here

    assert blamed("forward", fn, jnp.asarray(X)).index == (0,)


def test_what_cannot_be_traced_still_gets_a_report():
    report = explain(lambda x: np.log(x).view("float32") if isinstance(x, np.ndarray) else 1 / 0, X)
    assert report.causes == ("host",) and "ZeroDivisionError" in report.why[-1]


def test_numbers_that_xla_takes_for_zero():
    def loss(x):
        return jnp.log(jnp.exp(x - 95)).sum()  # here

    report = blamed("forward", jax.value_and_grad(loss), X)
    assert report.kind == "inf" and any("1.2e-38" in line for line in report.why)


def test_a_constant_is_reported_as_it_was_written():
    def fn(x):
        return x / (x + 1e-8)  # here

    assert "1e-08" in " ".join(blamed("forward", fn, X.astype("float16")).why)
    assert explain(fn, X.astype(jnp.bfloat16)) is None


def test_x64():
    def fn(x):
        return jnp.exp(200 * x)  # here

    with jax.enable_x64(True):
        assert blamed("forward", fn, X.astype("float64")).inputs[0].dtype == "float64"


def test_lost_digits_are_found_on_request():
    def fn(x):
        return (x + 30000) - 30000  # here

    assert explain(fn, jnp.asarray(X / 1000)) is None
    with symgraph.config.change_flags({"nanguard.precision": True}):
        assert blamed("forward", fn, jnp.asarray(X / 1000)).kind == "precision"
        assert explain(jax.grad(lambda x: jnp.tanh(x).sum()), X) is None


def test_a_nan_that_top_k_ranks_first():
    def route(x):
        logits = jnp.log(x - 0.5)  # here
        return lax.top_k(jnp.abs(logits), 1)[0]

    assert "domain" in blamed("forward", route, X).causes


def in_place(model, x):
    """Like a Flax NNX step, it returns a finite loss and writes the new weights into its argument."""
    loss, gradient = jax.value_and_grad(lambda w: jnp.sqrt(w * x).sum())(model["w"])  # here
    model.update(w=model["w"] - 0.1 * gradient, mask=model["mask"] + 0)
    return loss


def test_what_a_step_writes_into_its_arguments_counts():
    model = {"w": jnp.ones(3), "mask": jnp.array([0, -np.inf])}
    assert "the new model['w']" in blamed("gradient", in_place, model, X).reaches and (model["w"] == 1).all()
    assert explain(in_place, model, X + 1) is None
    assert checked(in_place, model, np.ones(3, "float32")) == 3 and np.allclose(model["w"], 0.95)
    with pytest.raises(symgraph.NanGuardError) as raised:
        checked(in_place, model, X)
    assert raised.value.report.phase == "gradient"


def test_checked_stops_at_the_step_whose_loss_is_still_finite():
    def step(w, key):
        return w - jax.grad(length)(w), key, length(w)

    key = jax.random.key(0)
    np.testing.assert_array_equal(checked(step, X + 1, key)[0], step(X + 1, key)[0])
    with pytest.raises(symgraph.NanGuardError) as raised:
        checked(step, X, key)
    assert raised.value.report.stack[0].text.endswith("# here")
    assert "symgraph.jax.checked" in explain(step, step(X, key)[0], key).remedies[0].text
    donating = jax.jit(jnp.log, donate_argnums=0)
    with pytest.warns(UserWarning, match="donates"):
        np.testing.assert_array_equal(checked(donating, jnp.ones(3)), np.zeros(3))
    with pytest.raises(FloatingPointError, match="donates"):
        checked(donating, jnp.zeros(3))
    values = iter([np.nan, 1.0])
    with pytest.raises(FloatingPointError, match="run again"):
        checked(lambda: next(values))


def test_a_finite_mask_is_right_though_adam_magnifies_the_rounding_in_a_gradient_of_zero():
    x, real = np.random.default_rng(0).normal(size=(6, 4)).astype("float32"), np.arange(6) < 4

    def loss(shift):  # of every key alike, which the softmax ignores
        scores = jnp.where(real[:, None] & real, x @ (x + shift).T, -jnp.inf)
        return (jax.nn.softmax(scores) @ (x * shift))[0, 0]  # here

    def step(shift):
        gradient = jax.grad(loss)(shift)
        return gradient / (abs(gradient) + 1e-8)

    fix = blamed("forward", step, jnp.full(4, 0.3)).remedies[0]
    assert fix.verdict == "right" and "-1e9 in place of -inf" in fix.text


def test_training_that_has_diverged_is_not_told_to_use_float64():
    def step(w, x):
        loss, gradient = jax.value_and_grad(lambda w: ((w * x - 1) ** 2).sum())(w)
        return w - 5 * gradient, loss

    w = jnp.ones(3)
    with pytest.raises(symgraph.NanGuardError) as raised:
        for _ in range(100):
            w, _ = checked(step, w, X)
    (remedy,) = raised.value.report.remedies
    assert "Lower the learning rate" in remedy.text
    assert "learning rate" not in str(explain(step, jnp.ones(3), X * 1e25))
    saliency = jax.value_and_grad(lambda x: (x**2).sum())
    assert "learning rate" not in str(explain(saliency, X * 1e25))


def test_a_power_that_where_discards_is_not_called_a_value_to_correct():
    text = " ".join(str(explain(jax.grad(lambda h: jnp.where(h > 0, h**0.5, 0).sum()), X - 2)).split())
    assert "selected away" in text and "Select the argument" in text and "too far outside" not in text
