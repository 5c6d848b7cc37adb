"""`theano.misc.pkl_utils`: a zip file that holds a pickle named `pkl`, and its arrays as `.npy` files."""

from __future__ import annotations

import io
import pickle
import zipfile
from typing import Any

import numpy as np

from symgraph.compat.pickles import binary, explaining_graphs

__all__ = ["dump", "load"]


def dump(obj: Any, file_handler: Any, protocol: int = pickle.DEFAULT_PROTOCOL) -> None:
    """Save an object. Its arrays are named `array_0`, `array_1` and so on, and `np.load` reads them too."""
    with zipfile.ZipFile(binary(file_handler), "w", zipfile.ZIP_DEFLATED) as archive:
        saved: dict[int, tuple[str, np.ndarray]] = {}  # holding each array keeps its id from being reused

        class Pickler(pickle.Pickler):
            def persistent_id(self, value: Any) -> str | None:
                if type(value) is not np.ndarray or value.dtype.kind not in "biufc":
                    return None
                if id(value) not in saved:
                    saved[id(value)] = f"array_{len(saved)}", value
                    with archive.open(saved[id(value)][0], "w", force_zip64=True) as member:
                        np.lib.format.write_array(member, value)
                return f"ndarray.{saved[id(value)][0]}"

        pickled = io.BytesIO()
        Pickler(pickled, protocol).dump(obj)
        archive.writestr("pkl", pickled.getvalue())


def load(f: Any) -> Any:
    """Read what `dump` wrote, here or in Theano. This is a pickle, so load only files that you trust."""
    with zipfile.ZipFile(binary(f)) as archive, explaining_graphs():
        arrays: dict[str, np.ndarray] = {}

        class Unpickler(pickle.Unpickler):
            def persistent_load(self, key: str) -> np.ndarray:
                name = key.partition(".")[2]
                if name not in arrays:
                    arrays[name] = np.lib.format.read_array(io.BytesIO(archive.read(name)), allow_pickle=True)
                return arrays[name]

        return Unpickler(io.BytesIO(archive.read("pkl")), encoding="latin1").load()
