//! The access tokens of the cache server, which decide who may read and who may write.

use std::collections::HashMap;
use std::fs;
use std::path::{Path, PathBuf};

use data_encoding::BASE64;
use hyper::StatusCode;
use hyper::header::HeaderValue;
use store_core::{Context, Error, ErrorCategory, Result, files};

use super::error::RequestError;
use crate::keys::random_token;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Permission {
    Read,
    /// This includes the permission to read.
    Write,
}

pub struct AccessTokens {
    /// The permission of each token, by the token's BLAKE3 hash. Hashes are compared instead of tokens, so
    /// that the duration of a lookup reveals nothing about the tokens.
    permissions: HashMap<[u8; 32], Permission>,
    /// Whether reading needs no token.
    public_reads: bool,
}

impl AccessTokens {
    /// Reads a token file. Each line is `read TOKEN`, `write TOKEN`, or a bare token that may write. A word
    /// that starts with `#` starts a comment.
    pub fn read(file: &Path, public_reads: bool) -> Result<Self> {
        let bytes = fs::read(file)
            .path_context("read", file)
            .map_err(|error| error.with_category(ErrorCategory::Input))?;
        Self::parse(&String::from_utf8_lossy(&bytes), file, public_reads).map_err(|error| {
            error.hint("write a line 'write TOKEN' or 'read TOKEN' for each token")
        })
    }

    /// No error quotes a line of the file, because the line may contain a token.
    fn parse(text: &str, file: &Path, public_reads: bool) -> Result<Self> {
        let mut permissions = HashMap::new();
        for (number, line) in (1..).zip(text.trim_start_matches('\u{feff}').lines()) {
            let invalid = |problem| Error::input(format!("{}:{number}: {problem}", file.display()));
            let words: Vec<_> =
                line.split_whitespace().take_while(|word| !word.starts_with('#')).collect();
            let (permission, token) = match words[..] {
                [] => continue,
                ["read" | "write"] => return Err(invalid("the token is missing")),
                ["read", token] => (Permission::Read, token),
                ["write", token] | [token] => (Permission::Write, token),
                _ => return Err(invalid("the line is not `TOKEN`, `read TOKEN` or `write TOKEN`")),
            };
            if !token.bytes().all(|byte| byte.is_ascii_graphic()) {
                return Err(invalid("a token must be printable ASCII"));
            }
            // A token that is listed twice gets the higher permission.
            let entry =
                permissions.entry(blake3::hash(token.as_bytes()).into()).or_insert(permission);
            *entry = permission.max(*entry);
        }
        if permissions.is_empty() {
            return Err(Error::input(format!("{} has no token", file.display())));
        }
        Ok(Self { permissions, public_reads })
    }

    /// Fails unless a request with this `Authorization` header has the `required` permission.
    pub(super) fn check(
        &self,
        authorization: Option<&HeaderValue>,
        required: Permission,
    ) -> Result<(), RequestError> {
        if required == Permission::Read && self.public_reads {
            return Ok(());
        }
        match authorization.and_then(|header| self.permission_of(header)) {
            Some(permission) if permission >= required => Ok(()),
            Some(_) => Err(RequestError::new(StatusCode::FORBIDDEN, "this token may only read")),
            None => Err(RequestError::new(
                StatusCode::UNAUTHORIZED,
                "this request needs an access token",
            )),
        }
    }

    /// A token can be given with the scheme `Bearer`, or with `Basic` as either the password or the user name.
    fn permission_of(&self, authorization: &HeaderValue) -> Option<Permission> {
        let look_up = |token: &[u8]| self.permissions.get(blake3::hash(token).as_bytes()).copied();
        let (scheme, credentials) = authorization.to_str().ok()?.split_once(' ')?;
        let credentials = credentials.trim().as_bytes();
        if scheme.eq_ignore_ascii_case("bearer") {
            look_up(credentials)
        } else if scheme.eq_ignore_ascii_case("basic") {
            BASE64
                .decode(credentials)
                .ok()?
                .splitn(2, |byte| *byte == b':')
                .filter_map(look_up)
                .max()
        } else {
            None
        }
    }
}

/// Returns the token file that the server uses by default. On first use, creates the file in
/// `state_directory`, with one random token that may write.
pub fn default_token_file(state_directory: &Path) -> Result<PathBuf> {
    let file = state_directory.join("serve-token");
    if !file.exists() {
        files::create_private_directory(state_directory)?;
        files::create_private_file(&file, format!("{}\n", random_token()?).as_bytes())?;
    }
    Ok(file)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn parse(text: &str, public_reads: bool) -> Result<AccessTokens> {
        AccessTokens::parse(text, Path::new("tokens"), public_reads)
    }

    /// Returns the statuses with which a read and a write are answered.
    fn statuses(tokens: &AccessTokens, authorization: &str) -> [u16; 2] {
        let header = HeaderValue::from_str(authorization).unwrap();
        [Permission::Read, Permission::Write].map(|required| {
            tokens
                .check(Some(&header), required)
                .map_or_else(|error| error.status.as_u16(), |()| 200)
        })
    }

    #[test]
    fn each_token_has_its_highest_permission() {
        let tokens =
            parse("\u{feff}read r # comment\n\nwrite w\r\nbare\nwrite both\nread both\n", false)
                .unwrap();
        assert_eq!(statuses(&tokens, "Bearer r"), [200, 403]);
        for token in ["w", "bare", "both"] {
            assert_eq!(statuses(&tokens, &format!("bearer {token}")), [200, 200]);
        }
        for authorization in ["Bearer comment", "Bearer ", "Digest w", "w", ""] {
            assert_eq!(statuses(&tokens, authorization), [401, 401]);
        }
    }

    #[test]
    fn basic_authentication_takes_the_token_as_user_or_as_password() {
        let tokens = parse("read r\nwrite w\n", false).unwrap();
        let basic = |credentials: &str| {
            statuses(&tokens, &format!("Basic {}", BASE64.encode(credentials.as_bytes())))
        };
        assert_eq!([basic("w:"), basic("anyone:w"), basic("r:w")], [[200, 200]; 3]);
        assert_eq!(basic("anyone:wrong"), [401, 401]);
    }

    #[test]
    fn public_reads_do_not_allow_writes() {
        assert_eq!(statuses(&parse("w", true).unwrap(), ""), [200, 401]);
    }

    #[test]
    fn an_invalid_file_is_refused_without_quoting_it() {
        for text in
            ["", "# secret", "write", "admin secret", "write secret more", "write secret\u{e9}"]
        {
            let error = parse(text, false).err().unwrap().to_string();
            assert!(error.starts_with("tokens") && !error.contains("secret"), "{error}");
        }
    }
}
