/* Scalar maths without branches or tables, so that a plain loop over it vectorises. Within 4 ulp everywhere.
 * Include program.h first. The polynomials are weighted minimax fits, derived by tests/runtime/fit_maths.py. */
#ifndef SG_MATHS_H
#define SG_MATHS_H

#define SG_INLINE static inline __attribute__((always_inline, unused))

#if defined(__FMA__) || defined(__ARM_FEATURE_FMA) || defined(__FP_FAST_FMA)
#define SG_HAS_FMA
#define SG_FMAF __builtin_fmaf
#define SG_FMA __builtin_fma
#else
#define SG_FMAF(a, b, c) ((a) * (b) + (c))
#define SG_FMA(a, b, c) ((a) * (b) + (c))
#endif

SG_INLINE u32 sg_to_bitsf(f32 x) { return (union { f32 value; u32 bits; }){x}.bits; }
SG_INLINE u64 sg_to_bits(f64 x) { return (union { f64 value; u64 bits; }){x}.bits; }
SG_INLINE f32 sg_from_bitsf(u32 x) { return (union { u32 bits; f32 value; }){x}.value; }
SG_INLINE f64 sg_from_bits(u64 x) { return (union { u64 bits; f64 value; }){x}.value; }

/* Returns r, where x = n log(2) + r and |r| <= log(2) / 2. The low bits of *power become n + bias. */
SG_INLINE f32 sg_reducef(f32 x, int bias, u32 *power) {
    f32 rounder = 0x1.8p23f + bias, rounded = SG_FMAF(x, 1.442695f, rounder), n = rounded - rounder;
    *power = sg_to_bitsf(rounded);
    return SG_FMAF(n, -1.4286068e-6f, SG_FMAF(n, -0x1.62e4p-1f, x));
}

SG_INLINE f64 sg_reduce(f64 x, int bias, u64 *power) {
    f64 rounder = 0x1.8p52 + bias, rounded = SG_FMA(x, 1.4426950408889634, rounder), n = rounded - rounder;
    *power = sg_to_bits(rounded);
    return SG_FMA(n, -1.9082149292705877e-10, SG_FMA(n, -0x1.62e42feep-1, x));
}

/* exp of a reduced argument. */
SG_INLINE f32 sg_exp_nearf(f32 r) {
    f32 p = SG_FMAF(SG_FMAF(SG_FMAF(0.008289625f, r, 0.04189816f), r, 0.16667649f), r, 0.49999148f);
    return SG_FMAF(SG_FMAF(p, r, 0.9999997f), r, 1.0f);
}

SG_INLINE f64 sg_exp_near(f64 r) {
    f64 p = SG_FMA(SG_FMA(2.5006538825925355e-08, r, 2.7630251951264264e-07), r, 2.755756133982784e-06);
    p = SG_FMA(SG_FMA(SG_FMA(p, r, 2.480149302907812e-05), r, 0.00019841269542032739), r, 0.001388888894381294);
    p = SG_FMA(SG_FMA(SG_FMA(p, r, 0.008333333333472791), r, 0.04166666666652852), r, 0.1666666666666646);
    return SG_FMA(SG_FMA(SG_FMA(p, r, 0.5000000000000011), r, 1.0), r, 1.0);
}

/* 2^n is applied in two halves, to overflow and underflow correctly. At the lower clamp both are exactly zero. */
SG_INLINE f32 sg_expf(f32 x) {
    u32 power;
    x = x < -176.0f ? -176.0f : x;
    f32 p = sg_exp_nearf(sg_reducef(x > 89.0f ? 89.0f : x, 254, &power));
    u32 half = power >> 1;
    return p * sg_from_bitsf(half << 23) * sg_from_bitsf((power - half) << 23);
}

SG_INLINE f64 sg_exp(f64 x) {
    u64 power;
    x = x < -1418.0 ? -1418.0 : x;
    f64 p = sg_exp_near(sg_reduce(x > 710.0 ? 710.0 : x, 2046, &power));
    u64 half = power >> 1;
    return p * sg_from_bits(half << 52) * sg_from_bits((power - half) << 52);
}

/* e / (1 + e) or 1 / (1 + e), where e = exp(-|x|). All are scaled by 2^64, so that only the quotient can underflow. */
SG_INLINE f32 sg_sigmoidf(f32 x) {
    u32 power;
    f32 y = -__builtin_fabsf(x), p = sg_exp_nearf(sg_reducef(y < -132.5f ? -132.5f : y, 127 + 64, &power));
    f32 scale = sg_from_bitsf(power << 23);
    return (x < 0 ? p * scale : 0x1p64f) / SG_FMAF(p, scale, 0x1p64f);
}

SG_INLINE f64 sg_sigmoid(f64 x) {
    u64 power;
    f64 y = -__builtin_fabs(x), p = sg_exp_near(sg_reduce(y < -753.5 ? -753.5 : y, 1023 + 64, &power));
    f64 scale = sg_from_bits(power << 52);
    return (x < 0 ? p * scale : 0x1p64) / SG_FMA(p, scale, 0x1p64);
}

/* expm1 of a reduced argument. */
SG_INLINE f32 sg_expm1_nearf(f32 r) {
    f32 p = SG_FMAF(SG_FMAF(SG_FMAF(0.0013870653f, r, 0.00836626f), r, 0.041667435f), r, 0.16666546f);
    return r * SG_FMAF(SG_FMAF(p, r, 0.49999997f), r, 1.0f);
}

SG_INLINE f64 sg_expm1_near(f64 r) {
    f64 p = SG_FMA(SG_FMA(2.506327163597464e-08, r, 2.762592681726931e-07), r, 2.7557372169436058e-06);
    p = SG_FMA(SG_FMA(SG_FMA(p, r, 2.4801505518886685e-05), r, 0.00019841269766903533), r, 0.0013888888931458678);
    p = SG_FMA(SG_FMA(SG_FMA(p, r, 0.00833333333336185), r, 0.04166666666657611), r, 0.16666666666666646);
    return r * SG_FMA(SG_FMA(p, r, 0.5000000000000006), r, 1.0);
}

/* Computed halved, since 2^n can overflow before the result does. */
SG_INLINE f32 sg_expm1f(f32 x) {
    u32 power;
    x = x < -18.0f ? -18.0f : x;
    f32 near = sg_expm1_nearf(sg_reducef(x > 89.0f ? 89.0f : x, 126, &power)), scale = sg_from_bitsf(power << 23);
    f32 far = 2.0f * SG_FMAF(scale, near, scale - 0.5f);
    return scale == 0.5f ? near : far;
}

SG_INLINE f64 sg_expm1(f64 x) {
    u64 power;
    x = x < -38.0 ? -38.0 : x;
    f64 near = sg_expm1_near(sg_reduce(x > 710.0 ? 710.0 : x, 1022, &power)), scale = sg_from_bits(power << 52);
    f64 far = 2.0 * SG_FMA(scale, near, scale - 0.5);
    return scale == 0.5 ? near : far;
}

/* tanh|x| = -e / (e + 2), where e = expm1(-2|x|). */
SG_INLINE f32 sg_tanhf(f32 x) {
    u32 power;
    f32 y = -2.0f * __builtin_fabsf(x);
    f32 near = sg_expm1_nearf(sg_reducef(y < -20.0f ? -20.0f : y, 127, &power)), scale = sg_from_bitsf(power << 23);
    f32 e = SG_FMAF(scale, near, scale - 1.0f);
    return __builtin_copysignf(e / (e + 2.0f), x);
}

SG_INLINE f64 sg_tanh(f64 x) {
    u64 power;
    f64 y = -2.0 * __builtin_fabs(x);
    f64 near = sg_expm1_near(sg_reduce(y < -40.0 ? -40.0 : y, 1023, &power)), scale = sg_from_bits(power << 52);
    f64 e = SG_FMA(scale, near, scale - 1.0);
    return __builtin_copysign(e / (e + 2.0), x);
}

/* k, in the place of the exponent bits, such that x / 2^k lies between sqrt(1/2) and sqrt(2). */
SG_INLINE u32 sg_exponentf(f32 x) { return (sg_to_bitsf(x) - 0x3f3504f3u) & 0xff800000u; }
SG_INLINE u64 sg_exponent(f64 x) { return (sg_to_bits(x) - 0x3fe6a09e667f3bcdull) & 0xfff0000000000000ull; }

/* log(2^(k + offset) (1 + f)). */
SG_INLINE f32 sg_log_partsf(u32 k, f32 offset, f32 f) {
    f32 p = SG_FMAF(SG_FMAF(SG_FMAF(0.087408565f, f, -0.14310674f), f, 0.1491702f), f, -0.16569978f);
    p = SG_FMAF(SG_FMAF(SG_FMAF(p, f, 0.19962138f), f, -0.25001785f), f, 0.33333948f);
    p = SG_FMAF(SG_FMAF(p, f, -0.4999999f), f, 1.0f);
    return SG_FMAF(p, f, SG_FMAF((f32)(i32)k, 0x1p-23f, offset) * 0.6931472f);
}

/* log(1 + f) = 2 atanh(s). AVX2 cannot convert an int64, so k is placed in the low bits of a double. */
SG_INLINE f64 sg_log_parts(u64 k, f64 offset, f64 f) {
    f64 s = f / (2.0 + f), z = s * s, n = sg_from_bits((k >> 52) ^ 0x4330000000000800ull) - (0x1p52 + 2048 - offset);
    f64 p = SG_FMA(SG_FMA(0.14795733556408855, z, 0.1531407598875911), z, 0.1818356314740951);
    p = SG_FMA(SG_FMA(SG_FMA(p, z, 0.22222198600432094), z, 0.2857142874206116), z, 0.3999999999941656);
    p = SG_FMA(SG_FMA(p, z, 0.6666666666666734), z, -f);
    return SG_FMA(n, 0.6931471805599453, SG_FMA(s, p, f));
}

SG_INLINE f32 sg_logf(f32 x) {
    f32 normal = x * (x < 0x1p-126f ? 0x1p23f : 1.0f);
    u32 k = sg_exponentf(normal);
    f32 y = sg_log_partsf(k, x < 0x1p-126f ? -23.0f : 0.0f, sg_from_bitsf(sg_to_bitsf(normal) - k) - 1.0f);
    y = x > 0.0f ? y : x == 0.0f ? -__builtin_inff() : __builtin_nanf("");
    return x == __builtin_inff() ? x : y;
}

SG_INLINE f64 sg_log(f64 x) {
    f64 normal = x * (x < 0x1p-1022 ? 0x1p52 : 1.0);
    u64 k = sg_exponent(normal);
    f64 y = sg_log_parts(k, x < 0x1p-1022 ? -52.0 : 0.0, sg_from_bits(sg_to_bits(normal) - k) - 1.0);
    y = x > 0.0 ? y : x == 0.0 ? -__builtin_inf() : __builtin_nan("");
    return x == __builtin_inf() ? x : y;
}

/* f = x / 2^k + (1 / 2^k - 1) keeps the bits that 1 + x loses. Zeros and infinity are their own results. */
SG_INLINE f32 sg_log1pf(f32 x) {
    u32 k = sg_exponentf(1.0f + x);
    f32 shift = SG_FMAF(sg_from_bitsf(sg_to_bitsf(4.0f) - k), 0.25f, -1.0f);
    f32 y = sg_log_partsf(k, -0.0f, sg_from_bitsf(sg_to_bitsf(x) - k) + shift);
    y = x + x == x ? x : y;
    return x > -1.0f ? y : x == -1.0f ? -__builtin_inff() : __builtin_nanf("");
}

SG_INLINE f64 sg_log1p(f64 x) {
    u64 k = sg_exponent(1.0 + x);
    f64 shift = SG_FMA(sg_from_bits(sg_to_bits(4.0) - k), 0.25, -1.0);
    f64 y = sg_log_parts(k, 0.0, sg_from_bits(sg_to_bits(x) - k) + shift);
    y = x + x == x ? x : y;
    return x > -1.0 ? y : x == -1.0 ? -__builtin_inf() : __builtin_nan("");
}

/* An odd polynomial below 1; above, 1 - exp(q), where q fits log(erfc). */
SG_INLINE f32 sg_erff(f32 x) {
    f32 size = __builtin_fabsf(x), a = size > 4.0f ? 4.0f : size, z = a * a, t = a - 1.0f;
    f32 p = SG_FMAF(SG_FMAF(SG_FMAF(-0.0005508065f, z, 0.004888668f), z, -0.026687842f), z, 0.112794094f);
    f32 q = SG_FMAF(SG_FMAF(SG_FMAF(8.992566e-05f, t, -0.001480681f), t, 0.009452441f), t, -0.041262165f);
    u32 power;
    q = sg_reducef(SG_FMAF(SG_FMAF(SG_FMAF(q, t, -0.8431724f), t, -2.6389627f), t, -1.8496056f), 127, &power);
    f32 near = a * SG_FMAF(SG_FMAF(p, z, -0.3761224f), z, 1.1283791f), scale = sg_from_bitsf(power << 23);
    f32 far = 1.0f - SG_FMAF(scale, sg_expm1_nearf(q), scale);
    return __builtin_copysignf(a >= 1.0f ? far : near, x);
}

SG_INLINE f64 sg_erf(f64 x) {
    f64 size = __builtin_fabs(x), a = size > 6.0 ? 6.0 : size, z = a * a, t = a - 1.0;
    f64 p = SG_FMA(SG_FMA(-7.583009712476148e-10, z, 1.3604885688990603e-08), z, -1.618160253146859e-07);
    p = SG_FMA(SG_FMA(SG_FMA(p, z, 1.6443883333302946e-06), z, -1.492444756669009e-05), z, 0.00012055279738924228);
    p = SG_FMA(SG_FMA(SG_FMA(p, z, -0.0008548325465601974), z, 0.005223977596449394), z, -0.026866170641937637);
    p = SG_FMA(SG_FMA(SG_FMA(p, z, 0.11283791670936891), z, -0.37612638903183343), z, 1.1283791670955126);
    f64 q = SG_FMA(SG_FMA(1.647147255955548e-11, t, -3.455979551171024e-10), t, 3.06029401217116e-09);
    q = SG_FMA(SG_FMA(SG_FMA(q, t, -1.3170634485472596e-08), t, 5.752604497956028e-09), t, 3.018147438505893e-07);
    q = SG_FMA(SG_FMA(SG_FMA(q, t, -2.2631124832924466e-06), t, 9.801100370649483e-06), t, -2.7292352895053463e-05);
    q = SG_FMA(SG_FMA(SG_FMA(q, t, 2.6344614721104634e-05), t, 0.0002372989011559255), t, -0.0019778969004508903);
    q = SG_FMA(SG_FMA(SG_FMA(q, t, 0.010033824496885044), t, -0.04156109796139347), t, -0.8431072563624559);
    u64 power;
    q = sg_reduce(SG_FMA(SG_FMA(q, t, -2.6389675142347198), t, -1.8496055099332485), 1023, &power);
    f64 scale = sg_from_bits(power << 52), far = 1.0 - SG_FMA(scale, sg_expm1_near(q), scale);
    return __builtin_copysign(a >= 1.0 ? far : a * p, x);
}

/* sin(x + pi * phase), from x / pi modulo 2. In f64, x times 28 bits of 1 / pi is exact. The bits that would only add
 * even numbers are skipped: 28 more for each range of x. */
SG_INLINE f32 sg_sinef(f64 x, f64 phase) {
    f64 size = __builtin_fabs(x);
#define SG_BY_SIZE(a, b, c, d) (size < 0x1p80 ? (size < 0x1p52 ? a : b) : (size < 0x1p108 ? c : d))
    f64 high = x * SG_BY_SIZE(0x1.45f306cp-2, 0x1.c9c8828p-30, 0x1.29fc274p-57, 0x1.7d1f534p-85);
    f64 middle = x * SG_BY_SIZE(0x1.c9c8828p-30, 0x1.29fc274p-57, 0x1.7d1f534p-85, 0x1.bb81b6cp-114);
    f64 low = x * SG_BY_SIZE(0x1.29fc2757d1f53p-57, 0x1.7d1f534ddc0dbp-85, 0x1.bb81b6c52b328p-114,
                             0x1.4acc9e21c821p-144);
#undef SG_BY_SIZE
    high -= (high + 0x1.8p53) - 0x1.8p53;
    f64 rounded = (high + middle) + (low + phase) + 0x1.8p52;
    f64 r = high - (rounded - 0x1.8p52 - phase) + middle + low, z = r * r;
    f64 p = SG_FMA(SG_FMA(0.07756038782649059, z, -0.5982421343315293), z, 2.550069729319193);
    p = SG_FMA(SG_FMA(p, z, -5.167709685122637), z, 3.141592636904081);
    return (f32)sg_from_bits(sg_to_bits(r * p) ^ (sg_to_bits(rounded) << 63));
}

SG_INLINE f32 sg_sinf(f32 x) { return sg_sinef(x, 0.0); }
SG_INLINE f32 sg_cosf(f32 x) { return sg_sinef(x, 0.5); }

/* These do not vectorise. Kernels call them only for what the fast paths in ../maths/ decline. */
SG_INLINE f64 sg_sin(f64 x) { return __builtin_sin(x); }
SG_INLINE f64 sg_cos(f64 x) { return __builtin_cos(x); }
SG_INLINE f32 sg_powf(f32 x, f32 y) { return __builtin_powf(x, y); }
SG_INLINE f64 sg_pow(f64 x, f64 y) { return __builtin_pow(x, y); }

#endif
