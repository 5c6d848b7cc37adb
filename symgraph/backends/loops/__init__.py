"""The loop IR that the C and CUDA back ends share: from a graph and its shapes to a schedule of fused kernels."""
