#include <stdio.h>
#include "three.h"

int main(void) { printf("%d\n", three()); }
