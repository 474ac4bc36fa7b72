/* Part of the harness of `store suite`: gives a test's inputs to the program under test.
 *
 * Each input is one line of the standard input, or of the string STORE_INPUTS if that is defined. The
 * macros at the end define functions such as __VERIFIER_nondet_int, each of which parses the next line.
 *
 * This file may be appended to any C program, so it must not clash with that program's declarations or
 * macros. It therefore includes no header, and all its names start with two underscores or with STORE_. */

/* Functions of the C library, declared under our own names. ../harness.rs lists them too. */
int __store_getchar(void) __asm__("getchar");
void *__store_realloc(void *, __SIZE_TYPE__) __asm__("realloc");
int __store_dprintf(int, const char *, ...) __asm__("dprintf");
void __store_exit(int) __asm__("exit") __attribute__((noreturn));
void __store_abort(void) __asm__("abort") __attribute__((noreturn));
float __store_strtof(const char *, char **) __asm__("strtof");
double __store_strtod(const char *, char **) __asm__("strtod");
long double __store_strtold(const char *, char **) __asm__("strtold");

/* The widest unsigned integer type. */
#ifdef __SIZEOF_INT128__
typedef unsigned __int128 __store_uintmax;
#else
typedef unsigned long long __store_uintmax;
#endif

/* The reasons for which the harness ends the program. ../execution.rs has the same numbers. A harness
 * that is appended to the program has no shared memory in which to record them. */
#define STORE_STOPPED_WITHOUT_INPUTS 1
#define STORE_STOPPED_AT_BAD_INPUT 2
#ifndef STORE_RECORD_STOP_REASON
#define STORE_RECORD_STOP_REASON(reason)
#endif

/* Turns an ASCII letter into lower case. */
#define STORE_LOWER(character) ((character) | 32)

/* The current input. The next input reuses its buffer, unless this pointer is set to null first. */
static char *__store_line;

/* Returns the next line without its newline, or null if there is none. */
static char *__store_read_line(void) {
#ifdef STORE_INPUTS
    static char __inputs[] = STORE_INPUTS;
    static char *__next = __inputs;
    for (char *__start = __next; *__next; __next++) {
        if (*__next == '\n') {
            *__next++ = 0;
            return __start;
        }
    }
#else
    static __SIZE_TYPE__ __capacity;
    int __byte;
    for (int __length = 0; (__byte = __store_getchar()) >= 0; __length++) {
        if (!__store_line || __length == __capacity) {
            __capacity = 2 * __length + 64;
            __store_line = __store_realloc(__store_line, __capacity);
        }
        if (__byte == '\n') {
            __store_line[__length] = 0;
            return __store_line;
        }
        __store_line[__length] = __byte;
    }
#endif
    return 0;
}

/* Returns the next input, or ends the program if there is none. */
static char *__store_next_input(void) {
    __store_line = __store_read_line();
    if (__store_line) return __store_line;
    __store_dprintf(2, "No more test inputs available, exiting\n");
    STORE_RECORD_STOP_REASON(STORE_STOPPED_WITHOUT_INPUTS);
    __store_exit(1);
}

static void __store_reject_input(void) {
    __store_dprintf(2, "Can't parse input: '%s'\n", __store_line);
    STORE_RECORD_STOP_REASON(STORE_STOPPED_AT_BAD_INPUT);
    __store_abort();
}

/* Checks a value that was parsed from `__start` up to `__end`. The value must not be empty, and only a
 * suffix such as "UL" and a closing double quote may follow it. */
static void __store_check_value_end(const char *__start, const char *__end) {
    if (__end == __start) __store_reject_input();
    while (STORE_LOWER(*__end) == 'u' || STORE_LOWER(*__end) == 'l' || STORE_LOWER(*__end) == 'f') __end++;
    if (*__end == '"') __end++;
    if (*__end) __store_reject_input();
}

/* Parses digits in the given base, and advances `*__text` past them. The value wraps around. */
static __store_uintmax __store_parse_digits(char **__text, unsigned __base) {
    __store_uintmax __value = 0;
    for (;; ++*__text) {
        unsigned __digit = **__text - '0';
        if (__digit > 9) {
            if (STORE_LOWER(**__text) < 'a') return __value;
            __digit = STORE_LOWER(**__text) - 'a' + 10;
        }
        if (__digit >= __base) return __value;
        __value = __value * __base + __digit;
    }
}

/* Parses a character literal. `__text` points just after its opening quote. */
static int __store_parse_character(char *__text) {
    /* Pairs of a letter, and the character that the letter stands for after a backslash. */
    static const char __escapes[] = "a\ab\be\033f\fn\nr\rt\tv\v";
    if (!*__text) __store_reject_input();
    int __value = *__text++;
    if (__value == '\\' && __text[0] == 'x') {
        __text++;
        __value = (char)__store_parse_digits(&__text, 16);
    } else if (__value == '\\' && __text[0] >= '0' && __text[0] <= '7') {
        __value = (char)__store_parse_digits(&__text, 8);
    } else if (__value == '\\' && __text[0] && __text[1]) {
        char __letter = *__text++;
        __value = __letter;
        for (const char *__pair = __escapes; *__pair; __pair += 2) {
            if (__letter == __pair[0]) __value = __pair[1];
        }
    }
    if (*__text != '\'') __store_reject_input();
    __store_check_value_end(__store_line, __text + 1);
    return __value;
}

/* Whether `__text` equals the lower-case `__word`, ignoring case. */
static int __store_equals_word(const char *__text, const char *__word) {
    while (*__word && STORE_LOWER(*__text) == *__word) {
        __text++;
        __word++;
    }
    return !*__word && !*__text;
}

/* Parses the next input as an integer. A floating-point number is truncated, and a leading zero does
 * not make a number octal. */
static __store_uintmax __store_next_integer(void) {
    char *__text = __store_next_input();
    if (*__text == '\'') return __store_parse_character(__text + 1);
    if (__store_equals_word(__text, "true")) return 1;
    if (__store_equals_word(__text, "false")) return 0;
    if (*__text == '"') __text++;

    char *__digits = __text;
    if (*__digits == '-' || *__digits == '+') __digits++;
    unsigned __base = 10;
    if (__digits[0] == '0' && STORE_LOWER(__digits[1]) == 'x') __base = 16;
    if (__digits[0] == '0' && STORE_LOWER(__digits[1]) == 'b') __base = 2;
    if (__base != 10) __digits += 2;

    char *__end = __digits;
    __store_uintmax __value = __store_parse_digits(&__end, __base);
    if (*__end == '.' || STORE_LOWER(*__end) == 'e' || STORE_LOWER(*__end) == 'p') {
        long long __truncated = __store_strtold(__text, &__end);
        __store_check_value_end(__text, __end);
        return __truncated;
    }
    __store_check_value_end(__digits, __end);
    return *__text == '-' ? -__value : __value;
}

/* Returns the next input as a string that stays valid, without any pair of quotes around it. */
static char *__store_next_string(void) {
    char *__text = __store_next_input();
    __store_line = 0;
    char *__end = __text;
    while (*__end) __end++;
    int __is_quoted = __end - __text >= 2 && *__text == __end[-1] && (*__text == '"' || *__text == '\'');
    if (!__is_quoted) return __text;
    __end[-1] = 0;
    return __text + 1;
}

/* Starts the definition of the function whose symbol is `name`. Its name in C is a different one, so
 * that it does not conflict with the program's own declaration. */
#define STORE_DEFINE(type, name) type __store##name() __asm__(#name); type __store##name

/* The result is extended to `long long`, because programs declare these functions with any integer type. */
#define STORE_INTEGER(type, name) STORE_DEFINE(long long, name)() { return (type)__store_next_integer(); }

/* This is for the 128-bit integer types. */
#define STORE_WIDE(type, name) STORE_DEFINE(type, name)() { return __store_next_integer(); }

/* This is for floating-point types. `parser` is strtof, strtod or strtold. */
#define STORE_REAL(type, parser, name) STORE_DEFINE(type, name)() {  \
    char *__text = __store_next_input();                             \
    if (*__text == '\'') return __store_parse_character(__text + 1); \
    if (__store_equals_word(__text, "true")) return 1;               \
    if (__store_equals_word(__text, "false")) return 0;              \
    if (*__text == '"') __text++;                                    \
    char *__end;                                                     \
    type __value = __store_##parser(__text, &__end);                 \
    __store_check_value_end(__text, __end);                          \
    return __value;                                                  \
}

#define STORE_TEXT(type, name) STORE_DEFINE(type, name)() { return __store_next_string(); }

/* This fills a buffer, and takes one input for each byte. */
#define STORE_MEMORY(name) STORE_DEFINE(void, name)(char *__buffer, __SIZE_TYPE__ __size) { \
    while (__size--) *__buffer++ = __store_next_integer();                                  \
}

#define STORE_ASSUME(name) STORE_DEFINE(void, name)(int __condition) { if (!__condition) __store_abort(); }
#define STORE_ERROR(name) STORE_DEFINE(void, name)() { __store_abort(); }
