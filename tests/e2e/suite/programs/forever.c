// tests: 0 | 1 1 0
extern int __VERIFIER_nondet_int(void);

int main(void) {
  int count = 0;
  while (1) {
    if (!__VERIFIER_nondet_int()) return 0;
    if (++count > 5) break;
  }
  for (;;) {
    if (count) return 1;
  }
}
