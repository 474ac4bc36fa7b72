//! Finds the names that a mistyped one may have meant.

use bstr::{BStr, ByteSlice};

const SUGGESTIONS: usize = 3;

/// A sentence that offers the candidates nearest to `wanted`, if any is near.
pub(crate) fn did_you_mean<'a>(
    wanted: &BStr,
    candidates: impl Iterator<Item = &'a BStr>,
) -> Option<String> {
    let reach = match wanted.len() {
        0 | 1 => 0,
        2..=4 => 1,
        5..=100 => 2,
        _ => return None,
    };
    let (letters, lowercase) = (letter_set(wanted), wanted.to_str_lossy().to_lowercase());
    let mut near: Vec<(usize, u32, &BStr)> = candidates
        .filter(|name| name.len().abs_diff(wanted.len()) <= reach && *name != wanted)
        .filter_map(|name| {
            // An edit changes at most two members of the set, which rules out most names cheaply.
            let unshared = (letter_set(name) ^ letters).count_ones();
            if unshared as usize > 2 * reach {
                return None;
            }
            let distance = strsim::osa_distance(&lowercase, &name.to_str_lossy().to_lowercase());
            (distance <= reach).then_some((distance, unshared, name))
        })
        .collect();
    near.sort_unstable();
    near.dedup();
    let quoted =
        near.iter().take(SUGGESTIONS).map(|(.., name)| format!("'{}'", name.to_str_lossy()));
    match quoted.collect::<Vec<_>>().as_slice() {
        [] => None,
        [only] => Some(format!("did you mean {only}?")),
        [others @ .., last] => Some(format!("did you mean {} or {last}?", others.join(", "))),
    }
}

fn letter_set(name: &[u8]) -> u64 {
    name.iter().fold(0, |set, byte| set | 1 << (byte.to_ascii_lowercase() % 64))
}
