//! Passwords for servers, from the file that `NETRC` names or else from `~/.netrc`.

use std::io::{self, ErrorKind};
use std::path::{Path, PathBuf};
use std::{env, fs};

use data_encoding::BASE64;
use netrc::Netrc;
use ureq::http::Uri;

/// The value of the header. Credentials in the URL itself come first.
pub(super) fn authorization(url: &Uri) -> Option<String> {
    let basic = |pair: &[u8]| format!("Basic {}", BASE64.encode(pair));
    if let Some((own, _)) = url.authority()?.as_str().rsplit_once('@') {
        let pair = if own.contains(':') { own.to_owned() } else { format!("{own}:") };
        return Some(basic(&Vec::from_iter(percent_encoding::percent_decode_str(&pair))));
    }
    let host = url.host()?.trim_matches(['[', ']']);
    // Any expression can name any server, so the entry for all of them is never used.
    let mut entries = read(&file()).ok()?.hosts.into_iter().filter(|(name, _)| name != "default");
    let (_, entry) = entries.find(|(name, _)| name.eq_ignore_ascii_case(host))?;
    Some(basic(format!("{}:{}", entry.login, entry.password).as_bytes()))
}

/// For when a server refuses. Only then does it matter that the file is damaged.
pub(super) fn advice() -> String {
    let file = file();
    match read(&file) {
        Err(cause) if cause.kind() != ErrorKind::NotFound => {
            format!("cannot take a password from {}: {cause}", file.display())
        }
        _ => format!("it may need 'machine HOST login NAME password WORD' in {}", file.display()),
    }
}

fn file() -> PathBuf {
    let named = env::var_os("NETRC").filter(|file| !file.is_empty());
    named.map_or_else(|| env::home_dir().unwrap_or("/".into()).join(".netrc"), PathBuf::from)
}

fn read(file: &Path) -> io::Result<Netrc> {
    // The parser's own message quotes a word of the file, which may be a password.
    let parsed = String::from_utf8_lossy(&fs::read(file)?).parse();
    parsed.map_err(|_| io::Error::other("it is not in the format of .netrc"))
}
