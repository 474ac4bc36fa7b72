//! Converts a float to decimal digits with Loitsch's Grisu2 algorithm.
//!
//! Rust and its libraries give the shortest digits that round-trip. Nix's JSON output uses Grisu2,
//! whose digits differ for about one float in a thousand. That JSON can be part of a derivation, so
//! store paths depend on matching it exactly.

/// Returns the digits of a positive, finite number, and the power of ten of the last one.
pub(super) fn digits(number: f64) -> (Vec<u8>, i32) {
    let fraction = number.to_bits() & ((1 << 52) - 1);
    let biased_exponent = (number.to_bits() >> 52) as i32;
    let significand = fraction | u64::from(biased_exponent > 0) << 52;
    // `points` has the midpoint to the previous float, the number itself, and the midpoint to the
    // next float, in quarters of the number's last place.
    let gap_below = if fraction == 0 && biased_exponent > 1 { 1 } else { 2 };
    let points = [4 * significand - gap_below, 4 * significand, 4 * significand + 2];
    let shift = points[2].leading_zeros();
    let exponent = biased_exponent.max(1) - 1077 - shift as i32;

    let (power, factor, factor_exponent) = power_of_ten_for(exponent);
    let [low, middle, high] = points
        .map(|point| ((u128::from(point << shift) * u128::from(factor) + (1 << 63)) >> 64) as u64);
    let one = 1u128 << -(exponent + factor_exponent + 64);
    let (digits, place) = generate_digits([low + 1, middle, high - 1].map(u128::from), one);
    (digits, place - power)
}

/// Chooses the power of ten that leaves 4 to 32 bits before the binary point of a number with this
/// binary exponent. Returns that power, its 64-bit significand and its binary exponent. Other
/// implementations look the power up in a table that has only every eighth power of ten, so this
/// function must choose among the same powers.
fn power_of_ten_for(exponent: i32) -> (i32, u64, i32) {
    let missing_bits = -61 - exponent;
    // 78913 / 2^18 approximates log10(2).
    let min_power = missing_bits * 78913 / (1 << 18) + i32::from(missing_bits > 0);
    let power = (min_power + 307) / 8 * 8 - 300;
    // The loop computes with 124 bits, so its rounding errors stay far below the 64 bits that are
    // kept.
    let mut value = 1u128 << 123;
    let mut binary_exponent = -123;
    for _ in 0..power.abs() {
        if power > 0 {
            value *= 10;
        } else {
            value = value * 16 / 10;
            binary_exponent -= 4;
        }
        let excess = 4 - value.leading_zeros() as i32;
        value >>= excess;
        binary_exponent += excess;
    }
    (power, ((value + (1 << 59)) >> 60) as u64, binary_exponent + 60)
}

/// Produces the digits of `high` until the remainder fits between `low` and `high`, and then
/// adjusts the last digit towards `middle`. The three are fixed-point numbers in which `one` stands
/// for 1. Returns the digits and the power of ten of the last digit.
fn generate_digits([low, middle, high]: [u128; 3], one: u128) -> (Vec<u8>, i32) {
    let mut place = (high / one).ilog10() as i32;
    let mut unit = one * 10u128.pow(place as u32);
    let mut digits = Vec::new();
    let mut rest = high;
    let mut width = high - low;
    let mut distance = high - middle;
    loop {
        let mut digit = b'0' + (rest / unit) as u8;
        rest %= unit;
        if rest <= width {
            while rest + unit <= width && (rest + unit).abs_diff(distance) < rest.abs_diff(distance)
            {
                digit -= 1;
                rest += unit;
            }
            digits.push(digit);
            return (digits, place);
        }
        digits.push(digit);
        if place > 0 {
            unit /= 10;
        } else {
            rest *= 10;
            width *= 10;
            distance *= 10;
        }
        place -= 1;
    }
}
