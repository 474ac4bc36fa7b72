//! Suggests similar names for a misspelled variable, attribute or argument.

use bstr::{BStr, ByteSlice};

const MAX_SUGGESTIONS: usize = 3;

/// Returns a hint such as "did you mean 'curl'?" with the candidates that are closest to `wanted`,
/// or `None` if no candidate is close.
pub(crate) fn did_you_mean<'a>(
    wanted: &BStr,
    candidates: impl Iterator<Item = &'a BStr>,
) -> Option<String> {
    similar_names(wanted, candidates).map(|names| format!("did you mean {names}?"))
}

/// Lists the candidates that are closest to `wanted`, as in `'a', 'b' or 'c'`.
pub(crate) fn similar_names<'a>(
    wanted: &BStr,
    candidates: impl Iterator<Item = &'a BStr>,
) -> Option<String> {
    let max_distance = match wanted.len() {
        0 | 1 => 0,
        2..=4 => 1,
        5..=100 => 2,
        _ => return None,
    };
    let letters = letter_set(wanted);
    let lowercase = wanted.to_str_lossy().to_lowercase();
    let mut near: Vec<(usize, u32, &BStr)> = candidates
        .filter(|name| name.len().abs_diff(wanted.len()) <= max_distance && *name != wanted)
        .filter_map(|name| {
            // One edit changes at most two bits of a letter set. Names whose letter sets differ in
            // more bits are ruled out without computing the edit distance.
            let unshared = (letter_set(name) ^ letters).count_ones();
            if unshared as usize > 2 * max_distance {
                return None;
            }
            let distance = strsim::osa_distance(&lowercase, &name.to_str_lossy().to_lowercase());
            (distance <= max_distance).then_some((distance, unshared, name))
        })
        .collect();
    near.sort_unstable();
    near.dedup();
    let quoted =
        near.iter().take(MAX_SUGGESTIONS).map(|(.., name)| format!("'{}'", name.to_str_lossy()));
    match quoted.collect::<Vec<_>>().as_slice() {
        [] => None,
        [only] => Some(only.clone()),
        [others @ .., last] => Some(format!("{} or {last}", others.join(", "))),
    }
}

/// Returns a bit set of the characters in a name, ignoring case. Characters may share a bit.
fn letter_set(name: &[u8]) -> u64 {
    name.iter().fold(0, |set, byte| set | 1 << (byte.to_ascii_lowercase() % 64))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_closest_names_are_suggested_first() {
        let suggest = |wanted: &str| {
            let names = ["curls", "curl", "wget"].into_iter().map(BStr::new);
            did_you_mean(BStr::new(wanted), names)
        };
        assert_eq!(suggest("crul").unwrap(), "did you mean 'curl'?");
        assert_eq!(suggest("curlss").unwrap(), "did you mean 'curls' or 'curl'?");
        assert_eq!(suggest("make"), None);
    }
}
