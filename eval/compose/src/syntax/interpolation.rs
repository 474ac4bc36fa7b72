//! Replaces `$NAME`, `${NAME}` and forms such as `${NAME:-default}` with the values of variables.

use crate::context::{Context, MAX_DEPTH};
use crate::error::Result;
use crate::node::{Node, Origin, Value};

/// Returns the value of a variable, or `None` if the variable is not set.
pub(crate) type Lookup<'a> = &'a dyn Fn(&str) -> Option<String>;

/// Interpolates every scalar in a tree. The keys of mappings stay as they are.
pub(crate) fn interpolate_tree(context: &Context, node: &mut Node) -> Result<()> {
    match &mut node.value {
        Value::Plain(text) | Value::Text(text) if text.contains('$') => {
            let lookup = |name: &str| context.variable(&node.origin.scope, name);
            let result = interpolate(context, text, &node.origin, &lookup)?;
            node.origin.template = Some(text.as_str().into());
            node.value = Value::Text(result);
        }
        Value::List(items) => {
            for item in items {
                interpolate_tree(context, item)?;
            }
        }
        Value::Map(entries) => {
            for value in entries.values_mut() {
                interpolate_tree(context, value)?;
            }
        }
        _ => {}
    }
    Ok(())
}

pub(crate) fn interpolate(
    context: &Context,
    template: &str,
    origin: &Origin,
    lookup: Lookup,
) -> Result<String> {
    Interpolator { context, origin, lookup }.expand(template, 0)
}

struct Interpolator<'a> {
    context: &'a Context<'a>,
    origin: &'a Origin,
    lookup: Lookup<'a>,
}

impl Interpolator<'_> {
    /// Expands a template that lies inside `depth` pairs of braces.
    fn expand(&self, template: &str, depth: usize) -> Result<String> {
        if depth > MAX_DEPTH {
            let message = format!("variables are nested more than {MAX_DEPTH} levels deep");
            return Err(self.origin.error(message));
        }
        let mut result = String::new();
        let mut rest = template;
        while let Some((literal, after_dollar)) = rest.split_once('$') {
            result.push_str(literal);
            let (name, after_name) = split_name(after_dollar);
            let value;
            if let Some(inside) = after_dollar.strip_prefix('{') {
                let end = closing_brace(inside).ok_or_else(|| self.syntax_error())?;
                value = self.expand_braces(&inside[..end], depth)?;
                rest = &inside[end + 1..];
            } else if name.is_empty() {
                // `$$` stands for one dollar sign, and so does a `$` that no name follows.
                value = "$".to_owned();
                rest = after_dollar.strip_prefix('$').unwrap_or(after_dollar);
            } else {
                value = self.value_or_warning(name);
                rest = after_name;
            }
            self.context.count_bytes(value.len(), self.origin)?;
            result.push_str(&value);
        }
        result.push_str(rest);
        Ok(result)
    }

    /// Expands the text between `${` and `}`.
    fn expand_braces(&self, inside: &str, depth: usize) -> Result<String> {
        let (name, modifier) = split_name(inside);
        if name.is_empty() {
            return Err(self.syntax_error());
        }
        if modifier.is_empty() {
            return Ok(self.value_or_warning(name));
        }
        let mut value = (self.lookup)(name);
        // With a colon, an empty variable counts as a variable that is not set.
        let after_colon = modifier.strip_prefix(':');
        if after_colon.is_some() {
            value = value.filter(|value| !value.is_empty());
        }
        match (after_colon.unwrap_or(modifier).split_at_checked(1), value) {
            (Some(("-" | "?", _)), Some(value)) => Ok(value),
            (Some(("-", word)), None) | (Some(("+", word)), Some(_)) => {
                self.expand(word, depth + 1)
            }
            (Some(("+", _)), None) => Ok(String::new()),
            (Some(("?", reason)), None) => {
                // The reason is not interpolated, because a message must not reveal any value.
                let separator = if reason.is_empty() { "" } else { ": " };
                let message = format!("the variable {name} needs a value{separator}{reason}");
                Err(self.origin.error(message).with_hint("set it in `.env` or in the environment"))
            }
            _ => Err(self.syntax_error()),
        }
    }

    fn value_or_warning(&self, name: &str) -> String {
        (self.lookup)(name).unwrap_or_else(|| {
            let message = format!("the variable {name} is not set, so it counts as empty");
            self.context.warn(self.origin, message);
            String::new()
        })
    }

    fn syntax_error(&self) -> crate::Error {
        self.origin
            .error("`${` does not start a valid variable, such as `${NAME}` or `${NAME:-default}`")
            .with_hint("write `$$` for a literal dollar sign")
    }
}

/// Splits `text` after the variable name that it starts with. The name is empty if there is none.
fn split_name(text: &str) -> (&str, &str) {
    if text.starts_with(|c: char| c.is_ascii_digit()) {
        return ("", text);
    }
    let end = text.find(|c: char| !c.is_ascii_alphanumeric() && c != '_');
    text.split_at(end.unwrap_or(text.len()))
}

/// Finds the brace that closes a `${`, given the text after the `${`. A default value may contain
/// pairs of braces. If the braces do not pair up, the last closing brace counts.
fn closing_brace(text: &str) -> Option<usize> {
    let mut open = 0_usize;
    for (offset, byte) in text.bytes().enumerate() {
        match byte {
            b'{' => open += 1,
            b'}' if open == 0 => return Some(offset),
            b'}' => open -= 1,
            _ => {}
        }
    }
    text.rfind('}')
}
