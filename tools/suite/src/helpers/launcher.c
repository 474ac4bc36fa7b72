/* launcher SECONDS FILE-SIZE FIRST-CORE CORES PROGRAM
 *
 * Runs a test until it ends or descriptor 4 is closed, ends all that it has left, and writes there how
 * it went. The sandbox's own first process could not tell its memory: a child of that starts with the
 * peak of `store` itself. */

#define _GNU_SOURCE
#include <errno.h>
#include <fcntl.h>
#include <poll.h>
#include <sched.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/prctl.h>
#include <sys/resource.h>
#include <sys/syscall.h>
#include <sys/wait.h>
#include <time.h>
#include <unistd.h>

enum { LINE = 4 };

static void limit(int resource, rlim_t soft, rlim_t hard) {
    setrlimit(resource, &(struct rlimit){soft, hard});
}

/* Counted among those that we may use. */
static void keep_to_cores(int first, int count) {
    cpu_set_t all, own;
    if (sched_getaffinity(0, sizeof all, &all)) return;
    CPU_ZERO(&own);
    for (int core = 0, seen = 0, total = CPU_COUNT(&all); core < CPU_SETSIZE; core++)
        if (CPU_ISSET(core, &all) && (seen++ + total - first % total) % total < count) CPU_SET(core, &own);
    sched_setaffinity(0, sizeof own, &own);
}

static double now(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return time.tv_sec + time.tv_nsec / 1e9;
}

int main(int count, char **words) {
    static volatile int refusal;
    int status = 0, other;
    if (count != 6) return 2;
    fcntl(LINE, F_SETFD, FD_CLOEXEC);
    prctl(PR_SET_CHILD_SUBREAPER, 1);
    prctl(PR_SET_DUMPABLE, 0);
    double began = now();
    pid_t test = vfork(), ended;
    if (!test) {
        if (atol(words[1])) limit(RLIMIT_CPU, atol(words[1]), atol(words[1]) + 1);
        limit(RLIMIT_FSIZE, atol(words[2]), atol(words[2]));
        limit(RLIMIT_STACK, 8 << 20, RLIM_INFINITY);
        limit(RLIMIT_NOFILE, 256, 256);
        limit(RLIMIT_CORE, 0, 0);
        keep_to_cores(atoi(words[3]), atoi(words[4]));
        execv(words[5], words + 5);
        refusal = errno;
        _exit(127);
    }
    if (test < 0) return 2;
    poll((struct pollfd[]){{syscall(SYS_pidfd_open, test, 0), POLLIN}, {LINE, POLLIN}}, 2, -1);
    double wall = now() - began;
    kill(-1, SIGKILL);
    while ((ended = wait(&other)) > 0) status = ended == test ? other : status;

    struct rusage used;
    getrusage(RUSAGE_CHILDREN, &used);
    double cpu = used.ru_utime.tv_sec + used.ru_stime.tv_sec + (used.ru_utime.tv_usec + used.ru_stime.tv_usec) / 1e6;
    return dprintf(LINE, "[%d, %d, %f, %f, %ld]", refusal, status, cpu, wall, used.ru_maxrss * 1024) < 0;
}
