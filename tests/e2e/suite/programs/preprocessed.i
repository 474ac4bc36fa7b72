// tests: 3 | 0 | 11
extern unsigned int __VERIFIER_nondet_u32(void);

typedef unsigned int __u32;
extern void abort(void) __attribute__((__nothrow__, __leaf__)) __attribute__((__noreturn__));
void reach_error() { abort(); }
__extension__ typedef long long __s64;
static __inline __u32 swap(__u32 x) { return x ? x << 16 | x >> 16 : 0; }
int main(void) {
  __u32 x = __VERIFIER_nondet_u32();
  if (swap(x) == 0xb0000) {
    ERROR: { reach_error(); }
  }
  if (x == 4) return 1;
  return 0;
}
