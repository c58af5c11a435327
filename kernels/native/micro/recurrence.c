#include "recurrence.h"

#include "vec/vec.h"

enum { STRIP_VECTORS = 4 };

// The state's columns are independent. A strip of them stays in the first cache between passes.
// It has `vectors` vectors, of which the last has `last` lanes.
INLINE void step_strip(const int vectors, const int64_t last, const LinearStep *step,
                       int64_t column) {
#define EACH_VECTOR UNROLLED_FOR (int v = 0; v < vectors; v++)
#define LOAD(p) vf_load_upto((p) + column + v * LANES, v + 1 < vectors ? LANES : last)
#define STORE(p, x) vf_store_upto((p) + column + v * LANES, x, v + 1 < vectors ? LANES : last)
    const LinearStep s = *step;
    vf update[STRIP_VECTORS], sums[STRIP_VECTORS];
    EACH_VECTOR sums[v] = vf_zero();
    for (int64_t i = 0; s.retrieves && i < s.key_size; i++) {
        const vf factor = vf_set(s.key[i] * s.decay[i * s.decay_step]);
        EACH_VECTOR sums[v] = vf_fma(factor, LOAD(s.past + i * s.value_size), sums[v]);
    }
    EACH_VECTOR {
        update[v] = (LOAD(s.value) - sums[v]) * s.rate;
        STORE(s.update, update[v]);
        sums[v] = vf_zero();
    }
    for (int64_t i = 0; i < s.key_size; i++) {
        const vf key = vf_set(s.key[i]), decay = vf_set(s.decay[i * s.decay_step]);
        const vf query = vf_set(s.queries[i]);
        EACH_VECTOR {
            const vf entry = vf_fma(key, update[v], LOAD(s.past + i * s.value_size) * decay);
            STORE(s.state + i * s.value_size, entry);
            sums[v] = vf_fma(query, entry, sums[v]);
        }
    }
    EACH_VECTOR STORE(s.outputs, sums[v] * s.scale);
    for (int64_t q = 1; q < s.query_count; q++) {
        EACH_VECTOR sums[v] = vf_zero();
        for (int64_t i = 0; i < s.key_size; i++) {
            const vf query = vf_set(s.queries[q * s.key_size + i]);
            EACH_VECTOR sums[v] = vf_fma(query, LOAD(s.state + i * s.value_size), sums[v]);
        }
        EACH_VECTOR STORE(s.outputs + q * s.value_size, sums[v] * s.scale);
    }
}

static void step_by_key(const LinearStep *s) {
    int64_t column = 0;
    for (; column + STRIP_VECTORS * LANES <= s->value_size; column += STRIP_VECTORS * LANES)
        step_strip(STRIP_VECTORS, LANES, s, column);
    for (; column < s->value_size; column += LANES)
        step_strip(1, s->value_size - column, s, column);
}

static void step_by_value(const LinearStep *step) {
#define EACH_PART for (int64_t i = 0; i < s.key_size; i += LANES)
#define PART(p) vf_load_upto((p) + i, s.key_size - i)
    const LinearStep s = *step;
    // Two passes, so that the rows' sums across lanes overlap instead of waiting for each other.
    for (int64_t j = 0; j < s.value_size; j++) {
        vf recalled = vf_zero();
        EACH_PART {
            const vf entries =
                PART(s.past + j * s.key_size) * (s.decay_step ? PART(s.decay) : vf_set(*s.decay));
            vf_store_upto(s.state + j * s.key_size + i, entries, s.key_size - i);
            recalled = vf_fma(entries, PART(s.key), recalled);
        }
        s.update[j] = s.rate * (s.value[j] - (s.retrieves ? vf_sum(recalled) : 0));
    }
    for (int64_t q = 0; q < s.query_count; q++)
        for (int64_t j = 0; j < s.value_size; j++) {
            float *row = s.state + j * s.key_size;
            const vf update = vf_set(s.update[j]);
            vf sums = vf_zero();
            EACH_PART {
                const vf entries = q ? PART(row) : vf_fma(PART(s.key), update, PART(row));
                vf_store_upto(row + i, entries, s.key_size - i);
                sums = vf_fma(entries, PART(s.queries + q * s.key_size), sums);
            }
            s.outputs[q * s.value_size + j] = s.scale * vf_sum(sums);
        }
}

static void multiply_add(float *y, const float *start, const float *a, const float *b, int64_t n) {
    for (int64_t i = 0; i < n; i += LANES) {
        const vf sum = start ? vf_load_upto(start + i, n - i) : vf_zero();
        vf_store_upto(y + i, vf_fma(vf_load_upto(a + i, n - i), vf_load_upto(b + i, n - i), sum),
                      n - i);
    }
}

const RecurrenceOps TARGETED(recurrence) = {step_by_key, step_by_value, multiply_add};
