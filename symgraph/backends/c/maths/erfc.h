/* The complementary error function, and erfcx(x) = exp(x^2) erfc(x). These take every argument, and are inlined. */

/* erfcx(a) for a >= 0. (a + 2) erfcx(a) is a smooth function of a / (a + 2), all the way to infinity. */
SG_INLINE $t sg_erfcx_of_size$f($t a) {
    $t largest = $either(__FLT_MAX__, __DBL_MAX__), u = 1 / (a + 2);
    $t t = $fma(a > largest ? largest : a, u, -0.5f), result = u * sg_erfcx_fit$f(t);
    return a < $either(0x1p-26f, 0x1p-55) ? 1 : result;
}

/* factor exp(sign a^2). exp would magnify the rounding of the square, so that is added after the reduction. */
SG_INLINE $t sg_times_gaussian$f($t factor, $t a, $t sign) {
    $bits power;
    a = a > $either(13, 37) ? $either(13, 37) : a;
    $t square = sign * a * a, r = sg_reduce$f(square, $either(254, 2046), &power);
    r += sg_product_error$f(sign * a, a, square);
    return sg_scale$f($fma(factor, sg_expm1_near$f(r), factor), power);
}

SG_INLINE $t sg_erfc$f($t x) {
    $t a = __builtin_fabs$f(x), tail = sg_times_gaussian$f(sg_erfcx_of_size$f(a), a, -1);
    return x < 0 ? 2 - tail : tail;
}

SG_INLINE $t sg_erfcx$f($t x) {
    $t a = __builtin_fabs$f(x), right = sg_erfcx_of_size$f(a), left = sg_times_gaussian$f(2, a, 1) - right;
    return x < 0 ? left : right;
}
