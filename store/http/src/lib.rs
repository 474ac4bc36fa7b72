//! The workspace's HTTP and HTTPS client, for downloads and binary caches.
//!
//! [`HttpClient`] makes blocking requests through one connection pool that the whole process shares. It
//! honours the usual proxy variables, trusts the host's certificate authorities, and takes passwords
//! from the URL or from `.netrc`. Its failures are [`HttpError`]s, so callers need not know that the
//! library underneath is `ureq`.

mod body;
mod error;
mod netrc;
mod tls;

use std::sync::LazyLock;
use std::time::Duration;

use ureq::config::RedirectAuthHeaders;

pub use crate::body::ResponseBody;
pub use crate::error::{HttpError, HttpErrorKind};

const DEFAULT_TIMEOUT: Duration = Duration::from_secs(30);
/// An upload times out if it is slower than this many bytes a second.
const MIN_UPLOAD_RATE: u64 = 16 << 10;
/// How long a server may take to store an upload after it has received the last byte.
const UPLOAD_RESPONSE_TIMEOUT: Duration = Duration::from_secs(300);
/// A larger upload waits for `100 Continue`, so that a server can refuse it before it is sent.
const EXPECT_CONTINUE_THRESHOLD: usize = 1 << 20;
/// How much of the response to an upload is read, so that the connection can be reused.
const MAX_UPLOAD_RESPONSE_SIZE: u64 = 64 << 10;

/// The connection pool and the settings that all requests share.
static AGENT: LazyLock<ureq::Agent> = LazyLock::new(|| {
    ureq::Agent::config_builder()
        .tls_config(tls::config())
        .redirect_auth_headers(RedirectAuthHeaders::SameHost)
        .max_idle_connections(64)
        .max_idle_connections_per_host(32)
        .build()
        .into()
});

/// Makes HTTP requests. A client holds only its timeout, so it is free to create and to copy.
#[derive(Clone, Copy, Debug)]
pub struct HttpClient {
    timeout: Duration,
}

impl Default for HttpClient {
    fn default() -> Self {
        Self::with_timeout(DEFAULT_TIMEOUT)
    }
}

impl HttpClient {
    /// Creates a client whose requests fail when the server has been silent for `timeout`. The total
    /// duration of a download is not limited.
    pub const fn with_timeout(timeout: Duration) -> Self {
        Self { timeout }
    }

    /// Sends a GET request, follows redirects, and returns the body. A 4xx or 5xx status is an error.
    pub fn get(&self, url: &str) -> Result<ResponseBody, HttpError> {
        let response = self.prepare(AGENT.get(url)).call().map_err(HttpError::new)?;
        Ok(ResponseBody::new(response.into_body().into_reader(), self.timeout))
    }

    /// Uploads `body` with a PUT request. Any status other than 2xx is an error.
    pub fn put(&self, url: &str, content_type: &str, body: &[u8]) -> Result<(), HttpError> {
        let mut request = self.prepare(AGENT.put(url)).content_type(content_type);
        if body.len() > EXPECT_CONTINUE_THRESHOLD {
            request = request.header("Expect", "100-continue");
        }
        let send_timeout = self.send_timeout(body);
        let request = request
            .config()
            .timeout_send_body(Some(send_timeout))
            .timeout_recv_response(Some(send_timeout + UPLOAD_RESPONSE_TIMEOUT))
            // Following a redirect would turn the PUT into a GET.
            .max_redirects(0)
            .build();
        let mut response = request.send(body).map_err(HttpError::new)?;
        let _ = response.body_mut().with_config().limit(MAX_UPLOAD_RESPONSE_SIZE).read_to_vec();
        if !response.status().is_success() {
            return Err(HttpError::new(ureq::Error::StatusCode(response.status().as_u16())));
        }
        Ok(())
    }

    /// Adds the server's password and this client's timeout to a request.
    fn prepare<B>(&self, mut request: ureq::RequestBuilder<B>) -> ureq::RequestBuilder<B> {
        if let Some(credentials) = request.uri_ref().and_then(netrc::authorization_header) {
            request = request.header("Authorization", credentials);
        }
        let timeout = Some(self.timeout);
        request.config().timeout_connect(timeout).timeout_recv_response(timeout).build()
    }

    fn send_timeout(&self, body: &[u8]) -> Duration {
        self.timeout + Duration::from_secs(body.len() as u64 / MIN_UPLOAD_RATE)
    }
}

/// Fails if `offline` is set. `download` names what would be downloaded, for the error message.
pub fn check_online(download: &str, offline: bool) -> store_core::Result<()> {
    if offline {
        let message = format!("{download} has to be downloaded, and --offline forbids it");
        return Err(store_core::Error::host(message).hint("run once without --offline"));
    }
    Ok(())
}

/// Returns `url` without its user name and password, either of which may be a secret token.
pub fn redact_credentials(url: &str) -> String {
    let Some((scheme, rest)) = url.split_once("://") else { return url.to_owned() };
    let authority = rest.split('/').next().unwrap_or(rest);
    let host_start = authority.rfind('@').map_or(0, |at_sign| at_sign + 1);
    format!("{scheme}://{}", &rest[host_start..])
}

#[cfg(test)]
mod tests {
    use std::io::{BufRead, BufReader, Write};
    use std::net::TcpListener;
    use std::thread;

    use super::*;

    /// Starts a server on loopback that answers one request with `status`, and returns its URL.
    fn serve_once(status: u16) -> String {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let url = format!("http://{}/", listener.local_addr().unwrap());
        thread::spawn(move || {
            let (mut stream, _) = listener.accept().unwrap();
            let mut lines = BufReader::new(&stream).lines();
            while !lines.next().unwrap().unwrap().is_empty() {}
            let headers = "Content-Length: 4\r\nConnection: close";
            write!(stream, "HTTP/1.1 {status} Status\r\n{headers}\r\n\r\nbody").unwrap();
        });
        url
    }

    #[test]
    fn get_fails_with_the_status_of_an_error_response() {
        let error = HttpClient::default().get(&serve_once(503)).err().unwrap();
        assert_eq!(error.kind(), HttpErrorKind::Status(503));
        assert_eq!(error.to_string(), "the server answers 503");
        assert!(error.is_transient());
    }

    #[test]
    fn only_the_credentials_of_a_url_are_redacted() {
        assert_eq!(redact_credentials("https://me:a@b@host/c@d"), "https://host/c@d");
        assert_eq!(redact_credentials("git@host:path"), "git@host:path");
    }
}
