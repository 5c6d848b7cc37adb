"""From a bad output back to the element at which the bad value was born.

`sources` takes one step back, and `birth` repeats that step. `taint` finds results that look finite but were decided by
a bad value. `attribution` picks the user's line where one node stands for several.
"""
