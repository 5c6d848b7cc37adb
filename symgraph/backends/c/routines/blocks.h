/* Views of matrices, and the two operations on large ones that the factorisations are made of.
 *
 * The work is cut into blocks by the shapes alone, and each block runs on one thread: in LAPACK if it is on the
 * diagonal, and otherwise in the runtime's matrix product. So the runtime's pool is the only one awake, and the bits of
 * a result do not depend on how many threads it has. */

#define BLOCK 128         /* the width of a panel of an LU factorisation, and the usual side of a tile */
#define TRIANGLE_BLOCK 16 /* the largest triangle that BLAS solves whole: products are much faster than its solves */
#define MIN(a, b) ((a) < (b) ? (a) : (b))

/* Element (i, j) is at i * stride + j if the view is `by_rows`, and otherwise at j * stride + i. */
typedef struct {
    f64 *data;
    i64 rows, columns, stride;
    int by_rows;
} view;

SG_INLINE f64 *at(view a, i64 i, i64 j) { return a.data + (a.by_rows ? i * a.stride + j : j * a.stride + i); }
SG_INLINE i64 down(view a) { return a.by_rows ? a.stride : 1; }
SG_INLINE i64 across(view a) { return a.by_rows ? 1 : a.stride; }
SG_INLINE view dense(void *data, i64 rows, i64 columns) { return (view){data, rows, columns, columns, 1}; }
SG_INLINE view transposed(view a) { return (view){a.data, a.columns, a.rows, a.stride, !a.by_rows}; }

SG_INLINE view part(view a, i64 top, i64 left, i64 rows, i64 columns) {
    return (view){at(a, top, left), rows, columns, a.stride, a.by_rows};
}

SG_INLINE void subtract_multiple(f64 *restrict to, const f64 *restrict from, f64 factor, i64 count) {
    for (i64 k = 0; k < count; k++) to[k] -= factor * from[k];
}

/* The thread that a routine runs on. If the matrix is large, its scratch has room for TILE by TILE numbers. */
typedef struct {
    const sg_call *call;
    char *scratch;
} worker;

static int is_interrupted(worker self) { return self.call->runtime->interrupted(self.call); }

/* Fortran takes every argument by its address. */
#define INT(value) (&(int){(int)(value)})
#define REAL(value) (&(f64){value})

typedef const char *flag;
typedef struct {
    void (*dtrsm)(flag, flag, flag, flag, int *, int *, f64 *, f64 *, int *, f64 *, int *);
    void (*dtrsv)(flag, flag, flag, int *, f64 *, int *, f64 *, int *);
    void (*dpotrf)(flag, int *, f64 *, int *, int *);
    void (*dgetrf)(int *, int *, f64 *, int *, int *, int *);
    /* These two are null if the library is not OpenBLAS. */
    int (*get_threads)(void);
    void (*set_threads)(int);
} sg_lapack;

static sg_lapack lapack;

/* Called once, before any program that has a matrix of more than SMALL rows. */
void sg_use_lapack(const sg_lapack *functions) { lapack = *functions; }

int getpid(void);
int sched_yield(void);

/* OpenBLAS has one thread count for the process. The first routine to enter sets it to 1, and the last to leave puts
 * it back. The lock holds a process id, so that a forked child can take one that its parent's thread held. */
static void count_lapack_user(int change) {
    static int lock, users, saved_threads;
    if (!lapack.set_threads) return;
    for (int self = getpid(); __atomic_exchange_n(&lock, self, __ATOMIC_ACQUIRE) == self;) sched_yield();
    if (change > 0 && users++ == 0 && (saved_threads = lapack.get_threads()) > 1) lapack.set_threads(1);
    if (change < 0 && --users == 0 && saved_threads > 1) lapack.set_threads(saved_threads);
    __atomic_store_n(&lock, 0, __ATOMIC_RELEASE);
}

/* A task finds `job` in the place of its call's arrays. Inside another task, these all run on that one's thread. */
static void share_out(worker self, sg_task task, const void *job, i64 count) {
    sg_call own = *self.call;
    own.arrays = job;
    if (count == 1) return task(&own, 0, self.scratch); /* the runtime would lend it the first thread's scratch */
    own.runtime->run_tasks(&own, task, count, 1);
}

/* The length of pieces that are about equal, at most `longest`, and fill whole cache lines. */
static i64 piece_of(i64 length, i64 longest) {
    i64 count = (length + longest - 1) / longest;
    return ((length + count - 1) / count + 7) / 8 * 8;
}

static i64 half_of(i64 length) { return (length / 2 + 7) / 8 * 8; }

typedef struct {
    view c, a, b;
    i64 height, width, across;
    int lower_only;
} product_job;

static void subtract_tile(const sg_call *call, i64 task, char *scratch) {
    worker self = {call, scratch};
    const product_job *job = (const void *)call->arrays;
    i64 top = task / job->across * job->height, left = task % job->across * job->width, depth = job->a.columns;
    i64 rows = MIN(job->height, job->c.rows - top), columns = MIN(job->width, job->c.columns - left);
    if ((job->lower_only && left >= top + rows) || is_interrupted(self)) return;
    view c = part(job->c, top, left, rows, columns);
    view a = part(job->a, top, 0, rows, depth), b = part(job->b, 0, left, depth, columns);
    if (!c.by_rows) {
        view first = transposed(b);
        c = transposed(c), b = transposed(a), a = first;
    }
    f64 *tile = (f64 *)scratch;
    sg_product product = {
        c.rows, c.columns, depth, a.data, down(a), across(a), b.data, down(b), across(b), tile, c.columns,
    };
    if (call->runtime->product_f64(call, &product, 0)) return;
    for (i64 i = 0; i < c.rows; i++) subtract_multiple(at(c, i, 0), tile + i * c.columns, 1, c.columns);
}

/* c -= a b. With `lower_only`, what lies above the diagonal of c may be changed or not. */
static void subtract_product(worker self, view c, view a, view b, int lower_only) {
    if (!c.rows || !c.columns) return;
    i64 longest = c.rows * c.columns > 36 * BLOCK * BLOCK ? TILE : BLOCK;
    product_job job = {c, a, b, piece_of(c.rows, longest), piece_of(c.columns, longest), 0, lower_only};
    job.across = (c.columns + job.width - 1) / job.width;
    share_out(self, subtract_tile, &job, (c.rows + job.height - 1) / job.height * job.across);
}

/* One triangle of a square matrix. If it is `unit`, its diagonal counts as ones. */
typedef struct {
    view matrix;
    int lower, unit;
} triangle;

static void divide_by_halves(worker self, triangle t, view b) {
    view a = t.matrix;
    i64 n = a.rows;
    flag side = t.lower != a.by_rows ? "L" : "U", diagonal = t.unit ? "U" : "N";
    if (b.columns == 1) {
        lapack.dtrsv(side, a.by_rows ? "T" : "N", diagonal, INT(n), a.data, INT(a.stride), b.data, INT(down(b)));
    } else if (n <= TRIANGLE_BLOCK) {
        view x = b.by_rows ? transposed(b) : b;
        lapack.dtrsm(b.by_rows ? "R" : "L", side, a.by_rows != b.by_rows ? "T" : "N", diagonal, INT(x.rows),
                     INT(x.columns), REAL(1), a.data, INT(a.stride), x.data, INT(x.stride));
    } else if (!is_interrupted(self)) {
        /* The first `k` unknowns to be found start at `first`, and the others at `second`. */
        i64 k = half_of(n), first = t.lower ? 0 : n - k, second = t.lower ? k : 0;
        view known = part(b, first, 0, k, b.columns), rest = part(b, second, 0, n - k, b.columns);
        divide_by_halves(self, (triangle){part(a, first, first, k, k), t.lower, t.unit}, known);
        subtract_product(self, rest, part(a, second, first, n - k, k), known, 0);
        divide_by_halves(self, (triangle){part(a, second, second, n - k, n - k), t.lower, t.unit}, rest);
    }
}

typedef struct {
    triangle t;
    view b;
    i64 width;
} division_job;

static void divide_columns(const sg_call *call, i64 task, char *scratch) {
    worker self = {call, scratch};
    const division_job *job = (const void *)call->arrays;
    i64 left = task * job->width;
    divide_by_halves(self, job->t, part(job->b, 0, left, job->b.rows, MIN(job->width, job->b.columns - left)));
}

/* b becomes x with t x = b. */
static void divide_large(worker self, triangle t, view b) {
    if (!b.columns) return;
    division_job job = {t, b, piece_of(b.columns, b.columns > 8 * BLOCK ? TILE : BLOCK)};
    share_out(self, divide_columns, &job, (b.columns + job.width - 1) / job.width);
}
