/* Withdraws an amount from a balance that is kept in Redis. Without --safe, two runs can race. */
#include <netdb.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

static FILE *from_bank;
static int bank;

static const char *read_line(void) {
    static char line[128];
    if (!fgets(line, sizeof line, from_bank)) exit(2);
    return line;
}

static const char *ask(const char *command) {
    dprintf(bank, "%s\r\n", command);
    return read_line();
}

static long read_balance(void) {
    ask("GET balance");
    return atol(read_line());
}

/* Fails if this client has sent Redis's WATCH, and another client has since changed the balance. */
static int write_balance(long balance) {
    ask("MULTI");
    dprintf(bank, "SET balance %ld\r\n", balance);
    read_line();
    return strcmp(ask("EXEC"), "*-1\r\n") != 0;
}

int main(int count, char **words) {
    struct addrinfo *address, hints = {.ai_family = AF_INET, .ai_socktype = SOCK_STREAM};
    if (count < 3 || getaddrinfo(words[1], "6379", &hints, &address)) return 2;
    bank = socket(AF_INET, SOCK_STREAM, 0);
    if (connect(bank, address->ai_addr, address->ai_addrlen)) return 2;
    from_bank = fdopen(bank, "r");

    long amount = atol(words[2]), balance;
    do {
        if (count > 3 && !strcmp(words[3], "--safe")) ask("WATCH balance");
        balance = read_balance();
    } while (balance >= amount && !write_balance(balance - amount));
    puts(balance >= amount ? "paid" : "refused");
}
