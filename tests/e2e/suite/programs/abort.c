// tests: 1 | 2 | 3
#include <stdlib.h>
extern int __VERIFIER_nondet_int(void);

int main(void) {
  int x = __VERIFIER_nondet_int();
  if (x == 2) {
    abort();
  }
  if (x == 4) return 4;
  if (x == 3) x = 0;
  return 0;
}
