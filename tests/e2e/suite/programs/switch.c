// tests: 1 | 2 | 9 | 4
extern int __VERIFIER_nondet_int(void);

int main(void) {
  int r = 0;
  switch (__VERIFIER_nondet_int()) {
  case 1:
    r++;
  case 2:
  case 3:
    r += 2;
    break;
  case 4: {
    r = 7;
    break;
  }
  case 5:
    return 5;
  default:
    r = -1;
  }
  return 0;
}
