"""`explain` and `checked` on eager steps. A line that ends in `# here` is the one to be blamed."""

import copy
import math
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import symgraph

torch = pytest.importorskip("torch")

import torch.nn.functional as F  # noqa: E402
from torch import nn  # noqa: E402

from symgraph.torch import checked, explain, table  # noqa: E402

ROOT = Path(__file__).parents[2]


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def blamed(step, *args, phase="forward"):
    report = explain(step, *args)
    assert report.phase == phase and report.stack[0].text.endswith("# here"), str(report)
    assert "unexplained" not in report.causes and not re.search(r"\b_?T_?\.|optimizer=|floatX", str(report))
    return report


def code_of(remedy):
    return re.search(r"Write `(.*?)`", remedy.text)[1]


def test_a_stable_spelling_gives_in_pytorch_what_the_report_says():
    logits = torch.tensor([[[0.0, 200.0], [1.0, 2.0]]], requires_grad=True)

    def step(logits):
        loss = -torch.log(torch.softmax(logits, dim=-1))[..., 0].mean()  # here
        loss.backward()

    fix = blamed(step, logits).remedies[0]
    loss = -eval(code_of(fix))[..., 0].mean()
    assert fix.verdict == "right" and "F.log_softmax" in fix.text and logits.grad is None
    np.testing.assert_allclose(fix.outputs[0], loss.item(), rtol=1e-6)
    np.testing.assert_allclose(fix.outputs[1], torch.autograd.grad(loss, logits)[0], atol=1e-6)


@pytest.mark.parametrize("is_masked", [False, True])
def test_every_edit_for_a_gradient_holds_under_pytorchs_own_chain_rule(is_masked):
    x = torch.tensor([0.0, 4.0, 9.0], requires_grad=True)

    def loss_of(root):
        return (torch.where(x > 1, root, x) if is_masked else root * root * root).sum()

    def step():
        root = x.sqrt()  # here
        loss_of(root).backward()

    edits = [r for r in blamed(step, phase="gradient").remedies if r.verdict == "right" and "Write" in r.text]
    assert edits
    for edit in edits:
        (gradient,) = torch.autograd.grad(loss_of(eval(code_of(edit), {"torch": torch, "x": x})), x)
        np.testing.assert_allclose(gradient, [1, 1 / 4, 1 / 6] if is_masked else [0, 3, 4.5], atol=1e-4)


def test_a_select_is_spelled_so_that_the_other_side_has_a_finite_gradient():
    x = torch.tensor([0.0, 1.0, 2.0], requires_grad=True)

    def step():
        ratio = torch.sin(x) / x  # here
        (ratio * torch.tensor([0.0, 1.0, 1.0])).sum().backward()

    selects = [r for r in blamed(step).remedies if r.verdict in ("right", "untried") and "torch.where" in r.text]
    assert selects
    for select in (r for r in selects if "in place of" not in r.text):
        assert torch.autograd.grad(eval(code_of(select), {"torch": torch, "x": x}).sum(), x)[0].isfinite().all()


def training(**options):
    model = nn.Sequential(nn.Linear(3, 4), nn.BatchNorm1d(4), nn.Dropout(0.3), nn.Linear(4, 1))
    optimizer = torch.optim.Adam(model.parameters(), **options)
    schedule, scaler = torch.optim.lr_scheduler.StepLR(optimizer, 1), torch.amp.GradScaler("cpu", growth_interval=1)
    generator = torch.Generator().manual_seed(1)

    def step(x, fails=False):
        optimizer.zero_grad()
        loss = model(x + torch.rand(3, generator=generator) + np.random.rand()).square().mean()
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
        schedule.step()
        model[0].bias.data = model[0].bias.data + 1
        model[3].eval()
        if fails:
            raise KeyError("unrelated")
        return loss.item()

    def state():
        owners = [owner.state_dict() for owner in (model, optimizer, schedule, scaler)]
        random = [torch.get_rng_state(), generator.get_state(), np.random.get_state()[1:3]]
        return copy.deepcopy([owners, random, [p.grad for p in model.parameters()], model[3].training])

    return model, step, state


@pytest.mark.filterwarnings("ignore:.*lr_scheduler")
@pytest.mark.parametrize("options", [{}, {"foreach": True}, {"fused": True}, {"amsgrad": True}])
@pytest.mark.parametrize("steps_before", [0, 1])
def test_all_state_is_left_as_it_was(options, steps_before):
    _, step, state = training(**options)
    x = torch.randn(5, 3)
    for _ in range(steps_before):
        step(x)
    before = state()
    assert explain(step, x) is None
    with pytest.raises(KeyError, match="unrelated"):
        explain(step, x, fails=True)
    x[2, 1] = math.inf
    report = explain(step, x)
    assert (report.phase, report.variable, report.index) == ("input", "x", (2, 1))
    assert repr(state()) == repr(before)
    tensors = [[t for t in torch.utils._pytree.tree_leaves(s) if torch.is_tensor(t)] for s in (state(), before)]
    assert all(map(torch.equal, *tensors))


def test_a_bad_parameter_is_named_with_its_layer():
    model = nn.Sequential(nn.Linear(3, 4), nn.Sequential(nn.ReLU(), nn.Linear(4, 2)))
    model[1][1].weight.data[1, 2] = math.nan
    report = explain(model, torch.randn(2, 3))
    assert (report.variable, report.scope, report.index) == ("1.1.weight", "1.1", (1, 2))
    assert "parameter" in report.headline


def test_writes_through_views_are_followed_and_the_example_is_named():
    def step(x):
        y = torch.empty(3, 4)
        y[:, :2], y[:, 2:] = x, x + 1
        y.t()[3].sub_(2)
        if y.sum().item() > 0:
            y[:, 1:].log_()  # here
        return y.flatten()

    report = blamed(step, torch.tensor([[5.0, 6.0], [7.0, 1.0], [8.0, 9.0]]))
    assert report.causes[0] == "pole" and report.index == (1, 2) and "only example 1 is" in report.why[-1]


def test_a_nan_is_followed_through_a_python_number():
    def step(x):
        scale = x.sum().sqrt().item()  # here
        return x * scale

    assert blamed(step, -torch.ones(3)).causes[0] == "domain"
    assert explain(lambda: math.nan) is not None


def test_dropout_is_replayed_with_its_own_draws():
    def step(x):
        kept = F.dropout(x, 0.5)
        return x / kept  # here

    start = torch.get_rng_state()
    report = blamed(step, torch.ones(16))
    assert "random" in report.causes and torch.equal(start, torch.get_rng_state())
    assert report.index == (int(F.dropout(torch.ones(16), 0.5).argmin()),)


def test_autocast_overflows_in_float16_and_saturates_in_bfloat16():
    layer, x = nn.Linear(2, 1, bias=False), torch.full((1, 2), 300.0)
    nn.init.constant_(layer.weight, 300.0)

    def overflowing():
        with torch.autocast("cpu", torch.float16):
            return layer(x)  # here

    def saturating():
        with torch.autocast("cpu", torch.bfloat16):
            return torch.log(1 - layer(x / 25000).sigmoid())  # here

    report = blamed(overflowing)
    assert "overflows float16" in report.why[0] and report.remedies[0].outputs[0] == 180000
    assert "in bfloat16 it rounds" in " ".join(blamed(saturating).why)


def test_fused_attention_is_explained_inside():
    q = torch.full((1, 1, 2, 4), 1e20)

    def step():
        return F.scaled_dot_product_attention(q, q, q)  # here

    assert blamed(step).causes[0] == "overflow"


def test_a_loop_that_grows_is_told_by_its_rate():
    def step(h):
        for _ in range(40):
            h = h @ (10 * torch.eye(2))  # here
        return h

    report = blamed(step, torch.ones(1, 2))
    assert "by a factor of about 10:" in " ".join(report.why) and "Scale down" in " ".join(report.advice)


def test_a_gradient_that_explodes_in_an_lstm():
    lstm, x = nn.LSTM(2, 32), torch.randn(400, 4, 2)
    nn.init.normal_(lstm.weight_hh_l0, std=6)

    def step():
        states, _ = lstm(x)  # here
        states[-1].sum().backward()

    assert "The gradient grows at each step back" in " ".join(blamed(step, phase="gradient").why)


def test_a_backward_written_in_python_is_blamed_at_its_own_line():
    class Root(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.save_for_backward(root := x.sqrt())
            return root

        @staticmethod
        def backward(ctx, gradient):
            return gradient / (2 * ctx.saved_tensors[0])  # here

    x = torch.tensor([1.0, 0.0], requires_grad=True)
    report = blamed(lambda: Root.apply(x).sum().backward(), phase="gradient")
    assert "Root.apply" in report.stack[1].text and all(remedy.verdict != "right" for remedy in report.remedies)


@pytest.mark.parametrize(
    ("value", "start"),
    [
        (0.0, "The backward pass computes `x.log()`, which is log(0)"),
        (-1.0, "The backward pass computes `x.log()`, which is log(-1)"),
        (100.0, "In the backward pass, exp(100)"),
    ],
)
def test_a_custom_backward_line_is_not_said_to_be_differentiated(value, start):
    class Custom(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.save_for_backward(x)
            return 2 * x

        @staticmethod
        def backward(ctx, gradient):
            (x,) = ctx.saved_tensors
            return gradient * (x.log() + x.exp())  # here

    x = torch.tensor([1.0, value], requires_grad=True)
    assert blamed(lambda: Custom.apply(x).sum().backward(), phase="gradient").why[0].startswith(start)


def test_errors_that_a_bad_value_caused_are_explained(monkeypatch):
    monkeypatch.setattr(torch.distributions.Distribution, "_validate_args", True)  # torch.compile turns it off

    def invalid(x):
        mean = x.log()  # here
        return torch.distributions.Normal(mean, 1.0).sample()

    def no_scale(x):
        return torch.distributions.Normal(0.0, F.softplus(200 * x)).log_prob(x)  # here

    def singular(x):
        return torch.linalg.cholesky(x[:, None] * x)  # here

    x = -torch.ones(2)
    assert "raised ValueError" in blamed(invalid, x).why[-1]
    assert "underflow" in blamed(no_scale, x).causes and torch.distributions.Distribution._validate_args
    assert "not positive definite" in blamed(singular, x).causes
    with pytest.raises(RuntimeError, match="size"):
        explain(lambda: torch.full((3,), -math.inf) + x)


@pytest.mark.parametrize("factorise", [torch.linalg.eigh, torch.linalg.svd])
def test_repeated_values_in_a_spectrum(factorise):
    matrix = torch.eye(3, requires_grad=True)

    def step():
        vectors = factorise(matrix)[-1]  # here
        (vectors * torch.arange(9.0).view(3, 3)).sum().backward()

    assert "tied" in blamed(step, phase="gradient").causes


@pytest.mark.parametrize("foreach", [False, True])
def test_a_fault_in_the_optimizer(foreach):
    weight = nn.Parameter(torch.ones(2, dtype=torch.float16))
    optimizer = torch.optim.Adam([weight], foreach=foreach)

    def step():
        (weight * 1e-3).sum().backward()
        optimizer.step()  # here

    assert "0 + 1e-08 = 0" in " ".join(blamed(step).why) and not optimizer.state


def test_a_fused_kernel_is_named_and_run_in_float64():
    weight = nn.Parameter(torch.ones(2, dtype=torch.float16))
    optimizer = torch.optim.Adam([weight], fused=True)

    def step():
        (weight * 10000).sum().backward()
        optimizer.step()  # here

    report = blamed(step)
    assert "_fused_adam_" in report.why[0] and "1e+05" in report.why[1] and "exp_avg_sq" in report.reaches


def test_a_nan_that_the_replay_lacks_is_named_from_pytorchs_values(monkeypatch):
    monkeypatch.setitem(table.RULES, "log", lambda call, x: x)

    def step(x):
        return 2 * x.log()  # here

    report = blamed(step, -torch.ones(2))
    assert "aten.log returned nan" in report.why[0] and "found from PyTorch's own values" in report.why[-1]


def test_a_scalers_own_overflow_is_no_fault_but_a_pole_is():
    layer, x = nn.Linear(2, 2, bias=False), torch.tensor([[1.0, 2.0], [0.0, 0.0]])
    optimizer, scaler = torch.optim.SGD(layer.parameters()), torch.amp.GradScaler("cpu", init_scale=2.0**30)

    def step(power):
        with torch.autocast("cpu", torch.float16):
            loss = layer(x).float().abs().pow(power).sum()  # here
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
        return loss

    assert explain(step, 2) is None
    assert checked(step, 2).isfinite()
    layer.zero_grad()
    scaler.update(1.0)
    assert blamed(step, 0.5, phase="gradient").causes[0] == "steep"


def test_masks_missing_values_and_unusual_tensors_are_no_fault():
    table, targets = nn.Embedding(4, 3, sparse=True), torch.tensor([1.0, math.nan, 2.0])

    def step():
        scores = table(torch.arange(3)) + torch.full((3, 3), -math.inf).triu(1)
        known = ~targets.isnan()
        loss = F.mse_loss(torch.fft.rfft(scores.softmax(-1)).abs().sum(1)[known], targets[known])
        loss.backward()
        return loss, torch.func.vmap(torch.func.grad(torch.sin))(torch.ones(2))

    assert explain(step) is None


def test_lost_digits_are_found_under_the_flag(monkeypatch):
    def step(x):
        return (x * x).mean() - x.mean() ** 2  # here

    x = 3000 + torch.randn(50) / 10
    assert explain(step, x) is None
    monkeypatch.setattr(symgraph.config.nanguard, "precision", True)
    assert blamed(step, x).kind == "precision"
    assert explain(lambda x: x.var(), x) is None


def test_a_saved_report_replays_without_pytorch(tmp_path):
    def step(x):
        return torch.log(x - 1) + torch.special.airy_ai(x)  # here

    report = blamed(step, torch.tensor([1.0, 2.0], dtype=torch.float32))
    report.save(tmp_path / "step.zip")
    script = (
        "import sys; sys.modules['torch'] = None; import symgraph; print(symgraph.guard.replay_bundle(sys.argv[1]))"
    )
    done = subprocess.run([sys.executable, "-c", script, tmp_path / "step.zip"], capture_output=True, text=True)
    assert done.stdout.strip() == str(report) and "torch.where" in done.stdout, done.stderr


def test_checked_trains_as_the_plain_step_does_and_stops_before_the_update():
    def trained(run):
        torch.manual_seed(0)
        model = nn.Sequential(nn.Linear(3, 3), nn.BatchNorm1d(3), nn.Dropout(0.1))
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)

        def step(x):
            optimizer.zero_grad()
            model(x).square().sum(1).sqrt().mean().backward()  # here
            optimizer.step()

        for number in range(400):
            before = copy.deepcopy(model.state_dict())
            try:
                run(step, torch.randn(8, 3))
            except symgraph.NanGuardError as error:
                assert "random" in error.report.causes and error.report.stack[0].text.endswith("# here")
                return number, model.state_dict()
            if model[0].weight.isnan().any():
                return number, before

    (stopped, kept), (ruined, before) = trained(checked), trained(lambda step, x: step(x))
    assert stopped == ruined > 0 and all(torch.equal(kept[name], before[name]) for name in before)


def test_checked_says_so_if_the_step_does_not_repeat():
    values = iter([math.nan, 1.0])
    with pytest.raises(FloatingPointError, match="run again"):
        checked(lambda: torch.tensor(next(values)))


def test_the_readme_shows_the_examples_real_report(capsys):
    path = ROOT / "examples" / "pytorch_nan.py"
    exec(compile(path.read_text(), str(path), "exec"), {})
    readme, printed = (ROOT / "README.md").read_text(), capsys.readouterr().out
    shown = re.search(r"```text\n(Inf that became NaN in 'step'.*?)```", readme, re.DOTALL)[1]
    assert set(shown.splitlines()) - {"..."} <= set(printed.splitlines())


@pytest.mark.parametrize("convert", [float, torch.clone])
def test_a_step_may_return_the_norm_of_gradients_that_its_scaler_skips(convert):
    model, scaler = nn.Linear(2, 1), torch.amp.GradScaler("cpu", init_scale=2.0**17)
    optimizer, losses = torch.optim.SGD(model.parameters(), lr=0.1), []

    def step(x):
        with torch.autocast("cpu", dtype=torch.float16):
            loss = model(x).float().sum() + (losses.pop() if losses else 0)
        scaler.scale(loss).backward()
        scaler.unscale_(optimizer)
        norm = nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        scaler.step(optimizer), scaler.update(), optimizer.zero_grad()
        return loss.item(), convert(norm)

    norms = [checked(step, torch.ones(1, 2))[1] for _ in range(3)]
    assert list(map(math.isfinite, norms)) == [False, False, True] and scaler.get_scale() == 2.0**15
    losses.append(math.nan)
    with pytest.raises(FloatingPointError, match="run again"):
        checked(step, torch.ones(1, 2))


def test_checked_takes_back_and_explains_a_bad_first_update():
    model = nn.Linear(2, 1).half()
    optimizer, before = torch.optim.Adam(model.parameters()), model.weight.detach().clone()

    def step(x):
        model(x).sum().backward()
        optimizer.step()  # here

    with pytest.raises(symgraph.NanGuardError) as raised:
        checked(step, torch.tensor([[1e-3, 1.0]]).half())
    assert raised.value.report.stack[0].text.endswith("# here")
    assert torch.equal(model.weight, before) and not optimizer.state


def test_a_step_that_is_explained_after_its_update_points_to_the_batch_and_to_checked():
    model, x = nn.Linear(2, 1), torch.tensor([[1.0, 2.0], [1.0, math.nan]])
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)

    def step(x):
        model(x).square().sum().backward()
        optimizer.step(), optimizer.zero_grad()

    step(x)
    report = explain(step, x)
    assert "Both the argument 'x'" in " ".join(report.why) and "torch.checked" in report.remedies[0].text


def test_a_masked_row_inside_multihead_attention_gets_advice_that_can_be_followed():
    attention, x = nn.MultiheadAttention(4, 1), torch.randn(3, 2, 4)
    padding = torch.tensor([[False] * 3, [True] * 3])
    first, second = explain(lambda: attention(x, x, x, padding)[0]).remedies[:2]
    assert "need_weights=False" in first.text and "mask of floats" in second.text
    assert attention(x, x, x, padding, need_weights=False)[0].isfinite().all()
    assert attention(x, x, x, padding * -1e9)[0].isfinite().all()


def test_an_overflow_that_an_earlier_exp_feeds_names_that_exp():
    def step(logvar):
        std = torch.exp(0.5 * logvar)
        return std @ std

    assert "comes from an exp" in str(explain(step, torch.tensor([1.0, 100.0])))


def test_a_mean_over_no_elements_is_not_given_an_arbitrary_limit():
    def step(scores, labels):
        mask = (labels[:, None] == labels).float() * (1 - torch.eye(3))
        return ((mask * scores).sum(1) / mask.sum(1)).mean()  # here

    report = blamed(step, torch.full((3, 3), -3.3), torch.tensor([0, 0, 1]))
    assert "clamp" in report.remedies[0].text and "with a formula" not in str(report)


def test_training_that_has_diverged_is_not_told_to_use_float64():
    model, x, y = nn.Linear(3, 1), torch.randn(16, 3), torch.randn(16, 1)
    optimizer = torch.optim.SGD(model.parameters(), lr=5.0)

    def step(x, y):
        optimizer.zero_grad()
        (loss := F.mse_loss(model(x), y)).backward()
        optimizer.step()
        return loss

    with pytest.raises(symgraph.NanGuardError) as raised:
        for _ in range(100):
            checked(step, x, y)
    (remedy,) = raised.value.report.remedies
    assert "Lower the learning rate" in remedy.text
    model.reset_parameters()  # huge data is another matter
    assert "learning rate" not in str(explain(step, x * 1e25, y))


@pytest.mark.parametrize("has_run", [False, True])
def test_a_loss_that_a_scaler_has_multiplied_is_called_scaled(has_run):
    model, scaler = nn.Linear(2, 2), torch.amp.GradScaler("cpu")
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)

    def step(x):
        with torch.autocast("cpu", dtype=torch.float16):
            h = model(x)
            loss = (h * h).mean().log()
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()

    x = torch.randn(4, 2)
    if has_run:
        step(x)
    assert explain(step, x * 1000).reaches.startswith("the scaled loss")
    assert explain(lambda: (model(x).sum().abs().neg().log() * 2).backward()).reaches.startswith("the loss")


def test_a_finite_mask_is_not_rejected_under_float16_autocast():
    model = nn.Linear(4, 12)
    optimizer, x = torch.optim.AdamW(model.parameters()), torch.randn(2, 3, 4)

    def step(padding, fill=-math.inf):
        with torch.autocast("cpu", dtype=torch.float16):
            q, k, v = model(x).chunk(3, -1)
            scores = (q @ k.mT).masked_fill(padding[:, None], fill)
            loss = (scores.softmax(-1) @ v).float().square().mean()
        loss.backward()
        optimizer.step()

    padding = torch.tensor([[False, False, True], [True, True, True]])
    assert explain(step, padding, -1e4) is None
    assert not {"fails", "wrong"} & {remedy.verdict for remedy in explain(step, padding).remedies}
