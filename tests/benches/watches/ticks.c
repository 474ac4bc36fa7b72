/* Calls `tick` as many times as the first argument says, and prints the seconds that took. */
#include <stdio.h>
#include <stdlib.h>
#include <time.h>

__attribute__((noipa)) long tick(long number, const char *text) { return number + *text; }

static double now(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return time.tv_sec + time.tv_nsec / 1e9;
}

int main(int argc, char **argv) {
    double start = now();
    for (long call = 0, end = atol(argv[1]); call < end; call++) tick(call, argv[0]);
    printf("\nseconds: %f\n", now() - start);
}
