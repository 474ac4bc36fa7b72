// tests: 1 | 1 2 | 0 0 0
extern int __VERIFIER_nondet_int(void);

int main(void) {
  int sum = 0;
  for (int i = 0; i < 3; i++) {
    int x = __VERIFIER_nondet_int();
    if (x > 1) sum += x;
    if (x > 9) sum = 0;
  }
  return 0;
}
