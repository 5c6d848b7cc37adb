"""Rewrites that give formulas, as people type them, their true values and gradients.

The rules match few shapes. They rest on queries, which call one another and are memoised by `queries.Analysis`:

    normal_forms    an expression with its constants gathered, whatever the order of its operands
    complements     1 minus an expression, without the subtraction
    range_classes   whether an expression can underflow or overflow long before its logarithm does
    factoring       an expression as a mantissa and an exponent; `scaled` and `shifts` hold the arithmetic on those

The other files hold the rules, by family. A rule wraps what must stay as it is in `barrier`, and a shift that cancels
from the result in `stop_gradient`. Both are dropped once gradients are taken.
"""

from symgraph.rewrites.engine import Rule
from symgraph.rewrites.stability import (
    boundaries,
    cancellation,
    log_gammas,
    log_probabilities,
    logarithms,
    masking,
    norms,
    quotients,
    variances,
)

__all__ = ["AFTER_GRADIENT_RULES", "FOR_GRADIENT_ONLY", "STABILITY_RULES"]

# Of two rules that fit a node, the earlier fires.
STABILITY_RULES: list[Rule] = [
    log_probabilities.log_probability_near_zero,
    logarithms.log_one_minus_exp,
    logarithms.log_of_exponentials,
    logarithms.log1p_of_exponentials,
    logarithms.log_near_one,
    logarithms.log_of_power,
    logarithms.inverse_functions,
    log_gammas.sum_of_log_gammas,
    cancellation.complement,
    cancellation.difference_of_softplus,
    cancellation.steep_near_one,
    variances.one_pass_variance,
    variances.moments_in_float64,
    norms.power_of_root,
    quotients.handwritten_softmax,
    quotients.handwritten_sigmoid,
    quotients.ratio_of_exponentials,
    quotients.product_of_exponentials,
    quotients.power_of_exponentials,
    quotients.saturated_argument,
    masking.overflow_times_mask,
    norms.norm_without_overflow,
    norms.inner_product_over_norms,
    norms.smooth_function_of_norm,
    boundaries.exponential_out_of_scan,
    boundaries.exponential_into_scan,
]
AFTER_GRADIENT_RULES: list[Rule] = [norms.norm_gradient_in_float32, norms.plain_root, quotients.drop_slope_corrections]
# These change only a gradient, so they have nothing to do once it is taken.
FOR_GRADIENT_ONLY: list[Rule] = [norms.smooth_function_of_norm]
