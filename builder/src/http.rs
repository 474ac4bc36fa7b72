//! Downloads over HTTP and HTTPS, with the host's certificates and the usual proxy variables.

use std::io::{self, BufRead, Cursor, Read};
use std::sync::mpsc::{self, Receiver, RecvTimeoutError};
use std::sync::{Arc, LazyLock};
use std::time::Duration;

use ureq::tls::{RootCerts, TlsConfig};

const PATIENCE: Duration = Duration::from_secs(30);

static AGENT: LazyLock<ureq::Agent> = LazyLock::new(|| {
    #[expect(deprecated, reason = "its successor, aws-lc, takes minutes to compile")]
    let cryptography = rustls::crypto::ring::default_provider();
    let tls = TlsConfig::builder()
        .root_certs(RootCerts::PlatformVerifier)
        .unversioned_rustls_crypto_provider(Arc::new(cryptography));
    let config = ureq::Agent::config_builder().tls_config(tls.build());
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
    Ok(Body::new(AGENT.get(url).call()?.into_body().into_reader(), PATIENCE))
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
