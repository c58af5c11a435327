#include "micro/cells.h"

#include "harness.h"

static double activate(Activation a, double x) {
    const double by_kind[] = {
        [SIGMOID] = sigmoid(x),
        [TANH] = tanh(x),
        [RELU] = fmax(x, 0),
        [AFFINE] = a.alpha * x + a.beta,
        [LEAKY_RELU] = x < 0 ? a.alpha * x : x,
        [THRESHOLDED_RELU] = x > a.alpha ? x : 0,
        [SCALED_TANH] = a.alpha * tanh(a.beta * x),
        [HARD_SIGMOID] = clamp(a.alpha * x + a.beta, 0, 1),
        [ELU] = x < 0 ? a.alpha * expm1(x) : x,
        [SOFTSIGN] = x / (1 + fabs(x)),
        [SOFTPLUS] = log1p(exp(x)),
    };
    return by_kind[a.kind];
}

#define GATE(k) ((double)x[k * n + i] + r[k * n + i])
#define PEEPING(k, c) (GATE(k) + entry_or(cell.peepholes, k * n + i, 0) * (c))
#define F(v) activate(cell.f, clamp(v, -cell.clip, cell.clip))
#define G(v) activate(cell.g, clamp(v, -cell.clip, cell.clip))
#define EXPECT_EACH(gates, got, want)  \
    before = as_doubles(h, n);         \
    ops->gates(&cell, x, r, h, extra); \
    EACH (i, n) expect_near(got[i], want, 1e-5)

static void test_gates(const CellOps *ops, int n, int is_usual) {
    start_case("%d units, usual %d", n, is_usual);
    Cell cell = {.hidden = n, .f = {SIGMOID}, .g = {TANH}, .h = {TANH}, .clip = INFINITY};
    if (!is_usual) {
        cell.f = (Activation){pick(SIGMOID, SOFTPLUS), 0.6f, 0.3f}, cell.clip = maybe_limit(1);
        cell.input_forget = pick(0, 1), cell.peepholes = maybe_floats(3 * n);
    }
    float *x = random_floats(4 * n), *r = random_floats(4 * n), *h = random_floats(n),
          *extra = random_floats(n);
    const double *before, *state = as_doubles(extra, n);
    EXPECT_EACH(lstm, h, F(PEEPING(1, extra[i])) * tanh(extra[i]));
    EACH (i, n) {
        const double input = F(PEEPING(0, state[i])),
                     forget = cell.input_forget ? 1 - input : F(PEEPING(2, state[i]));
        expect_near(extra[i], forget * state[i] + input * G(GATE(3)), 1e-5);
    }
    EXPECT_EACH(rnn, h, F(GATE(0)));
    EXPECT_EACH(
        gru, h,
        F(GATE(0)) * before[i] + (1 - F(GATE(0))) * G(x[2 * n + i] + F(GATE(1)) * r[2 * n + i]));
    EXPECT_EACH(gru_reset, extra, F(GATE(1)) * before[i]);
    EXPECT_EACH(gru_update, h, F(GATE(0)) * before[i] + (1 - F(GATE(0))) * G(GATE(2)));
}

static void test_state_product(const CellOps *ops, int columns, int depth) {
    start_case("state of %d to %d columns", depth, columns);
    const int width = round_up(columns, ops->widest_panel / 4);
    const float *h = random_floats(depth), *panel = random_floats(depth * width),
                *bias = maybe_floats(columns);
    float *r = random_floats(columns);
    ops->state_product(h, depth, panel, columns, bias, r);
    EACH (n, columns) {
        double sum = entry_or(bias, n, 0);
        EACH (k, depth) sum += (double)h[k] * panel[k * width + n];
        expect_near(r[n], sum, 1e-5);
    }
}

void test_target(Isa isa) {
    const CellOps *ops = cells_for(isa);
    EACH (n, 35)
        EACH (is_usual, 2) test_gates(ops, n + 1, is_usual);
    EACH (n, ops->widest_panel)
        EACH (k, 9) test_state_product(ops, n + 1, k + 1);
}
