/* The routines of linear algebra that generated programs call. `loops/linalg.py` says what each one takes.
 *
 * Up to SMALL rows they are plain loops. Above that they cut the matrix into blocks, for LAPACK.
 * This file is compiled after program.h, maths.h, kernel.h and blocks.h, with SMALL, TILE and DECLINED defined. */

#define ROUTINE(name) \
    SG_INLINE void name##_on(worker self, const i64 *numbers, void *const *arrays); \
    void name(const sg_call *call, char *scratch, const i64 *numbers, void *const *arrays) { \
        name##_on((worker){call, scratch}, numbers, arrays); \
    } \
    SG_INLINE void name##_on(worker self, const i64 *numbers, void *const *arrays)

/* The call stops before its updates, and runs again on NumPy. That raises the error, if there is one. */
static void decline(const sg_call *call) { __atomic_store_n(call->status, DECLINED, __ATOMIC_RELAXED); }

static void enter(i64 n) {
    if (n > SMALL) count_lapack_user(1);
}

static void leave(i64 n) {
    if (n > SMALL) count_lapack_user(-1);
}

static int is_finite(const f64 *values, i64 count) {
    i64 largest = 0;
    for (i64 k = 0; k < count; k++) largest = sg_larger_f64(largest, values[k]);
    return largest < sg_to_bits(__builtin_inf());
}

static void fill(f64 *values, i64 count, f64 value) {
    for (i64 k = 0; k < count; k++) values[k] = value;
}

static void clear_upper(f64 *a, i64 n) {
    for (i64 i = 0; i < n; i++) fill(a + i * n + i + 1, n - i - 1, 0);
}

static int has_zero_pivot(const f64 *a, i64 n) {
    for (i64 i = 0; i < n; i++)
        if (a[i * n + i] == 0) return 1;
    return 0;
}

/* b, which is dense, becomes x with t x = b. */
static void divide(worker self, triangle t, view b) {
    i64 n = b.rows, m = b.columns;
    if (n > SMALL) return divide_large(self, t, b);
    for (i64 step = 0; step < n; step++) {
        i64 i = t.lower ? step : n - 1 - step, first = t.lower ? 0 : i + 1;
        f64 *row = b.data + i * m, pivot = *at(t.matrix, i, i);
        if (m == 1) {
            f64 rest = *row;
            for (i64 k = first; k < first + step; k++) rest -= *at(t.matrix, i, k) * b.data[k];
            *row = rest;
        } else {
            for (i64 k = first; k < first + step; k++) subtract_multiple(row, b.data + k * m, *at(t.matrix, i, k), m);
        }
        if (!t.unit)
            for (i64 j = 0; j < m; j++) row[j] /= pivot;
    }
}

ROUTINE(sg_solve_triangle) {
    i64 n = numbers[0], m = numbers[1];
    view a = dense(arrays[0], n, n);
    if (!is_finite(a.data, n * n)) return fill(arrays[1], n * m, SG_NAN);
    if (m && has_zero_pivot(a.data, n)) return decline(self.call);
    enter(n);
    divide(self, (triangle){numbers[2] ? transposed(a) : a, (int)numbers[3], 0}, dense(arrays[1], n, m));
    leave(n);
}

/* Cholesky */

/* These two read and write the lower triangle of a view by rows, and return whether it is positive definite. */
static int cholesky_small(view a) {
    for (i64 j = 0; j < a.rows; j++) {
        f64 *upper = a.data + j * a.stride;
        for (i64 i = j; i < a.rows; i++) {
            f64 *row = a.data + i * a.stride, rest = row[j];
            for (i64 k = 0; k < j; k++) rest -= row[k] * upper[k];
            if (i == j && !(rest > 0)) return 0;
            row[j] = i == j ? __builtin_sqrt(rest) : rest / upper[j];
        }
    }
    return 1;
}

static int cholesky_large(worker self, view a) {
    i64 n = a.rows, k = half_of(n);
    if (n <= SMALL) return cholesky_small(a);
    if (n <= BLOCK / 2) {
        int failed_at;
        lapack.dpotrf("U", INT(n), a.data, INT(a.stride), &failed_at);
        return !failed_at && is_finite(at(a, n - 1, n - 1), 1); /* OpenBLAS lets a pivot of NaN pass */
    }
    view corner = part(a, 0, 0, k, k), below = part(a, k, 0, n - k, k), rest = part(a, k, k, n - k, n - k);
    if (is_interrupted(self) || !cholesky_large(self, corner)) return 0;
    divide_large(self, (triangle){corner, 1, 0}, transposed(below));
    subtract_product(self, rest, below, transposed(below), 1);
    return cholesky_large(self, rest);
}

ROUTINE(sg_cholesky) {
    i64 n = numbers[0];
    if (!is_finite(arrays[0], n * n)) return fill(arrays[0], n * n, SG_NAN);
    enter(n);
    int is_definite = cholesky_large(self, dense(arrays[0], n, n));
    leave(n);
    if (is_definite) return clear_upper(arrays[0], n);
    if (numbers[1]) return decline(self.call);
    fill(arrays[0], n * n, SG_NAN);
}

/* Runs the steps of `cholesky_large` backwards, in 2 n^3 / 3 operations. The lower triangle of g holds the gradient for
 * the factor l. All of g becomes s, the gradient for the matrix's lower triangle plus its transpose:
 *
 *     s22 from l22 and g22,    s21 = (g21 - s22 l21) / l11,    s11 from l11 and g11 - s21' l21.
 *
 * A small matrix takes the same steps with one column at a time. */
static void reverse_cholesky(worker self, view l, view g) {
    i64 n = l.rows, k = half_of(n);
    if (n <= SMALL) {
        for (i64 j = n - 1; j >= 0; j--) {
            f64 *row = at(g, j, 0), pivot = *at(l, j, j), rest = row[j];
            for (i64 i = j + 1; i < n; i++) row[i] = *at(g, i, j);
            for (i64 i = j + 1; i < n; i++) subtract_multiple(row + j + 1, at(g, i, j + 1), *at(l, i, j), n - j - 1);
            for (i64 i = j + 1; i < n; i++) {
                *at(g, i, j) = row[i] /= pivot;
                rest -= row[i] * *at(l, i, j);
            }
            row[j] = rest / pivot;
        }
        return;
    }
    if (is_interrupted(self)) return;
    view l11 = part(l, 0, 0, k, k), l21 = part(l, k, 0, n - k, k), l22 = part(l, k, k, n - k, n - k);
    view g11 = part(g, 0, 0, k, k), g21 = part(g, k, 0, n - k, k), g22 = part(g, k, k, n - k, n - k);
    reverse_cholesky(self, l22, g22);
    subtract_product(self, g21, g22, l21, 0);
    divide_large(self, (triangle){transposed(l11), 0, 0}, transposed(g21));
    subtract_product(self, g11, transposed(g21), l21, 1);
    reverse_cholesky(self, l11, g11);
    for (i64 top = k; top < n; top += 16) /* in bands, so that the rows being read stay in the cache */
        for (i64 j = 0; j < k; j++)
            for (i64 i = top; i < MIN(top + 16, n); i++) g.data[j * g.stride + i] = g.data[i * g.stride + j];
}

ROUTINE(sg_cholesky_gradient) {
    i64 n = numbers[0];
    f64 *l = arrays[0], *g = arrays[1];
    clear_upper(g, n);
    if (!is_finite(l, n * n) || !is_finite(g, n * n)) return fill(g, n * n, SG_NAN);
    enter(n);
    reverse_cholesky(self, dense(l, n, n), dense(g, n, n));
    leave(n);
    clear_upper(g, n);
    for (i64 i = 0; i < n; i++) g[i * n + i] /= 2;
}

/* LU. The factors are stored by columns, as LAPACK's are. Step k exchanged rows k and pivots[k]. */

SG_INLINE void exchange(f64 *first, f64 *second) {
    f64 kept = *first;
    *first = *second;
    *second = kept;
}

static void lu_small(f64 *a, i64 n, i32 *pivots) {
    for (i64 k = 0; k < n; k++) {
        f64 *column = a + k * n;
        i64 best = k;
        for (i64 i = k + 1; i < n; i++)
            if (__builtin_fabs(column[i]) > __builtin_fabs(column[best])) best = i;
        pivots[k] = (i32)best;
        f64 pivot = column[best];
        if (pivot == 0) continue;
        for (i64 j = 0; j < n; j++) exchange(a + j * n + k, a + j * n + best);
        for (i64 i = k + 1; i < n; i++) column[i] /= pivot;
        for (i64 j = k + 1; j < n; j++) subtract_multiple(a + j * n + k + 1, column + k + 1, a[j * n + k], n - k - 1);
    }
}

static void lu_large(worker self, view a, i32 *pivots) {
    i64 n = a.rows;
    for (i64 k = 0; k < n; k++) pivots[k] = (i32)k; /* they must be valid even after an interrupt */
    for (i64 k = 0; k < n && !is_interrupted(self); k += BLOCK) {
        i64 width = MIN(BLOCK, n - k), end = k + width, rest = n - end;
        int zero_at;
        lapack.dgetrf(INT(n - k), INT(width), at(a, k, k), INT(a.stride), pivots + k, &zero_at);
        for (i64 i = k; i < end; i++) pivots[i] += (i32)k - 1;
        for (i64 j = 0; j < n; j++)
            if (j < k || j >= end)
                for (i64 i = k; i < end; i++) exchange(at(a, i, j), at(a, pivots[i], j));
        view beside = part(a, k, end, width, rest);
        divide_large(self, (triangle){part(a, k, k, width, width), 1, 1}, beside);
        subtract_product(self, part(a, end, end, rest, rest), part(a, end, k, rest, width), beside, 0);
    }
}

ROUTINE(sg_lu) {
    i64 n = numbers[0];
    i32 *pivots = arrays[1];
    if (!is_finite(arrays[0], n * n)) {
        for (i64 k = 0; k < n; k++) pivots[k] = (i32)k;
        return fill(arrays[0], n * n, SG_NAN); /* which every routine that reads the factors passes on */
    }
    if (n <= SMALL) return lu_small(arrays[0], n, pivots);
    enter(n);
    lu_large(self, transposed(dense(arrays[0], n, n)), pivots);
    leave(n);
}

static void exchange_rows(view b, const i32 *pivots, int backwards) {
    for (i64 step = 0; step < b.rows; step++) {
        i64 k = backwards ? b.rows - 1 - step : step;
        if (pivots[k] != k)
            for (i64 j = 0; j < b.columns; j++) exchange(at(b, k, j), at(b, pivots[k], j));
    }
}

static void divide_by_lu(worker self, f64 *factors, const i32 *pivots, view b, int is_transposed) {
    i64 n = b.rows;
    if (has_zero_pivot(factors, n)) return decline(self.call);
    view a = is_transposed ? dense(factors, n, n) : transposed(dense(factors, n, n));
    if (!is_transposed) exchange_rows(b, pivots, 0);
    enter(n);
    divide(self, (triangle){a, 1, !is_transposed}, b);
    divide(self, (triangle){a, 0, is_transposed}, b);
    leave(n);
    if (is_transposed) exchange_rows(b, pivots, 1);
}

ROUTINE(sg_solve_lu) {
    divide_by_lu(self, arrays[0], arrays[1], dense(arrays[2], numbers[0], numbers[1]), (int)numbers[2]);
}

/* Determinants */

enum { WHOLE, SIGN_AND_LOG, FACTORED }; /* as `_Form` in loops/linalg.py */
#define LOG_IN_RANGE 16                 /* as in ops/determinants.py */

/* Writes two numbers. Only the determinant itself can overflow, and not a product of some of the pivots. */
static void determinant(const f64 *factors, const i32 *pivots, i64 n, i64 form, f64 *pair) {
    f64 mantissa = 1;
    int exponent = 0, shift;
    for (i64 k = 0; k < n; k++) {
        f64 pivot = pivots[k] == k ? factors[k * n + k] : -factors[k * n + k];
        if (!(__builtin_fabs(pivot) > 1e-100 && __builtin_fabs(pivot) < 1e100))
            pivot = __builtin_frexp(pivot, &shift), exponent += shift;
        mantissa *= pivot;
        if (!(__builtin_fabs(mantissa) > 1e-100 && __builtin_fabs(mantissa) < 1e100))
            mantissa = __builtin_frexp(mantissa, &shift), exponent += shift;
    }
    if (mantissa == 0) mantissa = 0; /* and not -0 */
    pair[0] = exponent ? __builtin_ldexp(mantissa, exponent) : mantissa;
    pair[1] = 0;
    if (form == WHOLE) return;
    f64 sign = mantissa > 0 ? 1 : mantissa < 0 ? -1 : mantissa;
    f64 size = __builtin_isnormal(pair[0]) ? __builtin_log(__builtin_fabs(pair[0]))
                                           : __builtin_log(__builtin_fabs(mantissa)) + exponent * 0.6931471805599453;
    if (form == SIGN_AND_LOG) {
        pair[0] = sign;
        pair[1] = size;
    } else if (sign != 0 && !(__builtin_fabs(size) < LOG_IN_RANGE)) {
        pair[1] = __builtin_rint(size);
        pair[0] = sign * __builtin_exp(size - pair[1]);
    }
}

ROUTINE(sg_determinant) { determinant(arrays[0], arrays[1], numbers[0], numbers[1], arrays[2]); }

/* The cofactors with no division, for when the inverse does not exist or is out of range. Those of the upper factor u
 * come from back substitution, with each unknown multiplied by the pivots that it would be divided by. */
static void singular_cofactors(worker self, f64 *factors, const i32 *pivots, i64 n, f64 *result) {
    view u = transposed(dense(factors, n, n));
    f64 later = 1; /* the sign of the exchanges, times the pivots after j */
    for (i64 k = 0; k < n; k++) later = pivots[k] == k ? later : -later;
    fill(result, n * n, 0);
    for (i64 j = n - 1; j >= 0 && !(n > BLOCK && is_interrupted(self)); j--) {
        f64 *row = result + j * n, earlier = 1;
        row[j] = later;
        for (i64 k = j; k > 0; k--)
            for (i64 i = 0; i < k; i++) row[i] = row[i] * *at(u, k, k) - *at(u, i, k) * row[k];
        for (i64 i = 0; i <= j; i++) {
            row[i] *= earlier;
            earlier *= *at(u, i, i);
        }
        later *= *at(u, j, j);
    }
    enter(n);
    divide(self, (triangle){transposed(u), 0, 1}, dense(result, n, n));
    leave(n);
    exchange_rows(dense(result, n, n), pivots, 1);
}

/* The determinant times the transposed inverse. From the same factors, that is accurate even if the matrix is nearly
 * singular, since the small pivots cancel. */
ROUTINE(sg_cofactors) {
    i64 n = numbers[0], form = numbers[1], is_transposed = numbers[2];
    f64 *factors = arrays[0], *result = arrays[2], pair[2];
    if (n && __builtin_isnan(factors[0])) return fill(result, n * n, SG_NAN);
    determinant(factors, arrays[1], n, form, pair);
    if (__builtin_isnormal(pair[0])) {
        fill(result, n * n, 0);
        for (i64 i = 0; i < n; i++) result[i * n + i] = 1;
        divide_by_lu(self, factors, arrays[1], dense(result, n, n), !is_transposed);
        for (i64 k = 0; k < n * n; k++) result[k] *= pair[0];
        if (pair[1] != 0 || is_finite(result, n * n)) return;
    }
    singular_cofactors(self, factors, arrays[1], n, result);
    for (i64 i = 0; is_transposed && i < n; i++)
        for (i64 j = 0; j < i; j++) exchange(result + i * n + j, result + j * n + i);
}
