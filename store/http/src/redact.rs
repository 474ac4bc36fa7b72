//! Removes the credentials from a URL, so that a message can quote it. The URL may be malformed, because the
//! message may be the one that says so.

/// Returns `url` without its user name and password, either of which may be a secret token.
///
/// An unescaped `/` in the credentials makes their end look like a path with an `@` in it. So if the path
/// has an `@`, all that comes before the last one is replaced with `***`, unless each `@` clearly starts an
/// npm scope. A local path and an address of the form `USER@HOST:PATH` stay as they are.
pub fn redact_credentials(url: &str) -> String {
    let Some((before_at_sign, after_at_sign)) = url.rsplit_once('@') else { return url.to_owned() };
    if let Some((scheme, rest)) = url.split_once("://")
        && scheme.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"+-.".contains(&byte))
    {
        let address = skip_credentials(rest);
        let is_local = matches!(scheme, "file" | "git+file") && rest.starts_with('/');
        if is_local || !address.contains('@') || has_only_npm_scopes(address) {
            return format!("{scheme}://{address}");
        }
        return format!("{scheme}://***@{after_at_sign}");
    }
    let is_path = ["/", "./", "../", "file:/"].iter().any(|start| url.starts_with(start));
    let is_ssh_address = !before_at_sign.contains([':', '/']) && after_at_sign.contains(':');
    if is_path || is_ssh_address { url.to_owned() } else { after_at_sign.to_owned() }
}

/// Returns a well-formed `url` without its user name and password, and with its whole path. This is for
/// comparing URLs. A message needs [`redact_credentials`].
pub fn strip_credentials(url: &str) -> String {
    match url.split_once("://") {
        Some((scheme, rest)) => format!("{scheme}://{}", skip_credentials(rest)),
        None => url.to_owned(),
    }
}

/// Returns the host and all that follows it, given the part of a URL after `://`.
fn skip_credentials(rest: &str) -> &str {
    let authority = rest.split('/').next().unwrap_or(rest);
    &rest[authority.rfind('@').map_or(0, |at_sign| at_sign + 1)..]
}

/// Whether `address` starts with what is clearly a server, and each `@` in it is part of a `/@SCOPE/`.
fn has_only_npm_scopes(address: &str) -> bool {
    let Some((server, path)) = address.split_once('/') else { return false };
    let Some((directories, file)) = path.rsplit_once('/') else { return false };
    // A name with a dot or a port could be the real host, after credentials that end in a slash.
    let is_scope =
        |segment: &str| segment.strip_prefix('@').is_some_and(|name| is_word(name, "-_"));
    is_clearly_a_server(server)
        && !file.contains('@')
        && directories.split('/').all(|segment| is_scope(segment) || is_word(segment, "-_."))
}

/// Whether `text` is a host with an optional port, and is unlikely to be the start of some credentials.
fn is_clearly_a_server(text: &str) -> bool {
    let host = match text.rsplit_once(':') {
        Some((host, port)) if port.parse::<u16>().is_ok() => host,
        _ => text,
    };
    let is_ipv6 = host.starts_with('[') && host.ends_with(']');
    is_ipv6 || host == "localhost" || (host.contains('.') && is_word(host, "-."))
}

/// Whether `text` is not empty, and consists of ASCII letters, digits and characters of `punctuation`.
fn is_word(text: &str, punctuation: &str) -> bool {
    !text.is_empty() && text.chars().all(|c| c.is_ascii_alphanumeric() || punctuation.contains(c))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn credentials_are_removed_even_from_a_malformed_url() {
        for (url, expected) in [
            ("https://me:a@b@host/c", "https://host/c"),
            ("https://me:12?34@host/x", "https://host/x"),
            ("https://to#ken@host/x", "https://host/x"),
            ("https://me:secret@npm.example/@scope/a", "https://npm.example/@scope/a"),
            ("me:secret@host/debian", "host/debian"),
            ("me:sec://ret@host:80", "host:80"),
            ("https:/me:secret@host", "host"),
            ("token@host/debian", "host/debian"),
            ("to/ken@host:80", "host:80"),
        ] {
            assert_eq!(redact_credentials(url), expected);
        }
    }

    #[test]
    fn what_may_be_credentials_with_a_slash_is_hidden() {
        for credentials in [
            "me:sec/ret",
            "me:/secret",
            "me:12/34",
            "me:12/",
            "me:a@b/c",
            "me:1?2/3#4",
            "me@example.org:sec/ret",
            "first.last:12/34",
            "to/ken",
            "to.k/en",
            "/token",
            "token/",
        ] {
            for address in ["host", "host/x", "host.example:8443/x/y"] {
                let url = format!("https://{credentials}@{address}");
                assert_eq!(redact_credentials(&url), format!("https://***@{address}"), "{url}");
            }
        }
        assert_eq!(redact_credentials("https://to.ken/@a.example/x"), "https://***@a.example/x");
    }

    #[test]
    fn an_at_sign_that_clearly_ends_no_credentials_stays() {
        for url in [
            "git@host:path",
            "https://npm.example/@scope/a/-/a-1.0.tgz",
            "https://npm.example:8443/api/@scope/a",
            "http://[::1]:80/@scope/a",
            "file:///a:b@c",
            "file:/a@b",
            "/a@b",
        ] {
            assert_eq!(redact_credentials(url), url);
        }
    }

    #[test]
    fn stripping_keeps_the_whole_path() {
        assert_eq!(strip_credentials("https://me:a@b@host/c@d"), "https://host/c@d");
        assert_eq!(strip_credentials("file:/a@b"), "file:/a@b");
    }
}
