//! Requests over HTTP and HTTPS, with the host's certificates and the usual proxy variables.

mod netrc;

use std::io::{self, BufRead, Cursor, Read};
use std::sync::mpsc::{self, Receiver, RecvTimeoutError};
use std::sync::{Arc, LazyLock};
use std::time::Duration;
use std::{env, fs};

use ureq::config::RedirectAuthHeaders;
use ureq::tls::{PemItem, RootCerts, TlsConfig, parse_pem};

/// As in Nix, it goes before `SSL_CERT_FILE`, which the platform's verifier reads itself.
const NIX_AUTHORITIES: &str = "NIX_SSL_CERT_FILE";
const PATIENCE: Duration = Duration::from_secs(30);
/// In bytes a second.
const SLOWEST_UPLOAD: u64 = 16 << 10;
/// For a server to put an upload away.
const STORING: Duration = Duration::from_secs(300);

static AGENT: LazyLock<ureq::Agent> = LazyLock::new(|| {
    #[expect(deprecated, reason = "its successor, aws-lc, takes minutes to compile")]
    let cryptography = rustls::crypto::ring::default_provider();
    let tls = TlsConfig::builder()
        .root_certs(authorities())
        .unversioned_rustls_crypto_provider(Arc::new(cryptography));
    let config = ureq::Agent::config_builder().tls_config(tls.build());
    let config = config.redirect_auth_headers(RedirectAuthHeaders::SameHost);
    config.max_idle_connections(64).max_idle_connections_per_host(32).build().into()
});

/// A body that fails once the server has been silent for too long. ureq can limit only the time
/// for the whole, which no size of download would fit, so a thread does the waiting.
struct Body {
    chunks: Receiver<io::Result<Vec<u8>>>,
    current: Cursor<Vec<u8>>,
    patience: Duration,
}

/// The body of the answer to a GET.
pub fn get(url: &str) -> Result<impl Read + use<>, ureq::Error> {
    get_within(url, PATIENCE)
}

/// The same, from a server that is never silent for longer than `patience`.
pub fn get_within(url: &str, patience: Duration) -> Result<impl Read + use<>, ureq::Error> {
    Ok(Body::new(prepare(AGENT.get(url), patience).call()?.into_body().into_reader(), patience))
}

pub fn put(url: &str, content_type: &str, bytes: &[u8]) -> Result<(), ureq::Error> {
    let mut request = prepare(AGENT.put(url), PATIENCE).content_type(content_type);
    if bytes.len() > 1 << 20 {
        // So that a refusal comes before the bytes go.
        request = request.header("Expect", "100-continue");
    }
    let sending = PATIENCE + Duration::from_secs(bytes.len() as u64 / SLOWEST_UPLOAD);
    let config = request
        .config()
        .timeout_send_body(Some(sending))
        .timeout_recv_response(Some(sending + STORING));
    // A redirection would turn it into a GET.
    let mut response = config.max_redirects(0).build().send(bytes)?;
    let _ = response.body_mut().with_config().limit(64 << 10).read_to_vec();
    match response.status() {
        status if status.is_success() => Ok(()),
        status => Err(ureq::Error::StatusCode(status.as_u16())),
    }
}

fn prepare<B>(mut request: ureq::RequestBuilder<B>, patience: Duration) -> ureq::RequestBuilder<B> {
    if let Some(credentials) = request.uri_ref().and_then(netrc::authorization) {
        request = request.header("Authorization", credentials);
    }
    request.config().timeout_connect(Some(patience)).timeout_recv_response(Some(patience)).build()
}

/// Fails under `--offline`. `need` is what would be downloaded.
pub fn check_online(need: &str, offline: bool) -> store_core::Result<()> {
    if offline {
        let message = format!("{need} has to be downloaded, and --offline forbids it");
        return Err(store_core::Error::host(message).hint("run once without --offline"));
    }
    Ok(())
}

/// What the user can do about a failure.
pub fn advice(error: &ureq::Error) -> Option<String> {
    match error {
        ureq::Error::StatusCode(401 | 403) => Some(netrc::advice()),
        ureq::Error::StatusCode(_) => None,
        _ if error.to_string().contains("certificate") => Some(certificate_advice()),
        _ => Some("check the URL, the network, and https_proxy if you need a proxy".into()),
    }
}

fn certificate_advice() -> String {
    let named = [NIX_AUTHORITIES, "SSL_CERT_FILE"].into_iter().find_map(|name| {
        let file = env::var_os(name).filter(|file| !file.is_empty())?;
        Some(match fs::read(&file) {
            Ok(_) => format!("check the certificates in {}, which {name} names", file.display()),
            Err(cause) => format!("cannot read {}, which {name} names: {cause}", file.display()),
        })
    });
    named.unwrap_or("to trust an authority of your own, name its file in SSL_CERT_FILE".into())
}

/// A file that cannot be read vouches for no server, and plain HTTP goes on working.
fn authorities() -> RootCerts {
    let Some(file) = env::var_os(NIX_AUTHORITIES).filter(|file| !file.is_empty()) else {
        return RootCerts::PlatformVerifier;
    };
    let text = fs::read(file).unwrap_or_default();
    let certificates = parse_pem(&text).map_while(Result::ok).filter_map(|item| match item {
        PemItem::Certificate(certificate) => Some(certificate),
        _ => None,
    });
    RootCerts::new_with_certs(&certificates.collect::<Vec<_>>())
}

impl Body {
    fn new(mut source: impl Read + Send + 'static, patience: Duration) -> Self {
        let (sender, chunks) = mpsc::sync_channel(4);
        std::thread::spawn(move || {
            let mut buffer = vec![0; 64 << 10];
            loop {
                let chunk = source.read(&mut buffer).map(|length| buffer[..length].to_vec());
                let has_more = chunk.as_ref().is_ok_and(|chunk| !chunk.is_empty());
                if sender.send(chunk).is_err() || !has_more {
                    return;
                }
            }
        });
        Self { chunks, current: Cursor::default(), patience }
    }
}

impl Read for Body {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        if self.current.fill_buf()?.is_empty() {
            self.current = Cursor::new(match self.chunks.recv_timeout(self.patience) {
                Ok(chunk) => chunk?,
                Err(RecvTimeoutError::Disconnected) => Vec::new(),
                Err(RecvTimeoutError::Timeout) => {
                    let message = format!("the server sent nothing for {:?}", self.patience);
                    return Err(io::Error::new(io::ErrorKind::TimedOut, message));
                }
            });
        }
        self.current.read(buffer)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_body_that_stalls_is_an_error() {
        let (silent, _open) = io::pipe().unwrap();
        let mut body = Body::new(b"abc".chain(silent), Duration::from_millis(50));
        assert_eq!(body.read_to_end(&mut Vec::new()).unwrap_err().kind(), io::ErrorKind::TimedOut);
    }
}
