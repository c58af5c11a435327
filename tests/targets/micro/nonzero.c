#include "micro/nonzero.h"

#include "harness.h"

void test_target(Isa isa) {
    for (int bytes = 1; bytes <= 8; bytes *= 2)
        for (int count = 1; count <= LONGEST; count++) {
            start_case("%d elements of %d bytes", count, bytes);
            const uint64_t mask = 1ull << pick(0, 8 * bytes - 1);
            uint8_t *x = random_bytes(count * bytes), *flags = random_bytes(count);
            int64_t unexplained = nonzero_for(isa)->flag(flags, x, count, bytes, mask);
            EACH (i, count) {
                uint64_t element = 0;
                memcpy(&element, x + i * bytes, bytes);
                EXPECT(flags[i] == ((element & mask) != 0));
                unexplained -= flags[i];
            }
            EXPECT(unexplained == 0);
        }
}
