#include "micro/lookup.h"

#include "harness.h"

static void set_index(const char *indices, int i, int is_wide, int64_t value) {
    if (is_wide) ((int64_t *)indices)[i] = value;
    else ((int32_t *)indices)[i] = (int32_t)value;
}

static void test_indices(const LookupOps *ops, int count, int bytes, int is_wide) {
    start_case("%d runs of %d bytes, wide %d", count, bytes, is_wide);
    const int limit = pick(1, 40), index_size = is_wide ? 8 : 4;
    const Lookup lookup = {limit, bytes, is_wide};
    char *table = random_bytes(limit * bytes), *runs = random_bytes(count * bytes);
    const char *indices = random_bytes(count * index_size);
    int entries[LONGEST];
    EACH (i, count)
        set_index(indices, i, is_wide, (entries[i] = pick(0, limit - 1)) - pick(0, 1) * limit);
    const Plane gather = {runs, table, indices, {1}, {count, bytes, 0, index_size}, bytes};
    const Plane scatter = {table, random_bytes(count * bytes),   indices,
                           {1},   {count, 0, bytes, index_size}, bytes};
    BadIndex bad;

    EXPECT(ops->gather(&gather, &lookup, &bad) == 0);
    EACH (i, count) EXPECT(memcmp(runs + i * bytes, table + entries[i] * bytes, bytes) == 0);
    char *want = copy_of(table, limit * bytes);
    EACH (i, count) memcpy(want + entries[i] * bytes, scatter.source + i * bytes, bytes);
    EXPECT(ops->scatter(&scatter, &lookup, &bad) == 0 && memcmp(table, want, limit * bytes) == 0);

    const int64_t beyond =
        (int64_t[]){limit, -limit - 1, INT32_MIN, 1ll << 32}[pick(0, 2 + is_wide)];
    set_index(indices, pick(0, count - 1), is_wide, beyond);
    EXPECT(ops->gather(&gather, &lookup, &bad) == 1 && bad.value == beyond);
    EXPECT(ops->scatter(&scatter, &lookup, &bad) == 1);
}

void test_target(Isa isa) {
    EACH (n, LONGEST)
        EACH (is_wide, 2) {
            EACH (power, 4) test_indices(lookup_for(isa), n + 1, 1 << power, is_wide);
            test_indices(lookup_for(isa), pick(1, 5), n + 1, is_wide);
        }
}
