/* Preloaded before fakeroot, which lets a maintainer script become another user but takes whatever
 * that user creates for root's. This gives each new file to its creator.
 *
 * It includes no header of the host's C library, and calls whichever one it finds loaded. */
#include <stdarg.h>

enum { AT_FDCWD = -100, NOFOLLOW = 0x100, O_CREAT = 0100, O_TMPFILE = 020000000 };

void *dlsym(void *handle, const char *name);
int *__errno_location(void);
unsigned geteuid(void), getegid(void);
int faccessat(int folder, const char *path, int mode, int flags);
int fchownat(int folder, const char *path, unsigned uid, unsigned gid, int flags);

static int is_pretending(void) { return geteuid() != 0 || getegid() != 0; }

static int is_missing(int folder, const char *path) {
    int error = *__errno_location(), missing = faccessat(folder, path, 0, NOFOLLOW) != 0;
    *__errno_location() = error;
    return missing;
}

/* The body of a wrapper: calls the next definition of `name`, and adopts `path` if that made it. */
#define CREATE(name, may_create, folder, path, ...)                                                \
    static __typeof__(name) *next;                                                                 \
    if (!next)                                                                                     \
        next = dlsym((void *)-1, #name);                                                           \
    int is_new = (may_create) && is_pretending() && is_missing(folder, path);                      \
    __auto_type result = next(__VA_ARGS__);                                                        \
    if (is_new && !is_missing(folder, path))                                                       \
        fchownat(folder, path, geteuid(), getegid(), NOFOLLOW);                                    \
    return result;

#define MODE                                                                                       \
    va_list rest;                                                                                  \
    va_start(rest, flags);                                                                         \
    unsigned mode = flags & (O_CREAT | O_TMPFILE) ? va_arg(rest, unsigned) : 0;                    \
    va_end(rest);

/* These have a second name, for programs that were built for large files. */
#define FILES(suffix)                                                                              \
    int open##suffix(const char *path, int flags, ...) {                                           \
        MODE CREATE(open##suffix, flags & O_CREAT, AT_FDCWD, path, path, flags, mode)              \
    }                                                                                              \
    int openat##suffix(int at, const char *path, int flags, ...) {                                 \
        MODE CREATE(openat##suffix, flags & O_CREAT, at, path, at, path, flags, mode)              \
    }                                                                                              \
    int creat##suffix(const char *path, unsigned mode) {                                           \
        CREATE(creat##suffix, 1, AT_FDCWD, path, path, mode)                                       \
    }                                                                                              \
    void *fopen##suffix(const char *path, const char *how) {                                       \
        CREATE(fopen##suffix, *how != 'r', AT_FDCWD, path, path, how)                              \
    }                                                                                              \
    int mkstemp##suffix(char *path) { CREATE(mkstemp##suffix, 1, AT_FDCWD, path, path) }           \
    int mkostemp##suffix(char *path, int flags) {                                                  \
        CREATE(mkostemp##suffix, 1, AT_FDCWD, path, path, flags)                                   \
    }

FILES()
FILES(64)

char *mkdtemp(char *path) { CREATE(mkdtemp, 1, AT_FDCWD, path, path) }
int mkdir(const char *path, unsigned mode) { CREATE(mkdir, 1, AT_FDCWD, path, path, mode) }
int mkdirat(int at, const char *path, unsigned mode) { CREATE(mkdirat, 1, at, path, at, path, mode) }
int symlink(const char *to, const char *path) { CREATE(symlink, 1, AT_FDCWD, path, to, path) }
int symlinkat(const char *to, int at, const char *path) {
    CREATE(symlinkat, 1, at, path, to, at, path)
}
