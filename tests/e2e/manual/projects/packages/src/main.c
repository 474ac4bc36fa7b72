/* This program links only if CMake is given -DWITH_ZLIB=ON. */
#include <stdio.h>
#include <zlib.h>

int main(void) {
    printf("zlib %s\n", zlibVersion());
}
