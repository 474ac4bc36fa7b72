// tests: 1 | 2 | 2 | 9
extern int __VERIFIER_nondet_int(void);

int main(void) {
  int x = __VERIFIER_nondet_int(), y;
  if (x == 1) y = 10;
  else if (x == 2) y = 20;
  else if (x == 3) y = 30;
  else y = 0;
  return y > 15;
}
