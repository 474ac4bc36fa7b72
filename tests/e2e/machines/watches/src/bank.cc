#include <atomic>
#include <cstdio>
#include <stdexcept>
#include <string>

#define CALLED __attribute__((noipa))

namespace bank {
std::atomic<int> operations;

struct Owned { std::string owner; long balance = -1; };

class Account : public Owned {
  public:
    long balance = 0;
    CALLED long deposit(long amount) { operations++; return balance += amount; }
    CALLED long deposit(const std::string &amount) { return deposit(std::stol(amount)); }
    CALLED long withdraw(long amount) {
        if (amount > balance) throw std::runtime_error("too much");
        return balance -= amount;
    }
};

CALLED long transfer(Account &from, long amount) { return from.withdraw(amount); }

template <typename T> CALLED T larger(T a, T b) { return a > b ? a : b; }
}

namespace river { CALLED void deposit() { bank::operations++; } }

int main() {
    bank::Account account;
    account.owner = "someone with a name too long to be inline";
    account.deposit(70);
    account.deposit(std::string("30"));
    river::deposit();
    for (long amount : {60, 60, 40}) {
        try {
            bank::transfer(account, amount);
        } catch (const std::exception &error) {
            std::puts(error.what());
        }
    }
    std::printf("%d %ld\n", bank::larger(-3, 2), bank::larger(9L, 4L));
}
