/* The order that sorts one lane. Equal elements keep their order, and NaN comes last.
 *
 * This file is compiled after program.h, maths.h and kernel.h. `loops/sorting.py` says what the routine takes. */

enum { UNSIGNED_KEYS, SIGNED_KEYS, FLOAT_KEYS };

#define SIGN (1ULL << 63)
#define LONGEST_RANKED 96
#define DIGITS 8
#define RADIX 256

/* Each key becomes an unsigned integer that sorts alike. */
static void make_unsigned(u64 *keys, i64 n, i64 kind) {
    const u64 infinity = sg_to_bits(__builtin_inf());
    if (kind == SIGNED_KEYS)
        for (i64 i = 0; i < n; i++) keys[i] ^= SIGN;
    if (kind == FLOAT_KEYS)
        for (i64 i = 0; i < n; i++) {
            u64 size = keys[i] & ~SIGN;
            keys[i] = size > infinity ? ~0ULL << 32 : keys[i] & SIGN ? SIGN - size : SIGN + size;
        }
}

/* An element's place is the number of those that go before it. That takes n * n comparisons, but no branch. */
static void sort_by_ranks(const u64 *keys, i64 *order, i64 n) {
    for (i64 i = 0; i < n; i++) {
        i64 rank = 0;
        for (i64 j = 0; j < n; j++) rank += (keys[j] < keys[i]) | ((keys[j] == keys[i]) & (j < i));
        order[rank] = i;
    }
}

/* A radix sort from the lowest byte up. It skips a byte that all keys share, as those widened from 32 bits do. */
static void sort_by_digits(const sg_call *call, u64 *keys, i64 *order, i64 n, char *scratch) {
    u64 *other_keys = (u64 *)scratch, varying = 0;
    i64 *result = order, *other_order = (i64 *)scratch + n, budget = SG_WORK_PER_POLL;
    for (i64 i = 0; i < n; i++) order[i] = i, varying |= keys[i] ^ keys[0];
    for (int shift = 0; shift < 8 * DIGITS; shift += 8) {
        if ((varying >> shift) % RADIX == 0) continue;
        if (sg_spend(call, &budget, 4 * n)) break;
        i64 starts[RADIX] = {0};
        for (i64 i = 0; i < n; i++) starts[(keys[i] >> shift) % RADIX]++;
        for (i64 digit = 0, start = 0; digit < RADIX; digit++) {
            i64 count = starts[digit];
            starts[digit] = start, start += count;
        }
        for (i64 i = 0; i < n; i++) {
            i64 place = starts[(keys[i] >> shift) % RADIX]++;
            other_keys[place] = keys[i], other_order[place] = order[i];
        }
        u64 *old_keys = keys;
        i64 *old_order = order;
        keys = other_keys, order = other_order, other_keys = old_keys, other_order = old_order;
    }
    if (order != result) __builtin_memcpy(result, order, n * sizeof *order);
}

/* It overwrites the keys, and needs 16 bytes of scratch for each. */
void sg_argsort(const sg_call *call, char *scratch, const i64 *numbers, void *const *arrays) {
    i64 n = numbers[0];
    make_unsigned(arrays[0], n, numbers[1]);
    if (n <= LONGEST_RANKED)
        sort_by_ranks(arrays[0], arrays[1], n);
    else
        sort_by_digits(call, arrays[0], arrays[1], n, scratch);
}
