#include "support_vectors.h"

#include "vec/functions.h"

enum { VECTORS = 2, PARTIAL_SUMS = 16 };

static void finish(float *out, int64_t count, const SupportVectors *v) {
    const int degree = v->degree >= 0 && v->degree <= 32 ? (int)v->degree : -1;
    for (int64_t i = 0; i < count; i += LANES) {
        vf x = vf_load(out + i) * v->gamma;
        if (v->kind == SVM_RBF) x = vf_exp(-x);
        else if (v->kind == SVM_SIGMOID) x = vf_tanh(x + v->offset);
        else if (degree == v->degree && degree >= 0) {
            const vf base = x + v->offset;
            x = vf_set(1);
            for (int k = 0; k < degree; k++) x *= base;
        } else
            for (int lane = 0; lane < LANES; lane++) x[lane] = powf(x[lane] + v->offset, v->degree);
        vf_store(out + i, x);
    }
}

// A distance is summed from differences: as |x|^2 - 2xv + |v|^2 it would cancel.
INLINE void tile(float *out, const float *x, const float *panel, const SupportVectors *v, int rows,
                 int is_distance) {
    vf sums[SVM_ROWS][VECTORS] = {0};
    for (int64_t k = 0; k < v->features; k++, panel += SVM_PANEL)
        UNROLLED_FOR (int row = 0; row < rows; row++)
            UNROLLED_FOR (int j = 0; j < VECTORS; j++) {
                const vf a = vf_set(x[row * v->features + k]), b = vf_load(panel + j * LANES);
                sums[row][j] =
                    is_distance ? vf_fma(a - b, a - b, sums[row][j]) : vf_fma(a, b, sums[row][j]);
            }
    UNROLLED_FOR (int row = 0; row < rows; row++)
        UNROLLED_FOR (int j = 0; j < VECTORS; j++)
            vf_store(out + row * v->panel_count * SVM_PANEL + j * LANES, sums[row][j]);
}

static void similarities(float *out, const float *x, int rows, const SupportVectors *v) {
    const int64_t width = v->panel_count * SVM_PANEL;
    const int is_distance = v->kind == SVM_RBF;
    for (int64_t i = 0; i < width; i += VECTORS * LANES) {
        const float *panel = v->panels + (i - i % SVM_PANEL) * v->features + i % SVM_PANEL;
        if (rows == SVM_ROWS && is_distance) tile(out + i, x, panel, v, SVM_ROWS, 1);
        else if (rows == SVM_ROWS) tile(out + i, x, panel, v, SVM_ROWS, 0);
        else
            for (int row = 0; row < rows; row++)
                tile(out + row * width + i, x + row * v->features, panel, v, 1, is_distance);
    }
    if (v->kind != SVM_LINEAR) finish(out, rows * width, v);
}

static double dot(const float *a, const float *b, int64_t count) {
    double sums[PARTIAL_SUMS] = {0}, sum = 0;
    int64_t i = 0;
    for (; i + PARTIAL_SUMS <= count; i += PARTIAL_SUMS)
        for (int j = 0; j < PARTIAL_SUMS; j++) sums[j] += (double)a[i + j] * b[i + j];
    for (; i < count; i++) sum += (double)a[i] * b[i];
    for (int half = PARTIAL_SUMS / 2; half; half /= 2)
        for (int j = 0; j < half; j++) sums[j] += sums[j + half];
    return sum + sums[0];
}

const SupportVectorOps TARGETED(support_vectors) = {similarities, dot};
