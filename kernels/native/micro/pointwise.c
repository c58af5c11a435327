#include "pointwise.h"

#include "../float16.h"
#include "../vec/functions.h"

#define ZERO vf_zero()
#define ONE vf_set(1.0f)

// In double precision, a quotient below 2^28 has the right whole part and leaves an exact rest.
static vf vf_fmod(vf a, vf b) {
    vf rest, usual = vf_select(vf_less(vf_abs(b), vf_set(INFINITY)), ONE, ZERO);
    usual = vf_select(vf_less(vf_abs(a) * 0x1p-28f, vf_abs(b)), usual, ZERO);
    const vf dividend = vf_select(vf_equal(usual, ONE), a, ZERO);
    const vf divisor = vf_select(vf_equal(usual, ONE), b, ONE);
    for (int i = 0; i < LANES; i++)
        rest[i] = dividend[i] - (int32_t)((double)dividend[i] / divisor[i]) * (double)divisor[i];
    rest = vf_copysign(rest, a);
    if (vmask_any(vf_equal(usual, ZERO)))
        for (int i = 0; i < LANES; i++)
            if (!usual[i]) rest[i] = fmodf(a[i], b[i]);
    return rest;
}

// Squares and cubes are common among exponents that are not constants, too.
INLINE vf vf_power(vf a, vf b) {
    const vf is_small =
        vf_select(vf_equal(b, vf_set(2)), ONE, vf_select(vf_equal(b, vf_set(3)), ONE, ZERO));
    const vf third = vf_select(vf_equal(b, vf_set(2)), ONE, a);
    vf product;
    for (int i = 0; i < LANES; i++) product[i] = (double)a[i] * a[i] * third[i];
    if (!vmask_any(vf_equal(is_small, ZERO))) return product;
    return vf_select(vf_equal(is_small, ZERO), vf_pow(a, b), product);
}

// pow(x, 0.5), which is not the square root for -0 and for minus infinity.
INLINE vf vf_root(vf x) { return vf_sqrt(vf_select(vf_equal(x, vf_set(-INFINITY)), -x, x + 0.0f)); }

INLINE vf truth(vmask mask) { return vf_select(mask, ONE, ZERO); }
INLINE vf if_negative(vf x, vf yes, vf no) { return vf_select(vf_less(x, ZERO), yes, no); }
INLINE vf rectified(vf x) { return vf_at_least(x, ZERO); }
INLINE vf vf_elu(vf x, vf alpha) { return if_negative(x, alpha * vf_expm1(x), x); }

INLINE vf vf_floored_mod(vf a, vf b) {
    vf rest = vf_fmod(a, b), signed_as_b = vf_copysign(rest, b);
    return vf_select(vf_equal(rest, signed_as_b), signed_as_b, rest + b);
}

// Name, cost, and the result for operands a, b and c. Attributes arrive as operands, and booleans
// as 0 and 1. A name with commas is several instructions in one, and rounds as they do: each one's
// result is the next one's first operand.
#define INSTRUCTIONS(X)                                                             \
    X(copy, "Identity", 0.05, a)                                                    \
    X(add, "Add", 0.05, a + b)                                                      \
    X(sub, "Sub", 0.05, a - b)                                                      \
    X(mul, "Mul", 0.05, a *b)                                                       \
    X(div, "Div", 0.25, a / b)                                                      \
    X(max, "Max", 0.05, vf_max(a, b))                                               \
    X(min, "Min", 0.05, vf_min(a, b))                                               \
    X(pow, "Pow", 2, vf_power(a, b))                                                \
    X(fmod, "FMod", 1, vf_fmod(a, b))                                               \
    X(mod, "Mod", 1, vf_floored_mod(a, b))                                          \
    X(neg, "Neg", 0.05, -a)                                                         \
    X(abs, "Abs", 0.05, vf_abs(a))                                                  \
    X(sign, "Sign", 0.05, if_negative(a, -ONE, if_negative(-a, ONE, a + 0.0f)))     \
    X(floor, "Floor", 0.05, vf_floor(a))                                            \
    X(ceil, "Ceil", 0.05, vf_ceil(a))                                               \
    X(round, "Round", 0.05, vf_round(a))                                            \
    X(reciprocal, "Reciprocal", 0.25, 1.0f / a)                                     \
    X(sqrt, "Sqrt", 0.4, vf_sqrt(a))                                                \
    X(root, "PowHalf", 0.4, vf_root(a))                                             \
    X(inverse_root, "PowMinusHalf", 0.7, 1.0f / vf_root(a))                         \
    X(square, "Square", 0.05, a *a)                                                 \
    X(cube, "Cube", 0.05, a * a * a)                                                \
    X(exp, "Exp", 0.2, vf_exp(a))                                                   \
    X(expm1, "Expm1", 0.25, vf_expm1(a))                                            \
    X(log, "Log", 0.3, vf_log(a))                                                   \
    X(log1p, "Log1p", 0.5, vf_log1p(a))                                             \
    X(erf, "Erf", 0.3, vf_erf(a))                                                   \
    X(sin, "Sin", 0.4, vf_sin(a))                                                   \
    X(cos, "Cos", 0.4, vf_cos(a))                                                   \
    X(tan, "Tan", 0.8, vf_tan(a))                                                   \
    X(asin, "Asin", 0.8, vf_asin(a))                                                \
    X(acos, "Acos", 0.8, vf_acos(a))                                                \
    X(atan, "Atan", 0.4, vf_atan(a))                                                \
    X(sinh, "Sinh", 0.8, vf_sinh(a))                                                \
    X(cosh, "Cosh", 0.8, vf_cosh(a))                                                \
    X(tanh, "Tanh", 0.25, vf_tanh(a))                                               \
    X(asinh, "Asinh", 0.8, vf_asinh(a))                                             \
    X(acosh, "Acosh", 0.8, vf_acosh(a))                                             \
    X(atanh, "Atanh", 0.8, vf_atanh(a))                                             \
    X(relu, "Relu", 0.05, rectified(a))                                             \
    X(clip, "Clip", 0.05, vf_clamp(a, b, c))                                        \
    X(prelu, "PRelu", 0.05, if_negative(a, a *b, a))                                \
    X(thresholded_relu, "ThresholdedRelu", 0.05, vf_select(vf_less(b, a), a, ZERO)) \
    X(elu, "Elu", 0.25, vf_elu(a, b))                                               \
    X(selu, "Selu", 0.25, c *vf_elu(a, b))                                          \
    X(celu, "Celu", 0.4, if_negative(a, b *vf_expm1(a / b), a))                     \
    X(sigmoid, "Sigmoid", 0.2, vf_sigmoid(a))                                       \
    X(silu, "Silu", 0.2, vf_silu(a))                                                \
    X(swish, "Swish", 0.2, a *vf_sigmoid(a *b))                                     \
    X(hard_sigmoid, "HardSigmoid", 0.05, vf_clamp(a *b + c, ZERO, ONE))             \
    X(hard_swish, "HardSwish", 0.05, vf_hard_swish(a))                              \
    X(gelu, "Gelu", 0.25, vf_gelu(a))                                               \
    X(gelu_tanh, "GeluTanh", 0.25, vf_gelu_tanh(a))                                 \
    X(mish, "Mish", 0.3, vf_mish(a))                                                \
    X(softplus, "Softplus", 0.7, vf_softplus(a))                                    \
    X(softsign, "Softsign", 0.25, a / (1.0f + vf_abs(a)))                           \
    X(equal, "Equal", 0.05, truth(vf_equal(a, b)))                                  \
    X(less, "Less", 0.05, truth(vf_less(a, b)))                                     \
    X(less_equal, "LessOrEqual", 0.05, truth(vf_less_equal(a, b)))                  \
    X(greater, "Greater", 0.05, truth(vf_less(b, a)))                               \
    X(greater_equal, "GreaterOrEqual", 0.05, truth(vf_less_equal(b, a)))            \
    X(is_nan, "IsNaN", 0.05, 1.0f - truth(vf_equal(a, a)))                          \
    X(is_either, "IsEither", 0.05, truth(vf_equal(a, b)) + truth(vf_equal(a, c)))   \
    X(logical_not, "Not", 0.05, 1.0f - a)                                           \
    X(logical_and, "And", 0.05, a *b)                                               \
    X(logical_or, "Or", 0.05, vf_at_least(a, b))                                    \
    X(logical_xor, "Xor", 0.05, vf_abs(a - b))                                      \
    X(where, "Where", 0.05, vf_select(vf_equal(a, ZERO), c, b))                     \
    X(mul_add, "Mul,Add", 0.05, a *b + c)                                           \
    X(add_mul, "Add,Mul", 0.05, (a + b) * c)                                        \
    X(sub_mul, "Sub,Mul", 0.05, (a - b) * c)                                        \
    X(add_add, "Add,Add", 0.05, a + b + c)                                          \
    X(mul_mul, "Mul,Mul", 0.05, a * b * c)                                          \
    X(add_relu, "Add,Relu", 0.05, rectified(a + b))                                 \
    X(add_prelu, "Add,PRelu", 0.05, if_negative(a + b, (a + b) * c, a + b))         \
    X(silu_mul, "Silu,Mul", 0.2, vf_silu(a) * b)                                    \
    X(silu_add, "Silu,Add", 0.2, vf_silu(a) + b)                                    \
    X(hard_swish_mul, "HardSwish,Mul", 0.05, vf_hard_swish(a) * b)                  \
    X(hard_swish_mul_add, "HardSwish,Mul,Add", 0.05, vf_hard_swish(a) * b + c)

INLINE vf load_tail(const float *p, int64_t step, int count) {
    return step ? vf_load_n(p, count) : vf_load(p);
}

// These follow most layers of mobile networks, with numbers for their other operands, and are so
// brief that stepping through three views would take as long as they do.
#define IS_BRIEF(name) (!__builtin_strncmp(name, "HardSwish,", 10))

// The compiler drops the loads of operands that `function` ignores.
INLINE void sweep(vf function(vf, vf, vf), const View *views, const unsigned char *slots,
                  int64_t rows, int64_t columns, int is_brief) {
    View y = views[slots[0]], a = views[slots[1]], b = views[slots[2]], c = views[slots[3]];
    int64_t body = columns & -LANES;
    int tail = (int)(columns - body);
    if (is_brief && a.step && !tail && !(b.step | b.row_stride | c.step | c.row_stride)) {
        const vf second = vf_load(b.data), third = vf_load(c.data);
        for (; rows; rows--, y.data += y.row_stride, a.data += a.row_stride) {
#pragma GCC unroll 4
            for (int64_t i = 0; i < body; i += LANES)
                vf_store(y.data + i, function(vf_load(a.data + i), second, third));
        }
    }
    for (int64_t row = 0; row < rows; row++) {
        const float *pa = a.data, *pb = b.data, *pc = c.data;
        for (int64_t i = 0; i < body; i += LANES) {
            vf_store(y.data + i, function(vf_load(pa), vf_load(pb), vf_load(pc)));
            pa += a.step * LANES, pb += b.step * LANES, pc += c.step * LANES;
        }
        if (tail) {
            vf last = function(load_tail(pa, a.step, tail), load_tail(pb, b.step, tail),
                               load_tail(pc, c.step, tail));
            vf_store_n(y.data + body, last, tail);
        }
        y.data += y.row_stride, a.data += a.row_stride;
        b.data += b.row_stride, c.data += c.row_stride;
    }
}

#define DEFINE(id, name, cost, result)                                                  \
    INLINE vf id##_of(vf a, vf b, vf c) { return (void)b, (void)c, result; }            \
    static void id##_block(const View *views, const unsigned char *slots, int64_t rows, \
                           int64_t columns) {                                           \
        sweep(id##_of, views, slots, rows, columns, IS_BRIEF(name));                    \
    }
INSTRUCTIONS(DEFINE)

static void widen_float16(float *y, const uint16_t *x, int64_t count) {
    int64_t i = 0;
    for (; i + LANES <= count; i += LANES) vf_store(y + i, vf_load_float16(x + i));
    for (; i < count; i++) y[i] = float16_to_float(x[i]);
}

static void narrow_float16(uint16_t *y, const float *x, int64_t count) {
    int64_t i = 0;
    for (; i + LANES <= count; i += LANES) vf_store_float16(y + i, vf_load(x + i));
    for (; i < count; i++) y[i] = float_to_float16(x[i]);
}

// The compiler vectorises the others.
static void widen_bfloat16(float *restrict y, const uint16_t *restrict x, int64_t count) {
    for (int64_t i = 0; i < count; i++) y[i] = bfloat16_to_float(x[i]);
}

static void narrow_bfloat16(uint16_t *restrict y, const float *restrict x, int64_t count) {
    for (int64_t i = 0; i < count; i++) y[i] = float_to_bfloat16(x[i]);
}

static void widen_bool(float *restrict y, const uint8_t *restrict x, int64_t count) {
    for (int64_t i = 0; i < count; i++) y[i] = (x[i] + 255) >> 8;
}

static void narrow_bool(uint8_t *restrict y, const float *restrict x, int64_t count) {
    for (int64_t i = 0; i < count; i++) y[i] = x[i] != 0;
}

// These take one row, and one of their views points at another type.
#define CONVERSIONS(X)                        \
    X(widen_bool, "FromBool", 0.05, )         \
    X(widen_float16, "FromFloat16", 0.05, )   \
    X(widen_bfloat16, "FromBfloat16", 0.05, ) \
    X(narrow_bool, "ToBool", 0.05, )

#define DEFINE_CONVERSION(id, name, cost, result)                                       \
    static void id##_block(const View *views, const unsigned char *slots, int64_t rows, \
                           int64_t columns) {                                           \
        id((void *)views[slots[0]].data, (const void *)views[slots[1]].data, columns);  \
    }
CONVERSIONS(DEFINE_CONVERSION)

#define ENTRY(id, name, cost, result) {name, id##_block, cost},
static const PointwiseEntry entries[] = {INSTRUCTIONS(ENTRY) CONVERSIONS(ENTRY){0}};

const PointwiseOps TARGETED(pointwise) = {
    entries, widen_float16, widen_bfloat16, narrow_float16, narrow_bfloat16,
};
