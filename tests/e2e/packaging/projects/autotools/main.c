#include <stdio.h>
#include "one.h"

int main(void) { printf("%d\n", one()); }
