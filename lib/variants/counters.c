/* Moves the coverage counters of a program or a library into a file that all its processes share, so that
 * neither a fork, a signal nor a change of user loses any. coverage/src/counters.rs has the format.
 *
 * This code is linked into every program that is built for coverage. It makes system calls directly,
 * because the instrumented program may be the C library itself. If the directory for the file does
 * not exist, as during a build, the counters stay in private memory. */

typedef unsigned long word;

#define DIRECTORY "/dev/shm/.store/counters/"
#define HIDDEN __attribute__((visibility("hidden")))
#define INLINE static inline __attribute__((always_inline))

enum { OPEN = 2, CLOSE = 3, MMAP = 9, SCHED_YIELD = 24, MREMAP = 25, FCHMOD = 91, FALLOCATE = 285 };
enum { READ_WRITE = 02, CREATE = 0100, NO_FOLLOW = 0400000, CLOSE_ON_EXEC = 02000000, DENIED = -13 };
enum { PAGE = 4096, ID_AT = 15, ID_LENGTH = 40 };

struct header {
    word text[7], count;
};

INLINE long system_call(long number, long a, long b, long c, long d, long e) {
    register long r10 __asm__("r10") = d, r8 __asm__("r8") = e, r9 __asm__("r9") = 0;
    __asm__ volatile("syscall" : "+a"(number) : "D"(a), "S"(b), "d"(c), "r"(r10), "r"(r8), "r"(r9)
                     : "rcx", "r11", "memory");
    return number;
}

INLINE char digit(word value) {
    return (value & 15) + ((value & 15) < 10 ? '0' : 'a' - 10);
}

INLINE word mix(word hash, const struct header *header) {
    for (int at = 0; at < 7; at++) hash = (hash ^ header->text[at] ^ hash >> 29) * 0x100000001b3;
    return hash;
}

/* Maps the shared file whose name is `hash` in hexadecimal. Returns null if that fails. */
INLINE char *share(word hash, long size) {
    char path[sizeof DIRECTORY + 16] = DIRECTORY;
    long file = DENIED, place = -1;
    for (int at = 0; at < 16; at++) path[sizeof DIRECTORY - 1 + at] = digit(hash >> 4 * at);
    /* Another user may have just created the file, and not yet made it writable for everyone. */
    for (int tries = 0; file == DENIED && tries < 100; tries++) {
        if (tries) system_call(SCHED_YIELD, 0, 0, 0, 0, 0);
        file = system_call(OPEN, (long)path, READ_WRITE | CREATE | NO_FOLLOW | CLOSE_ON_EXEC, 0666, 0, 0);
    }
    if (file < 0) return 0;
    system_call(FCHMOD, file, 0666, 0, 0, 0);
    /* Space is reserved now, because a write to a hole on a full file system would raise SIGBUS. */
    if (system_call(FALLOCATE, file, 0, 0, size, 0) == 0) place = system_call(MMAP, 0, size, 3, 1, file);
    system_call(CLOSE, file, 0, 0, 0, 0);
    return place < 0 ? 0 : (char *)place;
}

/* Copies a header into the shared file. The agent ignores a header whose first word is still zero,
 * so that word is written last. */
INLINE void publish(volatile struct header *to, const struct header *from) {
    to->count = from->count;
    for (int at = 7; at--;) to->text[at] = from->text[at];
}

#ifndef LLVM

/* Each compilation unit has a header and its counters, padded to whole pages. instrument-gcc.sh
 * creates this section. */
extern char __start_store_counters[] HIDDEN, __stop_store_counters[] HIDDEN;

#define EACH_UNIT(unit)                                                                      \
    for (const struct header *unit = (void *)first; (char *)unit < __stop_store_counters;    \
         unit = (void *)((char *)unit + (sizeof *unit + 8 * unit->count + PAGE - 1) / PAGE * PAGE))

__attribute__((constructor(101))) static void store_share_counters(void) {
    char *first = __start_store_counters, *shared;
    long size = __stop_store_counters - first;
    word hash = 0;
    EACH_UNIT(unit) hash = mix(hash, unit);
    if (!(shared = share(hash, size))) return;
    EACH_UNIT(unit) publish((void *)(shared + ((char *)unit - first)), unit);
    system_call(MREMAP, (long)shared, size, size, 3, (long)first);
}

#else

#include <elf.h>

#define SECTION(name) extern char __start___llvm_prf_##name[] HIDDEN __attribute__((weak)), \
    __stop___llvm_prf_##name[] HIDDEN __attribute__((weak))
SECTION(cnts);
SECTION(data);
SECTION(names);
extern const Elf64_Ehdr __ehdr_start HIDDEN;

/* Instrumented code adds this to the address of each counter. */
HIDDEN long __llvm_profile_counter_bias;

INLINE const unsigned char *build_id(void) {
    const char *base = (const char *)&__ehdr_start;
    const Elf64_Phdr *segment = (const void *)(base + __ehdr_start.e_phoff);
    for (int left = __ehdr_start.e_phnum; left--; segment++) {
        const char *at = base + segment->p_offset, *end = at + segment->p_filesz;
        while (segment->p_type == PT_NOTE && segment->p_align == 4 && at < end) {
            const Elf64_Nhdr *note = (const void *)at;
            at += sizeof *note + (note->n_namesz + 3) / 4 * 4;
            if (note->n_type == NT_GNU_BUILD_ID && note->n_descsz == ID_LENGTH / 2) return (const void *)at;
            at += (note->n_descsz + 3) / 4 * 4;
        }
    }
    return 0;
}

__attribute__((constructor(101))) static void store_share_counters(void) {
    char *first = __start___llvm_prf_cnts, *shared;
    union { char text[56]; struct header header; } unit = {"store-counters:"};
    const unsigned char *id = build_id();
    /* The linker keeps only the sections that something refers to. */
    __asm__("" : : "r"(__start___llvm_prf_data), "r"(__start___llvm_prf_names));
    unit.header.count = (__stop___llvm_prf_cnts - first) / 8;
    if (!id || !unit.header.count) return;
    for (int at = 0; at < ID_LENGTH; at++) unit.text[ID_AT + at] = digit(id[at / 2] >> (at % 2 ? 0 : 4));
    if (!(shared = share(mix(0, &unit.header), sizeof unit + 8 * unit.header.count))) return;
    publish((void *)shared, &unit.header);
    __llvm_profile_counter_bias = shared + sizeof unit - first;
}

#endif
