"""Learn embeddings of medical codes from synthetic visits, then watch the guard explain a batch with no code pairs.

The cost follows Med2Vec (Choi et al., 2016): a visit predicts the next visit's codes, and each code predicts the
others of its visit. As in many Theano programs, one function stores the gradients and a second applies them.

The cost is written over all pairs of codes, but only the rows that a batch reads are computed. So it also runs at the
size of a real vocabulary: python examples/embedding.py --codes 32228 --width 500 --steps 20
"""

import argparse

import numpy as np

import symgraph
import symgraph.tensor as T

CODES_EACH, BATCH = 6, 32  # each disease has six codes
MOST_CHECKED = 600


def batch(rng, n_codes, codes_a_visit):
    """Two visits in a row for each patient, who has one disease, and all pairs of codes in the first."""
    visits = np.zeros((2, BATCH, n_codes), "float32")
    pairs = []
    for patient, disease in enumerate(rng.integers(n_codes // CODES_EACH, size=BATCH)):
        first, second = (disease * CODES_EACH + rng.permutation(CODES_EACH)[:codes_a_visit] for _ in range(2))
        visits[0, patient, first] = visits[1, patient, second] = 1
        pairs += [(a, b) for a in first for b in first if a != b]
    return *visits, *np.array(pairs, "int32").reshape(-1, 2).T


def build_cost(visit, following, left, right, embedding, readout):
    codes = T.nnet.relu(embedding)
    predicted = T.nnet.softmax(T.dot(T.dot(visit, codes), readout))
    visit_cost = -(following * T.log(predicted)).sum(axis=1).mean()
    pair_loss = -T.log(T.nnet.softmax(T.dot(codes, codes.T)))[left, right]
    return visit_cost + T.mean(pair_loss) + 0.001 * T.sum(embedding**2)


def adagrad(inputs, cost, parameters, rate=0.05):
    stored, steps = {}, {}
    for parameter, gradient in zip(parameters, T.grad(cost, parameters), strict=True):
        zeros = np.zeros_like(parameter.get_value())
        last, squares = (symgraph.shared(zeros, f"{parameter.name}.{name}") for name in ("gradient", "squares"))
        stored[last], stored[squares] = gradient, squares + gradient**2
        steps[parameter] = parameter - rate * last / T.sqrt(squares + 1e-6)
    store = symgraph.function(inputs, cost, updates=stored, mode="nanguard", name="store_gradients")
    return store, symgraph.function([], updates=steps, mode="nanguard", name="update")


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--steps", type=int, default=500)
    parser.add_argument("--codes", type=int, default=48)
    parser.add_argument("--width", type=int, default=32)
    args = parser.parse_args()
    if args.codes < 2 * CODES_EACH or args.width < 1:
        parser.error(f"--codes must be at least {2 * CODES_EACH}, and --width at least 1")

    symgraph.config.floatX = "float32"
    rng = np.random.default_rng(0)
    embedding = symgraph.shared(
        rng.random((args.codes, args.width), "float32") / np.float32(args.width**0.5), "embedding"
    )
    readout = symgraph.shared(np.zeros((args.width, args.codes), "float32"), "readout")
    inputs = [T.matrix("visit"), T.matrix("following"), T.ivector("left"), T.ivector("right")]
    store_gradients, update = adagrad(inputs, build_cost(*inputs, embedding, readout), [embedding, readout])

    for step in range(1, args.steps + 1):
        cost = store_gradients(*batch(rng, args.codes, codes_a_visit=3))
        update()
        if step % max(args.steps // 10, 1) == 0:
            print(f"step {step}: cost {cost:.4f}")
    codes = np.maximum(embedding.get_value(), 0)
    codes /= np.linalg.norm(codes, axis=1, keepdims=True) + 1e-9
    checked = np.arange(min(args.codes, MOST_CHECKED))
    similarity = codes[checked] @ codes.T
    similarity[checked, checked] = -np.inf
    is_right = similarity.argmax(axis=1) // CODES_EACH == checked // CODES_EACH
    print(f"Nearest code is of the same disease: {is_right.mean():.1%}")

    print("\nNow a batch in which every visit has one code.\n")
    try:
        store_gradients(*batch(rng, args.codes, codes_a_visit=1))
    except symgraph.NanGuardError as error:
        print(f"NanGuardError: {error}")


if __name__ == "__main__":
    main()
