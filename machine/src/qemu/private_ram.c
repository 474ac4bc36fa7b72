// A library that is preloaded into QEMU, and makes the guest's RAM copy-on-write. ram.rs is its
// counterpart in `store`, the program that starts QEMU.
//
// QEMU offers virtio-fs, and leaves the RAM out of a saved state, only if it has been told to map the
// RAM from a shared file. This library gives QEMU private memory in place of that one mapping. A
// thread then maps the files of a snapshot over that memory whenever `store` asks, while the guest is
// paused. The kernel shares the pages of those files among all guests, and copies a page when a guest
// writes to it.

#define _GNU_SOURCE
#include <errno.h>
#include <fcntl.h>
#include <pthread.h>
#include <signal.h>
#include <stdint.h>
#include <stdio.h>
#include <sys/mman.h>
#include <sys/socket.h>
#include <sys/syscall.h>
#include <unistd.h>

// The socket to `store`. This is RAM_CONTROL_FD in arguments.rs.
#define CONTROL_FD 6
// The path of a snapshot's file. Its directory is LAYERS_DIR in arguments.rs.
#define LAYER_PATH "/layers/%lu"
#define RUNS_PER_READ 256

// A *run* is a contiguous part of the RAM, and its place in one of a snapshot's files, which are called
// layers. Offsets and lengths are in bytes.
struct run {
    uint64_t ram_offset, length, layer_number, layer_offset;
};

// The address and the size of the guest's RAM. The address is 0 until QEMU has mapped the RAM.
static struct {
    uint64_t address, size;
} ram;

// Makes the system call directly, because this library replaces the C library's function.
static void *system_mmap(void *address, size_t length, int protection, int flags, int fd, off64_t offset) {
    return (void *)syscall(SYS_mmap, address, length, (long)protection, (long)flags, (long)fd, offset);
}

// Replaces a part of the RAM with a private mapping of `fd`, or with zeros if `fd` is -1. Returns an
// errno, or 0.
static int map_private(uint64_t ram_offset, uint64_t length, int fd, uint64_t file_offset) {
    int flags = MAP_PRIVATE | MAP_FIXED | MAP_NORESERVE | (fd < 0 ? MAP_ANONYMOUS : 0);
    void *address = (void *)(ram.address + ram_offset);
    return system_mmap(address, length, PROT_READ | PROT_WRITE, flags, fd, file_offset) == MAP_FAILED ? errno : 0;
}

static int receive(void *buffer, size_t size) {
    return recv(CONTROL_FD, buffer, size, MSG_WAITALL) == (ssize_t)size;
}

// Replaces the whole RAM with zeros, and then maps `count` runs that follow on the socket. Those runs
// are sorted by layer. Returns the first errno, or 0.
static int map_snapshot(uint64_t count) {
    static struct run runs[RUNS_PER_READ];
    int error = map_private(0, ram.size, -1, 0);
    // With huge pages, writing one byte would make 2 MiB count as changed, all of which the next
    // snapshot would have to read.
    madvise((void *)ram.address, ram.size, MADV_NOHUGEPAGE);
    int fd = -1;
    uint64_t open_layer = UINT64_MAX;
    for (uint64_t index = 0; index < count; index++) {
        if (index % RUNS_PER_READ == 0) {
            uint64_t batch = count - index < RUNS_PER_READ ? count - index : RUNS_PER_READ;
            if (!receive(runs, batch * sizeof *runs)) return EPIPE;
        }
        struct run *run = &runs[index % RUNS_PER_READ];
        if (!error && run->layer_number != open_layer) {
            char path[32];
            open_layer = run->layer_number;
            snprintf(path, sizeof path, LAYER_PATH, open_layer);
            if (fd >= 0) close(fd);
            fd = open(path, O_RDONLY | O_CLOEXEC);
            if (fd < 0) error = errno;
        }
        if (!error) error = map_private(run->ram_offset, run->length, fd, run->layer_offset);
    }
    if (fd >= 0) close(fd);
    return error;
}

// Tells `store` where the RAM is, and then carries out its requests. A request is a count and that many
// runs, and the reply is an errno.
static void *serve_requests(void *unused) {
    // QEMU expects its own threads to receive its signals.
    sigset_t all_signals;
    sigfillset(&all_signals);
    pthread_sigmask(SIG_BLOCK, &all_signals, NULL);
    send(CONTROL_FD, &ram, sizeof ram, MSG_NOSIGNAL);
    uint64_t count;
    while (receive(&count, sizeof count)) {
        int32_t error = map_snapshot(count);
        send(CONTROL_FD, &error, sizeof error, MSG_NOSIGNAL);
    }
    return NULL;
}

// QEMU reserves addresses for the RAM and then maps the file over them (util/mmap-alloc.c). That is
// QEMU's first mapping of a file with both MAP_SHARED and MAP_FIXED.
void *mmap64(void *address, size_t length, int protection, int flags, int fd, off64_t offset) {
    int is_ram = !ram.address && fd >= 0 && (flags & MAP_SHARED) && (flags & MAP_FIXED);
    if (!is_ram) return system_mmap(address, length, protection, flags, fd, offset);
    ram.address = (uint64_t)address;
    ram.size = length;
    pthread_t thread;
    int error = map_private(0, length, -1, 0);
    if (!error) error = pthread_create(&thread, NULL, serve_requests, NULL);
    if (!error) return address;
    errno = error;
    return MAP_FAILED;
}
