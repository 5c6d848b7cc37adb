/* The numeric routines with 128-bit vectors: NEON on Arm, and whatever the compiler makes of them elsewhere. */
#include "runtime.h"

#define VARIANT sg_generic
#define VECTOR_BYTES 16

#ifdef __aarch64__
#include <arm_neon.h>
#define VARIANT_NAME "neon"
#define REGISTERS 32
#define MULTIPLY_ADD(a, b, c) BY_TYPE(vfmaq_f32, vfmaq_f64)(c, b, a)
#define LARGER BY_TYPE(vmaxq_f32, vmaxq_f64)
#define SMALLER BY_TYPE(vminq_f32, vminq_f64)
#define WIDEN(from) vcvt_f64_f32(vld1_f32(from))
#else
#define VARIANT_NAME "generic"
#define REGISTERS 16
#define MULTIPLY_ADD(a, b, c) ((a) * (b) + (c))
#define CHOOSE(condition, a, b) ((VECTOR)(((MASK)(condition) & (MASK)(a)) | (~(MASK)(condition) & (MASK)(b))))
#define LARGER(a, b) CHOOSE((a) > (b), a, b)
#define SMALLER(a, b) CHOOSE((a) < (b), a, b)
#define WIDEN(from) ((VECTOR){(from)[0], (from)[1]})
#endif

#define LOAD_PART(from, count) \
    ({ \
        VECTOR part_ = {0}; \
        UNROLLED for (int lane_ = 0; lane_ < LANES; lane_++) \
            if (lane_ < (count)) part_[lane_] = (from)[lane_]; \
        part_; \
    })
#define STORE_PART(to, value, count) \
    ({ \
        VECTOR part_ = (value); \
        UNROLLED for (int lane_ = 0; lane_ < LANES; lane_++) \
            if (lane_ < (count)) (to)[lane_] = part_[lane_]; \
    })

#include "variant.h"
