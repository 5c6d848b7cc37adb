"""`nanguard.precision`: errors that stay finite, found by running sampled calls again in higher precision.

check      samples a function's calls, and runs the four checks below on each
digits     a result or an update that is further from the truth than its inputs' own rounding explains
stalls     an update that rounds away, call after call
clamps     a floor or a clip that holds most of what it clamps
wrapping   an integer that wraps around and changes a result
tracing    follows an error back to the place where the digits were lost
shadow     one call's replays in higher precision, and a count of their work
findings   what the checks found, as data that a bundle can hold; `reporting.precision` turns it into a report
"""
