/* Calls a function so many times, and prints the seconds that took. */
#include <stdio.h>
#include <stdlib.h>
#include <time.h>

__attribute__((noipa)) long tick(long number, const char *text) { return number + *text; }

static double now(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return time.tv_sec + time.tv_nsec / 1e9;
}

int main(int count, char **words) {
    double start = now();
    for (long at = 0, end = atol(words[1]); at < end; at++) tick(at, words[0]);
    printf("\nseconds: %f\n", now() - start);
}
