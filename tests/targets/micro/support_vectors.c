#include "micro/support_vectors.h"

#include "harness.h"

static double similarity(const SupportVectors *v, const float *x, int64_t vector) {
    const float *panel = v->panels + vector / SVM_PANEL * SVM_PANEL * v->features;
    double product = 0, distance = 0;
    EACH (k, v->features) {
        const double value = panel[k * SVM_PANEL + vector % SVM_PANEL];
        product += x[k] * value, distance += (x[k] - value) * (x[k] - value);
    }
    if (v->kind == SVM_LINEAR) return product;
    if (v->kind == SVM_RBF) return exp(-v->gamma * distance);
    product = v->gamma * product + v->offset;
    return v->kind == SVM_POLY ? pow(product, v->degree) : tanh(product);
}

void test_target(Isa isa) {
    const SupportVectorOps *ops = support_vectors_for(isa);
    for (int trial = 0; trial < 200; trial++) {
        const int rows = pick(1, SVM_ROWS), features = pick(1, 9), panels = pick(1, 3);
        start_case("trial %d: %d rows of %d features", trial, rows, features);
        const int64_t width = panels * SVM_PANEL;
        const SupportVectors v = {random_floats(width * features),
                                  panels,
                                  features,
                                  trial % 4,
                                  0.1f,
                                  1,
                                  pick(0, 6) / 2.0f};
        float *x = random_floats(rows * features), *out = random_floats(rows * width);
        ops->similarities(out, x, rows, &v);
        EACH (i, rows * width)
            expect_near(out[i], similarity(&v, x + i / width * features, i % width), 1e-5);
    }
    for (int count = 1; count <= LONGEST; count++) {
        start_case("a dot product of %d", count);
        const float *a = random_floats(count), *b = random_floats(count);
        double want = 0;
        EACH (i, count) want += (double)a[i] * b[i];
        expect_within(ops->dot(a, b, count), want, 1e-12);
    }
}
