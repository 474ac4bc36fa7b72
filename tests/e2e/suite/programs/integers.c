// tests: -1 65535 4294967295u -5L 0x7fffffff | 3 1 0xff 5 9UL
extern short __VERIFIER_nondet_short(void);
extern unsigned short __VERIFIER_nondet_ushort(void);
extern unsigned int __VERIFIER_nondet_uint(void);
extern long __VERIFIER_nondet_long(void);
extern unsigned long __VERIFIER_nondet_ulong(void);

int main(void) {
  if (__VERIFIER_nondet_short() < 0) ;
  if (__VERIFIER_nondet_ushort() == 65535) ;
  unsigned u = __VERIFIER_nondet_uint();
  if (u == 4294967295u) u = 0;
  if (u == 255) u = 1;
  if (__VERIFIER_nondet_long() < 0) u++;
  if (__VERIFIER_nondet_ulong() == 10) u++;
  return 0;
}
