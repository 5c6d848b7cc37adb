// Helpers for the C++ that is translated from PTX. Every register is a u64 of raw bits.
#pragma once
#include "half.h"
#include "sim.h"

using u8 = unsigned char;
using u16 = unsigned short;
using u32 = unsigned;
using u64 = sim_u64;
using u128 = unsigned __int128;
using s8 = signed char;
using s16 = short;
using s32 = int;
using s64 = long long;
using s128 = __int128;
using f32 = float;
using f64 = double;
using pred = bool;

#define INLINE static inline __attribute__((always_inline))

template <class T> constexpr bool is_signed = T(-1) < 0;
template <class T> constexpr unsigned bits_of = 8 * sizeof(T);

// ---- Registers

// Macros, since nearly every instruction uses them and g++ is slow to inline so many calls.
#define GET_f32(raw) __builtin_bit_cast(f32, u32(raw))
#define GET_f64(raw) __builtin_bit_cast(f64, u64(raw))
#define PUT_f32(value) u64(__builtin_bit_cast(u32, f32(value)))
#define PUT_f64(value) __builtin_bit_cast(u64, f64(value))

// ---- Floats

extern "C" int fesetround(int);
#ifdef __x86_64__
enum { round_rm = 0x400, round_rp = 0x800, round_rz = 0xC00 };
#else
enum { round_rp = 0x400000, round_rm = 0x800000, round_rz = 0xC00000 };
#endif

// Keeps an operation between its two calls of fesetround.
template <class T> INLINE T pin(T value) {
    volatile T pinned = value;
    return pinned;
}
template <class T> INLINE T ftz(T x) { return __builtin_isnormal(x) || !__builtin_isfinite(x) ? x : x * 0; }
template <class T> INLINE T sat(T x) { return x > 0 ? (x < 1 ? x : 1) : 0; }

// These two drop a NaN, as the hardware does.
template <class T> INLINE T min_number(T a, T b) { return b != b || a < b || (a == b && __builtin_signbit(a)) ? a : b; }
template <class T> INLINE T max_number(T a, T b) { return b != b || a > b || (a == b && __builtin_signbit(b)) ? a : b; }

// ---- Integers

template <class T, class Wider> INLINE T saturate(Wider x) {
    T low = is_signed<T> ? T(1ull << (bits_of<T> - 1)) : 0, high = ~low;
    return x <= Wider(low) ? low : x >= Wider(high) ? high : T(x);
}

// A GPU does not trap on division.
template <class T> INLINE T quotient(T a, T b) {
    return !b ? T(-1) : is_signed<T> && b == T(-1) ? T(0 - u64(a)) : a / b;
}
template <class T> INLINE T remainder_of(T a, T b) { return !b ? T(-1) : is_signed<T> && b == T(-1) ? 0 : a % b; }

template <class T> INLINE T reverse_bits(T x) {
    T reversed = 0;
    for (unsigned i = 0; i < bits_of<T>; i++) reversed = reversed << 1 | (x >> i & 1);
    return reversed;
}

INLINE u32 permute_bytes(u32 low, u32 high, u32 selectors) {
    u32 result = 0;
    for (unsigned i = 0; i < 4; i++, selectors >>= 4) {
        s8 byte = (u64(high) << 32 | low) >> 8 * (selectors & 7);
        result |= u32(u8(selectors & 8 ? byte >> 7 : byte)) << 8 * i;
    }
    return result;
}

template <class T> INLINE T extract_field(T x, u8 start, u8 length) {
    if (!length) return 0;
    s128 field = s128(x) >> (start < 64 ? start : 64);
    unsigned above = 128 - (length < 64 ? length : 64);
    return is_signed<T> ? T(s128(u128(field) << above) >> above) : T(u128(field) << above >> above);
}

template <class T> INLINE T insert_field(T field, T base, u8 start, u8 length) {
    if (start >= bits_of<T>) return base;
    T mask = ((u128(1) << (length < 64 ? length : 64)) - 1) << start;
    return (base & ~mask) | (field << start & mask);
}

template <class T> INLINE u32 find_top_bit(T x, bool as_shift) {
    u64 magnitude = x < 0 ? ~x : x;
    if (!magnitude) return ~0u;
    u32 position = 63 - __builtin_clzll(magnitude);
    return as_shift ? bits_of<T> - 1 - position : position;
}

// ---- Warps

enum Shuffle { shuffle_up, shuffle_down, shuffle_bfly, shuffle_idx };

static inline u64 shuffle(Shuffle mode, u32 value, u32 operand, u32 clamp, u32 mask, u64 &valid) {
    int lane = sim_ids()->lane, offset = operand & 31, segment = clamp >> 8 & 31;
    int limit = (lane & segment) | (clamp & 31 & ~segment);
    int source = mode == shuffle_up     ? lane - offset
                 : mode == shuffle_down ? lane + offset
                 : mode == shuffle_bfly ? lane ^ offset
                                        : (lane & segment) | (offset & ~segment);
    valid = mode == shuffle_up ? source >= limit : source <= limit;
    if (!valid) source = lane;
    SimExchange warp = sim_exchange(mask, value);
    return warp.arrived >> source & 1 ? warp.values[source] : ~0u;  // reading an absent lane is undefined: poison
}

template <class T, class Combine> static T reduce_warp(u32 mask, T value, Combine combine) {
    SimExchange warp = sim_exchange(mask, value);
    for (unsigned lane = 0; lane < 32; lane++)
        if (warp.arrived >> lane & 1 && lane != sim_ids()->lane) value = combine(value, T(warp.values[lane]));
    return value;
}

static inline u32 ballot(u32 mask, bool predicate) {
    return reduce_warp(mask, u32(predicate) << sim_ids()->lane, [](u32 a, u32 b) { return a | b; });
}
