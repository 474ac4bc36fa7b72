#include <linux/module.h>

static int answer = 42;
module_param(answer, int, 0444);
MODULE_DESCRIPTION("Holds a number");
MODULE_LICENSE("Dual MIT/GPL");
