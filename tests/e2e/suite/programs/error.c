// tests: 1 | 42 | 2
#include <assert.h>
extern int __VERIFIER_nondet_int(void);

void reach_error() { assert(0); }
int main(void) {
  int x = __VERIFIER_nondet_int();
  if (x == 42) {
    reach_error();
  }
  if (x == 5) x++;
  return 0;
}
