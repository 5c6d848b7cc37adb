"""`torch.compile(..., backend="symgraph")` against eager PyTorch."""

import copy
import os
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest

import symgraph

torch = pytest.importorskip("torch")

import torch.nn.functional as F  # noqa: E402
from torch import nn  # noqa: E402
from torch.utils._pytree import tree_leaves  # noqa: E402
from torch.utils.checkpoint import checkpoint  # noqa: E402

import symgraph.torch  # noqa: E402
from symgraph.torch import program  # noqa: E402
from symgraph.torch.tensors import to_array, to_tensor  # noqa: E402

COMPILER = symgraph.config.cc
pytestmark = pytest.mark.filterwarnings("error:symgraph leaves to PyTorch")


@pytest.fixture(autouse=True)
def fresh():
    torch.compiler.reset()
    torch.manual_seed(0)
    symgraph.config.cc = ""


@pytest.fixture
def functions(monkeypatch):
    """Each function that is called, with its arguments."""
    calls, call = [], program._Function.__call__
    monkeypatch.setattr(program._Function, "__call__", lambda f, xs: calls.append((f.compiled, xs)) or call(f, xs))
    return calls


def leaf(*shape):
    return torch.randn(*shape, requires_grad=True)


def outcome(function, model, arguments):
    """The results, the gradients, and the state afterwards."""
    torch.manual_seed(1)
    results = tree_leaves(function(*arguments))
    ends = [x for x in results if isinstance(x, torch.Tensor) and x.requires_grad]
    if ends:
        sum((x * torch.randn(x.shape)).sum() for x in ends).backward()
    state = [*arguments, *(model.state_dict(keep_vars=True).values() if isinstance(model, nn.Module) else ())]
    tensors = [x for x in results if isinstance(x, torch.Tensor)]
    flags = [(x.requires_grad, x.squeeze().stride()) for x in tensors]  # the stride of a unit axis means nothing
    return results, flags, state, [getattr(x, "grad", None) for x in state]


def check(model, *calls, tolerance=1e-5, **options):
    twin = copy.deepcopy(model)
    compiled = torch.compile(twin, backend="symgraph", **options)
    for arguments in calls:
        got, wanted = outcome(compiled, twin, copy.deepcopy(arguments)), outcome(model, model, arguments)
        torch.testing.assert_close(got, wanted, rtol=tolerance, atol=tolerance)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16, torch.bool])
def test_tensors_and_arrays_share_memory(dtype):
    tensor = torch.ones(3, 4, dtype=dtype)[:, ::2]
    back = to_tensor(to_array(tensor))
    assert (back.data_ptr(), back.stride(), back.dtype) == (tensor.data_ptr(), tensor.stride(), dtype)


def test_a_convolutional_network_trains_in_c_with_its_statistics_and_dropout(functions):
    symgraph.config.cc = COMPILER
    layers = nn.Conv2d(2, 8, 3, padding=1), nn.BatchNorm2d(8), nn.ReLU(True), nn.MaxPool2d(3, 2, 1), nn.Dropout(0.3)
    check(nn.Sequential(*layers), *[(leaf(4, 2, 12, 12),) for _ in range(2)], tolerance=2e-4)
    assert {f.target for f, _ in functions} == {"c"}


def test_a_transformer_layer_with_varying_sizes_settles(functions):
    model = nn.TransformerEncoderLayer(8, 2, 16, 0.2, "gelu", batch_first=True)
    check(model, *[(leaf(n, n + 1, 8),) for n in (2, 3, 5)], tolerance=1e-4)
    assert len({f for f, _ in functions}) == 4  # forward and backward, for the first sizes and for any


def test_parameters_are_not_copied_and_products_are_not_repeated(functions):
    model = nn.Sequential(nn.Linear(64, 64), nn.Tanh(), nn.Linear(64, 64))
    torch.compile(model, backend="symgraph")(leaf(3, 64)).sum().backward()
    for _, tensors in functions:
        assert {x.data_ptr() for x in model.parameters()} <= {x.data_ptr() for x in tensors}
    products = [
        sum("matmul" in str(node.op).lower() or "dot" in str(node.op) for node in f.maker.fgraph.toposort())
        for f, _ in functions
    ]
    assert products == [2, 4]


def test_a_stability_rule_sees_through_a_large_product():
    def loss(x):
        return (x @ x).sqrt() ** 2

    x = torch.zeros(5000, requires_grad=True)
    torch.compile(loss, backend="symgraph")(x).backward()
    assert not x.grad.any()


def writes(x, state):
    h = x * 2
    row = h[1]
    h.t()[0].mul_(3)
    h.view(-1)[::2] += 1
    h[h > 2] = 0.5
    state[1:].add_(row.detach()[1:])
    return h, row, state.view(2, 2), h.size(0)


def stops(x, y):
    with torch.no_grad():
        scale = x.abs().max()
    return x / scale + y.detach(), scale, x.argmax(), x.t() * 2, x.clone(), x.clone()


def ties(x):
    x = (x - x.detach()) + x.detach().round()
    y = x.flip(0)
    bounded = x.clamp(-1, 1), x.clamp_min(0), x.clamp(y, y + 1), x.clamp_max(y), x.fmax(y), x.fmin(y)
    return x.relu(), x.amax(0), x.maximum(y), F.max_pool2d(x[None], 2), (x - x).norm(), *bounded


def breaks(x):
    h = x.exp()
    torch._dynamo.graph_break()
    return h * 2 if h.sum() > 0 else h


def autocasts(x, w):
    with torch.autocast("cpu"):
        return F.linear(F.linear(x, w).relu(), w).softmax(-1)


def test_writes_and_views():
    check(writes, (leaf(3, 4), torch.ones(4)))
    h, row, view, _ = torch.compile(writes, backend="symgraph")(leaf(3, 4), state := torch.ones(4))
    assert row.data_ptr() == h[1].data_ptr() and view.data_ptr() == state.data_ptr()


def test_what_needs_no_gradient_gets_none():
    check(stops, (leaf(3, 4), leaf(3, 4)))
    with torch.no_grad():
        check(stops, (leaf(3, 4), leaf(3, 4)))
    with torch.inference_mode():
        check(writes, (torch.randn(3, 4), torch.ones(4)))


def test_ties_have_the_gradients_of_pytorch():
    check(ties, (leaf(6, 6),))


def test_graph_breaks_and_strided_inputs():
    check(breaks, (torch.randn(4, 3).t().requires_grad_(),), (torch.randn(4, 6)[:, ::2],))


def test_a_whole_training_step():
    def step(x, w):
        (x @ w).tanh().sum().backward()
        with torch.no_grad():
            return w - w.grad

    check(step, (torch.randn(2, 3), leaf(3, 3)))


def test_autocast():
    check(autocasts, (leaf(3, 4), leaf(4, 4)), tolerance=2e-2)


def test_numbers_that_vary():
    check(lambda x, n, rate: (x[:n] * rate / n, x.shape[0] // 2), *[(leaf(n + 2), n, n / 7) for n in (2, 3, 4)])


def test_several_backward_calls_and_second_derivatives():
    def derivatives(function, x):
        a, b = function(x)
        firsts = [torch.autograd.grad(y, x, create_graph=y is b, retain_graph=True)[0] for y in (a, a + b, b)]
        return firsts, torch.autograd.grad(firsts[-1].square().sum(), x)

    def function(x):
        return x.sin().sum(), (x @ x).tanh().sum()

    x = leaf(3, 3)
    torch.testing.assert_close(derivatives(torch.compile(function, backend="symgraph"), x), derivatives(function, x))


class Reversed(torch.autograd.Function):
    @staticmethod
    def forward(context, x):
        return x * 1

    @staticmethod
    def backward(context, gradient):
        return -gradient


def test_what_the_table_lacks_runs_in_pytorch_with_one_notice():
    def function(x):
        h = x * x
        view = h[0]
        spectrum = torch.fft.rfft(h + 1).abs()
        h.mul_(2)
        return spectrum.sum() + Reversed.apply(x).cummax(0).values, view

    with pytest.warns(RuntimeWarning, match=r"cummax.*\(test_compile.py:\d+\)") as notices:
        check(function, (leaf(3, 4),), (leaf(3, 4),))
    assert sum("symgraph" in str(notice.message) for notice in notices) == 1


def test_a_write_to_inputs_that_overlap():
    def function(a, b):
        a.add_(1)
        return b * 2

    compiled, x = torch.compile(function, backend="symgraph"), torch.zeros(4)
    assert compiled(torch.zeros(3), torch.zeros(3)).tolist() == [0, 0, 0]
    with pytest.warns(RuntimeWarning, match="two inputs share"):
        assert compiled(x[:3], x[1:]).tolist() == [2, 2, 0]


def test_bad_data_raises():
    with pytest.raises(IndexError, match="test_compile.py"):
        torch.compile(lambda x, y: F.cross_entropy(x, y), backend="symgraph")(leaf(2, 3), torch.tensor([0, -1]))
    with pytest.raises(torch.linalg.LinAlgError):
        torch.compile(lambda a: torch.linalg.cholesky(a), backend="symgraph")(-torch.eye(2))


class Root(nn.Module):
    def forward(self, x):
        return x.sqrt()


def test_the_guard_raises_before_a_gradient_is_stored():
    symgraph.config.mode = "nanguard"
    model = nn.Sequential(nn.Linear(2, 2, bias=False), nn.Sequential(nn.Identity(), Root()))
    loss = torch.compile(model, backend="symgraph")(torch.zeros(1, 2)).sum()
    with pytest.raises(symgraph.NanGuardError) as caught:
        loss.backward()
    report = caught.value.report
    assert (report.filename, report.lineno) == (__file__, Root.forward.__code__.co_firstlineno + 1)
    assert (report.phase, report.scope) == ("gradient", "1.1")
    assert model[0].weight.grad is None


def test_the_guard_lets_a_mask_cross_a_graph_break():
    def attend(x):
        mask = torch.full((3, 3), -torch.inf).triu(1)
        torch._dynamo.graph_break()
        scores = x + mask
        torch._dynamo.graph_break()
        return scores.softmax(-1)

    check(attend, (leaf(3, 3),), mode="nanguard")
    with pytest.raises(symgraph.NanGuardError):
        torch.compile(lambda x: x * 2, backend="symgraph", mode="nanguard")(torch.tensor([torch.inf]))


def test_a_checkpoint_keeps_its_dropout_mask():
    check(lambda x: checkpoint(F.dropout, x.sin(), use_reentrant=False), (leaf(20),))


def test_channels_last():
    model = nn.Sequential(nn.GroupNorm(2, 4), nn.AdaptiveAvgPool2d(1))
    check(model, (torch.randn(2, 4, 3, 3).contiguous(memory_format=torch.channels_last).requires_grad_(),))


def test_pytorch_finds_the_back_end_by_its_entry_point(tmp_path):
    project = tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text())["project"]
    (info := tmp_path / "entry-0.dist-info").mkdir()
    (info / "METADATA").write_text("Name: entry\nVersion: 0\n")
    target = project["entry-points"]["torch_dynamo_backends"]["symgraph"]
    (info / "entry_points.txt").write_text(f"[torch_dynamo_backends]\nsymgraph = {target}\n")
    script = "import torch; print(torch.compile(lambda x: x.exp().log(), backend='symgraph')(torch.tensor(200.)))"
    flags = os.environ | {"SYMGRAPH_FLAGS": "cc="}
    done = subprocess.run([sys.executable, "-c", script], cwd=tmp_path, env=flags, capture_output=True, text=True)
    assert done.stdout.strip() == "tensor(200.)", done.stderr
