// These instructions are thin wrappers, so this is also the test of vec.h and functions.h.
#include "micro/pointwise.h"

#include <float.h>

#include "harness.h"

static double relu(double x) { return x < 0 ? 0 : x; }
static double leaky(double x, double slope) { return x < 0 ? x * slope : x; }
static double elu(double x, double alpha) { return x < 0 ? alpha * expm1(x) : x; }
static double silu(double x) { return x * sigmoid(x); }
static double hard_swish(double x) { return x * clamp(x / 6 + 0.5, 0, 1); }
static double softplus(double x) { return relu(x) + log1p(exp(-fabs(x))); }
static double floored_mod(double a, double b) {
    return fmod(a, b) * b < 0 ? fmod(a, b) + b : fmod(a, b);
}

typedef enum {
    FLAGS,     // 0 and 1
    ORDINARY,  // small numbers, many of them equal or halfway between integers
    ANY,       // also every magnitude, infinities and NaN, with a relative tolerance
} Operands;

#define ANSWERS(X)                                                                           \
    X("Identity", ANY, a)                                                                    \
    X("Add", ANY, a + b)                                                                     \
    X("Sub", ANY, a - b)                                                                     \
    X("Mul", ANY, a *b)                                                                      \
    X("Div", ANY, a / b)                                                                     \
    X("Pow", ANY, pow(a, b))                                                                 \
    X("FMod", ANY, fmod(a, b))                                                               \
    X("Max", ANY, a > b || isnan(a) ? a : b)                                                 \
    X("Min", ANY, a < b || isnan(a) ? a : b)                                                 \
    X("Mod", ORDINARY, floored_mod(a, b))                                                    \
    X("Neg", ANY, -a)                                                                        \
    X("Abs", ANY, fabs(a))                                                                   \
    X("Sign", ANY, a < 0 ? -1 : a > 0 ? 1 : a)                                               \
    X("Floor", ANY, floor(a))                                                                \
    X("Ceil", ANY, ceil(a))                                                                  \
    X("Round", ANY, rint(a))                                                                 \
    X("Reciprocal", ANY, 1 / a)                                                              \
    X("Sqrt", ANY, sqrt(a))                                                                  \
    X("PowHalf", ANY, pow(a, 0.5))                                                           \
    X("PowMinusHalf", ANY, pow(a, -0.5))                                                     \
    X("Square", ANY, a *a)                                                                   \
    X("Cube", ANY, a * a * a)                                                                \
    X("Exp", ANY, exp(a))                                                                    \
    X("Expm1", ANY, expm1(a))                                                                \
    X("Log", ANY, log(a))                                                                    \
    X("Log1p", ANY, log1p(a))                                                                \
    X("Erf", ANY, erf(a))                                                                    \
    X("Sin", ANY, sin(a))                                                                    \
    X("Cos", ANY, cos(a))                                                                    \
    X("Tan", ANY, tan(a))                                                                    \
    X("Asin", ANY, asin(a))                                                                  \
    X("Acos", ANY, acos(a))                                                                  \
    X("Atan", ANY, atan(a))                                                                  \
    X("Sinh", ANY, sinh(a))                                                                  \
    X("Cosh", ANY, cosh(a))                                                                  \
    X("Tanh", ANY, tanh(a))                                                                  \
    X("Asinh", ANY, asinh(a))                                                                \
    X("Acosh", ANY, acosh(a))                                                                \
    X("Atanh", ANY, atanh(a))                                                                \
    X("Relu", ANY, relu(a))                                                                  \
    X("Clip", ORDINARY, fmin(fmax(a, b), c))                                                 \
    X("PRelu", ANY, leaky(a, b))                                                             \
    X("ThresholdedRelu", ANY, a > b ? a : 0)                                                 \
    X("Elu", ORDINARY, elu(a, b))                                                            \
    X("Selu", ORDINARY, c *elu(a, b))                                                        \
    X("Celu", ORDINARY, a < 0 ? b * expm1((float)(a / b)) : a)                               \
    X("Sigmoid", ANY, sigmoid(a))                                                            \
    X("Silu", ANY, silu(a))                                                                  \
    X("Swish", ORDINARY, a *sigmoid(a *b))                                                   \
    X("HardSigmoid", ORDINARY, clamp(a *b + c, 0, 1))                                        \
    X("HardSwish", ORDINARY, hard_swish(a))                                                  \
    X("Gelu", ORDINARY, a *erfc(-a / sqrt(2)) / 2)                                           \
    X("GeluTanh", ORDINARY, a * (1 + tanh(sqrt(2 / M_PI) * (a + 0.044715 * a * a * a))) / 2) \
    X("Mish", ANY, a *tanh(softplus(a)))                                                     \
    X("Softplus", ANY, softplus(a))                                                          \
    X("Softsign", ANY, a / (1 + fabs(a)))                                                    \
    X("Equal", ANY, a == b)                                                                  \
    X("Less", ANY, a < b)                                                                    \
    X("LessOrEqual", ANY, a <= b)                                                            \
    X("Greater", ANY, a > b)                                                                 \
    X("GreaterOrEqual", ANY, a >= b)                                                         \
    X("IsNaN", ANY, a != a)                                                                  \
    X("IsEither", ANY, (a == b) + (a == c))                                                  \
    X("Where", ANY, a ? b : c)                                                               \
    X("Not", FLAGS, !a)                                                                      \
    X("And", FLAGS, a &&b)                                                                   \
    X("Or", FLAGS, a || b)                                                                   \
    X("Xor", FLAGS, a != b)                                                                  \
    X("Mul,Add", ORDINARY, a *b + c)                                                         \
    X("Add,Mul", ORDINARY, (a + b) * c)                                                      \
    X("Sub,Mul", ORDINARY, (a - b) * c)                                                      \
    X("Add,Add", ORDINARY, a + b + c)                                                        \
    X("Mul,Mul", ORDINARY, a * b * c)                                                        \
    X("Add,Relu", ORDINARY, relu(a + b))                                                     \
    X("Add,PRelu", ORDINARY, leaky(a + b, c))                                                \
    X("Silu,Mul", ORDINARY, silu(a) * b)                                                     \
    X("Silu,Add", ORDINARY, silu(a) + b)                                                     \
    X("HardSwish,Mul", ORDINARY, hard_swish(a) * b)                                          \
    X("HardSwish,Mul,Add", ORDINARY, hard_swish(a) * b + c)

#define NAME(name, operands, answer) {name, operands},
static const struct {
    const char *name;
    Operands operands;
} INSTRUCTIONS[] = {ANSWERS(NAME)};

static double answer_of(int index, double a, double b, double c) {
#define ANSWER(name, operands, answer) \
    if (index-- == 0) return answer;
    ANSWERS(ANSWER)
    fail("no answer");
}

static float random_operand(Operands operands) {
    static const float special[] = {0,   -0.0f,   1,       -1,    INFINITY, -INFINITY,
                                    NAN, FLT_MAX, FLT_MIN, 88.5f, -103};
    if (operands == FLAGS) return pick(0, 1);
    switch (pick(0, operands == ANY ? 4 : 1)) {
        case 0:
            return pick(-8, 8) / 2.0f;
        case 1:
            return uniform(-6, 6);
        case 2:
            return ldexpf(uniform(-1, 1), pick(-20, 20));
        case 3:
            return ldexpf(uniform(-1, 1), pick(-120, 127));
        default:
            return special[pick(0, COUNT(special) - 1)];
    }
}

static void test_instruction(Pointwise function, int index, int columns) {
    start_case("%s of %d columns", INSTRUCTIONS[index].name, columns);
    const int rows = 2, size = 2 * columns + 1;
    const Operands operands = INSTRUCTIONS[index].operands;
    View views[4] = {{random_floats(size), columns + 1, 1}};
    for (int i = 1; i < 4; i++) {
        const int step = pick(0, 3) > 0, count = step ? rows * columns : 16;
        float *data = random_floats(count);
        EACH (j, count) data[j] = step || !j ? random_operand(operands) : data[0];
        views[i] = (View){data, step * columns, step};
    }
    const float *y = views[0].data, between_rows = y[columns];
    function(views, (const unsigned char[]){0, 1, 2, 3}, rows, columns);
    EXPECT(y[columns] == between_rows);
    EACH (r, rows)
        EACH (c, columns) {
#define OPERAND(i) views[i].data[r * views[i].row_stride + c * views[i].step]
            const float want = (float)answer_of(index, OPERAND(1), OPERAND(2), OPERAND(3));
            expect_within(OPERAND(0), want, 1e-5 * fabs(want) + (operands == ANY ? 1e-9 : 1e-5));
        }
}

// The value of a 16-bit float with `fraction_bits` bits after the point.
static double half_value(int bits, int fraction_bits) {
    const int top = (1 << (15 - fraction_bits)) - 1, exponent = bits >> fraction_bits & top;
    const double fraction = ldexp(bits & ((1 << fraction_bits) - 1), -fraction_bits);
    const double size = exponent == top
                            ? (fraction ? NAN : INFINITY)
                            : ldexp(fraction + !!exponent, (exponent ? exponent : 1) - top / 2);
    return bits >> 15 ? -size : size;
}

// Every value widens exactly, and whatever is halfway to the next narrows to the even one.
static void test_halves(void widen(float *, const uint16_t *, int64_t),
                        void narrow(uint16_t *, const float *, int64_t), int fraction_bits) {
    for (int first = 0, count; first < 1 << 16; first += count) {
        count = least(pick(1, LONGEST), (1 << 16) - first);
        start_case("halves of %d bits from %#x", fraction_bits, first);
        uint16_t *halves = random_bytes(2 * count);
        float *wide = random_floats(count);
        EACH (i, count) halves[i] = first + i;
        widen(wide, halves, count);
        EACH (i, count) expect_within(wide[i], half_value(first + i, fraction_bits), 0);
        EACH (i, count) wide[i] = (wide[i] + half_value(first + i + 1, fraction_bits)) / 2;
        narrow(halves, wide, count);
        EACH (i, count) {
            if (isfinite(wide[i])) EXPECT(halves[i] == round_up(first + i, 2));
            else expect_within(half_value(halves[i], fraction_bits), wide[i], 0);
        }
    }
}

static Pointwise find(const PointwiseOps *ops, const char *name) {
    for (const PointwiseEntry *entry = ops->entries; entry->name; entry++)
        if (strcmp(entry->name, name) == 0) return entry->function;
    fail("there is no %s", name);
}

static void test_booleans(const PointwiseOps *ops, int count) {
    start_case("%d booleans", count);
    uint8_t *flags = random_bytes(count), *back = random_bytes(count);
    EACH (i, count) flags[i] *= pick(0, 1);
    const View views[] = {{(float *)flags}, {random_floats(count)}, {(float *)back}};
    find(ops, "FromBool")(views, (const unsigned char[]){1, 0}, 1, count);
    find(ops, "ToBool")(views, (const unsigned char[]){2, 1}, 1, count);
    EACH (i, count) EXPECT(views[1].data[i] == !!flags[i] && back[i] == !!flags[i]);
}

void test_target(Isa isa) {
    const PointwiseOps *ops = pointwise_for(isa);
    EACH (i, COUNT(INSTRUCTIONS))
        EACH (c, 35) test_instruction(find(ops, INSTRUCTIONS[i].name), i, c + 1);
    EACH (count, LONGEST) test_booleans(ops, count + 1);
    test_halves(ops->widen_float16, ops->narrow_float16, 10);
    test_halves(ops->widen_bfloat16, ops->narrow_bfloat16, 7);
}
