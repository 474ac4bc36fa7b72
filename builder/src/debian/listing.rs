//! A line of name and value for each package of the mirror, sorted by name.
//!
//! Every evaluation that uses `pkgs` reads one, so it is used as it lies.

use std::cmp::Ordering;
use std::collections::BTreeMap;

pub(super) fn write(values: &BTreeMap<&str, &str>) -> String {
    values.iter().flat_map(|(name, value)| [name, " ", value, "\n"]).collect()
}

pub(super) fn entries(text: &str) -> impl Iterator<Item = (&str, &str)> {
    let (mut ends, mut start) = (memchr::memchr2_iter(b' ', b'\n', text.as_bytes()), 0);
    let mut word =
        move || ends.next().map(|end| &text[std::mem::replace(&mut start, end + 1)..end]);
    std::iter::from_fn(move || word().zip(word()))
}

pub(super) fn find<'a>(mut text: &'a str, wanted: &str) -> Option<&'a str> {
    loop {
        let half = &text.as_bytes()[..text.len() / 2];
        let (before, rest) = text.split_at(memchr::memrchr(b'\n', half).map_or(0, |at| at + 1));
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
        for chosen in 0..1 << all.len() {
            let some = (0..).zip(all).filter(|(at, _)| chosen >> at & 1 == 1).map(|(_, it)| it);
            let values = BTreeMap::from_iter(some);
            let text = write(&values);
            assert_eq!(BTreeMap::from_iter(entries(&text)), values);
            for (name, _) in all {
                assert_eq!(find(&text, name), values.get(name).copied(), "{name} in {text}");
            }
        }
    }
}
