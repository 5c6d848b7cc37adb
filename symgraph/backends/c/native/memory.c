/* Recycles the memory of arenas and big results: the faults on fresh pages cost more than most arithmetic on them.
 * The GIL is the lock. */
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>

#include "runtime.h"

#define PAGE 4096
#define HUGE_PAGE (2 << 20)
#define MAX_IDLE_BLOCKS 256
#define MAX_IDLE_BYTES ((size_t)1 << 30)
#define SLACK_BYTES ((size_t)16 << 20)

/* Stored just before the data. */
typedef struct {
    void *allocation;
    size_t capacity;
} header;

static struct {
    void *data;
    size_t capacity;
} idle[MAX_IDLE_BLOCKS]; /* oldest first */
static int idle_count;
static size_t idle_bytes, used_bytes, peak_used_bytes;

size_t sg_capacity(const void *data) { return ((const header *)data)[-1].capacity; }
size_t sg_idle_bytes(void) { return idle_bytes; }

static void *remove_idle(int index) {
    void *data = idle[index].data;
    idle_bytes -= idle[index].capacity;
    if (index < --idle_count) memmove(&idle[index], &idle[index + 1], (idle_count - index) * sizeof idle[0]);
    return data;
}

static void release(void *data) { free(((header *)data)[-1].allocation); }

static void release_idle_above(size_t bytes) {
    while (idle_bytes > bytes) release(remove_idle(0));
}

void sg_release_idle(void) { release_idle_above(0); }

/* Eight sizes to each doubling, so that similar shapes share blocks. */
static size_t size_class(size_t bytes) {
    if (bytes <= PAGE) return PAGE;
    size_t step = (size_t)1 << (60 - __builtin_clzll(bytes));
    return (bytes + step - 1) & ~(step - 1);
}

static void *allocate(size_t capacity) {
    /* Blocks start at different places in a page: loads stall behind stores to addresses that agree modulo 4096. */
    static unsigned serial;
    size_t offset = 64 + serial++ * 17 % 63 * 64;
    int huge = capacity >= HUGE_PAGE;
    void *allocation;
    if (posix_memalign(&allocation, huge ? HUGE_PAGE : PAGE, offset + capacity)) return NULL;
#ifdef MADV_HUGEPAGE
    if (huge) madvise(allocation, capacity / HUGE_PAGE * HUGE_PAGE, MADV_HUGEPAGE);
#endif
    void *data = (char *)allocation + offset;
    ((header *)data)[-1] = (header){allocation, capacity};
    return data;
}

/* The tightest idle block that would be at least half full, and of those the most recently used. Or -1. */
static int best_fit(size_t capacity) {
    int best = -1;
    for (int index = idle_count - 1; index >= 0; index--) {
        size_t found = idle[index].capacity;
        if (found == capacity) return index;
        if (found > capacity && found / 2 <= capacity && (best < 0 || found < idle[best].capacity)) best = index;
    }
    return best;
}

void *sg_take(size_t bytes) {
    if (bytes > (size_t)-1 / 4) return NULL;
    size_t capacity = size_class(bytes);
    int index = best_fit(capacity);
    void *data;
    if (index >= 0) {
        data = remove_idle(index);
    } else {
        /* All blocks together stay within one and a half times the most that was ever in use. */
        size_t needed = used_bytes + capacity, peak = SG_MAX(peak_used_bytes, needed);
        release_idle_above(peak + peak / 2 + SLACK_BYTES - needed);
        if (!(data = allocate(capacity))) {
            release_idle_above(0);
            if (!(data = allocate(capacity))) return NULL;
        }
    }
    used_bytes += sg_capacity(data);
    peak_used_bytes = SG_MAX(peak_used_bytes, used_bytes);
    return data;
}

void sg_give_back(void *data) {
    if (!data) return;
    size_t capacity = sg_capacity(data);
    used_bytes -= capacity;
    if (capacity > MAX_IDLE_BYTES) {
        release(data);
        return;
    }
    release_idle_above(MAX_IDLE_BYTES - capacity);
    if (idle_count == MAX_IDLE_BLOCKS) release(remove_idle(0));
    idle[idle_count].data = data;
    idle[idle_count++].capacity = capacity;
    idle_bytes += capacity;
}
