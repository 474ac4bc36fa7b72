// tests: 0 | 3 | 5
extern int __VERIFIER_nondet_int(void);

int main(void) {
  int n = __VERIFIER_nondet_int(), sum = 0;
  while (n > 0) sum += n--;
  while (sum > 100) {
    sum /= 2;
  }
  return 0;
}
