// tests: 1 | 3
extern int __VERIFIER_nondet_int(void);

int larger(a, b) int a; int b; {
  if (a > b) return a;
  return b;
}
int main() {
  if (larger(__VERIFIER_nondet_int(), 2) > 8) return 1;
  return 0;
}
