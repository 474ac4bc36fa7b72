/* Has a sanitizer write its findings where the agent sees them, whatever becomes of standard error. */

#include <dlfcn.h>

#define FOLDER "/dev/shm/.store/findings"
#define LOG ":log_exe_name=1:log_path=" FOLDER "/report"

/* An instrumented library may be loaded by a program that is not. */
#define ADDRESS "verify_asan_link_order=0"
#define UNDEFINED "print_stacktrace=1:print_summary=1"

/* access(2). The C library's is the sanitizer's, which is not ready yet. */
static int is_watched(void) {
    long result = 21;
    __asm__ volatile("syscall" : "+a"(result) : "D"(FOLDER), "S"(0) : "rcx", "r11", "memory");
    return result == 0;
}

/* Elsewhere it is a build, whose own tools may leak. */
__attribute__((weak)) const char *__asan_default_options(void) {
    return is_watched() ? ADDRESS LOG : ADDRESS ":detect_leaks=0";
}

__attribute__((weak)) const char *__ubsan_default_options(void) {
    return is_watched() ? UNDEFINED LOG : UNDEFINED;
}

/* Where both sanitizers are loaded, both calls for log_path have reached the same library. */
__attribute__((constructor(101))) static void redirect(void) {
    void *library = is_watched() ? dlopen(LIBRARY, RTLD_LAZY | RTLD_NOLOAD) : 0;
    void (*set_path)(const char *) = library ? dlsym(library, "__sanitizer_set_report_path") : 0;
    if (set_path) set_path(FOLDER "/" KIND);
}
