// Each file in micro/ is a family of micro-kernels. It is compiled once per instruction set, with
// TARGET set to the set's name, and exports one table of functions under the file's own name. Its
// header declares `family_for(isa)`, which gives the best table that those instruction sets run.
#pragma once
#include <stdint.h>

#include "target.h"

#define JOIN_(family, target) family##_##target
#define JOIN(family, target) JOIN_(family, target)
#define TARGETED(family) JOIN(family, TARGET)

// A family's variants are listed best first, and end with portable C: see variants.c.
typedef struct {
    Isa needs;
    const void *table;
} Variant;

#define DECLARE_TARGETS(Table, family)                 \
    extern const Variant family##_variants[];          \
    static inline const Table *family##_for(Isa isa) { \
        const Variant *variant = family##_variants;    \
        while (variant->needs & ~isa) variant++;       \
        return variant->table;                         \
    }
