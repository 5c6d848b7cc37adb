"""Maths routines that only some programs need. native/maths.h has those that every program gets.

The headers here are templates for both precisions. `library.py` fills them in, and picks out the routines that a
program calls. `fast_paths.py` serves the functions whose rare arguments need a slow method, and `batches.py` splits a
loop around them so that it still vectorises.
"""
