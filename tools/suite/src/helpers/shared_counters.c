/* Part of the harness that `store suite` links with the program under test.
 *
 * Before the program starts, this maps the section with its coverage counters onto the file that is
 * open as descriptor 3. The counts therefore survive however the program ends. ../assembly.rs lays out
 * that section. The program may define its own `mmap` or `close`, so this makes the system calls itself. */

extern char __store_shared[], __store_shared_end[];

/* inputs.c uses this to tell `store` why it ends the program. */
#define STORE_RECORD_STOP_REASON(reason) (__store_shared[0] = (reason))

/* 101 is the earliest priority that a program may give to a constructor. */
__attribute__((constructor(101))) static void __store_map_counters(void) {
    enum { COUNTERS_FD = 3, PROT_READ_WRITE = 0x3, MAP_SHARED_FIXED = 0x11 };
    long address = (long)__store_shared;
    long length = __store_shared_end - __store_shared;
    long result;
#ifdef __x86_64__
    enum { SYS_MMAP = 9, SYS_CLOSE = 3 };
    register long flags __asm__("r10") = MAP_SHARED_FIXED;
    register long descriptor __asm__("r8") = COUNTERS_FD;
    register long offset __asm__("r9") = 0;
    __asm__ volatile("syscall"
                     : "=a"(result)
                     : "a"(SYS_MMAP), "D"(address), "S"(length), "d"((long)PROT_READ_WRITE), "r"(flags),
                       "r"(descriptor), "r"(offset)
                     : "rcx", "r11", "memory");
    __asm__ volatile("syscall" : "=a"(result) : "a"(SYS_CLOSE), "D"(COUNTERS_FD) : "rcx", "r11", "memory");
#else
    /* On i386, the old mmap call takes a pointer to its six arguments. */
    enum { SYS_OLD_MMAP = 90, SYS_CLOSE = 6 };
    long arguments[] = {address, length, PROT_READ_WRITE, MAP_SHARED_FIXED, COUNTERS_FD, 0};
    __asm__ volatile("int $0x80" : "=a"(result) : "a"(SYS_OLD_MMAP), "b"(arguments) : "memory");
    __asm__ volatile("int $0x80" : "=a"(result) : "a"(SYS_CLOSE), "b"(COUNTERS_FD) : "memory");
#endif
}

