// tests: 1 | 5 | -2
extern int __VERIFIER_nondet_int(void);

static int sign(int x) { return x < 0 ? -1 : x > 0 ? 1 : 0; }
int main(void) {
  int x = __VERIFIER_nondet_int();
  int y = x > 3 ? x : 3;
  y += sign(x > 100 ? 100 : x);
  x ? y++ : y--;
  return (y ?: 1) > 50 ? 1 : 0;
}
