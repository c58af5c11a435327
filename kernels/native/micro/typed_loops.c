#include "typed_loops.h"

#include "vec/plain_loops.h"
#include "vec/doubles.h"

// The lists below call these, with expressions in the operands a, b and c:
//
//   PLAIN(name, types, Result, result)
//   GUARDED(name, types, is_easy, quick, general)   `quick` vectorises, and equals `general` for
//                                                   operands that are easy. A block takes it if all
//                                                   are
//   ALIAS(name, types, other, first, second)        `other`, on the operands of those numbers
//   VECTOR(name, result)                            float64, with a, b and c whole vectors
//
// `types` names both a C type and, after TYPES_, the element types that are computed in it.

typedef uint8_t u8, bits8, boolean;
typedef uint16_t u16, bits16;
typedef uint32_t u32, bits32;
typedef uint64_t u64, bits64;
typedef int8_t i8;
typedef int16_t i16;
typedef int32_t i32;
typedef int64_t i64;
typedef float f32;
typedef double f64;

enum {
    TYPES_u8 = 1 << TYPE_UINT8,
    TYPES_u16 = 1 << TYPE_UINT16,
    TYPES_u32 = 1 << TYPE_UINT32,
    TYPES_u64 = 1 << TYPE_UINT64,
    TYPES_i8 = 1 << TYPE_INT8,
    TYPES_i16 = 1 << TYPE_INT16,
    TYPES_i32 = 1 << TYPE_INT32,
    TYPES_i64 = 1 << TYPE_INT64,
    TYPES_f32 = 1 << TYPE_FLOAT32,
    TYPES_f64 = 1 << TYPE_FLOAT64,
    TYPES_boolean = 1 << TYPE_BOOL,
    TYPES_bits8 = TYPES_u8 | TYPES_i8,
    TYPES_bits16 = TYPES_u16 | TYPES_i16,
    TYPES_bits32 = TYPES_u32 | TYPES_i32,
    TYPES_bits64 = TYPES_u64 | TYPES_i64,
};

#define SHIFTS_OUT(T) ((u64)b >= 8 * sizeof(T))

// What gives the same bits with a sign and without. Arithmetic is done in U, which wraps.
#define SIGNLESS(T, U)               \
    PLAIN(Equal, T, boolean, a == b) \
    PLAIN(Add, T, T, (U)a + (U)b)    \
    PLAIN(Sub, T, T, (U)a - (U)b)    \
    PLAIN(Mul, T, T, (U)a *(U)b)     \
    PLAIN(Neg, T, T, -(U)a)          \
    PLAIN(BitwiseAnd, T, T, a &b)    \
    PLAIN(BitwiseOr, T, T, a | b)    \
    PLAIN(BitwiseXor, T, T, a ^ b)   \
    PLAIN(BitwiseNot, T, T, ~a)      \
    PLAIN(ShiftLeft, T, T, SHIFTS_OUT(T) ? 0 : (U)a << b)

#define ORDERED(T)                                         \
    PLAIN(Less, T, boolean, a < b)                         \
    PLAIN(LessOrEqual, T, boolean, a <= b)                 \
    ALIAS(Greater, T, Less, 1, 0)                          \
    ALIAS(GreaterOrEqual, T, LessOrEqual, 1, 0)            \
    PLAIN(Max, T, T, ((a < b) | (b != b)) ? b : a)         \
    PLAIN(Min, T, T, ((b < a) | (b != b)) ? b : a)         \
    PLAIN(Relu, T, T, a < 0 ? 0 : a)                       \
    PLAIN(Sign, T, T, a > 0 ? 1 : a < 0 ? (T) - 1 : a + 0) \
    PLAIN(Clip, T, T, (a < b ? b : a) > c ? c : a < b ? b : a)

#define IS_MINUS_ONE(T, x) ((T) - 1 < 0 && x == (T) - 1)
#define DIVIDING(T, by_minus_one, otherwise) \
    (b == 0 ? (by_zero = 1, 0) : IS_MINUS_ONE(T, b) ? by_minus_one : otherwise)

// No vector instruction divides integers. A quotient of floats, truncated, is exact if they hold
// the operands with a bit to spare.
#define FITS_A_DOUBLE(T, x) (sizeof(T) < 8 || (u64)x + ((T) - 1 < 0 ? 1ull << 51 : 0) < 1ull << 52)
#define DIVIDES_AS_REAL(T) \
    ((b != 0) & !IS_MINUS_ONE(T, b) & FITS_A_DOUBLE(T, a) & FITS_A_DOUBLE(T, b))
#define QUOTIENT(T, Real) (T)((Real)a / (Real)b)
#define REMAINDER(T, Real) (T)(a - QUOTIENT(T, Real) * b)
#define FLOORED(rest) (rest + (((rest != 0) & ((a < 0) != (b < 0))) ? b : 0))

#define INTEGER(T, U, Real)                                                                      \
    ORDERED(T)                                                                                   \
    GUARDED(Div, T, DIVIDES_AS_REAL(T), QUOTIENT(T, Real), DIVIDING(T, (T) - (U)a, a / b))       \
    GUARDED(FMod, T, DIVIDES_AS_REAL(T), REMAINDER(T, Real), DIVIDING(T, 0, a % b))              \
    PLAIN(ShiftRight, T, T, SHIFTS_OUT(T) ? (T) - (a < 0) : a >> b)                              \
    GUARDED(Pow, T, (U)b < 4, (b & 1 ? (U)a : 1) * (b & 2 ? (U)a * (U)a : 1), whole_power(a, b)) \
    PLAIN(Abs, T, T, a < 0 ? -(U)a : (U)a)                                                       \
    PLAIN(PRelu, T, T, a < 0 ? (U)a * (U)b : (U)a)

#define UNSIGNED(T, U, Real) \
    INTEGER(T, U, Real)      \
    ALIAS(Mod, T, FMod, 0, 1)

#define SIGNED(T, U, Real) \
    INTEGER(T, U, Real)    \
    GUARDED(Mod, T, DIVIDES_AS_REAL(T), FLOORED(REMAINDER(T, Real)), DIVIDING(T, 0, FLOORED(a % b)))

#define REAL(name, result) PLAIN(name, f64, f64, result)
#define LOGIC(name, result) PLAIN(name, boolean, boolean, result)
#define IF_NEGATIVE(result) vd_select(a < 0.0, result, a)

#define LOOPS                                                                            \
    SIGNLESS(bits8, u32)                                                                 \
    SIGNLESS(bits16, u32)                                                                \
    SIGNLESS(bits32, u32)                                                                \
    SIGNLESS(bits64, u64)                                                                \
    UNSIGNED(u8, u32, f32)                                                               \
    SIGNED(i8, u32, f32)                                                                 \
    UNSIGNED(u16, u32, f32)                                                              \
    SIGNED(i16, u32, f32)                                                                \
    UNSIGNED(u32, u32, f64)                                                              \
    SIGNED(i32, u32, f64)                                                                \
    UNSIGNED(u64, u64, f64)                                                              \
    SIGNED(i64, u64, f64)                                                                \
    LOGIC(Not, !a)                                                                       \
    LOGIC(And, (a != 0) & (b != 0))                                                      \
    LOGIC(Or, (a | b) != 0)                                                              \
    LOGIC(Xor, !a != !b)                                                                 \
    LOGIC(Equal, !a == !b)                                                               \
    PLAIN(Add, f32, f32, a + b) /* these two for running totals */                       \
    PLAIN(Mul, f32, f32, a *b)                                                           \
    ORDERED(f64)                                                                         \
    PLAIN(Equal, f64, boolean, a == b)                                                   \
    PLAIN(IsNaN, f64, boolean, a != a)                                                   \
    PLAIN(IsEither, f64, boolean, (a == b) | (a == c))                                   \
    GUARDED(Pow, f64, (b == 2) | (b == 3), a * a * (b == 2 ? 1 : a), real_power(a, b))   \
    REAL(Add, a + b)                                                                     \
    REAL(Sub, a - b)                                                                     \
    REAL(Mul, a *b)                                                                      \
    REAL(Div, a / b)                                                                     \
    REAL(FMod, fmod(a, b))                                                               \
    REAL(Mod, floored_mod(a, b))                                                         \
    REAL(Neg, -a)                                                                        \
    REAL(Abs, fabs(a))                                                                   \
    REAL(Reciprocal, 1 / a)                                                              \
    REAL(Sqrt, sqrt(a))                                                                  \
    REAL(Erf, erf(a))                                                                    \
    REAL(Asin, asin(a))                                                                  \
    REAL(Acos, acos(a))                                                                  \
    REAL(Atan, atan(a))                                                                  \
    REAL(Sinh, sinh(a))                                                                  \
    REAL(Cosh, cosh(a))                                                                  \
    REAL(Asinh, asinh(a))                                                                \
    REAL(Acosh, acosh(a))                                                                \
    REAL(Atanh, atanh(a))                                                                \
    REAL(PRelu, a < 0 ? a * b : a)                                                       \
    REAL(ThresholdedRelu, a > b ? a : 0)                                                 \
    REAL(HardSigmoid, within_unit(a *b + c))                                             \
    REAL(HardSwish, a *within_unit(a / 6 + 0.5))                                         \
    REAL(Gelu, a *erfc(-a *sqrt(0.5)) / 2)                                               \
    REAL(Softsign, a / (1 + fabs(a)))                                                    \
    VECTOR(Floor, vd_floor(a))                                                           \
    VECTOR(Ceil, -vd_floor(-a))                                                          \
    VECTOR(Round, vd_round(a))                                                           \
    VECTOR(Exp, vd_exp(a))                                                               \
    VECTOR(Expm1, vd_expm1(a))                                                           \
    VECTOR(Log, vd_log(a))                                                               \
    VECTOR(Log1p, vd_log1p(a))                                                           \
    VECTOR(Sin, vd_sine_wave(a, 0))                                                      \
    VECTOR(Cos, vd_sine_wave(a, 1))                                                      \
    VECTOR(Tan, vd_sine_wave(a, 0) / vd_sine_wave(a, 1))                                 \
    VECTOR(Tanh, vd_tanh(a))                                                             \
    VECTOR(Elu, IF_NEGATIVE(b *vd_expm1(a)))                                             \
    VECTOR(Selu, c *IF_NEGATIVE(b *vd_expm1(a)))                                         \
    VECTOR(Celu, IF_NEGATIVE(b *vd_expm1(a / b)))                                        \
    VECTOR(Sigmoid, vd_sigmoid(a))                                                       \
    VECTOR(Silu, a *vd_sigmoid(a))                                                       \
    VECTOR(Swish, a *vd_sigmoid(a *b))                                                   \
    VECTOR(GeluTanh, a *vd_sigmoid(2 * 0.7978845608028654 * (a + 0.044715 * a * a * a))) \
    VECTOR(Mish, a *vd_tanh(vd_softplus(a)))                                             \
    VECTOR(Softplus, vd_softplus(a))

INLINE double within_unit(double x) { return x < 0 ? 0 : x > 1 ? 1 : x; }

static double floored_mod(double a, double b) {
    double rest = fmod(a, b);
    return rest == copysign(rest, b) ? copysign(rest, b) : rest + b;
}

INLINE double real_power(double a, double b) {
    if (b == 2 || b == 3) return a * a * (b == 2 ? 1 : a);
    return b == 0.5 && a > 0 ? sqrt(a) : b == -1 ? 1 / a : pow(a, b);
}

// A negative exponent gives a fraction, which is truncated.
static __attribute__((noinline)) uint64_t whole_power(int64_t base, int64_t exponent) {
    if (exponent < 0) return base == 1 || base == -1 ? (exponent & 1 ? base : 1) : 0;
    uint64_t power = 1;
    for (uint64_t square = base; exponent; exponent >>= 1, square *= square)
        if (exponent & 1) power *= square;
    return power;
}

#define LOOP(name, T) static int name##_##T(void *y, const void **operands, int64_t count)

#define FOR_EACH_ELEMENT(T, statement)                                   \
    {                                                                    \
        const T *as = operands[0], *bs = operands[1], *cs = operands[2]; \
        INDEPENDENT for (int64_t i = 0; i < count; i++) {                \
            const T a = as[i], b = bs[i], c = cs[i];                     \
            (void)a, (void)b, (void)c, statement;                        \
        }                                                                \
    }

#define PLAIN(name, T, Result, result)                           \
    LOOP(name, T) {                                              \
        FOR_EACH_ELEMENT(T, ((Result *)y)[i] = (Result)(result)) \
        return 0;                                                \
    }

#define GUARDED(name, T, is_easy, quick, general)                        \
    LOOP(name, T) {                                                      \
        int by_zero = 0;                                                 \
        __typeof__(_Generic((T)0, f64: (u64)0, default: (T)0)) hard = 0; \
        FOR_EACH_ELEMENT(T, hard |= !(is_easy))                          \
        if (hard) FOR_EACH_ELEMENT(T, ((T *)y)[i] = (T)(general))        \
        else FOR_EACH_ELEMENT(T, ((T *)y)[i] = (T)(quick))               \
        return by_zero;                                                  \
    }

#define ALIAS(name, T, other, first, second)                                      \
    LOOP(name, T) {                                                               \
        const void *ordered[] = {operands[first], operands[second], operands[2]}; \
        return other##_##T(y, ordered, count);                                    \
    }

#define VECTOR(name, result)                                                         \
    LOOP(name, f64) {                                                                \
        const double *as = operands[0], *bs = operands[1], *cs = operands[2];        \
        for (int64_t i = 0, left; (left = count - i) > 0; i += DOUBLE_LANES) {       \
            const vd a = vd_load_upto(as + i, left), b = vd_load_upto(bs + i, left), \
                     c = vd_load_upto(cs + i, left);                                 \
            vd_store_upto((double *)y + i, ((void)b, (void)c, result), left);        \
        }                                                                            \
        return 0;                                                                    \
    }

LOOPS

#undef PLAIN
#undef GUARDED
#undef ALIAS
#undef VECTOR
#define PLAIN(name, T, ...) {#name, TYPES_##T, name##_##T},
#define GUARDED PLAIN
#define ALIAS PLAIN
#define VECTOR(name, result) PLAIN(name, f64, result)
static const TypedEntry entries[] = {LOOPS{0}};

typedef struct {
    uint64_t halves[2];
} bits128;

#define SELECT(T)                                         \
    LOOP(Where, T) {                                      \
        const uint8_t *condition = operands[0];           \
        const T *yes = operands[1], *no = operands[2];    \
        INDEPENDENT for (int64_t i = 0; i < count; i++) { \
            T a = yes[i], b = no[i];                      \
            ((T *)y)[i] = condition[i] ? a : b;           \
        }                                                 \
        return 0;                                         \
    }
SELECT(bits8)
SELECT(bits16)
SELECT(bits32)
SELECT(bits64)
SELECT(bits128)

#define CAST(T, load, Result, result)                                    \
    static void T##_to_##Result(void *y, const void *x, int64_t count) { \
        INDEPENDENT for (int64_t i = 0; i < count; i++) {                \
            T a = load(((const T *)x)[i]);                               \
            ((Result *)y)[i] = (Result)(result);                         \
        }                                                                \
    }

// Signed and unsigned results have the same bits, unless a float is too large for the signed type.
#define CASTS_FROM(type, T, load)                    \
    CAST(T, load, bits8, (i32)a)                     \
    CAST(T, load, bits16, (i32)a)                    \
    CAST(T, load, i32, a)                            \
    CAST(T, load, u32, (i64)a)                       \
    CAST(T, load, i64, a)                            \
    CAST(T, load, u64, a < 0 ? (u64)(i64)a : (u64)a) \
    CAST(T, load, boolean, a != 0)                   \
    CAST(T, load, f32, a)                            \
    CAST(T, load, f64, a)

#define CAST_ROW(type, T, load)                                                                   \
    [type] = {                                                                                    \
        [TYPE_FLOAT32] = T##_to_f32,   [TYPE_UINT8] = T##_to_bits8,  [TYPE_INT8] = T##_to_bits8,  \
        [TYPE_UINT16] = T##_to_bits16, [TYPE_INT16] = T##_to_bits16, [TYPE_INT32] = T##_to_i32,   \
        [TYPE_INT64] = T##_to_i64,     [TYPE_BOOL] = T##_to_boolean, [TYPE_FLOAT64] = T##_to_f64, \
        [TYPE_UINT32] = T##_to_u32,    [TYPE_UINT64] = T##_to_u64},

#define ZERO_OR_ONE(byte) ((byte + 255) >> 8)  // unlike a comparison, this is vectorised
#define CAST_SOURCES(X)                \
    X(TYPE_FLOAT32, f32, )             \
    X(TYPE_UINT8, u8, )                \
    X(TYPE_INT8, i8, )                 \
    X(TYPE_UINT16, u16, )              \
    X(TYPE_INT16, i16, )               \
    X(TYPE_INT32, i32, )               \
    X(TYPE_INT64, i64, )               \
    X(TYPE_BOOL, boolean, ZERO_OR_ONE) \
    X(TYPE_FLOAT64, f64, )             \
    X(TYPE_UINT32, u32, )              \
    X(TYPE_UINT64, u64, )
CAST_SOURCES(CASTS_FROM)

const TypedOps TARGETED(typed_loops) = {
    entries,
    {[1] = Where_bits8,
     [2] = Where_bits16,
     [4] = Where_bits32,
     [8] = Where_bits64,
     [16] = Where_bits128},
    {CAST_SOURCES(CAST_ROW)},
};
