/* This program has 11 branches. The suite reaches all of them except the last `case`. */
extern int __VERIFIER_nondet_int(void);

/* The test puts a new number here, so that no cached result is used. */
long long nonce = NONCE;

int main(void) {
    int sum = 0;
    for (int i = 0; i < 2; i++) {
        int input = __VERIFIER_nondet_int();
        switch (input < 0 ? -input : input) {
        case 1: sum += 1; break;
        case 2: sum += 2; break;
        case 3: sum += 3; break;
        case 4: sum += 4; break;
        case 5: sum += 5; break;
        case 6: sum += 6; break;
        case 7: sum += 7; break;
        }
    }
    return 0;
}
