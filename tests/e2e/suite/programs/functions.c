// tests: 0 | 3 | 1
extern int __VERIFIER_nondet_int(void);

static int factorial(int n) {
  if (n < 2) return 1;
  return n * factorial(n - 1);
}
static int twice(int n) { return n > 50 ? n : 2 * n; }
static int (*choose(int n))(int) {
  if (n & 2) return factorial;
  return twice;
}
int main(void) {
  int n = __VERIFIER_nondet_int();
  return choose(n)(n) > 99;
}
