"""Running a call again, op by op, so that any value in it can be inspected.

`interpreter` runs the graph in one of the number systems of `arithmetic`. `blocks` keeps large arrays from being stored
whole. `hosts` hands back the recorded results of steps that must not run twice, such as a user's op.
"""
