/* Uses a pipe in the way that the argument names. Each way runs different code in the kernel. */
#define _GNU_SOURCE
#include <fcntl.h>
#include <string.h>
#include <unistd.h>

int main(int count, char **words) {
    int from[2], to[2];
    if (count != 2 || pipe(from) || pipe(to)) return 2;
    if (!strcmp(words[1], "resize"))
        return fcntl(from[1], F_SETPIPE_SZ, 1 << 20) < 0;
    return write(from[1], "x", 1) != 1 || tee(from[0], to[1], 1, 0) != 1;
}
