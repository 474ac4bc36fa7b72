// tests: 1.5f 2e10 | -0.25 0x1p-2 | 3 -inf
#include <math.h>
extern float __VERIFIER_nondet_float(void);
extern double __VERIFIER_nondet_double(void);

int main(void) {
  float f = __VERIFIER_nondet_float();
  double d = __VERIFIER_nondet_double();
  int r = 0;
  if (f == 1.5f) r++;
  if (f < 0 && d == 0.25) r++;
  if (d > 1e9 && sqrt(d) > 1e6) r++;
  if (d < -1e300) r++;
  return 0;
}
