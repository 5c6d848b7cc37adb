"""A tight-binding model's site energies are fitted to a density, through the eigenvectors of its Hamiltonian.
The ring is symmetric, so two levels are equal, and only one of them is filled."""

import numpy as np

import symgraph
import symgraph.tensor as T

PHASE = "gradient"
CAUSE = "The gradient of the eigenvectors divides by the gap between two levels, which is 0."
FIX = "Broaden the reciprocal gaps in the gradient, as gap / (gap ** 2 + eps)."
SOURCE = "https://github.com/XanaduAI/GradDFT/issues/35"
RANGES = {"hopping": (-2, 2), "wanted": (0, 2), "sites": (-2, 2)}


def run():
    def density(hamiltonian, pairs):
        _, orbitals = T.nlinalg.eigh(hamiltonian)  # culprit
        return 2 * (orbitals[:, :pairs] ** 2).sum(axis=1)

    sites = symgraph.shared(np.zeros(4), name="sites")
    hopping, wanted = T.dmatrix("hopping"), T.dvector("wanted")
    cost = ((density(hopping + T.diag(sites), 2) - wanted) ** 2).sum()
    train = symgraph.function([hopping, wanted], cost, updates=[(sites, sites - 0.1 * T.grad(cost, sites))])
    ring = np.roll(np.eye(4), 1, axis=0)
    return [train(-(ring + ring.T), np.array([1.2, 0.9, 1.1, 0.8])), sites.get_value()]
