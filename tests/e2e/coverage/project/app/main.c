/* Passes its argument to the library. Without an argument, it reads words from a pipe, and passes each
 * to the library in a child process that runs as `nobody`. */
#include <fcntl.h>
#include <signal.h>
#include <stdio.h>
#include <string.h>
#include <sys/stat.h>
#include <sys/wait.h>
#include <unistd.h>
#include <word.h>

static void stop(int number) {
    _exit(word("stopped"));
}

int main(int count, char **words) {
    char line[99];
    if (count > 1) return word(words[1]);
    signal(SIGTERM, stop);
    mkfifo("/run/words", 0600);
    FILE *pipe = fopen("/run/words", "r+");
    while (fscanf(pipe, "%98s", line) == 1) {
        if (fork() == 0) _exit(setuid(65534) || word(line));
        wait(NULL), remove("/run/busy"); /* parent */
    }
}
