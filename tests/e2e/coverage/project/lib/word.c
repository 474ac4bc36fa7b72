#include <limits.h>
#include <stdlib.h>
#include <string.h>

#include "word.h"

static volatile int seen, most = INT_MAX;

int word(const char *text) {
    if (!strcmp(text, "shared"))
        seen = 1; /* shared */
    if (!strcmp(text, "left"))
        seen = 2; /* left */
    if (!strcmp(text, "right"))
        seen = 3; /* right */
    if (!strcmp(text, "killed"))
        seen = 4; /* killed */
    if (!strcmp(text, "crashed"))
        seen = 5; /* crashed */
    if (!strcmp(text, "stopped"))
        seen = 6; /* stopped */
    if (!strcmp(text, "lost"))
        seen = 7; /* lost */
    if (!strcmp(text, "overflow"))
        seen = most + 1;
    if (!strcmp(text, "freed")) { /* LCOV_EXCL_START */
        char *volatile gone = malloc(1);
        free(gone);
        seen = *(volatile char *)gone;
    } /* LCOV_EXCL_STOP */
    for (int at = 0; text[at]; at++) seen += at && text[at] == 'e';
    return 0;
}
