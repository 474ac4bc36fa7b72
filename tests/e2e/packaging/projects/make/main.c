#include <stdio.h>
#include "four.h"

int main(void) { printf("%d\n", four()); }
