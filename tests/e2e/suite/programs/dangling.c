// tests: 1 1 | 1 0 | 0 0
extern int __VERIFIER_nondet_int(void);

int main(void) {
  int a = __VERIFIER_nondet_int(), b = __VERIFIER_nondet_int(), r = 0;
  if (a)
    if (b) r = 1;
    else r = 2;
  if (a > 5) ; else { if (b > 5) r++; }
  return r;
}
