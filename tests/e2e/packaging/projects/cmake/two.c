/* A comment. */
#include <one.h>

int two(void) { return one() + STEP; }
