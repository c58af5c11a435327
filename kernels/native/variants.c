// One family's list of tables. The build compiles this for each family, with definitions such as
// FAMILY=softmax and BUILT_FOR=X(avx512)X(avx2)X(portable).
#include "instruction_sets.h"
#include "targets.h"

#define X(set) extern const struct Table JOIN(FAMILY, set);
BUILT_FOR
#undef X

#define X(set) {SET_BIT(set), &JOIN(FAMILY, set)},
const Variant JOIN(FAMILY, variants)[] = {BUILT_FOR};
