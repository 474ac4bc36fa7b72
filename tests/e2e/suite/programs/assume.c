// tests: 1 | -1 | 7
extern int __VERIFIER_nondet_int(void);

extern void __VERIFIER_assume(int);
int main(void) {
  int x = __VERIFIER_nondet_int();
  if (x < 0) x *= 2;
  __VERIFIER_assume(x > 0);
  if (x > 5) x = 5;
  if (x == 2) return 1;
  return 0;
}
