"""Remedies: edits to the user's program that are run, and compared with the true result, before they are advised.

`program` is what they are tried on: the whole call or, if that costs too much, the part around the birth. `reference`
works out its true results. `proposals` and `singularities` suggest `edits` for the facts that were found, each built
together with its spelling by `code`, and `widening` looks for the fewest lines that need float64. `trials` runs them
all, and `verdicts` words the outcomes. `advice` has what to say where there is no edit to try. `precision` has the
edits for errors that stay finite.
"""
