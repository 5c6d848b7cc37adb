/* A block of c as a sum of outer products, for any strides. For one type.
 *
 * b is cut into panels a few vectors wide, and a into bands of rows. A tile of c stays in registers for one pass
 * along k: each step loads a row of the panel, and broadcasts a column of a from wherever it lies. */

#define PANEL_VECTORS (REGISTERS == 32 ? 4 : 2)
#define PANEL_COLUMNS (PANEL_VECTORS * LANES)
#define MOST_ROWS 8
#define TILE_ROWS(vectors) ((vectors) == PANEL_VECTORS ? 6 : MOST_ROWS)
#define SMALL_BYTES 16384 /* a panel that spans no more than this is in the level 1 cache as it lies */

/* In `tile`, b has adjacent columns, padded to whole vectors. If `copies`, b is also written to `packed`, which
 * costs nothing beside the arithmetic. */
INLINE void TYPED(outer_tile)(const int rows, const int vectors, const int copies, const sg_product *tile, int add,
                              T *packed) {
    const T *a = tile->a, *b = tile->b;
    T *c = tile->c;
    const i64 a_row = tile->a_row, a_column = tile->a_column, b_row = tile->b_row, c_row = tile->c_row;
    i64 steps = tile->k;
    if (steps >= 32)
        for (i64 i = 0; i < tile->m; i++) {
            UNROLLED for (int j = 0; j < vectors * LANES; j += 64 / sizeof(T)) __builtin_prefetch(c + i * c_row + j, 1);
            __builtin_prefetch(c + i * c_row + vectors * LANES - 1, 1);
        }

    VECTOR sums[MOST_ROWS][PANEL_VECTORS];
    UNROLLED for (int i = 0; i < rows; i++)
        UNROLLED for (int v = 0; v < vectors; v++) sums[i][v] = (VECTOR){0};
    do {
        VECTOR row[PANEL_VECTORS];
        UNROLLED for (int v = 0; v < vectors; v++) row[v] = AT(b + v * LANES);
        if (copies) {
            UNROLLED for (int v = 0; v < vectors; v++) AT(packed + v * LANES) = row[v];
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
            UNROLLED for (int v = 0; v < last; v++) sums[i][v] += AT(c + i * c_row + v * LANES);
            sums[i][last] += part ? LOAD_PART(c + i * c_row + last * LANES, part) : AT(c + i * c_row + last * LANES);
        }
    UNROLLED for (int i = 0; i < rows; i++, c += c_row) {
        UNROLLED for (int v = 0; v < last; v++) AT(c + v * LANES) = sums[i][v];
        if (part)
            STORE_PART(c + last * LANES, sums[i][last], part);
        else
            AT(c + last * LANES) = sums[i][last];
    }
}

/* Each shape of tile is a function of its own, which keeps the register allocator's problem small. */
#define EACH_HEIGHT(f, vectors) \
    f(1, vectors) f(2, vectors) f(3, vectors) f(4, vectors) f(5, vectors) f(6, vectors) f(7, vectors) f(8, vectors)
#define EACH_SHAPE(f) EACH_HEIGHT(f, 1) EACH_HEIGHT(f, 2) EACH_HEIGHT(f, 3) EACH_HEIGHT(f, 4)
#define DEFINE_TILE(rows, vectors) \
    static void TYPED(tile_##rows##x##vectors)(const sg_product *tile, int add) { \
        if (vectors <= PANEL_VECTORS && rows <= TILE_ROWS(vectors)) TYPED(outer_tile)(rows, vectors, 0, tile, add, NULL); \
    }
#define NAME_TILE(rows, vectors) TYPED(tile_##rows##x##vectors),
EACH_SHAPE(DEFINE_TILE)
static void (*const TYPED(tiles)[])(const sg_product *tile, int add) = {EACH_SHAPE(NAME_TILE)};

static __attribute__((noinline)) void TYPED(copying_tile)(const sg_product *tile, int add, T *packed) {
    TYPED(outer_tile)(TILE_ROWS(PANEL_VECTORS), PANEL_VECTORS, 1, tile, add, packed);
}

/* Transposes up to LANES columns of b, each of up to LANES adjacent values, into rows of `packed`. */
INLINE void TYPED(pack_square)(const T *b, i64 b_column, i64 rows, i64 columns, T *packed, i64 pitch) {
    VECTOR square[LANES];
    UNROLLED for (int j = 0; j < LANES; j++, b += b_column)
        square[j] = j >= columns ? (VECTOR){0} : rows == LANES ? AT(b) : LOAD_PART(b, rows);
#define STEP(d) \
    UNROLLED for (int j = 0; j < LANES - d; j++) \
        if (!(j & d)) { \
            VECTOR evens = EVENS(square[j], square[j + d], d); \
            square[j + d] = ODDS(square[j], square[j + d], d); \
            square[j] = evens; \
        }
    EACH_DISTANCE(STEP)
#undef STEP
    UNROLLED for (int i = 0; i < LANES; i++, packed += pitch)
        if (i < rows) AT(packed) = square[i];
}

/* Copies the panel's b into rows of `pitch` adjacent values, padded with zeros. */
static __attribute__((noinline)) void TYPED(pack_b)(const sg_product *panel, T *packed, i64 pitch) {
    const T *b = panel->b;
    const i64 n = panel->n, depth = panel->k, b_row = panel->b_row, b_column = panel->b_column;
    if (b_column == 1) {
        for (i64 k = 0; k < depth; k++, b += b_row, packed += pitch)
            UNROLLED for (int j = 0; j < PANEL_COLUMNS; j += LANES) {
                if (j + LANES <= n)
                    AT(packed + j) = AT(b + j);
                else if (j < n)
                    AT(packed + j) = LOAD_PART(b + j, n - j);
            }
    } else if (b_row == 1) {
        for (i64 j = 0; j < n; j += LANES)
            for (i64 k = 0; k < depth; k += LANES) {
                const T *from = b + j * b_column + k;
                T *to = packed + k * pitch + j;
                if (j + LANES <= n && k + LANES <= depth)
                    TYPED(pack_square)(from, b_column, LANES, LANES, to, pitch);
                else
                    TYPED(pack_square)(from, b_column, SG_MIN(depth - k, LANES), n - j, to, pitch);
            }
    } else {
        for (i64 k = 0; k < depth; k++, b += b_row, packed += pitch) {
            AT(packed + pitch - LANES) = (VECTOR){0};
            for (i64 j = 0; j < n; j++) packed[j] = b[j * b_column];
        }
    }
}

/* A transposed a is slow to revisit if its columns fall into the same few cache sets, or each into its own page. */
INLINE int TYPED(should_pack_a)(const sg_product *p, i64 depth) {
    i64 stride = (p->a_column < 0 ? -p->a_column : p->a_column) * sizeof(T);
    if (p->a_row != 1 || p->n <= PANEL_COLUMNS || depth * stride <= 2 * SMALL_BYTES) return 0;
    return stride % 512 == 0 || (stride >= 2048 && p->n > 2 * PANEL_COLUMNS);
}

static void TYPED(pack_a)(sg_product *band, T *packed) {
    const T *a = band->a;
    const i64 rows = band->m, depth = band->k, a_column = band->a_column;
    for (i64 k = 0; k < depth; k++, a += a_column) {
        if (rows == SG_BAND_ROWS)
            __builtin_memcpy(packed + k * SG_BAND_ROWS, a, SG_BAND_ROWS * sizeof(T));
        else
            __builtin_memcpy(packed + k * SG_BAND_ROWS, a, rows * sizeof(T));
    }
    band->a = packed;
    band->a_column = SG_BAND_ROWS;
}

/* One band times one panel. The first band to meet the panel packs it, if `packs`. */
INLINE void TYPED(band_by_panel)(sg_product *tile, i64 rows, int add, int packs, int first_band, T *packed) {
    const i64 vectors = (u64)(tile->n + LANES - 1) / LANES, height = TILE_ROWS(vectors);
    int copies = packs && first_band && tile->b_column == 1 && tile->n == PANEL_COLUMNS && rows >= height;
    if (packs && first_band && !copies) TYPED(pack_b)(tile, packed, vectors * LANES);
    for (; rows > 0; rows -= height) {
        tile->m = SG_MIN(rows, height);
        if (copies) {
            TYPED(copying_tile)(tile, add, packed);
            copies = 0;
        } else {
            if (packs) {
                tile->b = packed;
                tile->b_row = vectors * LANES;
            }
            TYPED(tiles)[(vectors - 1) * MOST_ROWS + tile->m - 1](tile, add);
        }
        tile->a = (const T *)tile->a + height * tile->a_row;
        tile->c = (T *)tile->c + height * tile->c_row;
    }
}

static void TYPED(by_outer_products)(const sg_product *p, i64 depth, char *buffer) {
    const i64 b_span = depth * (p->b_row < 0 ? -p->b_row : p->b_row) * sizeof(T);
    const int b_serves = p->b_column == 1 && (p->m <= TILE_ROWS(PANEL_VECTORS) || b_span <= SMALL_BYTES);
    const int packs_a = TYPED(should_pack_a)(p, depth);
    /* A lone band is done with each panel before it packs the next. */
    const i64 panel_spacing = p->m > SG_BAND_ROWS ? depth : 0;
    for (i64 k = 0; k < p->k; k += depth)
        for (i64 i = 0; i < p->m; i += SG_BAND_ROWS) {
            sg_product band = {
                .m = SG_MIN(p->m - i, SG_BAND_ROWS), .k = SG_MIN(p->k - k, depth),
                .a = (const T *)p->a + i * p->a_row + k * p->a_column, .a_row = p->a_row, .a_column = p->a_column,
            };
            if (packs_a) TYPED(pack_a)(&band, (T *)(buffer + SG_PACKED_B_BYTES));
            for (i64 j = 0; j < p->n; j += PANEL_COLUMNS) {
                sg_product tile = {
                    .n = SG_MIN(p->n - j, PANEL_COLUMNS), .k = band.k,
                    .a = band.a, .a_row = band.a_row, .a_column = band.a_column,
                    .b = (const T *)p->b + k * p->b_row + j * p->b_column, .b_row = p->b_row, .b_column = p->b_column,
                    .c = (T *)p->c + i * p->c_row + j, .c_row = p->c_row,
                };
                int packs = !b_serves || tile.n % LANES;
                TYPED(band_by_panel)(&tile, band.m, k > 0, packs, i == 0, (T *)buffer + j * panel_spacing);
            }
        }
}
