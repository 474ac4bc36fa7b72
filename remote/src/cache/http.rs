//! Reads and writes a Nix-style binary cache on an HTTP or HTTPS server, with GET and PUT.

use hyper::Request;
use store_core::{CancellationToken, Error, Result};
use store_http::{HttpClient, HttpError, HttpErrorKind, ResponseBody, block_on};
use url::{Position, Url};

use super::{GetResponse, NETWORK_TIMEOUT, Transport, content_type};

pub(super) struct HttpTransport {
    /// The cache's URL, including any credentials, and without a trailing slash.
    base_url: String,
}

impl HttpTransport {
    /// Drops the URL's query, because parameters such as Nix's `priority` are meant for the client.
    pub(super) fn new(url: &Url) -> Self {
        Self { base_url: url[..Position::AfterPath].trim_end_matches('/').to_owned() }
    }

    fn url(&self, name: &str) -> String {
        // A JSON file, such as a build's signed result, is named after a store path, in which `?` is an
        // ordinary character. The name of a NAR comes from a narinfo's `URL` field, in which `?` starts a
        // query.
        let name = if name.ends_with(".json") { &name.replace('?', "%3F") } else { name };
        format!("{}/{name}", self.base_url)
    }

    /// Downloads a file from the cache's server, with the password from `url` or else from `.netrc`.
    fn get_url(&self, url: &str, cancellation: &CancellationToken) -> Result<GetResponse> {
        let client = HttpClient::with_timeout(NETWORK_TIMEOUT).cancelled_by(cancellation);
        match client.get(url) {
            Ok(body) => Ok(found(body)),
            Err(cause) => match cause.kind() {
                HttpErrorKind::Status(404 | 410) => Ok(GetResponse::Missing),
                HttpErrorKind::Status(403) => {
                    Ok(GetResponse::Forbidden(self.describe(cause).hint(
                        "use a token that may read; a push needs a token that may write as well",
                    )))
                }
                _ => Err(self.describe(cause)),
            },
        }
    }

    /// Converts an error, with messages and hints that are specific to binary caches.
    fn describe(&self, cause: HttpError) -> Error {
        let kind = cause.kind();
        let mut error = Error::from(cause);
        match kind {
            HttpErrorKind::Status(413) => {
                error.message = "it is larger than the server's size limit (413)".into();
            }
            HttpErrorKind::Status(507) => error.message = "the server has no room (507)".into(),
            _ => {}
        }
        match kind {
            HttpErrorKind::Status(401) if self.base_url.contains('@') => error.hint("check the token in its URL"),
            HttpErrorKind::Status(403) => error.hint(
                "a push needs a token that may write; some servers also need a signature by a key that they trust",
            ),
            HttpErrorKind::Status(405) => error.hint("check the URL's path, and that the server takes PUT"),
            _ => error,
        }
    }
}

impl Transport for HttpTransport {
    fn get(&self, name: &str, cancellation: &CancellationToken) -> Result<GetResponse> {
        self.get_url(&self.url(name), cancellation)
    }

    fn get_absolute(&self, url: &Url, cancellation: &CancellationToken) -> Result<GetResponse> {
        match Url::parse(&self.base_url) {
            Ok(mut with_credentials) if with_credentials.origin() == url.origin() => {
                with_credentials.set_path(url.path());
                with_credentials.set_query(url.query());
                self.get_url(with_credentials.as_str(), cancellation)
            }
            _ => get_without_credentials(url, cancellation),
        }
    }

    fn get_from_top(&self, path: &str, cancellation: &CancellationToken) -> Result<GetResponse> {
        let base_url = Url::parse(&self.base_url).expect("it is the start of a valid URL");
        self.get_url(&format!("{}{path}", &base_url[..Position::BeforePath]), cancellation)
    }

    fn put(&self, name: &str, bytes: &[u8]) -> Result<()> {
        HttpClient::default()
            .put(&self.url(name), content_type(name), bytes)
            .map_err(|cause| self.describe(cause))
    }
}

/// Downloads a file from another server, which a narinfo has named. That server gets no password of ours, not
/// even one from `.netrc`, because a cache could otherwise expose a password by naming an `http://` URL.
pub(super) fn get_without_credentials(
    url: &Url,
    cancellation: &CancellationToken,
) -> Result<GetResponse> {
    // The rest of the URL is left out of messages, because its query may hold a signature.
    let server = url.origin().ascii_serialization();
    let request = Request::get(url.as_str())
        .body(&b""[..])
        .map_err(|cause| Error::failure(&cause).with_source(cause).during(&server))?;
    let client = HttpClient::with_timeout(NETWORK_TIMEOUT).cancelled_by(cancellation);
    let response = block_on(cancellation, client.send(request))?
        .map_err(|cause| Error::from(cause).during(&server))?;
    match response.status().as_u16() {
        200..=299 => Ok(found(response.into_body())),
        404 | 410 => Ok(GetResponse::Missing),
        status => Err(Error::host(format!("the server answers {status}")).during(&server)),
    }
}

fn found(body: ResponseBody) -> GetResponse {
    let encoding = body.encoding().map(str::to_owned);
    GetResponse::Found { body: Box::new(body), encoding }
}
