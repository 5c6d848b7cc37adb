"""A watershed model leaves out the pixels that equal a raster's no-data marker. It works for a marker of
-9999. The second raster was written by a program whose marker is NaN."""

import numpy as np

import symgraph
import symgraph.tensor as T

PHASE = "input"
CULPRIT = "runoff"
CAUSE = (
    "The argument runoff marks gaps with NaN, which is not close to itself, so the mask keeps them and they enter "
    "the mean."
)
FIX = "Let the comparison with the marker treat NaN as equal to NaN."
SOURCE = "https://github.com/natcap/invest/issues/738"
TRUTH = [473.4794]
RANGES = {"runoff": (-9999, 3000), "load": (0, 50)}


def run():
    def nutrient_export(marker):
        runoff, load = T.fmatrix("runoff"), T.fmatrix("load")
        valid = ~T.isclose(runoff, np.float32(marker))
        mean = T.switch(valid, runoff, 0).sum() / valid.sum().astype("float32")
        return symgraph.function([runoff, load], T.switch(valid, load * runoff / mean, 0).sum())

    rng = np.random.RandomState(0)
    rain, fertiliser = rng.uniform(400, 1800, (4, 5)).astype("float32"), rng.uniform(0, 50, (4, 5)).astype("float32")
    for marker in (-9999, np.nan):
        rain[0, :2] = rain[3, 4] = marker
        total = nutrient_export(marker)(rain, fertiliser)
    return [total]
