#include "micro/typed_gemm.h"

#include "harness.h"

// Doubles are small whole numbers, so that every order of summing gives the same.
#define DEFINE_TEST(T, kind, random_value)                                                     \
    static void test_##T(const TypedGemmOps *ops, int rows, int depth, int columns, int way) { \
        start_case(#T " %d x %d x %d, way %d", rows, depth, columns, way);                     \
        T *a = random_bytes(sizeof(T) * rows * depth),                                         \
          *b = random_bytes(sizeof(T) * depth * columns),                                      \
          *c = random_bytes(sizeof(T) * rows * columns);                                       \
        EACH (i, rows * depth) a[i] = random_value(a[i]);                                      \
        EACH (i, depth * columns) b[i] = random_value(b[i]);                                   \
        const TypedProduct p = {(char *)a, (char *)b,         (char *)c,       rows,   depth,  \
                                columns,   way ? 1 : columns, way ? depth : 1, columns};       \
        (way == 2 ? ops->by_dots : ops->by_tiles)[kind](&p);                                   \
        EACH (r, rows)                                                                         \
            EACH (n, columns) {                                                                \
                T sum = 0;                                                                     \
                EACH (k, depth) sum += a[r * depth + k] * b[k * p.k_stride + n * p.n_stride];  \
                EXPECT(c[r * columns + n] == sum);                                             \
            }                                                                                  \
    }
#define SMALL(value) pick(-99, 99)
DEFINE_TEST(double, REALS, SMALL)
DEFINE_TEST(uint32_t, WHOLES_32, )
DEFINE_TEST(uint64_t, WHOLES_64, )

void test_target(Isa isa) {
    const TypedGemmOps *ops = typed_gemm_for(isa);
    EACH (n, LONGEST)
        EACH (way, 3) {
            const int rows = pick(1, 20), depth = pick(0, 3) ? pick(1, 40) : pick(41, 150);
            test_double(ops, rows, depth, n + 1, way);
            test_uint32_t(ops, rows, depth, n + 1, way);
            test_uint64_t(ops, rows, depth, n + 1, way);
        }
}
