// tests: 3 | 8
extern int __VERIFIER_nondet_int(void);

int main(void) {
  int count = __VERIFIER_nondet_int(), rounds = (count + 3) / 4, sum = 0;
  switch (count % 4) {
  case 0: do { sum++;
  case 3:      sum++;
  case 2:      sum++;
  case 1:      sum++;
          } while (--rounds > 0);
  }
  if (sum != count) return 1;
  return 0;
}
