"""The CPU back end: generated C.

`device` is the entry point. `tiling` cuts kernels into tiles and tasks, with `nests` (loop order), `short_axes` and
`staging`. `kernels` and `module` print them, with `interrupts` (Ctrl-C) and `merging` (similar functions). `toolchain`
compiles for this `machine`, and `runtime` loads the extension in `native/`, which runs the result. Linear algebra
is in `routines/`. Under the guard, `deferral` splits off large updates, which `pending` commits in place after the
verdict.
"""
