// Prints the instruction sets that this CPU runs and this build has.
#include <stdio.h>

#include "target.h"

int main(void) {
    for (int set = 0; set_name(set); set++)
        if (runnable_sets() >> set & 1) puts(set_name(set));
}
