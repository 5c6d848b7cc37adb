/* Transposes a matrix, square by square in registers. For one type, whose bits it only moves. */

INLINE void TYPED(transpose_registers)(VECTOR *square) {
#define STEP(d) \
    UNROLLED for (int j = 0; j < LANES - d; j++) \
        if (!(j & d)) { \
            VECTOR lower = LOWER(square[j], square[j + d], d); \
            square[j + d] = UPPER(square[j], square[j + d], d); \
            square[j] = lower; \
        }
    EACH_DISTANCE(STEP)
#undef STEP
}

/* A square may lack some rows or some columns. Each case is a function of its own, which keeps it in registers. */
#define DEFINE_SQUARE(name, all_rows, all_columns) \
    static __attribute__((noinline)) void TYPED(name)(const T *from, i64 from_stride, T *to, i64 to_stride, i64 rows, \
                                                      i64 columns) { \
        VECTOR square[LANES]; \
        UNROLLED for (int i = 0; i < LANES; i++) { \
            square[i] = all_columns ? LOAD(from) : LOAD_PART(from, columns); \
            from += all_rows || i + 1 < rows ? from_stride : 0; \
        } \
        TYPED(transpose_registers)(square); \
        UNROLLED for (int j = 0; j < LANES; j++, to += to_stride) { \
            if (!all_columns && j >= columns) break; \
            if (all_rows) \
                STORE(to, square[j]); \
            else \
                STORE_PART(to, square[j], rows); \
        } \
    }
DEFINE_SQUARE(whole_square, 1, 1)
DEFINE_SQUARE(narrow_square, 1, 0)
DEFINE_SQUARE(low_square, 0, 1)
DEFINE_SQUARE(small_square, 0, 0)

static void TYPED(transpose)(const void *from, i64 from_stride, void *to, i64 to_stride, i64 rows, i64 columns) {
    for (i64 i = 0; i < rows; i += LANES)
        for (i64 j = 0; j < columns; j += LANES) {
            const i64 height = rows - i, width = columns - j;
            const T *source = (const T *)from + i * from_stride + j;
            T *target = (T *)to + j * to_stride + i;
            if (height >= LANES && width >= LANES)
                TYPED(whole_square)(source, from_stride, target, to_stride, height, width);
            else if (height >= LANES)
                TYPED(narrow_square)(source, from_stride, target, to_stride, height, width);
            else if (width >= LANES)
                TYPED(low_square)(source, from_stride, target, to_stride, height, width);
            else
                TYPED(small_square)(source, from_stride, target, to_stride, height, width);
        }
}
