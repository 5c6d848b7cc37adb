/* The numeric routines for x86-64 with AVX-512. */
#include "runtime.h"

#ifdef __x86_64__
#include <immintrin.h>

#ifdef __clang__
#pragma clang attribute push(__attribute__((target("avx512f,avx512vl,fma"))), apply_to = function)
#else
#pragma GCC target("avx512f,avx512vl,fma")
#endif

#define VARIANT sg_avx512
#define VARIANT_NAME "avx512"
#define VECTOR_BYTES 64
#define REGISTERS 32
#define INTRINSIC(name) BY_TYPE(_mm512_##name##_ps, _mm512_##name##_pd)
#define FIRST_LANES(count) ((1u << (count)) - 1)
#define MULTIPLY_ADD INTRINSIC(fmadd)
#define LARGER INTRINSIC(max)
#define SMALLER INTRINSIC(min)
#define LOAD_PART(from, count) ((VECTOR)INTRINSIC(maskz_loadu)(FIRST_LANES(count), from))
#define STORE_PART(to, value, count) INTRINSIC(mask_storeu)(to, FIRST_LANES(count), value)
#define WIDEN(from) _mm512_cvtps_pd(_mm256_loadu_ps(from))

#include "variant.h"

#ifdef __clang__
#pragma clang attribute pop
#endif
#endif
