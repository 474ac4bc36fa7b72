/* Maps the counters onto the file that descriptor 3 has, so that no way of ending loses them. The
 * program may have a `mmap` of its own, so this asks the kernel itself. ../build.rs lays them out. */

extern char __store_shared[], __store_shared_end[];

#define STORE_NOTE(why) (__store_shared[0] = (why))

__attribute__((constructor(101))) static void __store_share(void) {
    /* For reading and writing; shared, and at this very place. */
    long call[] = {(long)__store_shared, __store_shared_end - __store_shared, 3, 0x11, 3, 0}, result;
#ifdef __x86_64__
    register long r10 __asm__("r10") = call[3], r8 __asm__("r8") = call[4], r9 __asm__("r9") = 0;
    __asm__ volatile("syscall" : "=a"(result) : "a"(9), "D"(call[0]), "S"(call[1]), "d"(call[2]), "r"(r10), "r"(r8), "r"(r9)
                     : "rcx", "r11", "memory");
    __asm__ volatile("syscall" : "=a"(result) : "a"(3), "D"(3) : "rcx", "r11", "memory");
#else
    __asm__ volatile("int $0x80" : "=a"(result) : "a"(90), "b"(call) : "memory");
    __asm__ volatile("int $0x80" : "=a"(result) : "a"(6), "b"(3) : "memory");
#endif
}

