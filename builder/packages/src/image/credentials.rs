//! Finds the user's credentials for a container registry, and turns a registry's challenge into the value of
//! an `Authorization` header.
//!
//! The credentials come from Docker's configuration and its credential helpers, or else from Podman's. They
//! are kept only in memory, and no message quotes them.

use std::collections::HashMap;

use data_encoding::BASE64;
use docker_credential::{CredentialRetrievalError, DockerCredential};
use percent_encoding::{NON_ALPHANUMERIC, utf8_percent_encode};

/// The credentials for one registry.
pub(super) enum Credentials {
    Password {
        user: String,
        password: String,
    },
    /// An OAuth 2 refresh token, which the registry's token service exchanges for access tokens.
    IdentityToken(String),
    /// There are none. The text says why, if something has failed, and is otherwise empty.
    Missing(String),
}

/// What a registry asks for in the header `WWW-Authenticate`.
#[derive(Debug, PartialEq)]
pub(super) enum Challenge {
    Basic,
    /// The client has to get a token from the service at the URL `realm`.
    Bearer {
        realm: String,
        service: Option<String>,
    },
}

impl Credentials {
    /// Looks up the credentials for `server`, which is a registry's name in Docker's configuration.
    pub(super) fn find(server: &str) -> Self {
        let found = docker_credential::get_credential(server)
            .or_else(|error| docker_credential::get_podman_credential(server).map_err(|_| error));
        match found {
            Ok(DockerCredential::UsernamePassword(user, password)) => {
                Self::Password { user, password }
            }
            Ok(DockerCredential::IdentityToken(token)) => Self::IdentityToken(token),
            Err(CredentialRetrievalError::HelperFailure { helper, .. }) => {
                Self::Missing(format!("the credential helper {helper} gave none"))
            }
            Err(
                CredentialRetrievalError::HelperCommunicationError
                | CredentialRetrievalError::MalformedHelperResponse,
            ) => Self::Missing(
                "the credential helper in Docker's config.json could not be run".into(),
            ),
            Err(_) => Self::Missing(String::new()),
        }
    }

    /// Returns the value of an `Authorization` header with the password, if there is one.
    pub(super) fn basic_authorization(&self) -> Option<String> {
        let Self::Password { user, password } = self else { return None };
        Some(format!("Basic {}", BASE64.encode(format!("{user}:{password}").as_bytes())))
    }
}

impl Challenge {
    /// Parses a header such as `Bearer realm="https://auth.example.org/token",service="registry"`.
    pub(super) fn parse(header: &str) -> Option<Self> {
        let (scheme, mut rest) = header.trim().split_once(' ').unwrap_or((header.trim(), ""));
        if scheme.eq_ignore_ascii_case("basic") {
            return Some(Self::Basic);
        }
        let mut parameters = HashMap::new();
        while let Some((name, after)) = rest.split_once('=') {
            let (value, after) = match after.strip_prefix('"') {
                Some(quoted) => quoted.split_once('"')?,
                None => after.split_once(',').unwrap_or((after, "")),
            };
            parameters.insert(name.trim_matches([' ', ',']).to_ascii_lowercase(), value.to_owned());
            rest = after;
        }
        let realm = parameters.remove("realm").filter(|_| scheme.eq_ignore_ascii_case("bearer"))?;
        Some(Self::Bearer { realm, service: parameters.remove("service") })
    }
}

/// Encodes the query of a URL, or the body of a form.
pub(super) fn encode_form(fields: &[(&str, &str)]) -> String {
    let encode = |(name, value): &(&str, &str)| {
        format!("{name}={}", utf8_percent_encode(value, NON_ALPHANUMERIC))
    };
    fields.iter().map(encode).collect::<Vec<_>>().join("&")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_challenge_may_have_commas_inside_its_quotes() {
        let header =
            r#"Bearer scope="repository:a:pull,push", realm="https://a/t?x=1",service=hub"#;
        let expected =
            Challenge::Bearer { realm: "https://a/t?x=1".into(), service: Some("hub".into()) };
        assert_eq!(Challenge::parse(header), Some(expected));
        assert_eq!(Challenge::parse(r#"Basic realm="r""#), Some(Challenge::Basic));
        assert_eq!(Challenge::parse(r#"Negotiate realm="r""#), None);
        assert_eq!(Challenge::parse(r#"Bearer realm="open"#), None);
    }
}
