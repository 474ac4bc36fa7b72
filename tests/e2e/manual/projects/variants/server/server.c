/* Triggers the bug that the argument names, and then prints the library's name. */
#include <limits.h>
#include <stdio.h>
#include <string.h>

const char *foo_name(void);
int foo_read_freed(void);
int foo_add(int a, int b);

int main(int argc, char **argv) {
    const char *fault = argc > 1 ? argv[1] : "";
    volatile int number = INT_MAX;
    if (strcmp(fault, "library-heap") == 0)
        number = foo_read_freed();
    if (strcmp(fault, "library-overflow") == 0)
        number = foo_add(number, 1);
    if (strcmp(fault, "server-overflow") == 0)
        number += 1;
    puts(foo_name());
}
