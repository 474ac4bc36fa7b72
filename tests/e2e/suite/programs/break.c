// tests: 1 | 4 | 8
extern int __VERIFIER_nondet_int(void);

int main(void) {
  int n = __VERIFIER_nondet_int(), i;
  for (i = 0; i < 6; i++) {
    if (i == 2) continue;
    if (i == n) break;
    if (n < 0) return 2;
  }
  return 0;
}
