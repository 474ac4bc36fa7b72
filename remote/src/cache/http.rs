//! A cache behind HTTP or HTTPS.

use std::io::ErrorKind;
use std::time::Duration;

use store_core::{Error, Result};
use store_http as http;
use url::{Position, Url};

use super::{Answer, PATIENCE, Transport, content_type};

/// The pauses before further attempts. A build waits for a download, so that has fewer.
const BEFORE_GET: [Duration; 1] = [Duration::from_millis(100)];
const BEFORE_PUT: [Duration; 3] =
    [Duration::from_millis(200), Duration::from_secs(1), Duration::from_secs(4)];

pub(super) struct Http {
    /// With any credentials, and without a slash at its end.
    base: String,
}

impl Http {
    /// Nix's parameters, such as `priority`, mean nothing to the server.
    pub(super) fn new(url: &Url) -> Self {
        Self { base: url[..Position::AfterPath].trim_end_matches('/').to_owned() }
    }

    fn url(&self, name: &str) -> String {
        // An archive's name may have a query. In any other, the mark is part of an object's name.
        let name = if name.ends_with(".json") { &name.replace('?', "%3F") } else { name };
        format!("{}/{name}", self.base)
    }

    fn failure(&self, cause: &ureq::Error) -> Error {
        let error = match cause {
            ureq::Error::StatusCode(413) => {
                Error::host("it is over the server's limit on sizes (413)")
            }
            ureq::Error::StatusCode(507) => Error::host("the server has no room (507)"),
            ureq::Error::StatusCode(status) => Error::host(format!("the server answers {status}")),
            ureq::Error::Timeout(_) => Error::host("the server does not answer in time"),
            ureq::Error::Io(cause) => Error::host(cause),
            _ => Error::host(cause.to_string().replace(&self.base, "")),
        };
        let advice = match cause {
            ureq::Error::StatusCode(401) if self.base.contains('@') => Some("check the token in its URL".into()),
            ureq::Error::StatusCode(403) => {
                Some("a push needs a token that may write and, where the server requires one, a key that it trusts".into())
            }
            ureq::Error::StatusCode(405) => Some("check the URL's path, and that the server takes PUT".into()),
            _ => http::advice(cause),
        };
        advice.into_iter().fold(error, Error::hint)
    }
}

impl Transport for Http {
    fn get(&self, name: &str) -> Result<Answer> {
        match retrying(&BEFORE_GET, || http::get_within(&self.url(name), PATIENCE)) {
            Ok(body) => Ok(Answer::Found(Box::new(body))),
            Err(ureq::Error::StatusCode(404 | 410)) => Ok(Answer::Missing),
            Err(cause @ ureq::Error::StatusCode(403)) => {
                Ok(Answer::Forbidden(self.failure(&cause)))
            }
            Err(cause) => Err(self.failure(&cause)),
        }
    }

    fn put(&self, name: &str, bytes: &[u8]) -> Result<()> {
        retrying(&BEFORE_PUT, || http::put(&self.url(name), content_type(name), bytes))
            .map_err(|cause| self.failure(&cause))
    }
}

fn retrying<T>(
    pauses: &[Duration],
    request: impl Fn() -> Result<T, ureq::Error>,
) -> Result<T, ureq::Error> {
    use ErrorKind::{BrokenPipe, ConnectionAborted, ConnectionReset, UnexpectedEof};
    for pause in pauses {
        match request() {
            Err(ureq::Error::StatusCode(408 | 429 | 500 | 502..=504)) => {}
            Err(ureq::Error::Io(cause))
                if matches!(
                    cause.kind(),
                    BrokenPipe | ConnectionAborted | ConnectionReset | UnexpectedEof
                ) => {}
            result => return result,
        }
        std::thread::sleep(*pause);
    }
    request()
}
