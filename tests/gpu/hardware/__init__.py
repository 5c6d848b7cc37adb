"""The machinery of `make gpu-check`. It uses only the standard library, until a stage starts."""
