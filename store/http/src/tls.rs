//! Chooses the certificate authorities that HTTPS requests trust.
//!
//! As in Nix, the file that `NIX_SSL_CERT_FILE` names takes precedence. Without that variable the
//! platform's verifier is used, which reads `SSL_CERT_FILE` or else the host's certificates.

use std::ffi::OsString;
use std::sync::Arc;
use std::{env, fs};

use ureq::tls::{PemItem, RootCerts, TlsConfig, parse_pem};

const NIX_CERT_VARIABLE: &str = "NIX_SSL_CERT_FILE";

pub(crate) fn config() -> TlsConfig {
    #[expect(deprecated, reason = "its successor, aws-lc, takes minutes to compile")]
    let provider = rustls::crypto::ring::default_provider();
    TlsConfig::builder()
        .root_certs(root_certificates())
        .unversioned_rustls_crypto_provider(Arc::new(provider))
        .build()
}

/// Returns what the user can do when a server's certificate is rejected.
pub(crate) fn hint() -> String {
    for variable in [NIX_CERT_VARIABLE, "SSL_CERT_FILE"] {
        let Some(file) = non_empty_variable(variable) else { continue };
        let name = file.display();
        return match fs::read(&file) {
            Ok(_) => format!("check the certificates in {name}, which {variable} names"),
            Err(cause) => format!("cannot read {name}, which {variable} names: {cause}"),
        };
    }
    "to trust an authority of your own, name its file in SSL_CERT_FILE".into()
}

/// An unreadable certificate file counts as an empty one: HTTPS then fails, but plain HTTP works.
fn root_certificates() -> RootCerts {
    let Some(file) = non_empty_variable(NIX_CERT_VARIABLE) else {
        return RootCerts::PlatformVerifier;
    };
    let pem = fs::read(file).unwrap_or_default();
    let mut certificates = Vec::new();
    for item in parse_pem(&pem).map_while(Result::ok) {
        if let PemItem::Certificate(certificate) = item {
            certificates.push(certificate);
        }
    }
    RootCerts::new_with_certs(&certificates)
}

fn non_empty_variable(name: &str) -> Option<OsString> {
    env::var_os(name).filter(|value| !value.is_empty())
}
