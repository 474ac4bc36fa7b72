//! Downloads over HTTP and HTTPS, with the host's certificates and the usual proxy variables.

use std::io::Read;
use std::sync::{Arc, LazyLock};
use std::time::Duration;

use ureq::tls::{RootCerts, TlsConfig};

const PATIENCE: Option<Duration> = Some(Duration::from_secs(30));

static AGENT: LazyLock<ureq::Agent> = LazyLock::new(|| {
    #[expect(deprecated, reason = "its successor, aws-lc, takes minutes to compile")]
    let cryptography = rustls::crypto::ring::default_provider();
    let tls = TlsConfig::builder()
        .root_certs(RootCerts::PlatformVerifier)
        .unversioned_rustls_crypto_provider(Arc::new(cryptography));
    let config = ureq::Agent::config_builder().tls_config(tls.build());
    config.timeout_connect(PATIENCE).timeout_recv_response(PATIENCE).build().into()
});

/// The body of the answer to a GET.
pub(crate) fn get(url: &str) -> Result<impl Read + use<>, ureq::Error> {
    Ok(AGENT.get(url).call()?.into_body().into_reader())
}
