// tests: 1 | 2
#include <stdio.h>
#include <stdlib.h>
extern int __VERIFIER_nondet_int(void);

static void check(int x) {
  if (x > 1) {
    printf("too much: %d; if (x) {\n", x);
    exit(3);
  }
}
int main(void) {
  int x = __VERIFIER_nondet_int();
  check(x);
  if (x < 0) puts("?");
  return 0;
}
