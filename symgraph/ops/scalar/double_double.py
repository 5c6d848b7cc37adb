"""Numbers of about 32 digits, each the unevaluated sum of two float64, in NumPy and in C.

They are for the neighbourhood of a function's zeros, where float64 terms cancel. The error-free sum is Knuth's and the
error-free product is Dekker's. Both need each operation to round on its own, as ours do.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np

_SPLITTER = 2.0**27 + 1
_LOG_TERMS = 22  # of 2 atanh(s), for |s| < 0.172


class Pair(NamedTuple):
    high: Any
    low: Any = 0.0


LOG_2 = Pair(0.6931471805599453, 2.3190468138462996e-17)


def exact_sum(a: Any, b: Any) -> Pair:
    total = a + b
    part = total - a
    return Pair(total, (a - (total - part)) + (b - part))


def add(a: Pair, b: Pair) -> Pair:
    total, error = exact_sum(a.high, b.high)
    return exact_sum(total, error + (a.low + b.low))


def subtract(a: Pair, b: Pair) -> Pair:
    return add(a, Pair(-b.high, -b.low))


def multiply(a: Pair, b: Pair) -> Pair:
    x, y = (_SPLITTER * high - (_SPLITTER * high - high) for high in (a.high, b.high))
    product, dx, dy = a.high * b.high, a.high - x, b.high - y
    return exact_sum(product, x * y - product + x * dy + dx * y + dx * dy + (a.high * b.low + a.low * b.high))


def divide(a: Pair, b: Pair) -> Pair:
    first = a.high / b.high
    return exact_sum(first, subtract(a, multiply(b, Pair(first))).high / b.high)


def log(a: Pair) -> Pair:
    """The logarithm of the absolute value."""
    power = np.rint(np.log2(np.abs(a.high)))
    near_one = multiply(a, Pair(np.ldexp(np.sign(a.high), -power.astype("int32"))))
    s = divide(add(near_one, Pair(-1.0)), add(near_one, Pair(1.0)))
    square, series = multiply(s, s), Pair(0.0)
    for k in reversed(range(_LOG_TERMS)):
        series = add(multiply(series, square), divide(Pair(2.0), Pair(2.0 * k + 1)))
    return add(multiply(series, s), multiply(LOG_2, Pair(power)))


# Several functions carry this text, once for each dtype, so it guards itself against being defined twice.
CODE = f"""
#ifndef SG_PAIR
#define SG_PAIR
typedef struct {{ f64 high, low; }} sg_pair;
SG_INLINE sg_pair sg_pair_of(f64 high, f64 low) {{
    sg_pair result = {{high, low}};
    return result;
}}
SG_INLINE sg_pair sg_exact_sum(f64 a, f64 b) {{
    f64 total = a + b, part = total - a;
    return sg_pair_of(total, (a - (total - part)) + (b - part));
}}
SG_INLINE sg_pair sg_pair_add(sg_pair a, sg_pair b) {{
    sg_pair total = sg_exact_sum(a.high, b.high);
    return sg_exact_sum(total.high, total.low + (a.low + b.low));
}}
SG_INLINE sg_pair sg_pair_sub(sg_pair a, sg_pair b) {{ return sg_pair_add(a, sg_pair_of(-b.high, -b.low)); }}
SG_INLINE sg_pair sg_pair_mul(sg_pair a, sg_pair b) {{
    f64 product = a.high * b.high, error = ${{m}}fma(a.high, b.high, -product);
    return sg_exact_sum(product, error + (a.high * b.low + a.low * b.high));
}}
SG_INLINE sg_pair sg_pair_div(sg_pair a, sg_pair b) {{
    f64 first = a.high / b.high;
    return sg_exact_sum(first, sg_pair_sub(a, sg_pair_mul(b, sg_pair_of(first, 0))).high / b.high);
}}
SG_INLINE sg_pair sg_pair_log(sg_pair a) {{
    f64 power = ${{m}}rint(${{m}}log2(${{m}}fabs(a.high)));
    sg_pair near_one = sg_pair_mul(a, sg_pair_of(${{m}}ldexp(a.high < 0 ? -1.0 : 1.0, -(int)power), 0));
    sg_pair s = sg_pair_div(sg_pair_add(near_one, sg_pair_of(-1, 0)), sg_pair_add(near_one, sg_pair_of(1, 0)));
    sg_pair square = sg_pair_mul(s, s), series = sg_pair_of(0, 0);
    for (int k = {_LOG_TERMS - 1}; k >= 0; k--)
        series = sg_pair_add(sg_pair_mul(series, square), sg_pair_div(sg_pair_of(2, 0), sg_pair_of(2 * k + 1, 0)));
    sg_pair log_2 = sg_pair_of({LOG_2.high!r}, {LOG_2.low!r});
    return sg_pair_add(sg_pair_mul(series, s), sg_pair_mul(log_2, sg_pair_of(power, 0)));
}}
#endif"""
