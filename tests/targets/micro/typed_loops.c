// Also the test of vec/doubles.h.
#include "micro/typed_loops.h"

#include <float.h>

#include "harness.h"

static const TypedOps *ops;

static TypedLoop find(const char *name, int dtype) {
    for (const TypedEntry *entry = ops->entries; entry->name; entry++)
        if (strcmp(entry->name, name) == 0 && entry->dtypes >> dtype & 1) return entry->loop;
    fail("there is no %s for type %d", name, dtype);
}

static double softplus(double x) { return fmax(x, 0) + log1p(exp(-fabs(x))); }
static double square(double x) { return x * x; }

static double random_real(void) {
    static const double special[] = {0,       -0.0,    1,     -1,     INFINITY,  -INFINITY,   NAN,
                                     DBL_MAX, DBL_MIN, 709.7, -745.1, 0x1p-1060, 0x1p52 - 0.5};
    const double fraction = uniform(-1, 1) + 0x1p-24 * uniform(0, 1);
    const double choices[] = {pick(-8, 8) / 2.0,
                              8 * fraction,
                              ldexp(fraction, pick(-30, 30)),
                              ldexp(fraction, pick(-1000, 1000)),
                              pick(-999, 999) * M_PI_2,
                              special[pick(0, COUNT(special) - 1)]};
    return choices[pick(0, COUNT(choices) - 1)];
}

static void test_functions(int count) {
    static const struct {
        const char *name;
        double (*answer)(double);
    } functions[] = {
        {"Floor", floor}, {"Ceil", ceil},       {"Round", rint},        {"Sqrt", sqrt},
        {"Exp", exp},     {"Expm1", expm1},     {"Log", log},           {"Log1p", log1p},
        {"Sin", sin},     {"Cos", cos},         {"Tan", tan},           {"Tanh", tanh},
        {"Pow", square},  {"Sigmoid", sigmoid}, {"Softplus", softplus},
    };
    EACH (f, COUNT(functions)) {
        start_case("%s of %d doubles", functions[f].name, count);
        double *x = random_bytes(8 * count), *two = random_bytes(8 * count),
               *y = random_bytes(8 * count);
        EACH (i, count) x[i] = random_real(), two[i] = 2;
        find(functions[f].name, TYPE_FLOAT64)(y, (const void *[]){x, two, x}, count);
        EACH (i, count) {
            const double want = functions[f].answer(x[i]);
            expect_within(y[i], want, 4 * DBL_EPSILON * fabs(want) + 0x1p-1072);
            EXPECT(want != 0 || signbit(y[i]) == signbit(want));
        }
    }
}

typedef __int128 Exact;

static const struct Integer {
    int dtype, size, is_signed;
} INTEGERS
[] = {
    {TYPE_UINT8, 1, 0},  {TYPE_INT8, 1, 1},  {TYPE_UINT16, 2, 0}, {TYPE_INT16, 2, 1},
    {TYPE_UINT32, 4, 0}, {TYPE_INT32, 4, 1}, {TYPE_UINT64, 8, 0}, {TYPE_INT64, 8, 1},
};

static Exact read(const void *values, int64_t i, struct Integer type) {
    uint64_t bits = 0;
    memcpy(&bits, (const char *)values + i * type.size, type.size);
    const int is_negative = type.is_signed && bits >> (8 * type.size - 1);
    return (Exact)bits - ((Exact)is_negative << 8 * type.size);
}

// Of up to `bits` bits, and never zero.
static void *random_integers(int count, struct Integer type, int bits) {
    char *values = random_bytes(count * type.size);
    EACH (i, count) {
        int64_t value = (int64_t)(read(values, i, type) % ((Exact)1 << bits));
        value += value == 0 || (value == -1 && bits > 2) ? 3 : 0;
        memcpy(values + i * type.size, &value, type.size);
    }
    return values;
}

static uint64_t power(uint64_t base, int exponent) {
    return exponent ? base * power(base, exponent - 1) : 1;
}

static void test_integers(struct Integer type, int count) {
    static const int sizes[] = {2, 7, 31, 51, 53, 64};
    start_case("%d integers of type %d", count, type.dtype);
    const void *as = random_integers(count, type, sizes[pick(0, 5)]);
    const void *bs = random_integers(count, type, sizes[pick(0, 5)]);
    void *y = random_bytes(count * type.size);
    uint8_t *flags = random_bytes(count);
    double *reals = random_bytes(8 * count);
#define CHECK(name, target, expectation)                                          \
    EXPECT(!find(name, type.dtype)(target, (const void *[]){as, bs, as}, count)); \
    EACH (i, count) {                                                             \
        const Exact a = read(as, i, type), b = read(bs, i, type);                 \
        EXPECT(expectation);                                                      \
    }
#define WRAPS_TO(want) \
    (((uint64_t)read(y, i, type) - (uint64_t)(want)) << (64 - 8 * type.size) == 0)
    CHECK("Add", y, WRAPS_TO(a + b))
    CHECK("Mul", y, WRAPS_TO((uint64_t)a * (uint64_t)b))
    CHECK("Div", y, WRAPS_TO(a / b))
    CHECK("FMod", y, WRAPS_TO(a % b))
    CHECK("Mod", y, WRAPS_TO((a % b + b) % b))
    CHECK("Max", y, WRAPS_TO(a > b ? a : b))
    CHECK("Pow", y, b < 0 || b > 128 || WRAPS_TO(power(a, b)))
    CHECK("Greater", flags, flags[i] == (a > b))
    CHECK("LessOrEqual", flags, flags[i] == (a <= b))
    ops->selections[type.size](y, (const void *[]){flags, bs, as}, count);
    EACH (i, count) EXPECT(read(y, i, type) == read(flags[i] ? bs : as, i, type));
    ops->casts[type.dtype][TYPE_FLOAT64](reals, as, count);
    EACH (i, count) EXPECT(reals[i] == (double)read(as, i, type));
    memset((char *)y + pick(0, count - 1) * type.size, 0, type.size);
    EXPECT(find("Div", type.dtype)(y, (const void *[]){as, y, as}, count));
}

void test_target(Isa isa) {
    ops = typed_loops_for(isa);
    EACH (count, LONGEST) {
        test_functions(count + 1);
        EACH (t, COUNT(INTEGERS)) test_integers(INTEGERS[t], 2 * count + 1);
    }
}
