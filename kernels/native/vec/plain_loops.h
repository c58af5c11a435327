// For files of many plain loops, which the compiler vectorises. Include it first: it turns off the
// rest of -O3, which would multiply their size and the time to build them.
#pragma once

#if defined(__GNUC__) && !defined(__clang__)
#pragma GCC optimize("O2", "tree-vectorize", "vect-cost-model=cheap", "fp-contract=off", \
                     "no-math-errno", "no-trapping-math", "wrapv")
// Before a loop whose result may be written over an operand, but only element for element.
#define INDEPENDENT _Pragma("GCC ivdep")
#else
#define INDEPENDENT
#endif
