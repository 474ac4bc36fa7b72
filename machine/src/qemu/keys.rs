//! From characters and the names of keys to QEMU's input events, for a US keyboard.

use serde_json::{Value, json};
use store_core::{Error, Result};

/// QEMU's name for each key that is not called by its character, and what it gives with shift.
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
const ABOVE_DIGITS: &str = ")!@#$%^&*(";

/// All go down in turn and up in reverse, in one batch, so that a slow guest sees no key held.
pub(super) fn events(keys: &str) -> Result<Vec<Value>> {
    let names = names(keys)?;
    let event = |name: &String, down: bool| {
        let number = name.strip_prefix("0x").and_then(|it| u16::from_str_radix(it, 16).ok());
        let key = number.map_or_else(
            || json!({ "type": "qcode", "data": name }),
            |number| json!({ "type": "number", "data": number }),
        );
        json!({ "type": "key", "data": { "down": down, "key": key } })
    };
    let ups = names.iter().rev().map(|name| event(name, false));
    Ok(names.iter().map(|name| event(name, true)).chain(ups).collect())
}

fn names(keys: &str) -> Result<Vec<String>> {
    let parts = if keys == "-" { vec![keys] } else { keys.split('-').collect() };
    let named = parts.into_iter().map(|part| match part.parse::<char>() {
        Ok(character) => of_character(character),
        Err(_) => Ok(vec![part.to_lowercase()]),
    });
    Ok(named.collect::<Result<Vec<_>>>()?.concat())
}

fn of_character(character: char) -> Result<Vec<String>> {
    let punctuation = PUNCTUATION.iter().find(|key| character == key.1 || character == key.2);
    let (name, shift) = match (character, punctuation, ABOVE_DIGITS.find(character)) {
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
    Ok(shift.then(|| "shift".into()).into_iter().chain([name]).collect())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn characters_and_names_lead_to_keys() {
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
