// tests: 0 0 | 2 0 | 2 3
extern int __VERIFIER_nondet_int(void);

int main(void) {
  int rows = __VERIFIER_nondet_int(), columns = __VERIFIER_nondet_int(), cells = 0;
  for (int i = 0; i < rows; i++)
    for (int j = 0; j < columns; j++)
      if (i == j) cells++;
  return cells > 9;
}
