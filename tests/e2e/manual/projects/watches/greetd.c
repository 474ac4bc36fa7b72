/* An HTTP server with the functions and variables that docs/guides/watches.md names. Each answer is the
 * number of names that have been committed. */
#include <netinet/in.h>
#include <stdio.h>
#include <string.h>
#include <unistd.h>

struct queue {
    int length;
};

static struct queue pending;
static int committed;

int commit(struct queue *queue) {
    committed += queue->length;
    return 0;
}

int handle(const char *method, const char *path) {
    if (strcmp(path, "/") != 0)
        return 404;
    if (strcmp(method, "POST") != 0)
        return 200;
    pending.length = 1;
    return commit(&pending) == 0 ? 200 : 500;
}

int main(void) {
    int listener = socket(AF_INET, SOCK_STREAM, 0);
    struct sockaddr_in address = {.sin_family = AF_INET, .sin_port = htons(8080)};
    if (bind(listener, (struct sockaddr *)&address, sizeof address) || listen(listener, 8))
        return 1;
    for (;;) {
        char request[1024] = "", method[8], path[64];
        int client = accept(listener, NULL, NULL);
        if (read(client, request, sizeof request - 1) > 0 &&
            sscanf(request, "%7s %63s", method, path) == 2) {
            int status = handle(method, path);
            printf("%s %d\n", method, status);
            fflush(stdout);
            dprintf(client, "HTTP/1.0 %d\r\n\r\n%d", status, committed);
        }
        close(client);
    }
}
