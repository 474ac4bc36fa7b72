#include <stdio.h>
#include "two.h"

int main(void) { printf("%d\n", two()); }
