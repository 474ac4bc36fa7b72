//! Downloads over HTTP and HTTPS, with the host's certificates and the usual proxy variables.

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

static AGENT: LazyLock<ureq::Agent> = LazyLock::new(|| {
    #[expect(deprecated, reason = "its successor, aws-lc, takes minutes to compile")]
    let cryptography = rustls::crypto::ring::default_provider();
    let tls = TlsConfig::builder()
        .root_certs(authorities())
        .unversioned_rustls_crypto_provider(Arc::new(cryptography));
    let config = ureq::Agent::config_builder().tls_config(tls.build());
    let config = config.redirect_auth_headers(RedirectAuthHeaders::SameHost);
    config.timeout_connect(Some(PATIENCE)).timeout_recv_response(Some(PATIENCE)).build().into()
});

/// A body that fails once the server has been silent for too long. ureq can limit only the time
/// for the whole, which no size of download would fit, so a thread does the waiting.
struct Body {
    chunks: Receiver<io::Result<Vec<u8>>>,
    current: Cursor<Vec<u8>>,
    patience: Duration,
}

/// The body of the answer to a GET.
pub(crate) fn get(url: &str) -> Result<impl Read + use<>, ureq::Error> {
    let mut request = AGENT.get(url);
    if let Some(credentials) = request.uri_ref().and_then(netrc::authorization) {
        request = request.header("Authorization", credentials);
    }
    Ok(Body::new(request.call()?.into_body().into_reader(), PATIENCE))
}

/// What the user can do about a failure of [`get`].
pub(crate) fn advice(error: &ureq::Error) -> Option<String> {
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
