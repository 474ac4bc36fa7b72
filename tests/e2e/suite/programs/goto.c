// tests: 0 | 3
extern int __VERIFIER_nondet_int(void);

int main(void) {
  int n = __VERIFIER_nondet_int(), r = 0;
again:
  if (n <= 0) goto done;
  if (n > 100) goto failed;
  r += n--;
  goto again;
failed:
  r = -1;
done:
  return r < 0;
}
