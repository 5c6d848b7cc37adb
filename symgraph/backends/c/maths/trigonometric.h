/* Fast paths for the trigonometric functions and the arc tangent. */

/* The sine and cosine of r, where x = n pi / 2 + r. Returns n in its low bits. The first three pieces of pi / 2 have
 * 27 bits, so their products with n are exact while |x| < 2^26. Beyond that, r is NaN. */
SG_INLINE u64 sg_quadrant(f64 x, f64 *sine, f64 *cosine) {
    f64 rounded = SG_FMA(x, 0.6366197723675814, 0x1.8p52), n = rounded - 0x1.8p52;
    f64 r = SG_FMA(n, -0x1.10b461p-30, SG_FMA(n, -0x1.921fb54p+0, __builtin_fabs(x) < 0x1p26 ? x : SG_NAN));
    r = SG_FMA(n, -0x1.45c06e0e68948p-86, SG_FMA(n, -0x1.a62633p-58, r));
    f64 z = r * r;
    *sine = x == 0 ? x : SG_FMA(r * z, sg_sin_fit(z), r);
    *cosine = SG_FMA(z, SG_FMA(z, sg_cos_fit(z), -0.5), 1.0);
    return sg_to_bits(rounded);
}

/* -1 for an odd n, and otherwise 1. A mask in its place becomes a 64-bit product, which NEON does not have. */
SG_INLINE f64 sg_parity(u64 n) { return sg_from_bits(n << 63 | sg_to_bits(1.0)); }

/* sin(x + quarters pi / 2). */
SG_INLINE f64 sg_turned_sine(f64 x, u64 quarters) {
    f64 sine, cosine;
    u64 n = sg_quadrant(x, &sine, &cosine) + quarters;
    return (sg_parity(n) < 0 ? cosine : sine) * sg_parity(n >> 1);
}

SG_INLINE f64 sg_fast_sin(f64 x) { return sg_turned_sine(x, 0); }

SG_INLINE f64 sg_fast_cos(f64 x) { return sg_turned_sine(x, 1); }

SG_INLINE f64 sg_fast_tan(f64 x) {
    f64 sine, cosine;
    f64 parity = sg_parity(sg_quadrant(x, &sine, &cosine));
    return parity * (parity < 0 ? cosine : sine) / (parity < 0 ? sine : cosine);
}

SG_INLINE f32 sg_fast_tanf(f32 x) { return (f32)sg_fast_tan(x); }

/* The angle is a whole number of eighths of a turn, plus atan(t) with |t| <= 1/2. */
SG_INLINE $t sg_fast_arctan2$f($t y, $t x) {
    $t a = __builtin_fabs$f(y), b = __builtin_fabs$f(x), side = __builtin_copysign$f(1, x);
    $t high = a + a > b ? ($t)1 : 0, wide = b + b > a ? ($t)1 : 0;
    $t t = side * (wide * a - high * b) / (high * a + wide * b), z = t * t;
    $t eighths = 2 - side * (1 + wide - high), angle = $fma(t * z, sg_arctan_fit$f(z), t);
    angle = $fma(eighths, $either(-2.1855694e-8f, 3.061616997868383e-17), angle);
    angle = __builtin_copysign$f($fma(eighths, ($t)0.7853981633974483, angle), y);
    return a + b < SG_INFINITY ? angle : SG_NAN;
}

SG_INLINE $t sg_fast_arctan$f($t x) { return sg_fast_arctan2$f(x, 1); }

SG_INLINE $t sg_fast_arcsin$f($t x) { return sg_fast_arctan2$f(x, __builtin_sqrt$f((1 - x) * (1 + x))); }

SG_INLINE $t sg_fast_arccos$f($t x) { return sg_fast_arctan2$f(__builtin_sqrt$f((1 - x) * (1 + x)), x); }
