//! Who may read, and who may write.

use std::collections::HashMap;
use std::path::Path;

use data_encoding::BASE64;
use hyper::header::HeaderValue;
use store_core::{Context, Error, ErrorCategory, Result};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Right {
    Read,
    /// And to read.
    Write,
}

pub struct Tokens {
    /// By their hashes, so that the time that a look takes says nothing of them.
    rights: HashMap<[u8; 32], Right>,
    anyone: Option<Right>,
}

impl Tokens {
    /// A line is `read TOKEN`, `write TOKEN`, or just a token that may write.
    pub fn read(file: &Path, anyone_may_read: bool) -> Result<Self> {
        let text = std::fs::read(file)
            .path_context("read", file)
            .map_err(|it| it.with_category(ErrorCategory::Input))?;
        let rights = parse(&String::from_utf8_lossy(&text)).map_err(|place| {
            Error::input(format!("{}{place}", file.display()))
                .hint("write a line 'write TOKEN' or 'read TOKEN' for each token")
        })?;
        Ok(Self { rights, anyone: anyone_may_read.then_some(Right::Read) })
    }

    /// `Bearer` gives a token, and `Basic` gives one as the password or as the user.
    pub(super) fn right(&self, authorization: Option<&HeaderValue>) -> Option<Right> {
        let of = |token: &[u8]| self.rights.get(blake3::hash(token).as_bytes()).copied();
        let (scheme, value) = authorization.and_then(|it| it.to_str().ok()?.split_once(' '))?;
        match value.trim().as_bytes() {
            token if scheme.eq_ignore_ascii_case("bearer") => of(token),
            pair if scheme.eq_ignore_ascii_case("basic") => {
                BASE64.decode(pair).ok()?.splitn(2, |byte| *byte == b':').map(of).max()?
            }
            _ => None,
        }
    }

    pub(super) fn right_of_anyone(&self) -> Option<Right> {
        self.anyone
    }
}

/// No error quotes a line.
fn parse(text: &str) -> Result<HashMap<[u8; 32], Right>, String> {
    let mut rights = HashMap::new();
    for (number, line) in (1..).zip(text.trim_start_matches('\u{feff}').lines()) {
        let words = Vec::from_iter(line.split_whitespace().take_while(|it| !it.starts_with('#')));
        let (right, token) = match words[..] {
            [] => continue,
            ["read" | "write"] => return Err(format!(":{number}: the token is missing")),
            ["read", token] => (Right::Read, token),
            ["write", token] | [token] => (Right::Write, token),
            _ => return Err(format!(":{number}: it is not a token, nor a right and a token")),
        };
        if !token.bytes().all(|byte| byte.is_ascii_graphic()) {
            return Err(format!(":{number}: a token is printable ASCII"));
        }
        let known = rights.entry(blake3::hash(token.as_bytes()).into()).or_insert(right);
        *known = right.max(*known);
    }
    if rights.is_empty() { Err(" has no token".into()) } else { Ok(rights) }
}
