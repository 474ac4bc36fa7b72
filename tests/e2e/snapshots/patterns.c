// Writes pseudo-random patterns to four *areas* of a guest's RAM and disks (see `area_names`), and
// checks them. copy_on_write.rs runs this program in *forks*, which are running copies of one guest.
//
// `patterns generate` prints the initial contents, which are the same for every area.
// `patterns serve FILE` creates the areas, where FILE is a file in /nix/store with those contents. It
// then reads one request at a time from the FIFO /run/request, and answers on the FIFO /run/reply:
//
//   write SEED       overwrites a random choice of sectors in each area
//   check SEED...    compares each area with what the writes for these seeds should have left

#define _GNU_SOURCE
#include <assert.h>
#include <fcntl.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

enum { SECTOR = 512, SECTORS = 4096, SIZE = SECTOR * SECTORS, WRITES_PER_SEED = 24 };
enum { RAM, STORE_MAPPING, RAW_DISK, ROOT_FILE, AREA_COUNT };
static const char *const area_names[] = {"RAM", "mapping of a store file", "raw disk", "file on the root disk"};

// An area is in memory, or else is a file that is read and written without the guest's page cache.
static struct { char *memory; int fd; } areas[AREA_COUNT];
static _Alignas(4096) char model[SIZE], actual[SIZE];

static uint64_t next_random(uint64_t *state) {
    *state = *state * 6364136223846793005 + 1442695040888963407;
    return *state >> 33;
}

static void fill(char *bytes, size_t length, uint64_t seed) {
    for (size_t index = 0; index < length / 8; index++) ((uint64_t *)bytes)[index] = next_random(&seed);
}

static void write_area(int area, const char *bytes, size_t length, size_t offset) {
    if (areas[area].memory) memcpy(areas[area].memory + offset, bytes, length);
    else assert(pwrite(areas[area].fd, bytes, length, offset) == (ssize_t)length);
}

// Applies the writes for `seed` to `model`, which holds the area's expected contents, and also to the
// area itself if `is_real`.
static void apply(int area, uint64_t seed, int is_real) {
    uint64_t state = seed * AREA_COUNT + area;
    for (int count = 0; count < WRITES_PER_SEED; count++) {
        size_t offset = next_random(&state) % (SECTORS - 64) * SECTOR;
        size_t length = (1 + next_random(&state) % 64) * SECTOR;
        if (next_random(&state) % 4 == 0) memset(model + offset, 0, length);
        else fill(model + offset, length, state);
        if (is_real) write_area(area, model + offset, length, offset);
    }
}

// Returns the name of an area that differs from the model, or "ok".
static const char *check(char *seeds, int store_file) {
    for (int area = 0; area < AREA_COUNT; area++) {
        fill(model, SIZE, 0);
        char *rest = seeds;
        for (uint64_t seed; (seed = strtoull(rest, &rest, 10));) apply(area, seed, 0);
        if (areas[area].memory) memcpy(actual, areas[area].memory, SIZE);
        else assert(pread(areas[area].fd, actual, SIZE, 0) == SIZE);
        if (memcmp(actual, model, SIZE)) return area_names[area];
    }
    // Dropping the store file from the page cache makes the host's virtio-fs server write the file's
    // pages into this fork's RAM again.
    posix_fadvise(store_file, 0, 0, POSIX_FADV_DONTNEED);
    fill(model, SIZE, 0);
    assert(pread(store_file, actual, SIZE, 0) == SIZE);
    return memcmp(actual, model, SIZE) ? "store file" : "ok";
}

int main(int argc, char **argv) {
    fill(model, SIZE, 0);
    if (argc == 2) return fwrite(model, SIZE, 1, stdout) != 1;

    int store_file = open(argv[2], O_RDONLY);
    areas[RAM].memory = malloc(SIZE);
    areas[STORE_MAPPING].memory = mmap(NULL, SIZE, PROT_READ | PROT_WRITE, MAP_PRIVATE, store_file, 0);
    areas[RAW_DISK].fd = open("/dev/vdb", O_RDWR | O_DIRECT);
    areas[ROOT_FILE].fd = open("/patterns", O_RDWR | O_CREAT | O_DIRECT, 0600);
    for (int area = 0; area < AREA_COUNT; area++) {
        if (area != STORE_MAPPING) write_area(area, model, SIZE, 0);
    }
    FILE *requests = fopen("/run/request", "r+");
    int replies = open("/run/reply", O_RDWR);
    for (char line[1024]; fgets(line, sizeof line, requests);) {
        int is_write = line[0] == 'w';
        char *seeds = line + strlen("write");
        for (int area = 0; is_write && area < AREA_COUNT; area++) apply(area, strtoull(seeds, NULL, 10), 1);
        dprintf(replies, "%s\n", is_write ? "ok" : check(seeds, store_file));
    }
}
