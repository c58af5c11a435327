#include "micro/copy.h"

#include "harness.h"

// The source's steps and the gap between the target's rows are in runs.
static void test_plane(void move(const Plane *), int rows, int columns, int bytes, int row_step,
                       int column_step) {
    start_case("%d x %d runs of %d bytes, steps %d and %d", rows, columns, bytes, row_step,
               column_step);
    const int stride = columns + pick(0, 1), size = ((rows - 1) * stride + columns) * bytes;
    const int reach = (columns - 1) * (column_step < 0 ? -column_step : column_step);
    const char *source = random_bytes(((rows - 1) * row_step + reach + 1) * bytes);
    const Plane p = {
        .target = random_bytes(size),
        .source = source + (column_step < 0) * reach * bytes,
        .bytes = bytes,
        .rows = {rows, stride * bytes, row_step * bytes},
        .columns = {columns, bytes, column_step * bytes},
    };
    char *want = copy_of(p.target, size);
    EACH (r, rows)
        EACH (c, columns)
            memcpy(want + r * p.rows.target + c * bytes,
                   p.source + r * p.rows.source + c * p.columns.source, bytes);
    move(&p);
    EXPECT(memcmp(p.target, want, size) == 0);
}

void test_target(Isa isa) {
    const CopyOps *ops = copy_for(isa);
    for (int bytes = 1; bytes <= 8; bytes *= 2)
        for (int columns = 1; columns <= 35; columns++) {
            for (int rows = 1; rows <= 35; rows++)
                test_plane(ops->transpose, rows, columns, bytes, 1, rows + pick(0, 1));
            for (int step = -1; step <= 3; step++)
                test_plane(ops->copy, pick(1, 9), columns, bytes, pick(0, 40), step);
        }
    EACH (i, 200) test_plane(ops->copy, pick(1, 3), pick(1, 3), i + 1, 7, 2);
    EACH (i, 40) test_plane(ops->copy, pick(1, 3), pick(60, 99), i + 1, 1, 0);
    test_plane(ops->copy, 2, 2, 3001, 5, 2);
}
