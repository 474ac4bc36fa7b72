//! What can be typed at the prompt.

use store_core::Error;

use crate::failure::Result;

/// The short name, the long name, the argument and the purpose of each command.
pub(super) const COMMANDS: [[&str; 4]; 8] = [
    [":a", ":add", "EXPR", "Bring the attributes of a set into scope"],
    [":b", ":build", "EXPR", "Build derivations, and print their outputs' paths"],
    [":l", ":load", "FILE", "Bring the attributes of a file's value into scope"],
    [":p", ":print", "EXPR", "Print a value in full, or a string as it is"],
    [":r", ":reload", "", "Read all files again, and keep the bindings"],
    [":t", ":type", "EXPR", "Print the type of a value"],
    [":q", ":quit", "", "Leave, as Ctrl-D does"],
    [":?", ":help", "", "Show this list"],
];

pub(super) enum Entry<'a> {
    Nothing,
    Show(&'a [u8]),
    Print(&'a [u8]),
    Type(&'a [u8]),
    Build(&'a [u8]),
    Define(Definition),
    Reload,
    Help,
    Quit,
}

/// An entry that changes the scope, and is repeated on a reload.
pub(super) enum Definition {
    Bind(String, Vec<u8>),
    Add(Vec<u8>),
    Load(Vec<u8>),
}

impl<'a> Entry<'a> {
    pub(super) fn parse(text: &'a [u8]) -> Result<Self> {
        let text = text.trim_ascii();
        if text.starts_with(b":") {
            let end = text.iter().position(u8::is_ascii_whitespace).unwrap_or(text.len());
            return Self::command(&String::from_utf8_lossy(&text[..end]), text[end..].trim_ascii());
        }
        let is_blank = |line: &[u8]| matches!(line.trim_ascii(), [] | [b'#', ..]);
        if text.split(|byte| *byte == b'\n').all(is_blank) {
            return Ok(Self::Nothing);
        }
        let length = text.iter().take_while(|byte| is_in_name(char::from(**byte))).count();
        let name = String::from_utf8_lossy(&text[..length]);
        Ok(match text[length..].trim_ascii().strip_prefix(b"=") {
            Some(value) if is_name(&name) && !value.starts_with(b"=") => {
                Self::Define(Definition::Bind(name.into(), value.trim_ascii().into()))
            }
            _ => Self::Show(text),
        })
    }

    /// The Nix code in it.
    pub(super) fn code(&self) -> Option<&[u8]> {
        match self {
            Self::Show(code) | Self::Print(code) | Self::Type(code) | Self::Build(code) => {
                Some(code)
            }
            Self::Define(Definition::Bind(_, code) | Definition::Add(code)) => Some(code),
            _ => None,
        }
    }

    fn command(name: &str, rest: &'a [u8]) -> Result<Self> {
        let Some([short, _, argument, _]) = COMMANDS.iter().find(|row| row[..2].contains(&name))
        else {
            let error = Error::input(format!("there is no command {name}"));
            return Err(error.hint("type :? for a list").into());
        };
        if argument.is_empty() != rest.is_empty() {
            return Err(Error::input(format!("usage: {name} {argument}").trim_end()).into());
        }
        Ok(match *short {
            ":a" => Self::Define(Definition::Add(rest.into())),
            ":b" => Self::Build(rest),
            ":l" => Self::Define(Definition::Load(rest.into())),
            ":p" => Self::Print(rest),
            ":r" => Self::Reload,
            ":t" => Self::Type(rest),
            ":q" => Self::Quit,
            _ => Self::Help,
        })
    }
}

pub(super) fn help() -> String {
    let plain = [("EXPR".into(), "Print a value"), ("NAME = EXPR".into(), "Bind a name")];
    let commands = COMMANDS
        .map(|[short, long, argument, purpose]| (format!("{short}, {long} {argument}"), purpose));
    let rows = plain.into_iter().chain(commands).map(|(form, use_)| format!("  {form:18}{use_}"));
    rows.collect::<Vec<_>>().join("\n")
}

pub(super) fn is_in_name(character: char) -> bool {
    character.is_ascii_alphanumeric() || "_'-".contains(character)
}

/// Whether it can be written without quotes.
pub(super) fn is_name(text: &str) -> bool {
    text.starts_with(|c: char| c.is_ascii_alphabetic() || c == '_') && text.chars().all(is_in_name)
}
