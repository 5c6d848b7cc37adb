"""From a birth to a report. Facts come first and sentences last, so no decision depends on wording.

`causes` says what went wrong at the birth, as `facts`. It asks `upstream` why an operand has the value that it has,
`rounding` where a value lost its digits, `conditions` why a test failed, and `matrices` what is wrong with a matrix.
`sentences` puts the facts into the user's words. `excerpts` shows the node's inputs and subgraph, and `reporting`
assembles the report, with the findings of `guard.remedies`.
"""
