/* A comment. */
#include <two.h>

int three(void) { return two() + STEP; }
