//! Splits a `command` or an `entrypoint` that is written as one string into arguments.
//!
//! Docker Compose runs no shell for this, and its rules differ from those of a shell, so a library for
//! shell words would give other results. A `#` starts no comment, a backslash escapes any character
//! even in double quotes, and an operator such as `&&` ends the command.

use std::str::Chars;

use crate::context::Context;
use crate::error::Result;
use crate::node::Node;

/// Returns the arguments in a node, which is a list or a string.
pub(crate) fn arguments(context: &Context, node: &Node) -> Result<Vec<String>> {
    let Some(text) = node.scalar() else { return node.texts() };
    let Some((words, operator)) = split(text) else {
        return Err(node
            .error("the command has an unmatched quote, parenthesis or backslash")
            .with_hint("write the command as a list of arguments"));
    };
    if operator.is_some() {
        let message = "no shell runs this command, so it ends at the first `;`, `&`, `|`, `<` or \
                       `>`, as it does in Docker Compose";
        context.warn(&node.origin, message);
    }
    Ok(words)
}

/// Returns the words and the operator that ended them, or `None` if the text is malformed.
fn split(text: &str) -> Option<(Vec<String>, Option<char>)> {
    let mut words = Vec::new();
    let mut word: Option<String> = None;
    let mut characters = text.chars();
    while let Some(character) = characters.next() {
        match character {
            ' ' | '\t' | '\r' | '\n' => words.extend(word.take()),
            ';' | '&' | '|' | '<' | '>' => {
                // In `2>file`, the number belongs to the redirection.
                let is_descriptor = |word: &String| word.starts_with(|c: char| c.is_ascii_digit());
                words.extend(word.filter(|word| character != '>' || !is_descriptor(word)));
                return Some((words, Some(character)));
            }
            '\\' => word.get_or_insert_default().push(read_escaped(&mut characters)?),
            '\'' | '"' => read_until(character, &mut characters, word.get_or_insert_default())?,
            // A command substitution is not run, but it stays in one word with its delimiters.
            '`' | '(' => {
                let word = word.get_or_insert_default();
                if character == '(' && !word.ends_with('$') {
                    return None;
                }
                let end = if character == '(' { ')' } else { '`' };
                word.push(character);
                read_until(end, &mut characters, word)?;
                word.push(end);
            }
            ')' => return None,
            _ => word.get_or_insert_default().push(character),
        }
    }
    words.extend(word);
    Some((words, None))
}

/// Appends the characters before `end` to `word`. Returns `None` if `end` never comes.
fn read_until(end: char, characters: &mut Chars, word: &mut String) -> Option<()> {
    loop {
        match characters.next()? {
            character if character == end => return Some(()),
            '\\' if end != '\'' => word.push(read_escaped(characters)?),
            character => word.push(character),
        }
    }
}

/// Returns the character that a backslash and the next character stand for.
fn read_escaped(characters: &mut Chars) -> Option<char> {
    Some(match characters.next()? {
        'n' => '\n',
        't' => '\t',
        other => other,
    })
}
