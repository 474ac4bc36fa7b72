// tests: 1 0 | 0 1 | 2 2
extern int __VERIFIER_nondet_int(void);

struct pair { int a, b; };
int main(void) {
  int x = __VERIFIER_nondet_int(), y = __VERIFIER_nondet_int();
  struct pair p = { x ? 1 : 2, y };
  int table[3] = { 4, 5, 6 };
  if (x ? y : p.a > 1) y = table[y > 1 ? 2 : 0];
  for (int i = x > 5 ? 0 : 1; i < 2; i += y ? 1 : 2) p.b++;
  return 0;
}
