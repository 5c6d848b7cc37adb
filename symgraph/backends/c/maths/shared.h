/* What the routines in this folder share. */

/* a b - product, exactly, where product is the rounded a b. Without FMA this is Dekker's splitting. */
SG_INLINE $t sg_product_error$f($t a, $t b, $t product) {
#ifdef SG_HAS_FMA
    return $fma(a, b, -product);
#else
    $t splitter = $either(4097, 134217729), a1 = splitter * a, b1 = splitter * b;
    a1 -= a1 - a;
    b1 -= b1 - b;
    return a1 * b1 - product + a1 * (b - b1) + (a - a1) * b1 + (a - a1) * (b - b1);
#endif
}

/* x 2^n, where the low bits of `power` are n plus twice the exponent's bias. Two halves let it underflow correctly. */
SG_INLINE $t sg_scale$f($t x, $bits power) {
    $bits half = power >> 1;
    return x * sg_from_bits$f(half << $either(23, 52)) * sg_from_bits$f((power - half) << $either(23, 52));
}

/* Returns f, where the positive normal x is 2^n (1 + f), and 1 + f lies between sqrt(1/2) and sqrt(2). */
SG_INLINE $t sg_fraction$f($t x, $t *n) {
    $bits k = sg_exponent$f(x);
    *n = $either((f32)((i32)k >> 23), sg_from_bits((k >> 52) ^ 0x4330000000000800ull) - (0x1p52 + 2048));
    return sg_from_bits$f(sg_to_bits$f(x) - k) - 1;
}

/* log(x) - whole for a positive normal x. Subtracting first avoids rounding the larger logarithm. */
SG_INLINE $t sg_log_minus$f($t x, $t whole) {
    $t n, f = sg_fraction$f(x, &n), s = f / (2 + f), z = s * s;
    $t rest = $fma(s, $fma(sg_log_fit$f(z), z, -f), n * $either(1.4286068e-6f, 1.9082149292705877e-10));
    return $fma(n, $either(0x1.62e4p-1f, 0x1.62e42feep-1), -whole) + f + rest;
}

/* Declines any other x. */
SG_INLINE $t sg_if_positive_normal$f($t x, $t result) {
    return (x >= $either(__FLT_MIN__, __DBL_MIN__)) & (x <= $either(__FLT_MAX__, __DBL_MAX__)) ? result : SG_NAN;
}
