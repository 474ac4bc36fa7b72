/* A small HTTP server. POST name=NAME adds a guest; GET greets every guest, with zlib's checksum of
 * the name. */
#define _GNU_SOURCE
#include <netinet/in.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/socket.h>
#include <unistd.h>
#include <zlib.h>

static char greetings[16384];

/* Reads one request, and returns its body. */
static const char *receive(int client, char *request, size_t size) {
    size_t length = 0;
    ssize_t count;
    while ((count = read(client, request + length, size - 1 - length)) > 0) {
        request[length += count] = '\0';
        const char *end = strstr(request, "\r\n\r\n");
        const char *header = strcasestr(request, "\r\nContent-Length:");
        if (end && strlen(end + 4) >= (header ? strtoul(header + 17, NULL, 10) : 0))
            return end + 4;
    }
    return NULL;
}

static void serve(int client) {
    char request[4096];
    const char *body = receive(client, request, sizeof request), *status = "200 OK";
    if (!body)
        return;
    if (strncmp(request, "POST ", 5) == 0 && strncmp(body, "name=", 5) == 0) {
        const char *name = body + 5;
        size_t used = strlen(greetings);
        snprintf(greetings + used, sizeof greetings - used, "Hello, %s! (%08lx)\n", name,
                 crc32(0, (const Bytef *)name, strlen(name)));
    } else if (strncmp(request, "GET ", 4) != 0) {
        status = "400 Bad Request";
    }
    dprintf(client, "HTTP/1.0 %s\r\nContent-Length: %zu\r\n\r\n%s", status, strlen(greetings),
            greetings);
    fprintf(stderr, "%.*s: %s\n", (int)strcspn(request, "\r"), request, status);
}

int main(int argc, char **argv) {
    if (argc != 2) {
        fputs("usage: greetd PORT\n", stderr);
        return 2;
    }
    signal(SIGPIPE, SIG_IGN);
    struct sockaddr_in6 address = {.sin6_family = AF_INET6, .sin6_port = htons(atoi(argv[1]))};
    int server = socket(AF_INET6, SOCK_STREAM, 0);
    if (server < 0 || bind(server, (struct sockaddr *)&address, sizeof address) || listen(server, 16)) {
        perror("greetd");
        return 1;
    }
    for (;;) {
        int client = accept(server, NULL, NULL);
        if (client >= 0) {
            serve(client);
            close(client);
        }
    }
}
