/* The fast path of the power. A name that ends in _low holds what rounding took from the name without it. */

/* log(x) to 63 bits, as the result plus *low, for a positive normal x. It sums 2 atanh(s) = 2 s + 2 s^3 / 3 + ... */
SG_INLINE f64 sg_long_log(f64 x, f64 *low) {
    f64 n, f = sg_fraction(x, &n), d = 2 + f, inverse = 1 / d, s = f * inverse, back = s * d;
    f64 s_low = (f - back - sg_product_error(s, d, back) - s * (f - (d - 2))) * inverse;
    f64 z = s * s, cube = z * s, cube_low = SG_FMA(sg_product_error(s, s, z), s, sg_product_error(z, s, cube));
    f64 rest = z * sg_long_log_fit(z), series = 2.0 / 3 + rest;
    f64 series_low = 2.0 / 3 - series + rest + 3.700743415417188e-17, tail = cube * series;
    f64 tail_low = SG_FMA(cube, series_low, SG_FMA(cube_low, series, sg_product_error(cube, series, tail)));
    f64 whole = n * 0x1.62e42feep-1, head = whole + 2 * s, total = head + tail;
    tail_low = SG_FMA(2 * s_low, SG_FMA(z, z, z) + 1, tail_low);
    *low = SG_FMA(n, 1.9082149292705877e-10, (whole - head + 2 * s) + (head - total + tail) + tail_low);
    return total;
}

/* exp(x + low), for |x| <= 1400 and a tiny `low`. Only the last addition rounds by much, so that a power which is a
 * float64, such as 10 ** 3, comes out exactly. */
SG_INLINE f64 sg_long_exp(f64 x, f64 low) {
    f64 rounded = SG_FMA(x, 1.4426950408889634, 0x1.8p52 + 2046), n = rounded - (0x1.8p52 + 2046);
    f64 first = SG_FMA(n, -0x1.62e42feep-1, x), second = SG_FMA(n, -1.9082149292705877e-10, low);
    f64 r = first + second, r_low = first - r + second, head = 1 + r;
    f64 tail = SG_FMA(r * r, sg_long_exp_fit(r), SG_FMA(r_low, head, 1 - head + r));
    return sg_scale(head + tail, sg_to_bits(rounded));
}

/* log(x) to 37 bits, for a positive normal x. */
SG_INLINE f64 sg_short_log(f32 x) {
    f32 n;
    f64 f = sg_fractionf(x, &n), s = f / (2 + f);
    return SG_FMA(s, sg_short_log_fit(s * s), n * 0.6931471805599453);
}

/* x ** y from |x| ** y, where x is normal or zero and y is not huge. */
SG_INLINE $t sg_signed_power$f($t x, $t y, $t of_size) {
    $t result = sg_if_positive_normal$f(__builtin_fabs$f(x), of_size);
    result = (x == 0) & (y > 0) ? 0 : result;
    $t of_whole = __builtin_trunc$f(0.5f * y) == 0.5f * y ? result : __builtin_copysign$f(result, x);
    $t of_fraction = x < 0 ? SG_NAN : result;
    result = __builtin_trunc$f(y) == y ? of_whole : of_fraction;
    return __builtin_fabs$f(y) < $either(0x1p127f, 0x1p900) ? result : SG_NAN;
}

SG_INLINE f32 sg_fast_powf(f32 x, f32 y) {
    u64 power;
    f64 exponent = y * sg_short_log(__builtin_fabsf(x));
    exponent = exponent < -200 ? -200 : exponent;
    f64 near = sg_short_exp_fit(sg_reduce(exponent > 200 ? 200 : exponent, 1023, &power));
    return sg_signed_powerf(x, y, (f32)(near * sg_from_bits(power << 52)));
}

SG_INLINE f64 sg_fast_pow(f64 x, f64 y) {
    f64 low, high = sg_long_log(__builtin_fabs(x), &low), exponent = y * high;
    low = SG_FMA(y, low, sg_product_error(y, high, exponent));
    f64 limited = __builtin_fabs(exponent) < 1400 ? exponent : __builtin_copysign(1400, exponent);
    return sg_signed_power(x, y, sg_long_exp(limited, limited == exponent ? low : 0));
}
