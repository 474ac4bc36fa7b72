// tests: -9000000000 18446744073709551615 1 0 | 1 0x100000000 0 8
extern long long __VERIFIER_nondet_longlong(void);
extern unsigned long long __VERIFIER_nondet_ulonglong(void);
extern _Bool __VERIFIER_nondet_bool(void);
extern void * __VERIFIER_nondet_pointer(void);

int main(void) {
  long long a = __VERIFIER_nondet_longlong();
  unsigned long long b = __VERIFIER_nondet_ulonglong();
  int r = 0;
  if (a < -8000000000LL) r++;
  if (b == ~0ULL) r++;
  if (b >> 32 == 1) r++;
  if (__VERIFIER_nondet_bool()) r++;
  if (__VERIFIER_nondet_pointer() == 0) r++;
  if (sizeof(long) == 8 && r > 2) r = 0;
  if (r == 9) return 1;
  return 0;
}
