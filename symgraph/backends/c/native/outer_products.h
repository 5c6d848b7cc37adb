/* A block of c as a sum of outer products, for any strides. For one type.
 *
 * b is cut into panels a few vectors wide, and a into bands of rows. A tile of c stays in registers for one pass
 * along k: each step loads a row of the panel, and broadcasts a column of a from wherever it lies. */

#define PANEL_VECTORS (REGISTERS == 32 ? 4 : 2)
#define PANEL_COLUMNS (PANEL_VECTORS * LANES)
#define MOST_ROWS 8
#define MOST_VECTORS 8
#define TILE_ROWS(vectors) ((vectors) == PANEL_VECTORS ? 6 : MOST_ROWS)
#define SMALL_BYTES 16384 /* a panel that spans no more than this is in the level 1 cache as it lies */
#define COLUMNS_PER_POLL 16384 /* a multiple of every tile's width */
#define DISTANT_BYTES (2 << 20) /* a bigger operand may well come from main memory */

/* In `tile`, b has adjacent columns, padded to whole vectors. If `copies`, b is also written to `packed`, which
 * costs nothing beside the arithmetic. If `ahead` is not 0, b is fetched that many elements ahead. */
INLINE void TYPED(outer_tile)(const int rows, const int vectors, const int copies, const sg_product *tile, int add,
                              T *packed, const i64 ahead) {
    const T *a = tile->a, *b = tile->b;
    T *c = tile->c;
    const i64 a_row = tile->a_row, a_column = tile->a_column, b_row = tile->b_row, c_row = tile->c_row;
    i64 steps = tile->k;
    if (steps >= 32)
        for (i64 i = 0; i < tile->m; i++) {
            UNROLLED for (int j = 0; j < vectors * LANES; j += 64 / sizeof(T)) __builtin_prefetch(c + i * c_row + j, 1);
            __builtin_prefetch(c + i * c_row + vectors * LANES - 1, 1);
        }

    VECTOR sums[MOST_ROWS][MOST_VECTORS];
    UNROLLED for (int i = 0; i < rows; i++)
        UNROLLED for (int v = 0; v < vectors; v++) sums[i][v] = (VECTOR){0};
    do {
        VECTOR row[MOST_VECTORS];
        UNROLLED for (int v = 0; v < vectors; v++) row[v] = LOAD(b + v * LANES);
        if (ahead)
            UNROLLED for (int j = 0; j < vectors * LANES; j += 64 / sizeof(T)) __builtin_prefetch(b + ahead + j, 0, 2);
        if (copies) {
            UNROLLED for (int v = 0; v < vectors; v++) STORE(packed + v * LANES, row[v]);
            UNROLLED for (int j = 0; j < PANEL_COLUMNS; j += 64 / sizeof(T))
                __builtin_prefetch(b + PANEL_COLUMNS + j, 0, 2);
            packed += PANEL_COLUMNS;
        }
        UNROLLED for (int i = 0; i < rows; i++) {
            VECTOR factor = BROADCAST(a[i * a_row]);
            UNROLLED for (int v = 0; v < vectors; v++) sums[i][v] = MULTIPLY_ADD(factor, row[v], sums[i][v]);
        }
        a += a_column;
        b += b_row;
    } while (--steps);

    const i64 part = tile->n & (LANES - 1);
    const int last = vectors - 1;
    if (add)
        UNROLLED for (int i = 0; i < rows; i++) {
            UNROLLED for (int v = 0; v < last; v++) sums[i][v] += LOAD(c + i * c_row + v * LANES);
            sums[i][last] += part ? LOAD_PART(c + i * c_row + last * LANES, part) : LOAD(c + i * c_row + last * LANES);
        }
    UNROLLED for (int i = 0; i < rows; i++, c += c_row) {
        UNROLLED for (int v = 0; v < last; v++) STORE(c + v * LANES, sums[i][v]);
        if (part)
            STORE_PART(c + last * LANES, sums[i][last], part);
        else
            STORE(c + last * LANES, sums[i][last]);
    }
}

/* Each shape of tile is a function of its own, which keeps the register allocator's problem small. */
#define EACH_HEIGHT(f, vectors) \
    f(1, vectors) f(2, vectors) f(3, vectors) f(4, vectors) f(5, vectors) f(6, vectors) f(7, vectors) f(8, vectors)
#define EACH_SHAPE(f) EACH_HEIGHT(f, 1) EACH_HEIGHT(f, 2) EACH_HEIGHT(f, 3) EACH_HEIGHT(f, 4)
#define DEFINE_TILE(rows, vectors) \
    static void TYPED(tile_##rows##x##vectors)(const sg_product *tile, int add) { \
        if (vectors <= PANEL_VECTORS && rows <= TILE_ROWS(vectors)) \
            TYPED(outer_tile)(rows, vectors, 0, tile, add, NULL, 0); \
    }
#define NAME_TILE(rows, vectors) TYPED(tile_##rows##x##vectors),
EACH_SHAPE(DEFINE_TILE)
static void (*const TYPED(tiles)[])(const sg_product *tile, int add) = {EACH_SHAPE(NAME_TILE)};

static __attribute__((noinline)) void TYPED(copying_tile)(const sg_product *tile, int add, T *packed) {
    TYPED(outer_tile)(TILE_ROWS(PANEL_VECTORS), PANEL_VECTORS, 1, tile, add, packed, 0);
}

/* One or two rows of a fill too few registers with a panel, so their tiles are wider. */
static __attribute__((noinline)) void TYPED(wide_tile)(const sg_product *tile, int add, i64 ahead) {
    if (tile->m == 1)
        TYPED(outer_tile)(1, MOST_VECTORS, 0, tile, add, NULL, ahead);
    else
        TYPED(outer_tile)(2, MOST_VECTORS / 2, 0, tile, add, NULL, ahead);
}

/* Transposes up to LANES columns, each of up to LANES adjacent values, into rows of `packed`. */
INLINE void TYPED(pack_square)(const T *from, i64 stride, i64 rows, i64 columns, T *packed, i64 pitch) {
    VECTOR square[LANES];
    UNROLLED for (int j = 0; j < LANES; j++, from += stride)
        square[j] = j >= columns ? (VECTOR){0} : rows == LANES ? LOAD(from) : LOAD_PART(from, rows);
    TYPED(transpose_registers)(square);
    UNROLLED for (int i = 0; i < LANES; i++, packed += pitch)
        if (i < rows) STORE(packed, square[i]);
}

/* Copies a matrix whose columns, `stride` apart, each have adjacent values into rows padded with zeros. */
static __attribute__((noinline)) void TYPED(pack_transposed)(const T *matrix, i64 stride, i64 rows, i64 columns,
                                                             T *packed, i64 pitch) {
    for (i64 j = 0; j < columns; j += LANES) {
        const T *from = matrix + j * stride;
        T *to = packed + j;
        i64 i = 0;
        if (j + LANES <= columns)
            for (; i + LANES <= rows; i += LANES)
                TYPED(pack_square)(from + i, stride, LANES, LANES, to + i * pitch, pitch);
        for (; i < rows; i += LANES)
            TYPED(pack_square)(from + i, stride, SG_MIN(rows - i, LANES), columns - j, to + i * pitch, pitch);
    }
}

/* Copies the panel's b into rows of `pitch` adjacent values, padded with zeros. */
static __attribute__((noinline)) void TYPED(pack_b)(const sg_product *panel, T *packed, i64 pitch) {
    const T *b = panel->b;
    const i64 n = panel->n, depth = panel->k, b_row = panel->b_row, b_column = panel->b_column;
    if (b_column == 1) {
        for (i64 k = 0; k < depth; k++, b += b_row, packed += pitch)
            UNROLLED for (int j = 0; j < PANEL_COLUMNS; j += LANES) {
                if (j + LANES <= n)
                    STORE(packed + j, LOAD(b + j));
                else if (j < n)
                    STORE(packed + j, LOAD_PART(b + j, n - j));
            }
    } else if (b_row == 1) {
        TYPED(pack_transposed)(b, b_column, depth, n, packed, pitch);
    } else {
        for (i64 k = 0; k < depth; k++, b += b_row, packed += pitch) {
            STORE(packed + pitch - LANES, (VECTOR){0});
            for (i64 j = 0; j < n; j++) packed[j] = b[j * b_column];
        }
    }
}

/* A tile uses a fraction of each cache line of a transposed a, and some strides put those lines into the same few
 * cache sets. A copy repays itself if enough panels meet it. */
INLINE int TYPED(should_pack_a)(const sg_product *p, i64 depth) {
    i64 stride = (p->a_column < 0 ? -p->a_column : p->a_column) * sizeof(T);
    if (p->a_row != 1 || p->m == 1 || depth * stride <= SMALL_BYTES) return 0;
    return p->n > (stride % 512 == 0 ? 1 : 4) * PANEL_COLUMNS;
}

INLINE void TYPED(pack_a)(sg_product *band, T *packed) {
    const i64 pitch = sg_round_up(band->k, LANES);
    TYPED(pack_transposed)(band->a, band->a_column, band->m, band->k, packed, pitch);
    band->a = packed;
    band->a_row = pitch;
    band->a_column = 1;
}

/* Asks for rows `first` and `first + 1` of the next band. Each is too short for the processor to foresee. */
INLINE void TYPED(prefetch_rows)(const sg_product *band, i64 rows, i64 first) {
    for (i64 i = first; i < SG_MIN(first + 2, rows); i++)
        for (i64 k = 0; k < band->k; k += 64 / sizeof(T))
            __builtin_prefetch((const T *)band->a + (band->m + i) * band->a_row + k, 0, 2);
}

/* The same for a transposed a: the `part` of `parts` of the next band's columns. */
INLINE void TYPED(prefetch_columns)(const T *next, i64 stride, i64 columns, i64 part, i64 parts) {
    for (i64 k = columns * part / parts, end = columns * (part + 1) / parts; k < end; k++) {
        __builtin_prefetch(next + k * stride + SG_BAND_ROWS / 2 - 1, 0, 2);
        __builtin_prefetch(next + k * stride + SG_BAND_ROWS - 1, 0, 2);
    }
}

/* One band times one panel. The first band to meet the panel packs it, if `packs`. */
INLINE void TYPED(band_by_panel)(sg_product *tile, i64 rows, int add, int packs, int first_band, T *packed) {
    const i64 vectors = (u64)(tile->n + LANES - 1) / LANES, height = TILE_ROWS(vectors);
    int copies = packs && first_band && tile->b_column == 1 && tile->n == PANEL_COLUMNS && rows >= height;
    if (packs && first_band && !copies) TYPED(pack_b)(tile, packed, vectors * LANES);
    for (; rows > 0; rows -= tile->m) {
        if (copies) {
            tile->m = height;
            TYPED(copying_tile)(tile, add, packed);
            copies = 0;
        } else {
            /* A low tile waits on its own sums, so the last two share their rows evenly. */
            tile->m = rows <= height ? rows : rows < 2 * height ? (rows + 1) / 2 : height;
            if (packs) {
                tile->b = packed;
                tile->b_row = vectors * LANES;
            }
            TYPED(tiles)[(vectors - 1) * MOST_ROWS + tile->m - 1](tile, add);
        }
        tile->a = (const T *)tile->a + tile->m * tile->a_row;
        tile->c = (T *)tile->c + tile->m * tile->c_row;
    }
}

static void TYPED(by_outer_products)(const sg_product *p, i64 depth, char *buffer, const sg_call *call) {
    const i64 b_span = depth * (p->b_row < 0 ? -p->b_row : p->b_row) * sizeof(T);
    const int b_serves = p->b_column == 1 && (p->m <= TILE_ROWS(PANEL_VECTORS) || b_span <= SMALL_BYTES);
    const int packs_a = TYPED(should_pack_a)(p, depth);
    const int prefetches_a = p->a_column == 1 && p->m * p->k * sizeof(T) > DISTANT_BYTES;
    /* A lone band is done with each panel before it packs the next. */
    const int lone = p->m <= SG_LONE_BAND_ROWS;
    const i64 band_rows = lone ? p->m : SG_BAND_ROWS, panel_spacing = lone ? 0 : depth;
    const i64 wide = b_serves && p->m <= 2 ? (MOST_VECTORS * LANES) >> (p->m - 1) : p->n + 1;
    for (i64 k = 0; k < p->k; k += depth)
        for (i64 i = 0; i < p->m; i += band_rows) {
            sg_product band = {
                .m = SG_MIN(p->m - i, band_rows), .k = SG_MIN(p->k - k, depth),
                .a = (const T *)p->a + i * p->a_row + k * p->a_column, .a_row = p->a_row, .a_column = p->a_column,
            };
            const i64 next_rows = prefetches_a ? SG_MIN(p->m - i - band.m, band_rows) : 0;
            if (packs_a) TYPED(pack_a)(&band, (T *)(buffer + SG_PACKED_B_BYTES));
            for (i64 j = 0, width; j < p->n; j += width) {
                if (j % COLUMNS_PER_POLL == 0 && sg_stops(call)) return;
                const int is_wide = p->n - j >= wide;
                width = is_wide ? wide : SG_MIN(p->n - j, PANEL_COLUMNS);
                sg_product tile = {
                    .m = band.m, .n = width, .k = band.k,
                    .a = band.a, .a_row = band.a_row, .a_column = band.a_column,
                    .b = (const T *)p->b + k * p->b_row + j * p->b_column, .b_row = p->b_row, .b_column = p->b_column,
                    .c = (T *)p->c + i * p->c_row + j, .c_row = p->c_row,
                };
                if (is_wide) {
                    TYPED(wide_tile)(&tile, k > 0 || p->adds, depth == SG_STREAMED_DEPTH ? depth * p->b_row : 0);
                    continue;
                }
                TYPED(prefetch_rows)(&band, next_rows, 2 * ((u64)j / PANEL_COLUMNS));
                if (packs_a && i + band.m < p->m)
                    TYPED(prefetch_columns)((const T *)p->a + i + band.m + k * p->a_column, p->a_column, band.k,
                                            (u64)j / PANEL_COLUMNS, sg_divide_up(p->n, PANEL_COLUMNS));
                const int packs = !b_serves || width % LANES;
                TYPED(band_by_panel)(&tile, band.m, k > 0 || p->adds, packs, i == 0, (T *)buffer + j * panel_spacing);
            }
        }
}
