"""Theano's GPU back ends. Their probes say no, and their transfers do nothing, since `device` places everything."""

from __future__ import annotations

from typing import Any

from symgraph.compat.configuration import config
from symgraph.graph import Variable
from symgraph.tensor import alloc, as_tensor_variable, zeros

__all__ = [
    "as_cuda_ndarray_variable",
    "as_gpuarray_variable",
    "cuda_available",
    "cuda_enabled",
    "gpu_alloc",
    "gpu_alloc_empty",
    "gpu_contiguous",
    "gpu_from_host",
    "host_from_gpu",
    "pygpu",
    "pygpu_activated",
    "use",
]

cuda_available = cuda_enabled = pygpu_activated = False
pygpu = None


def use(device: str, *arguments: Any, **options: Any) -> None:
    """Compile later functions for this device."""
    config.device = device


def gpu_contiguous(x: Any, context_name: Any = None) -> Variable:
    return as_tensor_variable(x)


as_cuda_ndarray_variable = as_gpuarray_variable = gpu_from_host = host_from_gpu = gpu_contiguous
gpu_alloc = alloc


def gpu_alloc_empty(*shape: Any) -> Variable:
    return zeros(shape, "float32")
