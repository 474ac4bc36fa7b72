// tests: 1 1 | 1 7 | 30 0 | 0 0
extern int __VERIFIER_nondet_int(void);

enum colour { RED, GREEN, BLUE };
int main(void) {
  int a = __VERIFIER_nondet_int(), b = __VERIFIER_nondet_int(), r = 0;
  switch (a) {
  case GREEN: switch (b) {
    case 1: r = 1; break;
    case 2: r = 2; break;
    }
    break;
  case 10 ... 40:
    r = 3;
    break;
  case BLUE:
    r = 4;
  }
  return r;
}
