#include "micro/normal.h"

#include "harness.h"

void test_target(Isa isa) {
    const int half = NORMAL_BLOCK / 2;
    for (int repeat = 0; repeat < 20; repeat++) {
        start_case("block %d", repeat);
        float *block = random_floats(NORMAL_BLOCK);
        EACH (i, NORMAL_BLOCK) block[i] = i ? uniform(0, 1) : 0;
        const double *u = as_doubles(block, NORMAL_BLOCK);
        normal_for(isa)->from_uniform(block, 3, 2);
        EACH (i, half) {
            const double radius = 2 * sqrt(-2 * log(1 - u[i])), angle = 2 * M_PI * u[half + i];
            expect_near(block[i], 3 + radius * cos(angle), 1e-5);
            expect_near(block[half + i], 3 + radius * sin(angle), 1e-5);
        }
    }
}
