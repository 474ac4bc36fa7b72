//! The decimal digits of a float, by Loitsch's algorithm Grisu2.
//!
//! Rust and its libraries give the shortest digits. Nix's JSON has Grisu2's, which differ for about
//! one float in a thousand, and that text enters store paths.

/// Returns the digits of a positive, finite number, and the power of ten of the last one.
pub(super) fn digits(number: f64) -> (Vec<u8>, i32) {
    let (fraction, biased) = (number.to_bits() & ((1 << 52) - 1), (number.to_bits() >> 52) as i32);
    let significand = fraction | u64::from(biased > 0) << 52;
    // The number and the points halfway to its neighbours, in quarters of its last place.
    let below = if fraction == 0 && biased > 1 { 1 } else { 2 };
    let points = [4 * significand - below, 4 * significand, 4 * significand + 2];
    let shift = points[2].leading_zeros();
    let exponent = biased.max(1) - 1077 - shift as i32;

    let (power, factor, factor_exponent) = scale_for(exponent);
    let [low, middle, high] = points
        .map(|point| ((u128::from(point << shift) * u128::from(factor) + (1 << 63)) >> 64) as u64);
    let one = 1u128 << -(exponent + factor_exponent + 64);
    let (digits, place) = generate([low + 1, middle, high - 1].map(u128::from), one);
    (digits, place - power)
}

/// The power of ten that leaves 4 to 32 bits before the point of a number with this exponent, with
/// its own significand and binary exponent. Like the usual table, it has every eighth power.
fn scale_for(exponent: i32) -> (i32, u64, i32) {
    let missing_bits = -61 - exponent;
    let least = missing_bits * 78913 / (1 << 18) + i32::from(missing_bits > 0);
    let power = (least + 307) / 8 * 8 - 300;
    // With 124 bits, the errors of these steps stay far below the 64 that are kept.
    let (mut value, mut binary) = (1u128 << 123, -123);
    for _ in 0..power.abs() {
        (value, binary) =
            if power > 0 { (value * 10, binary) } else { (value * 16 / 10, binary - 4) };
        let excess = 4 - value.leading_zeros() as i32;
        (value, binary) = (value >> excess, binary + excess);
    }
    (power, ((value + (1 << 59)) >> 60) as u64, binary + 60)
}

/// Cuts digits off `high` until the rest fits in the interval, then moves them towards `middle`.
fn generate([low, middle, high]: [u128; 3], one: u128) -> (Vec<u8>, i32) {
    let mut place = (high / one).ilog10() as i32;
    let mut unit = one * 10u128.pow(place as u32);
    let (mut digits, mut rest, mut width, mut distance) =
        (Vec::new(), high, high - low, high - middle);
    loop {
        let mut digit = b'0' + (rest / unit) as u8;
        rest %= unit;
        if rest <= width {
            while rest + unit <= width && (rest + unit).abs_diff(distance) < rest.abs_diff(distance)
            {
                (digit, rest) = (digit - 1, rest + unit);
            }
            digits.push(digit);
            return (digits, place);
        }
        digits.push(digit);
        if place > 0 {
            unit /= 10;
        } else {
            (rest, width, distance) = (rest * 10, width * 10, distance * 10);
        }
        place -= 1;
    }
}
