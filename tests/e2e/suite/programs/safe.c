// tests: 1 | 2
extern unsigned int __VERIFIER_nondet_uint(void);

extern void abort(void);
void reach_error() {
  abort();
}
int main(void) {
  unsigned x = __VERIFIER_nondet_uint();
  if (x * 2 % 2) reach_error();
  if (x > 1) x = 0;
  return 0;
}
