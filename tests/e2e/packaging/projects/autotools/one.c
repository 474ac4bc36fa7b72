/* A comment. */
#include <zlib.h>

int one(void) { return adler32(0, 0, 0); }
