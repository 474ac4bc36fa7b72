/* Makes a sanitizer write its reports to a directory that the machine's agent watches, so that a test
 * sees them even if the program's standard error is discarded. kinds.nix links this file into every
 * sanitized program, and defines KIND and LIBRARY. */

#include <dlfcn.h>

#define DIRECTORY "/dev/shm/.store/findings"
#define LOG ":log_exe_name=1:log_path=" DIRECTORY "/report"

/* An instrumented library may be loaded by a program that is not. */
#define ADDRESS "verify_asan_link_order=0"
#define UNDEFINED "print_stacktrace=1:print_summary=1"

/* Returns whether the directory exists, which means that the program runs on a test machine. This calls
 * access(2) directly, because the sanitizer intercepts the C library and is not initialised yet. */
static int is_watched(void) {
    long result = 21;
    __asm__ volatile("syscall" : "+a"(result) : "D"(DIRECTORY), "S"(0) : "rcx", "r11", "memory");
    return result == 0;
}

/* Outside a test machine the program is running during a build, where leaks are not reported. */
__attribute__((weak)) const char *__asan_default_options(void) {
    return is_watched() ? ADDRESS LOG : ADDRESS ":detect_leaks=0";
}

__attribute__((weak)) const char *__ubsan_default_options(void) {
    return is_watched() ? UNDEFINED LOG : UNDEFINED;
}

/* If both sanitizers are loaded, both log_path options reach the same library. So the path is set again,
 * directly in this sanitizer's library. */
__attribute__((constructor(101))) static void redirect(void) {
    void *library = is_watched() ? dlopen(LIBRARY, RTLD_LAZY | RTLD_NOLOAD) : 0;
    void (*set_path)(const char *) = library ? dlsym(library, "__sanitizer_set_report_path") : 0;
    if (set_path) set_path(DIRECTORY "/" KIND);
}
