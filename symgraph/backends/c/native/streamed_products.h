/* A few rows of c, from a b with adjacent columns that comes from main memory. For one type.
 *
 * Memory is read fastest as a few long streams. So each pass adds one row from each quarter of b to all of c, which
 * stays in the level 1 cache. */

INLINE void TYPED(stream_step)(const int streams, const sg_product *p, i64 rows, const T *a, const T *b, i64 apart,
                               i64 j, i64 count) {
#define FETCH(from) (count == LANES ? LOAD(from) : LOAD_PART(from, count))
    VECTOR from_b[STREAMS];
    UNROLLED for (int s = 0; s < streams; s++) {
        const T *at = b + s * apart * p->b_row + j;
        __builtin_prefetch((const char *)at + BYTES_AHEAD, 0, 2);
        from_b[s] = FETCH(at);
    }
    for (i64 i = 0; i < rows; i++) {
        T *c = (T *)p->c + i * p->c_row + j;
        VECTOR sum = FETCH(c);
        UNROLLED for (int s = 0; s < streams; s++) sum = MULTIPLY_ADD(BROADCAST(a[i * STREAMS + s]), from_b[s], sum);
        if (count == LANES)
            STORE(c, sum);
        else
            STORE_PART(c, sum, count);
    }
#undef FETCH
}

INLINE void TYPED(stream_pass)(const int streams, const sg_product *p, i64 rows, i64 k, i64 apart) {
    T a[SG_FEW_ROWS * STREAMS];
    for (i64 i = 0; i < rows; i++)
        UNROLLED for (int s = 0; s < streams; s++)
            a[i * STREAMS + s] = ((const T *)p->a)[i * p->a_row + (k + s * apart) * p->a_column];
    const T *b = (const T *)p->b + k * p->b_row;
    i64 j = 0;
    for (; j + LANES <= p->n; j += LANES) TYPED(stream_step)(streams, p, rows, a, b, apart, j, LANES);
    if (j < p->n) TYPED(stream_step)(streams, p, rows, a, b, apart, j, p->n & (LANES - 1));
}

static void TYPED(by_streams)(const sg_product *block, const sg_call *call) {
    const sg_product p = *block; /* a copy, which the stores to c cannot alias */
    const i64 apart = p.k / STREAMS;
    for (i64 i = 0; i < p.m; i++) __builtin_memset((T *)p.c + i * p.c_row, 0, p.n * sizeof(T));
    for (i64 k = 0; k < apart; k++) {
        if (k % STRIPS_PER_POLL == 0 && sg_stops(call)) return;
        if (p.m == 1)
            TYPED(stream_pass)(STREAMS, &p, 1, k, apart);
        else
            TYPED(stream_pass)(STREAMS, &p, p.m, k, apart);
    }
    for (i64 k = STREAMS * apart; k < p.k; k++) TYPED(stream_pass)(1, &p, p.m, k, 0);
}
