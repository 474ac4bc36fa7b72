//! Parses what the user types in `store repl`: a Nix expression, a binding, or a command such as `:build`.

use store_core::Error;

use crate::error::Result;

/// One complete input, which may span several lines. The byte strings are Nix code.
pub(super) enum ReplInput<'a> {
    /// Only blank lines and comments.
    Empty,
    /// A bare expression, whose value is printed to a depth of one.
    Show(&'a [u8]),
    /// `:print`, which prints the value in full.
    Print(&'a [u8]),
    Type(&'a [u8]),
    Build(&'a [u8]),
    Define(ScopeChange),
    Reload,
    Help,
    Quit,
}

/// An input that adds variables to the scope. `:reload` executes these again.
pub(super) enum ScopeChange {
    /// `NAME = EXPR`
    Bind { name: String, code: Vec<u8> },
    /// `:add EXPR`
    Add(Vec<u8>),
    /// `:load FILE`
    Load(Vec<u8>),
}

/// A command that starts with a colon.
pub(super) struct ReplCommand {
    short_name: &'static str,
    pub long_name: &'static str,
    /// The name of the argument in the help, or the empty string if the command takes none.
    argument: &'static str,
    description: &'static str,
}

pub(super) const COMMANDS: [ReplCommand; 8] = [
    ReplCommand::new(":a", ":add", "EXPR", "Bring the attributes of a set into scope"),
    ReplCommand::new(":b", ":build", "EXPR", "Build derivations, and print their outputs' paths"),
    ReplCommand::new(":l", ":load", "FILE", "Bring the attributes of a file's value into scope"),
    ReplCommand::new(":p", ":print", "EXPR", "Print a value in full, or a string as it is"),
    ReplCommand::new(":r", ":reload", "", "Read all files again, and keep the bindings"),
    ReplCommand::new(":t", ":type", "EXPR", "Print the type of a value"),
    ReplCommand::new(":q", ":quit", "", "Leave, as Ctrl-D does"),
    ReplCommand::new(":?", ":help", "", "Show this list"),
];

impl<'a> ReplInput<'a> {
    pub(super) fn parse(text: &'a [u8]) -> Result<Self> {
        let text = text.trim_ascii();
        if text.starts_with(b":") {
            let name_length = text.iter().position(u8::is_ascii_whitespace).unwrap_or(text.len());
            let (name, argument) = text.split_at(name_length);
            return Self::parse_command(&String::from_utf8_lossy(name), argument.trim_ascii());
        }
        let is_blank = |line: &[u8]| matches!(line.trim_ascii(), [] | [b'#', ..]);
        if text.split(|byte| *byte == b'\n').all(is_blank) {
            return Ok(Self::Empty);
        }
        let name_length =
            text.iter().take_while(|byte| is_identifier_character(char::from(**byte))).count();
        let (name, rest) = text.split_at(name_length);
        let name = String::from_utf8_lossy(name);
        // `a == b` is an expression, and not a binding.
        if let Some(code) = rest.trim_ascii().strip_prefix(b"=")
            && is_identifier(&name)
            && !code.starts_with(b"=")
        {
            return Ok(Self::Define(ScopeChange::Bind {
                name: name.into(),
                code: code.trim_ascii().into(),
            }));
        }
        Ok(Self::Show(text))
    }

    /// Returns the Nix code in this input, if it has any.
    pub(super) fn code(&self) -> Option<&[u8]> {
        match self {
            Self::Show(code) | Self::Print(code) | Self::Type(code) | Self::Build(code) => {
                Some(code)
            }
            Self::Define(ScopeChange::Bind { code, .. } | ScopeChange::Add(code)) => Some(code),
            _ => None,
        }
    }

    fn parse_command(name: &str, argument: &'a [u8]) -> Result<Self> {
        let Some(command) =
            COMMANDS.iter().find(|command| command.short_name == name || command.long_name == name)
        else {
            return Err(Error::input(format!("there is no command {name}"))
                .hint("type :? for a list")
                .into());
        };
        if command.argument.is_empty() != argument.is_empty() {
            return Err(
                Error::input(format!("usage: {name} {}", command.argument).trim_end()).into()
            );
        }
        Ok(match command.long_name {
            ":add" => Self::Define(ScopeChange::Add(argument.into())),
            ":build" => Self::Build(argument),
            ":load" => Self::Define(ScopeChange::Load(argument.into())),
            ":print" => Self::Print(argument),
            ":reload" => Self::Reload,
            ":type" => Self::Type(argument),
            ":quit" => Self::Quit,
            _ => Self::Help,
        })
    }
}

impl ReplCommand {
    const fn new(
        short_name: &'static str,
        long_name: &'static str,
        argument: &'static str,
        description: &'static str,
    ) -> Self {
        Self { short_name, long_name, argument, description }
    }
}

/// Returns the text that `:help` prints.
pub(super) fn help() -> String {
    let row = |syntax: &str, description: &str| format!("  {syntax:18}{description}");
    let mut rows = vec![row("EXPR", "Print a value"), row("NAME = EXPR", "Bind a name")];
    for ReplCommand { short_name, long_name, argument, description } in COMMANDS {
        rows.push(row(&format!("{short_name}, {long_name} {argument}"), description));
    }
    rows.join("\n")
}

pub(super) fn is_identifier_character(character: char) -> bool {
    character.is_ascii_alphanumeric() || "_'-".contains(character)
}

/// Returns whether a name can be written in Nix without quotes.
pub(super) fn is_identifier(text: &str) -> bool {
    text.starts_with(|first: char| first.is_ascii_alphabetic() || first == '_')
        && text.chars().all(is_identifier_character)
}
