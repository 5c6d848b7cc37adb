"""The CUDA back end. Importing it loads no PyCUDA and touches no GPU."""
