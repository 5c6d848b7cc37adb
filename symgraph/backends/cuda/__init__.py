"""The GPU back end. Nothing here loads PyCUDA until a device is opened.

A program's kernels are cut into `parts`, whose loops each get a `layout`; `packing` joins parts into launches;
`kernels`, `nests` and `dialect` print them; `program` compiles them and binds them to sizes; `call` launches them.
"""
