/* Sums in f64. Element i goes to partial sum i % 16, and those are added as a tree, whatever the vector width. */

#define PARTIAL_SUMS 16
#define SUM_VECTORS (PARTIAL_SUMS * 8 / VECTOR_BYTES)

#define BY_TYPE(single, double) single
INLINE void pad_f32(f32 *padded, const f32 *values, i64 count) {
    UNROLLED for (int first = 0; first < PARTIAL_SUMS; first += LANES)
        STORE(padded + first, first < count ? LOAD_PART(values + first, SG_MIN(count - first, LANES)) : (VECTOR){0});
}
#undef BY_TYPE

#define BY_TYPE(single, double) double
INLINE f64 total_of(VECTOR *sums) {
    UNROLLED for (int v = SUM_VECTORS - 1; v > 0; v--) {
        int half = v >= 4 ? 4 : v >= 2 ? 2 : 1;
        sums[v - half] += sums[v];
    }
    VECTOR total = sums[0];
#define STEP(d) total += ODDS(total, total, d);
    EACH_DISTANCE(STEP)
#undef STEP
    return total[0];
}

static f64 sum_f32(const f32 *values, i64 n) {
    VECTOR sums[SUM_VECTORS] = {0};
    for (; n >= PARTIAL_SUMS; n -= PARTIAL_SUMS, values += PARTIAL_SUMS)
        UNROLLED for (int v = 0; v < SUM_VECTORS; v++) sums[v] += WIDEN(values + v * LANES);
    if (n > 0) {
        _Alignas(64) f32 padded[PARTIAL_SUMS];
        pad_f32(padded, values, n);
        UNROLLED for (int v = 0; v < SUM_VECTORS; v++) sums[v] += WIDEN(padded + v * LANES);
    }
    return total_of(sums);
}

static f64 sum_f64(const f64 *values, i64 n) {
    VECTOR sums[SUM_VECTORS] = {0};
    for (; n >= PARTIAL_SUMS; n -= PARTIAL_SUMS, values += PARTIAL_SUMS)
        UNROLLED for (int v = 0; v < SUM_VECTORS; v++) sums[v] += LOAD(values + v * LANES);
    UNROLLED for (int v = 0; v < SUM_VECTORS; v++)
        if (v * LANES < n) sums[v] += LOAD_PART(values + v * LANES, SG_MIN(n - v * LANES, LANES));
    return total_of(sums);
}
#undef BY_TYPE
