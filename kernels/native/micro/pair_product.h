// One step of Winograd's inner product: two multiplications for the price of one and two additions.
#pragma once
#include "../vec/vec.h"

// sum + (a0 + b1)(a1 + b0), or with `subtracts`, sum + (a0 - b1)(b0 - a1)
INLINE vf add_pair(vf a0, vf a1, vf b0, vf b1, vf sum, int subtracts) {
#if LANES == 16  // GCC would reorder these, and run out of registers
#define PAIR(op)                                                              \
    __asm__ volatile(op " %[b1], %[a0], %%zmm30\n" op                         \
                        " %[a1], %[b0], %%zmm31\n"                            \
                        "vfmadd231ps %%zmm30, %%zmm31, %[sum]"                \
                     : [sum] "+v"(sum)                                        \
                     : [a0] "v"(a0), [a1] "v"(a1), [b0] "v"(b0), [b1] "v"(b1) \
                     : "xmm30", "xmm31")
    if (subtracts) PAIR("vsubps");
    else PAIR("vaddps");
    return sum;
#else
    return subtracts ? vf_fma(a0 - b1, b0 - a1, sum) : vf_fma(a0 + b1, a1 + b0, sum);
#endif
}

// Keeps GCC from loading what follows early, into registers that it does not have.
#define IN_THIS_ORDER() __asm__ volatile("" ::: "memory")
