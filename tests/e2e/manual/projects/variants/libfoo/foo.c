/* A library whose faults only sanitizers notice. */
#include <stdlib.h>

const char *foo_name(void) {
#ifdef TRACE
    return "chatty foo";
#else
    return "plain foo";
#endif
}

int foo_read_freed(void) {
    volatile int *number = calloc(1, sizeof *number);
    free((void *)number);
    return *number;
}

int foo_add(int a, int b) {
    return a + b;
}
