// tests: 0 | 1 5 0 | 1 2 1 8 0
#include <stdlib.h>
#include <string.h>
extern int __VERIFIER_nondet_int(void);
extern unsigned char __VERIFIER_nondet_u8(void);

typedef struct __attribute__((packed)) node {
  unsigned value : 8;
  struct node *next;
} node;
int main(void) {
  node *head = NULL;
  while (__VERIFIER_nondet_int()) {
    node *it = malloc(sizeof *it);
    if (!it) return 1;
    memset(it, 0, sizeof *it);
    it->value = __VERIFIER_nondet_u8();
    it->next = head;
    head = it;
  }
  for (node *it = head; it && it->next; it = it->next)
    if (it->value > it->next->value) return 2;
  return 0;
}
