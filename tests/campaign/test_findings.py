"""What the campaign has found, each with its right value."""

import numpy as np

import symgraph
import symgraph.tensor as T


def test_the_root_of_an_infinitely_negative_weight_stays_nan():
    x, w = T.fvectors("xw")
    f = symgraph.function([x, w], [T.sqrt(w * T.exp(x)), T.sqrt(T.exp(x) * -np.inf)], mode="fast_compile")
    weighted, constant = f([0, 0, 100], [-np.inf, -1, 4])
    np.testing.assert_allclose(weighted, [np.nan, np.nan, 2 * np.exp(50)], rtol=1e-6)
    assert np.isnan(constant).all()
