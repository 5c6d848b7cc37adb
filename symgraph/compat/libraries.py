"""What Theano programs relied on in other libraries. Each is restored when, and if, the program imports it."""

from __future__ import annotations

import importlib
import importlib.util
import sys
from collections.abc import Callable, Mapping, Sequence
from importlib.abc import MetaPathFinder
from importlib.machinery import ModuleSpec, SourceFileLoader
from types import ModuleType
from typing import Any

import numpy as np

from symgraph.compat.patches import Patches
from symgraph.compat.pickles import as_bytes

_Changes = Mapping[str, Callable[[Any, Patches], None]]


class _Empty(np.ndarray):
    """An empty array was false. Keras tests a layer's list of weights in that way."""

    def __bool__(self) -> bool:
        return False


def _restore_h5py(h5py: Any, patches: Patches) -> None:
    """An attribute that was written as bytes was read as bytes. Keras decodes them when it loads a model."""
    read = h5py.AttributeManager.__getitem__

    def read_bytes(attributes: Any, name: str) -> Any:
        value = read(attributes, name)
        if isinstance(value, np.ndarray) and value.size == 0:
            return value.view(_Empty)
        if isinstance(value, str | np.ndarray):
            info = h5py.check_string_dtype(attributes.get_id(name).dtype)
            if info is not None and info.encoding == "ascii" and info.length is None:
                return (
                    as_bytes(value) if isinstance(value, str) else np.vectorize(as_bytes, [object])(value).astype("S")
                )
        return value

    h5py.AttributeManager.__getitem__ = read_bytes
    patches.callback(setattr, h5py.AttributeManager, "__getitem__", read)
    h5py.Dataset.value = property(lambda dataset: dataset[()])
    patches.callback(delattr, h5py.Dataset, "value")


def _restore_yaml(yaml: Any, patches: Patches) -> None:
    if hasattr(yaml, "FullLoader"):
        patches.wrap(yaml, "load", lambda load, stream, Loader=yaml.FullLoader: load(stream, Loader))


def _restore_scipy(scipy: ModuleType, patches: Patches) -> None:
    misc = _module_of("scipy.misc", "scipy.special", ("comb", "factorial", "logsumexp"))
    vars(misc).update(imread=_imread, imsave=_imsave)
    patches.set_item(sys.modules, misc.__name__, misc)
    patches.set(scipy, "misc", misc)


def _imread(name: Any, flatten: bool = False, mode: str | None = None) -> np.ndarray:
    image = importlib.import_module("PIL.Image").open(name)
    return np.array(image.convert("F" if flatten else mode))


def _imsave(name: Any, arr: Any, format: str | None = None) -> None:
    """Anything but bytes is stretched to fill 0 to 255."""
    pixels = np.asarray(arr)
    if pixels.dtype != np.uint8:
        pixels = pixels.astype(np.float64) - pixels.min()
        pixels = (pixels * (255 / (pixels.max() or 1)) + 0.5).astype(np.uint8)
    if pixels.ndim == 3 and pixels.shape[-1] not in (3, 4):
        pixels = np.moveaxis(pixels, 0, -1)
    importlib.import_module("PIL.Image").fromarray(pixels).save(name, format)


def _restore_sklearn(sklearn: ModuleType, patches: Patches) -> None:
    # Its other classes, such as KFold, took other arguments.
    moved = _module_of("sklearn.cross_validation", "sklearn.model_selection", ("train_test_split", "cross_val_score"))
    patches.set_item(sys.modules, moved.__name__, moved)
    patches.add(sklearn, cross_validation=moved)
    joblib = importlib.import_module("joblib")
    patches.set_item(sys.modules, "sklearn.externals.joblib", joblib)
    patches.add(importlib.import_module("sklearn.externals"), joblib=joblib)


def _module_of(name: str, source: str, names: Sequence[str]) -> ModuleType:
    """A module that has these names of another, which is imported at their first use."""

    def find(attribute: str) -> Any:
        if attribute not in names:
            raise AttributeError(f"{name} has gone from its library, and symgraph does not restore its {attribute}.")
        return getattr(importlib.import_module(source), attribute)

    module = importlib.util.module_from_spec(ModuleSpec(name, None))
    vars(module)["__getattr__"] = find
    return module


def _mend_keras(conv_utils: Any, patches: Patches) -> None:
    """Keras flips the kernels of weights that TensorFlow saved. It indexes with a list, which NumPy now refuses."""

    def convert_kernel(kernel: Any) -> np.ndarray:
        kernel = np.asarray(kernel)
        if kernel.ndim not in (3, 4, 5):
            raise ValueError(f"A kernel has 3, 4 or 5 axes, but this one has shape {kernel.shape}.")
        return np.flip(kernel, tuple(range(kernel.ndim - 2))).copy()

    patches.set(conv_utils, "convert_kernel", convert_kernel)


def restore_on_import(patches: Patches) -> None:
    """For one run, since other code in the process may expect these libraries as they are now."""
    changes = {"h5py": _restore_h5py, "scipy": _restore_scipy, "sklearn": _restore_sklearn, "yaml": _restore_yaml}
    _after_import(changes, patches)


def mend_clients() -> None:
    """For good: these libraries run on Theano, and what is replaced in them can only raise."""
    _after_import({"keras.utils.conv_utils": _mend_keras}, Patches())


def _after_import(changes: _Changes, patches: Patches) -> None:
    for name, change in changes.items():
        if name in sys.modules:
            change(sys.modules[name], patches)
    finder = _Finder(changes, patches)
    sys.meta_path.insert(0, finder)
    patches.callback(sys.meta_path.remove, finder)


class _Finder(MetaPathFinder):
    def __init__(self, changes: _Changes, patches: Patches) -> None:
        self._changes, self._patches = changes, patches

    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        if name not in self._changes:
            return None
        others = (finder.find_spec(name, path, target) for finder in sys.meta_path if not isinstance(finder, _Finder))
        spec = next(filter(None, others), None)
        if spec is not None and isinstance(spec.loader, SourceFileLoader):  # a loader for this one module
            execute = spec.loader.exec_module

            def execute_and_change(module: ModuleType) -> None:
                execute(module)
                self._changes[name](module, self._patches)

            spec.loader.exec_module = execute_and_change  # type: ignore[method-assign]
        return spec
