// tests: 1 | 4
extern int __VERIFIER_nondet_int(void);

int main(void) {
  int n = __VERIFIER_nondet_int(), steps = 0;
  do {
    if (n == 3) steps += 2;
    n--;
  } while (n > 0);
  do steps++; while (0);
  return 0;
}
