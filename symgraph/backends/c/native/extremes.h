/* Maximum and minimum for one type. NaN wins, and -0 is less than +0, so no order of comparison shows. */

INLINE T TYPED(extreme_one_by_one)(const T *values, i64 n, int largest) {
    T best = largest ? -(T)__builtin_inf() : (T)__builtin_inf();
    for (i64 i = 0; i < n; i++) {
        if (values[i] != values[i]) return values[i];
        best = (largest ? values[i] > best : values[i] < best) ? values[i] : best;
    }
    return best;
}

INLINE T TYPED(extreme_of_vectors)(const T *values, i64 n, int largest) {
#define BETTER(a, b) (largest ? LARGER(a, b) : SMALLER(a, b))
    /* The last vector may overlap the others. A sum is the cheapest way to notice NaN. */
    VECTOR best = LOAD(values + n - LANES), sum = best;
    i64 i = 0;
    for (; i + 4 * LANES <= n; i += 4 * LANES) {
        VECTOR a = LOAD(values + i), b = LOAD(values + i + LANES);
        VECTOR c = LOAD(values + i + 2 * LANES), d = LOAD(values + i + 3 * LANES);
        sum += (a + b) + (c + d);
        a = BETTER(a, b);
        c = BETTER(c, d);
        a = BETTER(a, c);
        best = BETTER(best, a);
    }
    for (; i + LANES < n; i += LANES) {
        sum += LOAD(values + i);
        best = BETTER(best, LOAD(values + i));
    }
#define STEP(d) \
    sum += ODDS(sum, sum, d); \
    best = BETTER(best, ODDS(best, best, d));
    EACH_DISTANCE(STEP)
#undef STEP
#undef BETTER
    return sum[0] == sum[0] ? best[0] : TYPED(extreme_one_by_one)(values, n, largest);
}

INLINE T TYPED(extreme)(const T *values, i64 n, int largest) {
    T best = n < LANES ? TYPED(extreme_one_by_one)(values, n, largest) : TYPED(extreme_of_vectors)(values, n, largest);
    if (best != 0) return best;
    /* A zero maximum is negative if all values are, and a zero minimum if any is. */
    BY_TYPE(i32, i64) signs = largest ? -1 : 0, bits;
    for (i64 i = 0; i < n; i++) {
        __builtin_memcpy(&bits, values + i, sizeof bits);
        signs = largest ? signs & bits : signs | bits;
    }
    return signs < 0 ? -(T)0 : 0;
}

static T TYPED(max)(const T *values, i64 n) { return TYPED(extreme)(values, n, 1); }
static T TYPED(min)(const T *values, i64 n) { return TYPED(extreme)(values, n, 0); }
