/* What the scalar table's templates mean in CUDA, where $m is empty. The names are those of the C back end. */

typedef signed char i8;
typedef short i16;
typedef int i32;
typedef long long i64;
typedef unsigned char u8;
typedef unsigned short u16;
typedef unsigned int u32;
typedef unsigned long long u64;
typedef float f32;
typedef double f64;

#define SG_INLINE static __device__ __forceinline__

/* Both are float32, so that they widen no expression. */
#define SG_INFINITY __int_as_float(0x7f800000)
#define SG_NAN __int_as_float(0x7fc00000)

/* The compiler fuses nothing by itself. */
#define SG_FMAF __fmaf_rn
#define SG_FMA __fma_rn

SG_INLINE u32 sg_to_bitsf(f32 x) { return __float_as_uint(x); }
SG_INLINE u64 sg_to_bits(f64 x) { return (u64)__double_as_longlong(x); }
SG_INLINE f32 sg_from_bitsf(u32 x) { return __uint_as_float(x); }
SG_INLINE f64 sg_from_bits(u64 x) { return __longlong_as_double((i64)x); }

/* CUDA's accurate functions, never intrinsics such as __expf. */
#define SG_FROM_LIBRARY(name) \
    SG_INLINE f32 sg_##name##f(f32 x) { return name##f(x); } \
    SG_INLINE f64 sg_##name(f64 x) { return name(x); }

SG_FROM_LIBRARY(exp)
SG_FROM_LIBRARY(expm1)
SG_FROM_LIBRARY(log)
SG_FROM_LIBRARY(log1p)
SG_FROM_LIBRARY(tanh)
SG_FROM_LIBRARY(erf)

SG_INLINE f32 sg_powf(f32 x, f32 y) { return powf(x, y); }
SG_INLINE f64 sg_pow(f64 x, f64 y) { return pow(x, y); }
