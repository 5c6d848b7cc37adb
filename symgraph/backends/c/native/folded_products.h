/* A block of c whose rows and depth each run through several axes, as a convolution's do. For one type.
 *
 * The tiles are those of outer_products.h. They broadcast each element of a from where it lies, so a table of
 * offsets stands in for a copy of the windows. */

#define ROWS_PER_TABLE (8 * SG_BAND_ROWS)

typedef struct {
    const T *a, *b; /* b is a packed panel */
    T *c;
    const i64 *a_rows, *c_rows, *a_columns;
    i64 rows, columns, steps;
    int adds;
} TYPED(strip);

/* Some rows times one panel. `a_rows` is padded to whole tiles, whose spare rows are computed and not stored. */
INLINE void TYPED(folded_strip)(const int vectors, const int follows_columns, const TYPED(strip) *strip) {
    const int height = TILE_ROWS(vectors), last = vectors - 1;
    const i64 part = strip->columns & (LANES - 1);
#define FETCH(from, v) ((v) == last && part ? LOAD_PART((from) + (v) * LANES, part) : LOAD((from) + (v) * LANES))
    for (i64 top = 0; top < strip->rows; top += height) {
        const T *a[MOST_ROWS], *b = strip->b;
        VECTOR sums[MOST_ROWS][PANEL_VECTORS];
        UNROLLED for (int i = 0; i < height; i++) {
            a[i] = strip->a + strip->a_rows[top + i];
            UNROLLED for (int v = 0; v < vectors; v++) sums[i][v] = (VECTOR){0};
        }
        for (const i64 *offset = strip->a_columns, *end = offset + strip->steps; offset < end; offset++) {
            VECTOR row[PANEL_VECTORS];
            UNROLLED for (int v = 0; v < vectors; v++) row[v] = LOAD(b + v * LANES);
            UNROLLED for (int i = 0; i < height; i++)
                UNROLLED for (int v = 0; v < vectors; v++) {
                    VECTOR factor = follows_columns ? FETCH(a[i] + *offset, v) : BROADCAST(a[i][*offset]);
                    sums[i][v] = MULTIPLY_ADD(factor, row[v], sums[i][v]);
                }
            b += vectors * LANES;
        }
        const i64 rows = strip->rows - top;
        const int adds = strip->adds;
        UNROLLED for (int i = 0; i < height; i++)
            if (i < rows) {
                T *c = strip->c + strip->c_rows[top + i];
                if (adds) UNROLLED for (int v = 0; v < vectors; v++) sums[i][v] += FETCH(c, v);
                UNROLLED for (int v = 0; v < last; v++) STORE(c + v * LANES, sums[i][v]);
                if (part)
                    STORE_PART(c + last * LANES, sums[i][last], part);
                else
                    STORE(c + last * LANES, sums[i][last]);
            }
    }
#undef FETCH
}

#define EACH_STRIP(f) f(1, 0) f(1, 1) f(2, 0) f(2, 1) f(3, 0) f(3, 1) f(4, 0) f(4, 1)
#define DEFINE_STRIP(vectors, follows) \
    static void TYPED(strip_##vectors##_##follows)(const TYPED(strip) *strip) { \
        if (vectors <= PANEL_VECTORS) TYPED(folded_strip)(SG_MIN(vectors, PANEL_VECTORS), follows, strip); \
    }
#define NAME_STRIP(vectors, follows) TYPED(strip_##vectors##_##follows),
EACH_STRIP(DEFINE_STRIP)
static void (*const TYPED(strips)[])(const TYPED(strip) *strip) = {EACH_STRIP(NAME_STRIP)};

static void TYPED(by_offsets)(const sg_product *p, i64 depth, char *buffer, const sg_call *call) {
    const sg_folding *folding = p->folding;
    i64 a_columns[SG_MAX_DEPTH(sizeof(T))], a_rows[ROWS_PER_TABLE + MOST_ROWS], c_rows[ROWS_PER_TABLE];
    for (i64 k = 0; k == 0 || k < p->k; k += depth) {
        const i64 steps = SG_MIN(p->k - k, depth);
        sg_unfold(folding->depth, folding->depth_axes, k, steps, a_columns, NULL);
        for (i64 i = 0; i < p->m; i += ROWS_PER_TABLE) {
            if (sg_stops(call)) return;
            const i64 rows = SG_MIN(p->m - i, ROWS_PER_TABLE);
            sg_unfold(folding->rows, folding->row_axes, p->first_row + i, rows, a_rows, c_rows);
            for (int spare = 0; spare < MOST_ROWS; spare++) a_rows[rows + spare] = a_rows[rows - 1];
            for (i64 j = 0; j < p->n; j += PANEL_COLUMNS) {
                const i64 columns = SG_MIN(p->n - j, PANEL_COLUMNS), vectors = sg_divide_up(columns, LANES);
                T *packed = (T *)buffer + j * depth;
                if (i == 0) {
                    sg_product panel = {
                        .n = columns, .k = steps,
                        .b = (const T *)p->b + k * p->b_row + j * p->b_column, .b_row = p->b_row, .b_column = p->b_column,
                    };
                    TYPED(pack_b)(&panel, packed, vectors * LANES);
                }
                TYPED(strip) strip = {
                    .a = (const T *)p->a + (folding->follows_columns ? j : 0), .b = packed, .c = (T *)p->c + j,
                    .a_rows = a_rows, .c_rows = c_rows, .a_columns = a_columns,
                    .rows = rows, .columns = columns, .steps = steps, .adds = k > 0 || p->adds,
                };
                TYPED(strips)[2 * (vectors - 1) + folding->follows_columns](&strip);
            }
        }
    }
}
