"""A diffusion model weights each example's loss by its capped signal-to-noise ratio over the ratio itself.
The schedule has been rescaled so that the last timestep is pure noise."""

import numpy as np

import symgraph
import symgraph.tensor as T

PHASE = "forward"
CAUSE = "The last timestep has a signal-to-noise ratio of exactly 0, so its weight min(snr, 5) / snr is 0 / 0."
FIX = "Give the weight 1 to timesteps whose ratio is 0."
SOURCE = "https://github.com/TiankaiHang/Min-SNR-Diffusion-Training/issues/2"
TRUTH = [0.9813]
RANGES = {"clean": (-1, 1), "noise": (-5, 5), "t": (0, 49), "w": (-1, 1)}


def run():
    def schedule(steps):
        signal = np.sqrt(np.cumprod(1 - np.linspace(0.002, 0.2, steps)))
        signal = (signal - signal[-1]) * signal[0] / (signal[0] - signal[-1])
        return T.constant((signal**2).astype("float32"), name="kept")

    def loss_weight(kept, cap=5):
        snr = kept / (1 - kept)
        return T.minimum(snr, cap) / snr  # culprit

    rng = np.random.RandomState(0)
    w = symgraph.shared(rng.uniform(-0.5, 0.5, (4, 4)).astype("float32"), name="w")
    clean, noise, t = T.fmatrix("clean"), T.fmatrix("noise"), T.ivector("t")
    kept = schedule(50)[t]
    noisy = T.sqrt(kept)[:, None] * clean + T.sqrt(1 - kept)[:, None] * noise
    cost = (loss_weight(kept) * ((T.dot(noisy, w) - noise) ** 2).mean(axis=1)).mean()
    train = symgraph.function([clean, noise, t], cost, updates=[(w, w - 0.01 * T.grad(cost, w))])
    images, draws = rng.uniform(-1, 1, (3, 4)).astype("float32"), rng.randn(3, 4).astype("float32")
    return [train(images, draws, np.array([2, 49, 20], "int32")), w.get_value()]
