/* A program to watch. Comments mark the lines that the tests name. */
#include <dlfcn.h>
#include <pthread.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/wait.h>
#include <ucontext.h>
#include <unistd.h>

#define CALLED __attribute__((noipa))

enum state { IDLE, BUSY = 7, BROKEN = -2 };
struct item { const char *name; short weight; unsigned flags : 3; int tilt : 5; struct item *next; };
struct queue { int length; struct item *head; char label[8]; int slots[4]; enum state state; };

long total;
struct queue spare = {.label = "spare", .slots = {1, 2, 3, 4}, .state = BROKEN};
__thread int own;
extern int stock;
int restock(int amount);

CALLED int handle(int number, const char *text) {
    total += number;
    return number * 2 - (int)strlen(text);
}

CALLED int push(struct queue *queue, struct item *item) {
    item->next = queue->head;
    queue->head = item;
    return ++queue->length;
}

CALLED long many(char a, unsigned char b, short c, unsigned d, long e, bool f, int g, unsigned long h) {
    return a + b + c + d + e + f + g + (long)(h >> 60);
}

CALLED double scale(double value, float factor, int times) { return value * factor * times; }

CALLED int factorial(int n) {
    if (n < 2) return 1;
    volatile int below = factorial(n - 1);
    return n * below;
}

CALLED int forward(int number) { return handle(number + 1, "forwarded"); }

CALLED int countdown(int left) {
    do total += left; while (--left > 0);
    return left;
}

CALLED int sum(const char *bytes, int length) {
    int result = 0;
    for (int at = 0; at < length; at++) {
        result += handle(bytes[at], "sum"); /* in the loop */
    }
    /* a comment */
    return result;
}

static inline __attribute__((always_inline)) int twice(int number) {
    return handle(number, "twice") * 2; /* inlined */
}

CALLED int outer(int given) { return twice(given) + 1; }
CALLED void tick(long number) { __asm__ volatile("" ::"r"(number)); }
CALLED int crash(int *nowhere) { return *nowhere; }

static void *ticks(void *count) {
    for (long at = 0; at < (long)count; at++) tick(at);
    return NULL;
}

static void work(void) {
    struct item items[] = {{"anvil", 300, 5, -7}, {"bücher", -2, 2, 9}, {NULL, 0, 0, 0}};
    struct queue queue = {.label = "incoming", .state = BUSY};
    for (int at = 0; at < 3; at++) {
        push(&queue, &items[at]);
        handle(at - 1, at ? "some text" : "");
        many(-at, 200 + at, -300, 4000000000u, -5000000000, at, -7, -1ul);
        scale(1.5 + at, 0.25f, at);
        forward(at);
    }
    printf("%d %d %d\n", factorial(5), countdown(4), sum("a\0b", 3) + twice(3) + twice(4));
    stock = 40;
    restock(2);
}

static void *clock_work(void *nothing) {
    for (long at = 0;; at++) tick(at), usleep(10000);
}

/* Answers each line of a FIFO, while a second thread ticks. */
static void serve(const char *fifo) {
    char line[128];
    pthread_t thread;
    pthread_create(&thread, NULL, clock_work, NULL);
    for (FILE *input = fopen(fifo, "r+"); fgets(line, sizeof line, input); fflush(stdout)) {
        struct item item = {line, 1};
        line[strcspn(line, "\n")] = 0;
        spare.head = NULL;
        int length = push(&spare, &item);
        printf("%d %d\n", handle(atoi(line), line), length);
    }
}

static ucontext_t contexts[3];

CALLED int yield(int own) {
    swapcontext(&contexts[own], &contexts[2]);
    return own;
}

static void coroutine(int own) {
    for (;;) yield(own);
}

static void switch_stacks(void) {
    static char stacks[2][1 << 16];
    for (int at = 0; at < 2; at++) {
        getcontext(&contexts[at]);
        contexts[at].uc_stack = (stack_t){.ss_sp = stacks[at], .ss_size = sizeof stacks[at]};
        makecontext(&contexts[at], (void (*)(void))coroutine, 1, at);
    }
    for (int turn = 0; turn < 6; turn++) swapcontext(&contexts[2], &contexts[turn % 2]);
}

int main(int count, char **words) {
    if (!strcmp(words[1], "work")) work();
    if (!strcmp(words[1], "serve")) serve(words[2]);
    if (!strcmp(words[1], "switch")) switch_stacks();
    if (!strcmp(words[1], "print")) printf("%d %.1f\n", outer(3), scale(1, 2, 3));
    if (!strcmp(words[1], "leave")) pthread_create(&(pthread_t){0}, NULL, clock_work, NULL), pthread_exit(NULL);
    if (!strcmp(words[1], "load")) ((int (*)(int))dlsym(dlopen(words[2], RTLD_NOW), "restock"))(9);
    if (!strcmp(words[1], "tick")) {
        pthread_t threads[4];
        fork();
        for (int at = 0; at < 4; at++) pthread_create(&threads[at], NULL, ticks, (void *)atol(words[2]));
        for (int at = 0; at < 4; at++) pthread_join(threads[at], NULL);
        while (wait(NULL) > 0) {}
    }
}
