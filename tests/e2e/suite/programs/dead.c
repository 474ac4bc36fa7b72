// tests: 1 | 0
extern int __VERIFIER_nondet_int(void);

static int unused(int x) {
  if (x) return 1;
  return 0;
}
int main(void) {
  int x = __VERIFIER_nondet_int();
  if (0) x++;
  if (x > 4) x = 1;
  if (x) {
    return 1;
    if (x > 1) x--;
  }
  while (0) x++;
  return 0;
}
