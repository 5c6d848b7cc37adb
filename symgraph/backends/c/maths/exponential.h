/* Fast paths for logarithms to other bases, the hyperbolic functions and hypot. */

/* log(x) (high + low), rounded once, so that the logarithm of a power of the base is a whole number. */
SG_INLINE f64 sg_scaled_log(f64 x, f64 high, f64 low) {
    f64 rest, logarithm = sg_long_log(x, &rest), product = logarithm * high;
    rest = SG_FMA(rest, high, SG_FMA(logarithm, low, sg_product_error(logarithm, high, product)));
    return sg_if_positive_normal(x, product + rest);
}

SG_INLINE f32 sg_scaled_logf(f32 x, f64 high, f64 low) {
    return sg_if_positive_normalf(x, (f32)(sg_short_log(x) * high));
}

SG_INLINE $t sg_fast_log2$f($t x) { return sg_scaled_log$f(x, 1.4426950408889634, 2.0355273740931033e-17); }

SG_INLINE $t sg_fast_log10$f($t x) { return sg_scaled_log$f(x, 0.4342944819032518, 1.098319650216765e-17); }

SG_INLINE $t sg_fast_exp2$f($t x) {
    $t limit = $either(250, 2000), rounder = $either(0x1.8p23f + 254, 0x1.8p52 + 2046);
    x = __builtin_fabs$f(x) > limit ? __builtin_copysign$f(limit, x) : x;
    $t rounded = x + rounder, r = (x - (rounded - rounder)) * ($t)0.6931471805599453;
    return sg_scale$f(1 + sg_expm1_near$f(r), sg_to_bits$f(rounded));
}

/* In these, an intermediate result that overflows gives NaN, which declines the argument. */
SG_INLINE $t sg_fast_sinh$f($t x) {
    $t rise = sg_expm1$f(__builtin_fabs$f(x));
    return __builtin_copysign$f(0.5f * (rise + rise / (rise + 1)), x);
}

SG_INLINE $t sg_fast_cosh$f($t x) {
    $t rise = sg_expm1$f(__builtin_fabs$f(x));
    return $fma(0.5f * rise, rise / (rise + 1), 1);
}

SG_INLINE $t sg_fast_arcsinh$f($t x) {
    $t rise = __builtin_fabs$f(x) + x * x / (1 + __builtin_sqrt$f(1 + x * x));
    return __builtin_copysign$f(sg_log1p$f(rise), x);
}

SG_INLINE $t sg_fast_arccosh$f($t x) {
    $t result = sg_log1p$f(x - 1 + __builtin_sqrt$f((x - 1) * (x + 1)));
    return (x >= 1) & (result < SG_INFINITY) ? result : SG_NAN;
}

SG_INLINE $t sg_fast_arctanh$f($t x) {
    $t a = __builtin_fabs$f(x), result = __builtin_copysign$f(0.5f * sg_log1p$f(2 * a / (1 - a)), x);
    return a < 1 ? result : SG_NAN;
}

/* Where the squares neither overflow nor lose digits to underflow. */
SG_INLINE $t sg_fast_hypot$f($t x, $t y) {
    $t sum = x * x + y * y, result = __builtin_sqrt$f(sum);
    $t least = (x == 0) & (y == 0) ? 0 : $either(0x1p-100f, 0x1p-960);
    return (sum >= least) & (sum < SG_INFINITY) ? result : SG_NAN;
}
