// tests: 1 2 | 5 2
extern int __VERIFIER_nondet_int(void);

#define MAX(a, b) ((a) > (b) ? (a) : (b))
#define CLAMP(x) do { if ((x) > 3) (x) = 3; } while (0)
#define EACH(i, n) for (int i = 0; i < (n); i++)
int main(void) {
  int a = __VERIFIER_nondet_int(), b = __VERIFIER_nondet_int();
  int m = MAX(a, b);
  CLAMP(m);
  EACH(i, m) b += MAX(i, 9);
#if 0
  if (b) return 1;
#endif
  return 0;
}
