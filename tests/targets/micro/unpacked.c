#include "micro/unpacked.h"

#include "panels.h"

void test_target(Isa isa) {
    for (int columns = 1; columns <= 2 * LONGEST; columns++)
        for (int rows = 1; rows <= 9; rows++) {
            start_case("%d x %d", rows, columns);
            const int stride = columns + pick(0, 2);
            Panel p = random_panel(rows, columns, pick(1, 9), stride);
            p.table = NULL, p.taps = 1;
            p.b = random_floats((p.depth - 1) * stride + columns);
            const double *want = panel_answer(&p, stride, plain_product);
            unpacked_for(isa)->multiply(&p, stride);
            expect_all_near(p.c, want, output_size(&p), 1e-5);
        }
}
