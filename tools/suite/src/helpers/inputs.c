/* The test's inputs, one on each line of the standard input, or of STORE_INPUTS.
 *
 * It may follow any program in one file. So it includes no header, and has names of its own for all
 * that it uses and defines. */

int __store_getchar(void) __asm__("getchar");
void *__store_realloc(void *, __SIZE_TYPE__) __asm__("realloc");
int __store_dprintf(int, const char *, ...) __asm__("dprintf");
void __store_exit(int) __asm__("exit") __attribute__((noreturn));
void __store_abort(void) __asm__("abort") __attribute__((noreturn));
float __store_strtof(const char *, char **) __asm__("strtof");
double __store_strtod(const char *, char **) __asm__("strtod");
long double __store_strtold(const char *, char **) __asm__("strtold");

#ifdef __SIZEOF_INT128__
typedef unsigned __int128 __store_number;
#else
typedef unsigned long long __store_number;
#endif

#ifndef STORE_NOTE
#define STORE_NOTE(why)
#endif

static char *__store_line;

/* A line lasts until the next is read, or for good once __store_line is cleared. */
static char *__store_read(void) {
#ifdef STORE_INPUTS
    static char __all[] = STORE_INPUTS, *__rest = __all;
    for (char *__start = __rest; *__rest; __rest++)
        if (*__rest == '\n') return *__rest++ = 0, __start;
#else
    static __SIZE_TYPE__ __room;
    for (int __length = 0, __byte; (__byte = __store_getchar()) >= 0; __length++) {
        if (!__store_line || __length == __room)
            __store_line = __store_realloc(__store_line, __room = 2 * __length + 64);
        __store_line[__length] = __byte == '\n' ? 0 : __byte;
        if (__byte == '\n') return __store_line;
    }
#endif
    return 0;
}

static char *__store_next(void) {
    if ((__store_line = __store_read())) return __store_line;
    __store_dprintf(2, "No more test inputs available, exiting\n");
    STORE_NOTE(1);
    __store_exit(1);
}

/* Only a suffix may follow a number. */
static void __store_finish(const char *__start, const char *__rest) {
    const char *__end = __rest;
    while ((*__end | 32) == 'u' || (*__end | 32) == 'l' || (*__end | 32) == 'f') __end++;
    if (__rest != __start && (!*__end || (*__end == '"' && !__end[1]))) return;
    __store_dprintf(2, "Can't parse input: '%s'\n", __store_line);
    STORE_NOTE(2);
    __store_abort();
}

static __store_number __store_digits(char **__text, unsigned __base) {
    for (__store_number __value = 0;; ++*__text) {
        unsigned __digit = **__text - '0';
        if (__digit > 9) __digit = (**__text | 32) >= 'a' ? (**__text | 32) - 'a' + 10 : 99;
        if (__digit >= __base) return __value;
        __value = __value * __base + __digit;
    }
}

/* From the character after the quote. */
static int __store_character(char *__text) {
    static const char __escapes[] = "a\ab\be\033f\fn\nr\rt\tv\v";
    int __value = *__text++;
    if (__value == '\\' && __text[0] == 'x') {
        __text++;
        __value = (char)__store_digits(&__text, 16);
    } else if (__value == '\\' && __text[0] >= '0' && __text[0] <= '7') {
        __value = (char)__store_digits(&__text, 8);
    } else if (__value == '\\' && __text[0] && __text[1]) {
        __value = *__text++;
        for (const char *__it = __escapes; *__it; __it += 2)
            if (__text[-1] == __it[0]) __value = __it[1];
    }
    if (!__value && !__text[-1]) __store_finish(__text, __text);
    __store_finish(__store_line, *__text == '\'' ? __text + 1 : __store_line);
    return __value;
}

static int __store_is(const char *__text, const char *__word) {
    while (*__word && (*__text | 32) == *__word) __text++, __word++;
    return !*__word && !*__text;
}

static __store_number __store_integer(void) {
    char *__text = __store_next(), *__digits, *__rest;
    if (*__text == '\'') return __store_character(__text + 1);
    if (__store_is(__text, "true") || __store_is(__text, "false")) return !__text[4];
    __text += *__text == '"';
    __digits = __text + (*__text == '-' || *__text == '+');
    unsigned __base = *__digits != '0' ? 10 : (__digits[1] | 32) == 'x' ? 16 : (__digits[1] | 32) == 'b' ? 2 : 10;
    __rest = __digits += __base == 10 ? 0 : 2;
    __store_number __value = __store_digits(&__rest, __base);
    if (*__rest == '.' || (*__rest | 32) == 'e' || (*__rest | 32) == 'p') {
        long long __whole = __store_strtold(__text, &__rest);
        __store_finish(__text, __rest);
        return __whole;
    }
    __store_finish(__digits, __rest);
    return *__text == '-' ? -__value : __value;
}

/* An integer is given as wide as can be, since programs declare these with any type of result. */
#define STORE_DEFINE(type, name) type __store##name() __asm__(#name); type __store##name
#define STORE_INTEGER(type, name) STORE_DEFINE(long long, name)() { return (type)__store_integer(); }
#define STORE_WIDE(type, name) STORE_DEFINE(type, name)() { return __store_integer(); }
#define STORE_REAL(type, read, name) STORE_DEFINE(type, name)() { \
    char *__text = __store_next(), *__rest;                      \
    if (*__text == '\'') return __store_character(__text + 1);   \
    if (__store_is(__text, "true") || __store_is(__text, "false")) return !__text[4]; \
    __text += *__text == '"';                                    \
    type __value = __store_##read(__text, &__rest);              \
    __store_finish(__text, __rest);                              \
    return __value;                                              \
}
#define STORE_TEXT(type, name) STORE_DEFINE(type, name)() {      \
    char *__text = __store_next(), *__end = __text;              \
    __store_line = 0;                                            \
    while (*__end) __end++;                                      \
    if (__end - __text < 2 || *__text != __end[-1] || (*__text != '"' && *__text != '\'')) return __text; \
    __end[-1] = 0;                                               \
    return __text + 1;                                           \
}
#define STORE_MEMORY(name) STORE_DEFINE(void, name)(char *__to, __SIZE_TYPE__ __size) { \
    while (__size--) *__to++ = __store_integer();                \
}
#define STORE_ASSUME(name) STORE_DEFINE(void, name)(int __holds) { if (!__holds) __store_abort(); }
#define STORE_ERROR(name) STORE_DEFINE(void, name)() { __store_abort(); }
