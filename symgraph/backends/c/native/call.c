/* One run of a program: its memory, the GIL, and the services in sg_runtime. */
#include "extension.h"

#include <pthread.h>
#include <stdatomic.h>
#include <time.h>

#define SIGNAL_PERIOD_MS 50
#define MAX_POLLS_PER_CLOCK 16

#ifndef CLOCK_MONOTONIC_COARSE
#define CLOCK_MONOTONIC_COARSE CLOCK_MONOTONIC
#endif

typedef struct {
    const sg_launch *launch;
    char *scratch;
    pthread_t caller;
    PyThreadState *released; /* NULL while the GIL is held */
    int polls_left, polls_per_clock;
    i64 clock_ms, signals_checked_ms;
    atomic_int interrupted, out_of_memory;
} call_state;

typedef struct {
    const sg_call *call;
    sg_task task;
    char *scratch;
    size_t scratch_bytes;
} kernel;

static const sg_variant *variant;

static void run_task(const void *context, i64 task, int thread) {
    const kernel *running = context;
    running->task(running->call, task, running->scratch + thread * running->scratch_bytes);
}

static void run_tasks(const sg_call *call, sg_task task, i64 count, int threaded) {
    const call_state *state = call->owner;
    if (threaded && count > 1) {
        kernel running = {call, task, state->scratch, state->launch->scratch_bytes};
        sg_parallel(run_task, &running, count, state->launch->threads);
    } else {
        for (i64 index = 0; index < count; index++) task(call, index, state->scratch);
    }
}

static void multiply(const sg_product_kernels *kernels, call_state *state, const sg_product *product, int threaded) {
    if (!sg_multiply(kernels, product, threaded ? state->launch->threads : 1)) state->out_of_memory = 1;
}

static void product_f32(const sg_call *call, const sg_product *product, int threaded) {
    multiply(&variant->product_f32, call->owner, product, threaded);
}

static void product_f64(const sg_call *call, const sg_product *product, int threaded) {
    multiply(&variant->product_f64, call->owner, product, threaded);
}

/* Runs Python's signal handlers. A call that holds the GIL lets other threads have a turn first. */
static int check_signals(call_state *state) {
    PyEval_RestoreThread(state->released ? state->released : PyEval_SaveThread());
    int raised = PyErr_CheckSignals() < 0;
    if (state->released) state->released = PyEval_SaveThread();
    return raised;
}

static int interrupted(const sg_call *call) {
    call_state *state = call->owner;
    if (state->interrupted) return 1;
    if (!pthread_equal(pthread_self(), state->caller) || --state->polls_left > 0) return 0;

    /* Even the coarse clock is dear beside a tiny step, so it is read less often while it stands still. */
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC_COARSE, &now);
    i64 ms = (i64)now.tv_sec * 1000 + now.tv_nsec / 1000000;
    state->polls_per_clock = ms == state->clock_ms ? SG_MIN(2 * state->polls_per_clock, MAX_POLLS_PER_CLOCK) : 1;
    state->polls_left = state->polls_per_clock;
    state->clock_ms = ms;
    if (!state->signals_checked_ms) state->signals_checked_ms = ms;
    if (ms - state->signals_checked_ms < SIGNAL_PERIOD_MS) return 0;
    state->signals_checked_ms = ms;
    int raised = check_signals(state);
    state->interrupted = raised;
    return raised;
}

static sg_runtime runtime;

void sg_use_variant(const sg_variant *chosen) {
    variant = chosen;
    runtime = (sg_runtime){
        .run_tasks = run_tasks,
        .product_f32 = product_f32,
        .product_f64 = product_f64,
        .sum_f32 = chosen->sum_f32,
        .sum_f64 = chosen->sum_f64,
        .max_f32 = chosen->max_f32,
        .max_f64 = chosen->max_f64,
        .min_f32 = chosen->min_f32,
        .min_f64 = chosen->min_f64,
        .interrupted = interrupted,
        .nanoseconds = sg_nanoseconds,
    };
}

int sg_run(const sg_launch *launch, char *const *arrays, u64 *status) {
    size_t bytes = launch->arena_bytes + launch->threads * launch->scratch_bytes;
    char *memory = sg_take(bytes);
    if (!memory) {
        PyErr_Format(PyExc_MemoryError, "cannot allocate %zu bytes for the function's intermediate values", bytes);
        return -1;
    }
    if (launch->poison) memset(memory, 0xFF, bytes);

    call_state state = {
        .launch = launch, .scratch = memory + launch->arena_bytes, .caller = pthread_self(), .polls_per_clock = 1,
    };
    sg_call call = {
        .runtime = &runtime, .arrays = arrays, .sizes = launch->sizes, .arena = memory, .status = status,
        .owner = &state,
    };
    if (launch->heavy) state.released = PyEval_SaveThread();
    launch->program(&call);
    if (state.released) PyEval_RestoreThread(state.released);
    sg_give_back(memory);

    if (state.interrupted) return -1;
    if (state.out_of_memory) {
        PyErr_SetString(PyExc_MemoryError, "cannot allocate the buffer for a matrix product");
        return -1;
    }
    return 0;
}
