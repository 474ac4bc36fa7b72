#include <stdexcept>
#include <string>
#include <vector>

template <typename T> T twice(T value) {
    if (value == T()) throw std::runtime_error("nothing");
    return value + value; // instances
}

struct Shape {
    virtual ~Shape() = default;
    virtual int sides() const { return 0; }
};

int main(int count, char **words) {
    std::vector<std::string> all(words + 1, words + count);
    int total = Shape().sides();
    auto add = [&](int more) { total += more; };
    for (auto &word : all) {
        try {
            add(twice(word).size() + twice(1));
        } catch (const std::exception &) {
            total--; // caught
        }
        switch (word.size()) { case 0: case 1: break; default: do total++; while (total % 5); }
    }
    return total < 0 && count > 9;
}
