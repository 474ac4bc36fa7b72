/* A comment. */
#include <three.h>

int four(void) { return three() + 1; }
