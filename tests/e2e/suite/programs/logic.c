// tests: 0 0 0 | 1 1 0 | 1 0 1
extern int __VERIFIER_nondet_int(void);

int main(void) {
  int a = __VERIFIER_nondet_int(), b = __VERIFIER_nondet_int(), c = __VERIFIER_nondet_int();
  int all = a && b && c;
  if (a && (b || c)) all++;
  if (!a || (b > 3 && c > 3)) all--;
  while (a-- > 0 && !c) all += 2;
  return 0;
}
