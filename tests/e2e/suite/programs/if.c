// tests: 1 | 2 | 0
extern int __VERIFIER_nondet_int(void);

int main(void) {
  int x = __VERIFIER_nondet_int();
  if (x > 0) x--;
  if (x == 7) return 1;
  return 0;
}
