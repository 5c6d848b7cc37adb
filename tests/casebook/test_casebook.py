"""The casebook, on every back end."""

import importlib.util
import json
import re
from pathlib import Path

import numpy as np
import pytest

import symgraph

HERE = Path(__file__).parent

# What each report must say, so that a change cannot keep the line and lose the cause.
TELLS = {
    "adadelta_no_epsilon": [
        "0 / 0",
        "'grad_acc' is all zeros",
        "x[:, 1] is all zeros",
        "does not move",
        "(move_acc + 1e-06) /",
    ],
    "adam_step_zero": ["1 - 1 = 0", "'t' is 0"],
    "arccos_just_over_one": ["1.0000006", "from -1 to 1"],
    "arctan2_gradient_at_origin": ["derivative", "'spectrum' is all zeros in [1, :]"],
    "arithmetic_mask_times_infinity": ["0 * -inf", "written into this expression"],
    "binomial_arguments_swapped": ["`p <= 1` is False", "p is 20", "A finite constant"],
    "box_width_negative": ["8 - 50", "width = encode(", "boxes[1, 2] is 8"],
    "clamp_hides_overflow": ["exp(120)", "overflows float32", "reads 87.34"],
    "clip_epsilon_vanishes": ["1 - 1e-08", "rounds to exactly 1 in float32"],
    "complete_iou_of_equal_boxes": ["1 + 1e-09", "Fix Write"],
    "conjugate_gradients_past_the_solution": ["too small for float32", "shrank", "Fix "],
    "cyclic_decay_at_step_zero": ["ceil(0) = 0", "counts steps"],
    "dice_empty_mask": ["0 / 0", "guess, which are all 0", "'truth' is all zeros in [1, :]"],
    "distance_by_expansion": ["only through rounding", "cancel"],
    "diverging_learning_rate": ["'w' has grown about 34 times per call", "learning rate"],
    "empty_mean": ["mean of an empty array", "'left' has shape (0,)"],
    "entropy_of_masked_actions": ["0 * -inf", "deliberate", "T.switch(T.eq(self.p, 0), 0, self.p * self.logp)"],
    "entropy_of_zero_probability": ["log(0)", "'counts' is 0 at [1]", "0 * -inf"],
    "entropy_target_out_of_reach": ["'log_alpha' has only ever grown"],
    "epsilon_after_the_reciprocal_root": ["'table_v' is all zeros", "Fix Write `1 / T.maximum("],
    "exploding_gradient_through_time": ["flows back through the scan grew", "about 9 times"],
    "exploding_rnn_state": ["scan step 50", "about 6 times per step"],
    "float64_downcast_overflow": ["'table' is 1e+300", "overflows float32"],
    "fully_masked_attention_row": ["Every score in masked[1, :] is -inf", "keep[1, 0] is 0"],
    "gate_rate_at_its_midpoint": ["'clamp' is -40 at [30]", "Fix Write `T.switch(", "Not An epsilon"],
    "graph_degree_from_signed_weights": ["'strength' is -0.7"],
    "harmless_inf_then_empty_average": ["'scored' is all zeros"],
    "integer_cast_wraps": ["3000000000 does not fit in int32"],
    "jittered_start_outside_the_support": ["`value >= 0` is False", "'jitter' is -0.93"],
    "kalman_covariance_turns_negative": ["step 1), and should be 0.001", "in float64: give the scan", "Not A clamp"],
    "kernel_matrix_without_jitter": ["pivot", "smallest eigenvalue", "working precision", "Add a jitter"],
    "last_category_takes_the_remainder": ["`p >= 0` is False", "cancel", "T.maximum(1 - p[:-1].sum(), 0)"],
    "learned_temperature_after_the_mask": ["0 * -inf", "Fix Use -1e9"],
    "loss_weight_at_zero_signal": ["kept[49] is 0", "T.switch(T.eq(snr, 0), 1,", "Not An epsilon"],
    "lrn_running_sum": ["only through rounding", "268435456 + 9 = 268435456", "fractional power"],
    "moving_average_with_wrong_sign": ["1.01 times per call", "Check the signs"],
    "nan_ends_a_loop": ["'start' is -9", "decided"],
    "nan_in_input_batch": ["call 4", "nan at [1, 2]"],
    "nan_pixel_through_convolution": ["nan at [1, 0, 4, 3]"],
    "nan_target_times_mask": ["mask[1], which is 0, does not remove it"],
    "no_data_marker_is_nan": ["T.isclose", "T.isnan"],
    "no_positive_anchors": ["no element of positive is true"],
    "norm_gradient_at_zero": ["slope is infinite", "code_a[0, 0] and code_b[0, 0] are equal"],
    "orbitals_of_a_symmetric_ring": ["some eigenvalues are equal"],
    "overflow_absorbed_by_division": ["absorbed", "float64 gives 0.03333"],
    "pair_counts_multiplied_in_int32": ["wrapped around", "in_true.astype('int64') * in_found"],
    "periodic_kernel_of_a_distance": ["smallest eigenvalue is -1.425", "itself is wrong"],
    "pixel_difference_wraps": ["256 does not fit in uint8"],
    "pow_negative_base": ["fractional power", "covariance[1]"],
    "ratio_with_itself": ["0 / 0", "maximum(-1, 0)"],
    "rmsprop_epsilon_underflows": ["1e-50", "rounds to exactly 0"],
    "root_of_a_noiseless_spectrum": ["working precision", "Fix Write `T.maximum(values"],
    "root_response_to_weeks_without_spend": ["power below 1", "Fix Write `T.maximum(stock, 1e-16) ** power`"],
    "rotation_vector_of_length_zero": ["'pose' is all zeros in [1, :]", "Fix "],
    "running_variance_started_from_zero": ["Correct the update that gave 'squares'"],
    "sample_variance_of_one": ["`n - 1` is 1 - 1 = 0", "x has shape (1, 2)"],
    "scaled_before_it_is_divided": ["`top.astype('float64')`"],
    "second_order_step_to_zero_noise": ["'sigmas' is 0 at [6]", "Not An epsilon"],
    "sinkhorn_with_little_smoothing": ["too small for float32", "Fix Compute", "Not An epsilon"],
    "smoothing_switched_off_by_a_zero": ["0 * inf", "T.switch(T.eq(smoothing, 0), 0,"],
    "spherical_blend_of_equal_keys": ["arccos(1) = 0", "Fix ", "Not An epsilon"],
    "split_step_diverges": ["'weights' has grown about 5.8 times per call", "of function 'descend'"],
    "squash_correction_after_scaling": ["action[0, 0] is 2 * 0.8518"],
    "std_of_constant_batch": ["slope is infinite", "features[:, 1] has no spread"],
    "streaming_softmax_meets_a_masked_block": ["-inf - (-inf)", "Also write"],
    "time_constant_overflows_to_zero": ["exp(1000), which overflows float64"],
    "transcript_longer_than_its_audio": ["is masked, so its logsumexp is -inf"],
    "uninitialised_weights": ["nan at [2, 0]", "argmax"],
    "variance_underflows": ["exp(-120) = 0", "too small for float32"],
    "variance_with_an_infinite_bound": ["inf * 0", "Fix "],
    "whitening_inverts_dropped_components": ["keep[0]", "Fix "],
}


# A GPU run costs seconds of nvcc. These test only the wording and the verdict, which the host works out.
NOT_ON_THE_GPU = {
    "arithmetic_mask_times_infinity",
    "bad_gradient_replaced",
    "distance_by_expansion",
    "exploding_gradient_through_time",
    "huber_loss_on_missing_targets",
    "nan_pixel_through_convolution",
    "no_positive_anchors",
    "overflow_with_a_true_zero",
    "pixel_difference_wraps",
    "rmsprop_epsilon_underflows",
    "sample_variance_of_one",
    "split_step_diverges",
    "variance_underflows",
    "viterbi_with_forbidden_moves",
}


def paths(*kinds):
    return [path for kind in kinds for path in sorted((HERE / kind).glob("*.py"))]


def name(path):
    return f"{path.parent.name}-{path.stem}"


def runs(kinds, modes):
    """Each case in each mode on the processor, and once, guarded, on the GPU."""
    rows = []
    for path in paths(*kinds):
        settings = [(backend, mode, ()) for backend in ("numpy", "c") for mode in modes]
        if path.stem not in NOT_ON_THE_GPU and "\nSOURCE = " not in path.read_text():
            settings.append(("cuda", "nanguard", pytest.mark.cuda))
        for backend, mode, marks in settings:
            rows.append(pytest.param(path, mode, backend, marks=marks, id=f"{backend}-{mode}-{name(path)}"))
    return pytest.mark.parametrize(("path", "mode", "backend"), rows, indirect=["backend"])


def load(path):
    spec = importlib.util.spec_from_file_location(path.stem, path)
    case = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(case)
    return case


@runs(["blame"], ["nanguard"])
@pytest.mark.filterwarnings("ignore:.*heading for an overflow")
def test_blames(path, mode, backend, tmp_path):
    case = load(path)
    with (
        symgraph.config.change_flags(floatX="float32", mode=mode),
        pytest.raises(symgraph.NanGuardError) as raised,
    ):
        case.run()
    report, text = raised.value.report, str(raised.value)
    print(f"\n--- {path.name}: {case.CAUSE}\n{text}")
    assert report.phase == case.PHASE
    if case.PHASE == "input":
        assert report.variable == case.CULPRIT
    else:
        assert Path(report.filename) == path
        assert path.read_text().splitlines()[report.lineno - 1].endswith("# culprit")
    assert f"{path.name}:{report.lineno}" in text
    assert len(report.subgraph.splitlines()) > 1 and report.inputs
    assert all(row in text for row in report.subgraph.splitlines())
    assert len(text.splitlines()) <= 50
    for remedy in report.remedies:
        if remedy.verdict == "right" and hasattr(case, "TRUTH"):
            np.testing.assert_allclose(np.ravel(remedy.outputs[0])[: len(case.TRUTH)], case.TRUTH, 1e-3, 1e-3)
    assert not re.search(getattr(case, "NEVER_SAYS", "guard failed"), text)
    assert [words for words in TELLS[path.stem] if words not in " ".join(text.split())] == []
    json.dumps(report.to_dict(), allow_nan=False)

    report.save(tmp_path / "call.zip")
    assert str(symgraph.guard.replay_bundle(tmp_path / "call.zip")) == text


@pytest.mark.parametrize("path", paths("cure"), ids=name)
def test_without_the_rules_the_guard_finds_a_right_remedy(path):
    case = load(path)
    try:
        with symgraph.config.change_flags(floatX="float32", mode="nanguard", optimizer="None", cc=""):
            case.run()
    except symgraph.NanGuardError as error:
        right = [remedy for remedy in error.report.remedies if remedy.verdict == "right"]
        print(error)
    else:
        pytest.skip("as written, it is wrong but finite")
    assert right
    for remedy in right:
        for result, expected in zip(remedy.outputs, case.expected(), strict=True):
            np.testing.assert_allclose(result, expected, rtol=case.RTOL, atol=case.ATOL)


@runs(["cure", "clean"], ["fast_run", "nanguard"])
def test_gives_the_true_values(path, mode, backend):
    case = load(path)
    with symgraph.config.change_flags(floatX="float32", mode=mode):
        results = case.run()
    for result, expected in zip(results, case.expected(), strict=True):
        assert np.shape(result) == np.shape(expected)
        np.testing.assert_allclose(result, expected, rtol=case.RTOL, atol=case.ATOL)


@pytest.mark.parametrize("path", paths("cure", "clean"), ids=name)
def test_compare_mode_raises_no_false_alarm(path):
    with symgraph.config.change_flags(floatX="float32", mode="compare", cc=""):
        results = load(path).run()
    assert all(np.isfinite(result).all() for result in results)


@pytest.mark.parametrize("path", paths("precision"), ids=name)
@pytest.mark.filterwarnings("ignore:There is no native code for float16")
def test_finds_finite_errors(path):
    flags = {"floatX": "float32", "mode": "nanguard", "nanguard.precision": True}
    with symgraph.config.change_flags(flags), pytest.raises(symgraph.NanGuardError) as raised:
        (case := load(path)).run()
    report = raised.value.report
    assert report.remedies[0].verdict == "right"
    if hasattr(case, "TRUTH"):
        np.testing.assert_allclose(np.ravel(report.remedies[0].outputs[0]), case.TRUTH, rtol=1e-3)
    assert (report.kind, Path(report.filename)) == ("precision", path)
    assert path.read_text().splitlines()[report.lineno - 1].endswith("# culprit")


@pytest.mark.parametrize("path", paths("cure", "clean"), ids=name)
@pytest.mark.filterwarnings("error::symgraph.guard.NanGuardWarning")
def test_the_precision_checks_raise_no_false_alarm(path):
    case = load(path)
    with symgraph.config.change_flags({"floatX": "float32", "mode": "nanguard", "nanguard.precision": True, "cc": ""}):
        results = case.run()
    for result, expected in zip(results, case.expected(), strict=True):
        np.testing.assert_allclose(result, expected, rtol=case.RTOL, atol=case.ATOL)
