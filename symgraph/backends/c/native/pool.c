/* The thread pool. Each thread is dealt an adjacent range of tasks, the same for every job of that size, so that
 * it finds in its cache what it wrote in the last kernel. It then steals from the far end of the other ranges.
 * The caller waits for tasks, never for threads: a worker that is slow to wake just finds its range empty. */
#include <pthread.h>
#include <sched.h>
#include <signal.h>
#include <stdatomic.h>
#include <stdint.h>
#include <time.h>

#include "runtime.h"

#define YIELD_AFTER_NS 20000  /* from here on, spinning gives way to any other thread that wants the core */
#define SLEEP_AFTER_NS 400000
#define MAX_CLAIMS 4096       /* a job with more tasks hands out several per claim */
#define STACK_BYTES (8 << 20)
#define OWN_CACHE_LINE _Alignas(128)

/* Fits one atomic word. `threads` keeps a worker left over from a wider job out of a narrower one. */
typedef union {
    u64 word;
    struct {
        u16 next, end, threads, unused;
    };
} range;

typedef struct {
    OWN_CACHE_LINE _Atomic u64 range;
    atomic_int asleep;
    pthread_mutex_t mutex;
    pthread_cond_t alarm;
} worker;

static struct {
    OWN_CACHE_LINE atomic_int busy;
    int started; /* workers 1 to `started` exist */
    /* Read only by a thread that holds a claim, and until that is finished the job cannot change. */
    OWN_CACHE_LINE sg_job job;
    const void *context;
    sg_call call;
    i64 count, tasks_per_claim;
    OWN_CACHE_LINE atomic_int unfinished;
    worker workers[SG_MAX_THREADS];
} pool;

u64 sg_nanoseconds(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return (u64)now.tv_sec * 1000000000 + (u64)now.tv_nsec;
}

typedef struct {
    unsigned turns;
    u64 since;
} spinner;

/* One turn of a busy wait. Returns 0 when it has lasted long enough that sleeping would be better. */
static int spin(spinner *wait) {
#if defined(__x86_64__)
    __builtin_ia32_pause();
#elif defined(__aarch64__)
    __asm__ volatile("isb");
#endif
    if (++wait->turns % 64) return 1;
    u64 now = sg_nanoseconds();
    if (!wait->since) wait->since = now;
    if (now - wait->since > YIELD_AFTER_NS) sched_yield();
    return now - wait->since < SLEEP_AFTER_NS;
}

/* Returns a claim from the range of `owner`, or -1. */
static int claim(int owner, int thread) {
    _Atomic u64 *word = &pool.workers[owner].range;
    range seen = {atomic_load(word)};
    while (seen.next < seen.end && thread < seen.threads) {
        range left = seen;
        int taken = owner == thread ? left.next++ : --left.end;
        if (atomic_compare_exchange_weak(word, &seen.word, left.word)) return taken;
    }
    return -1;
}

/* `caller` is NULL on a worker. */
static void work(int thread, int threads, const sg_call *caller) {
    sg_call own;
    for (int turn = 0; turn < threads; turn++) {
        int owner = (thread + turn) % threads, finished = 0;
        for (int taken; (taken = claim(owner, thread)) >= 0; finished++) {
            i64 first = taken * pool.tasks_per_claim, end = SG_MIN(first + pool.tasks_per_claim, pool.count);
            if (!caller && !finished) {
                own = pool.call;
                own.thread = thread;
            }
            for (i64 task = first; task < end; task++) pool.job(pool.context, task, caller ? caller : &own);
        }
        if (finished) atomic_fetch_sub(&pool.unfinished, finished);
    }
}

static void sleep_until_dealt(worker *self) {
    pthread_mutex_lock(&self->mutex);
    atomic_store(&self->asleep, 1);
    range dealt = {atomic_load(&self->range)};
    while (dealt.next == dealt.end && atomic_load(&self->asleep)) pthread_cond_wait(&self->alarm, &self->mutex);
    atomic_store(&self->asleep, 0);
    pthread_mutex_unlock(&self->mutex);
}

static void wake(worker *sleeper) {
    pthread_mutex_lock(&sleeper->mutex);
    atomic_store(&sleeper->asleep, 0);
    pthread_mutex_unlock(&sleeper->mutex);
    pthread_cond_signal(&sleeper->alarm);
}

static void *serve(void *argument) {
    worker *self = argument;
    spinner wait = {0};
    for (;;) {
        range dealt = {atomic_load(&self->range)};
        if (dealt.next < dealt.end) {
            work((int)(self - pool.workers), dealt.threads, NULL);
        } else {
            if (spin(&wait)) continue;
            sleep_until_dealt(self);
        }
        wait = (spinner){0};
    }
    return NULL;
}

/* Only the forking thread lives on in a child. */
static void forget_workers(void) {
    for (int thread = 0; thread <= pool.started; thread++) {
        atomic_store(&pool.workers[thread].range, 0);
        atomic_store(&pool.workers[thread].asleep, 0);
    }
    pool.started = 0;
    atomic_store(&pool.unfinished, 0);
    atomic_store(&pool.busy, 0);
}

__attribute__((constructor)) static void watch_forks(void) { pthread_atfork(NULL, NULL, forget_workers); }

/* Returns how many threads there are to use: fewer than asked if the system refuses more. */
static int start_workers(int threads) {
    pthread_attr_t attributes;
    pthread_attr_init(&attributes);
    pthread_attr_setdetachstate(&attributes, PTHREAD_CREATE_DETACHED);
    pthread_attr_setstacksize(&attributes, STACK_BYTES);
    sigset_t all, before; /* workers inherit this mask, which leaves signals to Python's threads */
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &before);
    while (pool.started + 1 < threads) {
        worker *next = &pool.workers[pool.started + 1];
        pthread_mutex_init(&next->mutex, NULL);
        pthread_cond_init(&next->alarm, NULL);
        pthread_t id;
        if (pthread_create(&id, &attributes, serve, next)) break;
        pool.started++;
    }
    pthread_sigmask(SIG_SETMASK, &before, NULL);
    pthread_attr_destroy(&attributes);
    return pool.started + 1;
}

void sg_parallel(const sg_call *call, sg_job job, const void *context, i64 count, int threads) {
    if (threads < 2 || count < 2 || atomic_exchange(&pool.busy, 1)) {
        for (i64 task = 0; task < count; task++) job(context, task, call);
        return;
    }
    threads = (int)SG_MIN(threads, count);
    if (pool.started + 1 < threads) threads = start_workers(threads);

    pool.job = job;
    pool.context = context;
    pool.call = *call;
    pool.count = count;
    pool.tasks_per_claim = sg_divide_up(count, MAX_CLAIMS);
    int claims = (int)sg_divide_up(count, pool.tasks_per_claim);
    atomic_store_explicit(&pool.unfinished, claims, memory_order_relaxed);
    for (int thread = 0; thread < threads; thread++) {
        range dealt = {.next = claims * thread / threads, .end = claims * (thread + 1) / threads, .threads = threads};
        atomic_store_explicit(&pool.workers[thread].range, dealt.word, memory_order_release);
    }
    atomic_thread_fence(memory_order_seq_cst); /* a worker sees its range, or we see that it sleeps */
    for (int thread = 1; thread < threads; thread++)
        if (atomic_load(&pool.workers[thread].asleep)) wake(&pool.workers[thread]);

    work(0, threads, call);
    spinner wait = {0};
    while (atomic_load(&pool.unfinished) > 0) {
        if (spin(&wait)) continue;
        call->runtime->interrupted(call); /* only this thread can run signal handlers, and so stop the others */
        nanosleep(&(struct timespec){.tv_nsec = 20000}, NULL);
    }
    atomic_store_explicit(&pool.busy, 0, memory_order_release);
}
