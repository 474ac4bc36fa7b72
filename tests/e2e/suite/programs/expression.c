// tests: 1 | 9
extern int __VERIFIER_nondet_int(void);

#define ABS(x) ({ int v = (x); if (v < 0) v = -v; v; })
int main(void) {
  int x = ABS(__VERIFIER_nondet_int());
  if (ABS(x - 5) > 3) x = 0;
  return x > 20;
}
