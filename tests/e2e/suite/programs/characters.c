// tests: 'a' 200 | 98 0x10 | '0' 3
extern char __VERIFIER_nondet_char(void);
extern unsigned char __VERIFIER_nondet_uchar(void);

int main(void) {
  char c = __VERIFIER_nondet_char();
  unsigned char u = __VERIFIER_nondet_uchar();
  if (c == 'a') u++;
  else if (c >= '0' && c <= '9') u = 0;
  if (u > 200) return 1;
  if (u == 16) return 2;
  if (u == 17) return 3;
  return 0;
}
