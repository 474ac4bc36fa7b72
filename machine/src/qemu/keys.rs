//! Translates characters and key names, such as `A` or `ctrl-alt-f2`, into QEMU's input events for
//! a US keyboard.

use serde_json::{Value, json};
use store_core::{Error, Result};

/// The punctuation keys: QEMU's name for each, its character, and its character with shift.
const PUNCTUATION: [(&str, char, char); 11] = [
    ("grave_accent", '`', '~'),
    ("minus", '-', '_'),
    ("equal", '=', '+'),
    ("bracket_left", '[', '{'),
    ("bracket_right", ']', '}'),
    ("backslash", '\\', '|'),
    ("semicolon", ';', ':'),
    ("apostrophe", '\'', '"'),
    ("comma", ',', '<'),
    ("dot", '.', '>'),
    ("slash", '/', '?'),
];
/// The characters that the keys 0 to 9 give with shift.
const SHIFTED_DIGITS: &str = ")!@#$%^&*(";

/// Returns the events that press the keys in order and release them in reverse. The events are sent
/// as one batch, so that a slow guest does not see a key as held down. A name such as `0x1c` is a
/// raw key number.
pub(super) fn events(keys: &str) -> Result<Vec<Value>> {
    let names = names(keys)?;
    let event = |name: &String, down: bool| {
        let number =
            name.strip_prefix("0x").and_then(|digits| u16::from_str_radix(digits, 16).ok());
        let key = number.map_or_else(
            || json!({ "type": "qcode", "data": name }),
            |number| json!({ "type": "number", "data": number }),
        );
        json!({ "type": "key", "data": { "down": down, "key": key } })
    };
    let releases = names.iter().rev().map(|name| event(name, false));
    Ok(names.iter().map(|name| event(name, true)).chain(releases).collect())
}

/// Returns QEMU's names for the keys of a combination, whose parts are separated by `-`.
fn names(keys: &str) -> Result<Vec<String>> {
    let parts = if keys == "-" { vec![keys] } else { keys.split('-').collect() };
    let named = parts.into_iter().map(|part| match part.parse::<char>() {
        Ok(character) => keys_for_character(character),
        Err(_) => Ok(vec![part.to_lowercase()]),
    });
    Ok(named.collect::<Result<Vec<_>>>()?.concat())
}

fn keys_for_character(character: char) -> Result<Vec<String>> {
    let punctuation =
        PUNCTUATION.iter().find(|(_, plain, shifted)| character == *plain || character == *shifted);
    let (name, shift) = match (character, punctuation, SHIFTED_DIGITS.find(character)) {
        (_, Some(&(name, _, shifted)), _) => (name.into(), character == shifted),
        (_, _, Some(digit)) => (digit.to_string(), true),
        (' ', ..) => ("spc".into(), false),
        ('\n' | '\r', ..) => ("ret".into(), false),
        ('\t', ..) => ("tab".into(), false),
        ('\x08', ..) => ("backspace".into(), false),
        ('\x1b', ..) => ("esc".into(), false),
        _ if character.is_ascii_alphanumeric() => {
            (character.to_ascii_lowercase().to_string(), character.is_ascii_uppercase())
        }
        _ => return Err(Error::failure(format!("a US keyboard has no key for {character:?}"))),
    };
    Ok(if shift { vec!["shift".into(), name] } else { vec![name] })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn characters_and_combinations_become_key_names() {
        let cases = [
            ("a", "a"),
            ("A", "shift a"),
            ("-", "minus"),
            ("(", "shift 9"),
            ("|", "shift backslash"),
            ("ctrl-alt-f2", "ctrl alt f2"),
            ("ctrl-?", "ctrl shift slash"),
        ];
        for (keys, expected) in cases {
            assert_eq!(names(keys).unwrap().join(" "), expected);
        }
        assert!(names("é").unwrap_err().message.contains("no key for 'é'"));
    }
}
