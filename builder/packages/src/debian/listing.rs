//! A compact text format that maps the name of each package on the Debian mirror to a value, such as its
//! version.
//!
//! A listing has one line "NAME VALUE" for each package, sorted by name. Every Nix evaluation that uses
//! the package set `pkgs` reads a listing with tens of thousands of lines. So a listing is searched as text,
//! without being parsed.

use std::cmp::Ordering;
use std::collections::BTreeMap;

/// Formats a listing. Neither names nor values may contain a space or a newline.
pub(super) fn format(values: &BTreeMap<&str, &str>) -> String {
    values.iter().flat_map(|(name, value)| [name, " ", value, "\n"]).collect()
}

/// Returns each name and value of a listing.
pub(super) fn entries(text: &str) -> impl Iterator<Item = (&str, &str)> {
    let mut separators = memchr::memchr2_iter(b' ', b'\n', text.as_bytes());
    let mut start = 0;
    let mut next_word = move || {
        let end = separators.next()?;
        let word = &text[start..end];
        start = end + 1;
        Some(word)
    };
    std::iter::from_fn(move || Some((next_word()?, next_word()?)))
}

/// Returns the value for the name `wanted`, which it finds by a binary search.
pub(super) fn find<'a>(mut text: &'a str, wanted: &str) -> Option<&'a str> {
    loop {
        let first_half = &text.as_bytes()[..text.len() / 2];
        let middle_line_start = memchr::memrchr(b'\n', first_half).map_or(0, |newline| newline + 1);
        let (before, rest) = text.split_at(middle_line_start);
        let (line, after) = rest.split_once('\n')?;
        let (name, value) = line.split_once(' ')?;
        match name.cmp(wanted) {
            Ordering::Less => text = after,
            Ordering::Equal => return Some(value),
            Ordering::Greater => text = before,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_search_finds_what_was_written_and_nothing_else() {
        let all = [("a", "1"), ("a+", "2:3~4"), ("a-b", "5"), ("ab", "6"), ("z", "7")];
        // The bits of `subset` select which entries the listing has.
        for subset in 0..1 << all.len() {
            let selected = (0..).zip(all).filter(|(bit, _)| subset >> bit & 1 == 1);
            let values = BTreeMap::from_iter(selected.map(|(_, entry)| entry));
            let text = format(&values);
            assert_eq!(BTreeMap::from_iter(entries(&text)), values);
            for (name, _) in all {
                assert_eq!(find(&text, name), values.get(name).copied(), "{name} in {text}");
            }
        }
    }
}
