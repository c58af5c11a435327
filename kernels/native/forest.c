#include "forest.h"

#include <math.h>
#include <string.h>

#define INLINE static inline __attribute__((always_inline))
#define EACH_WALK _Pragma("GCC unroll 16") for (int walk = 0; walk < WALKS; walk++)

INLINE double feature_at(const Forest *forest, const void *x, int64_t at) {
    return forest->takes_doubles ? ((const double *)x)[at] : ((const float *)x)[at];
}

// How many of the column's values are below x.
INLINE int64_t rank_of(const Forest *forest, const Column *column, double x) {
    const double *first = forest->values + column->first_value, *low = first;
    int64_t count = column->value_count;
    for (; count > 1; count -= count / 2) low += (low[count / 2 - 1] < x) * (count / 2);
    return low - first + (count && *low < x);
}

INLINE int64_t category_of(const Forest *forest, const Column *column, double x) {
    const int64_t rank = rank_of(forest, column, x), count = column->value_count;
    if (rank < count && forest->values[column->first_value + rank] == x) return rank;
    return count + (x != x);
}

INLINE uint32_t key_of_float(float x, uint32_t nan_key) {
    uint32_t bits;
    x += 0.0f;  // -0.0 equals 0.0
    memcpy(&bits, &x, sizeof bits);
    return x != x ? nan_key : bits ^ (-(bits >> 31) | 0x80000000u);
}

static uint32_t key_of(const Forest *forest, const Column *column, const void *x, int64_t row) {
    const double value = feature_at(forest, x, row + column->feature);
    if (column->first_membership >= 0)
        return forest->memberships[column->first_membership + category_of(forest, column, value)];
    if (!forest->takes_doubles) return key_of_float((float)value, (uint32_t)column->nan_key);
    return (uint32_t)(value != value ? column->nan_key : 1 + rank_of(forest, column, value));
}

// keys[column][row], for `rows` rows from element `first` of x.
INLINE void make_keys(const Forest *forest, const void *x, int64_t first, int64_t width, int rows,
                      uint32_t *restrict keys) {
    int64_t categories[WALKS];
    memset(keys, 0, rows * sizeof *keys);
    for (int64_t i = 1; i < forest->column_count; i++) {
        const Column *column = forest->columns + i, *before = column - 1;
        const int64_t at = first + column->feature;
        keys += rows;
        if (column->first_membership >= 0) {
            const uint32_t *memberships = forest->memberships + column->first_membership;
            if (i == 1 || before->first_membership < 0 || before->feature != column->feature ||
                before->first_value != column->first_value ||
                before->value_count != column->value_count)
                for (int row = 0; row < rows; row++)
                    categories[row] =
                        category_of(forest, column, feature_at(forest, x, at + row * width));
            for (int row = 0; row < rows; row++) keys[row] = memberships[categories[row]];
        } else if (forest->takes_doubles) {
            for (int row = 0; row < rows; row++)
                keys[row] = key_of(forest, column, x, first + row * width);
        } else {
            const float *features = (const float *)x + at;
            for (int row = 0; row < rows; row++)
                keys[row] = key_of_float(features[row * width], (uint32_t)column->nan_key);
        }
    }
}

INLINE const Slot *follow(const Slot *slots, const Slot *slot, uint32_t key) {
    return slots + (slot->next + (slot->threshold < (key & slot->mask)));
}

INLINE void vote(const Forest *forest, const Slot *leaf, double *restrict scores) {
    const double *weight = forest->weights + leaf->threshold;
    const int32_t *target = forest->targets + leaf->threshold;
    if (forest->aggregate <= FOREST_SUM) {
        for (; *target >= 0; target++) scores[*target] += *weight++;
        scores[~*target] += *weight;
        return;
    }
    do {
        double *score = scores + (*target < 0 ? ~*target : *target);
        *score = forest->aggregate == FOREST_MIN ? fmin(*score, *weight) : fmax(*score, *weight);
    } while (weight++, *target++ >= 0);
}

// WALKS rows go down one tree.
INLINE void walk_rows(const Forest *forest, int64_t tree, const uint32_t *keys, double *scores) {
    const Slot *slots = forest->slots, *at[WALKS];
    uint32_t unfinished;
    EACH_WALK at[walk] = follow(slots, slots + tree, (keys + walk)[slots[tree].column]);
    do {
        unfinished = 0;
        EACH_WALK {
            at[walk] = follow(slots, at[walk], (keys + walk)[at[walk]->column]);
            unfinished |= at[walk]->column;
        }
    } while (unfinished);
    for (int walk = 0; walk < WALKS; walk++)
        vote(forest, at[walk], scores + walk * forest->target_count);
}

// One row goes down WALKS trees at a time. Without keys, it makes each as it is needed.
INLINE void walk_trees(const Forest *forest, const uint32_t *keys, const void *x, int64_t row,
                       double *scores) {
    const Slot *slots = forest->slots, *at[WALKS];
    for (int64_t tree = 0; tree < forest->tree_count; tree += WALKS) {
        const int walks = forest->tree_count - tree < WALKS ? forest->tree_count - tree : WALKS;
        uint32_t unfinished;
        for (int walk = 0; walk < walks; walk++) at[walk] = slots + tree + walk;
        do {
            unfinished = 0;
            for (int walk = 0; walk < walks; walk++) {
                const uint32_t column = at[walk]->column / WALKS;
                if (keys) at[walk] = follow(slots, at[walk], keys[column]);
                else if (column)
                    at[walk] =
                        follow(slots, at[walk], key_of(forest, forest->columns + column, x, row));
                unfinished |= at[walk]->column;
            }
        } while (unfinished);
        for (int walk = 0; walk < walks; walk++) vote(forest, at[walk], scores);
    }
}

// Votes are counted in the trees' order on every path, so a row's score is always the same bits.
void forest_score(const Forest *given, const void *x, int64_t width, int64_t rows, uint32_t *keys,
                  double *scores) {
    const Forest copy = *given, *forest = &copy;  // which no store can be thought to change
    const int64_t columns = forest->column_count, targets = forest->target_count;
    const int64_t grouped = forest->keys_on_demand ? 0 : rows - rows % WALKS;
    for (int64_t i = 0; i < rows * targets; i++)
        scores[i] = forest->aggregate <= FOREST_SUM ? 0 : NAN;
    for (int64_t row = 0; row < grouped; row += WALKS)
        make_keys(forest, x, row * width, width, WALKS, keys + row * columns);
    for (int64_t tree = 0; grouped && tree < forest->tree_count; tree++)
        for (int64_t row = 0; row < grouped; row += WALKS)
            walk_rows(forest, tree, keys + row * columns, scores + row * targets);
    for (int64_t row = grouped; row < rows; row++)
        if (forest->keys_on_demand)
            walk_trees(forest, NULL, x, row * width, scores + row * targets);
        else {
            make_keys(forest, x, row * width, width, 1, keys);
            walk_trees(forest, keys, x, 0, scores + row * targets);
        }
    for (int64_t row = 0; row < rows; row++)
        for (int64_t i = 0; i < targets; i++, scores++) {
            if (forest->aggregate == FOREST_AVERAGE && forest->tree_count)
                *scores /= forest->tree_count;
            if (forest->aggregate > FOREST_SUM && *scores != *scores) *scores = 0;  // no vote
            *scores += forest->base[i];
        }
}
