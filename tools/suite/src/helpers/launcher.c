/* Runs one test of `store suite` inside its sandbox, and measures it.
 *
 * Usage: launcher CPU-SECONDS FILE-SIZE FIRST-CORE CORE-COUNT PROGRAM
 *
 * The test runs until it ends, or until `store` shuts down the socket that is open as descriptor 4. The
 * launcher then kills every process that the test has left, and writes a report to that socket.
 * `LauncherReport` in ../execution.rs reads it.
 *
 * The sandbox's own first process cannot measure the test's memory. It is a fork of `store`, so its
 * children start with the peak memory of `store` as their own. */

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

enum { SOCKET_FD = 4 };

static void set_limit(int resource, rlim_t soft, rlim_t hard) {
    setrlimit(resource, &(struct rlimit){soft, hard});
}

/* A CPU time of 0 means no limit. */
static void set_limits(long cpu_seconds, long file_size) {
    /* The soft limit sends SIGXCPU, and the hard limit kills a test that ignores that. */
    if (cpu_seconds) set_limit(RLIMIT_CPU, cpu_seconds, cpu_seconds + 1);
    set_limit(RLIMIT_FSIZE, file_size, file_size);
    set_limit(RLIMIT_STACK, 8 << 20, RLIM_INFINITY);
    set_limit(RLIMIT_NOFILE, 256, 256);
    set_limit(RLIMIT_CORE, 0, 0);
}

/* Restricts this process to `count` cores. `first` is an index among the cores that the process may
 * use now, and the choice wraps around at their end. */
static void pin_to_cores(int first, int count) {
    cpu_set_t allowed, chosen;
    if (sched_getaffinity(0, sizeof allowed, &allowed) != 0) return;
    CPU_ZERO(&chosen);
    int total = CPU_COUNT(&allowed);
    int index = 0;
    for (int core = 0; core < CPU_SETSIZE; core++) {
        if (!CPU_ISSET(core, &allowed)) continue;
        int distance_from_first = (index + total - first % total) % total;
        if (distance_from_first < count) CPU_SET(core, &chosen);
        index++;
    }
    sched_setaffinity(0, sizeof chosen, &chosen);
}

static double monotonic_seconds(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return time.tv_sec + time.tv_nsec / 1e9;
}

static double to_seconds(struct timeval time) {
    return time.tv_sec + time.tv_usec / 1e6;
}

/* Kills and reaps all other processes of the sandbox, and returns the wait status of `test`. */
static int end_all_processes(pid_t test) {
    int test_status = 0;
    int status;
    pid_t ended;
    kill(-1, SIGKILL);
    while ((ended = wait(&status)) > 0) {
        if (ended == test) test_status = status;
    }
    return test_status;
}

int main(int argc, char **argv) {
    /* The child of vfork shares this memory, and so can report through it. */
    static volatile int exec_errno;
    if (argc != 6) return 2;
    fcntl(SOCKET_FD, F_SETFD, FD_CLOEXEC);
    /* Orphaned processes of the test become our children, so that their usage is counted. */
    prctl(PR_SET_CHILD_SUBREAPER, 1);
    /* The test runs as the same user, but must not trace the launcher or open its socket. */
    prctl(PR_SET_DUMPABLE, 0);

    double start = monotonic_seconds();
    pid_t test = vfork();
    if (test == 0) {
        set_limits(atol(argv[1]), atol(argv[2]));
        pin_to_cores(atoi(argv[3]), atoi(argv[4]));
        execv(argv[5], argv + 5);
        exec_errno = errno;
        _exit(127);
    }
    if (test < 0) return 2;

    struct pollfd events[] = {{syscall(SYS_pidfd_open, test, 0), POLLIN}, {SOCKET_FD, POLLIN}};
    poll(events, 2, -1);
    double wall_seconds = monotonic_seconds() - start;
    int status = end_all_processes(test);

    struct rusage usage;
    getrusage(RUSAGE_CHILDREN, &usage);
    double cpu_seconds = to_seconds(usage.ru_utime) + to_seconds(usage.ru_stime);
    long peak_memory = usage.ru_maxrss * 1024;
    int written = dprintf(SOCKET_FD, "[%d, %d, %f, %f, %ld]", exec_errno, status, cpu_seconds, wall_seconds, peak_memory);
    return written < 0 ? 1 : 0;
}
