"""Of the writes to one place, the last in C order stays, on any back end and for any layout and form of index."""

import numpy as np
import pytest
from tensor.checks import inputs_for, normal

import symgraph
import symgraph.tensor as T

# The tensor's shape, the key given the index arrays, their shapes, and the value's broadcast axes.
FORMS = {
    "vector": ((3,), lambda i: i, [(40,)], ()),
    "matrix of indices": ((3,), lambda i: i, [(5, 7)], ()),
    "rows": ((3, 20), lambda i: i, [(4, 2, 5)], ()),
    "columns": ((20, 3), lambda i: (slice(None), i), [(5, 7)], ()),
    "pairs": ((3, 3), lambda i, j: (i, j), [(5, 7), (5, 7)], ()),
    "outer": ((3, 3), lambda i, j: (i[:, None], j), [(6,), (7,)], ()),
    "apart": ((3, 4, 3), lambda i, j: (i, slice(None, None, -2), j), [(5, 4), (4,)], ()),
    "transposed": ((3,), lambda i: i.T[::-1], [(5, 7)], ()),
    "broadcast value": ((3, 2), lambda i: i, [(5, 7)], (0,)),
}
LAYOUTS = [np.ascontiguousarray, np.asfortranarray, lambda array: np.flip(np.flip(array).copy())]


@pytest.mark.parametrize("form", FORMS)
def test_the_last_write_stays_and_gets_the_gradient(backend, form):
    shape, key, index_shapes, stretched = FORMS[form]
    indices = [np.random.default_rng(seed).integers(-3, 3, size, "int8") for seed, size in enumerate(index_shapes)]
    base, weights = normal(*shape), normal(*shape, seed=1)
    places = np.arange(base.size).reshape(shape)[key(*indices)]
    value = normal(*(1 if axis in stretched else n for axis, n in enumerate(places.shape)), seed=2)
    sources = np.broadcast_to(np.arange(value.size).reshape(value.shape), places.shape)
    expected, for_base, for_value = base.copy(), weights.copy(), np.zeros(value.shape)
    for place, source in dict(zip(places.flat, sources.flat, strict=True)).items():
        expected.flat[place], for_base.flat[place] = value.flat[source], 0
        for_value.flat[source] += weights.flat[place]

    x, v, *given = inputs_for(base, value, *indices)
    state = symgraph.shared(base)
    written, update = (T.set_subtensor(t[key(*given)], T.addbroadcast(v, *stretched)) for t in (x, state))
    outputs = [written, *T.grad((written * weights).sum(), [x, v])]
    f = symgraph.function([x, v, *given], outputs, updates={state: update})
    for layout in LAYOUTS:
        state.set_value(base)
        results = [*f(*map(layout, (base, value, *indices))), state.get_value()]
        for result, right in zip(results, (expected, for_base, for_value, expected), strict=True):
            np.testing.assert_allclose(result, right, rtol=1e-14)
