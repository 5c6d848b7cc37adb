"""Rules that make a graph smaller or cheaper and keep its meaning. None hides a NaN, as `x * 0` or `x - x` would.

Each file holds the rules of one subject, and `matching` the questions that they share.
"""

from symgraph.rewrites.simplify import (
    arithmetic,
    branches,
    broadcasts,
    constants,
    scatter,
    shapes,
    sparse_updates,
    views,
)

__all__ = ["CANONICAL_RULES", "SPECIAL_RULES"]

# These remove nodes and leave every rounding as it was. For one node, rules are tried in this order.
CANONICAL_RULES = [
    constants.fold_constants,
    shapes.lift_length,
    shapes.lift_shape,
    shapes.index_shape_vector,
    shapes.multiply_shape_vector,
    broadcasts.unbroadcast_operands,
    broadcasts.lift_through_alloc,
    broadcasts.useless_alloc,
    broadcasts.shuffle_alloc,
    arithmetic.neutral_operand,
    arithmetic.cancel_signs,
    arithmetic.negate_fewer,
    arithmetic.constant_truth,
    arithmetic.truth_of_mask,
    arithmetic.drop_markers,
    arithmetic.useless_cast,
    arithmetic.useless_switch,
    views.merge_dimshuffles,
    views.merge_rebroadcasts,
    views.useless_reshape,
    views.useless_slice,
    views.useless_reduction,
]

# These choose a cheaper way, which may round differently.
SPECIAL_RULES = [
    arithmetic.power_to_products,
    arithmetic.divide_by_power_of_two,
    views.transpose_product,
    branches.branch_to_switch,
    sparse_updates.increment_in_place,
    scatter.slices_to_concatenation,
    scatter.scatter_to_one_hot,
    scatter.sum_one_hot,
]
