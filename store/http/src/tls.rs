//! Chooses the certificate authorities that TLS connections trust, and loads client certificates.
//!
//! As in Nix, the file that `NIX_SSL_CERT_FILE` names takes precedence. Without that variable,
//! `SSL_CERT_FILE` and `SSL_CERT_DIR` apply, or else the host's own authorities.

mod identity;
mod verifier;

use std::ffi::OsString;
use std::path::Path;
use std::sync::{Arc, LazyLock};
use std::{env, fs};

use rustls::client::{Resumption, WantsClientCert};
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer, ServerName};
use rustls::{ClientConfig, ConfigBuilder, RootCertStore};
use store_core::{Context, Error, ErrorCategory, Result};
use url::Url;

use self::identity::IdentityChooser;
pub(crate) use self::identity::track_handshakes;
use self::verifier::{CertificatePolicy, Verifier};
use crate::settings::{ClientIdentity, TlsSettings};

const NIX_CERT_VARIABLE: &str = "NIX_SSL_CERT_FILE";

/// The authorities that the environment chooses. An unreadable file counts as an empty one, so that the
/// problem is reported with [`hint`] when a certificate is rejected.
static DEFAULT_AUTHORITIES: LazyLock<Arc<RootCertStore>> =
    LazyLock::new(|| root_store(default_authorities()));

/// Returns the certificates of the authorities that this host trusts.
pub fn default_authorities() -> Vec<CertificateDer<'static>> {
    match non_empty_variable(NIX_CERT_VARIABLE) {
        Some(file) => parse_certificates(&fs::read(file).unwrap_or_default()),
        None => rustls_native_certs::load_native_certs().certs,
    }
}

/// The files that the user has given for the connections to one server.
#[derive(Clone, Copy, Default)]
pub struct TlsFiles<'a> {
    /// A PEM file with the authorities to trust instead of those that the environment chooses.
    pub authorities: Option<&'a Path>,
    pub identity: Option<&'a ClientIdentity>,
}

impl TlsFiles<'_> {
    /// Returns the configuration for a server behind the HTTPS proxy at `proxy`. The authorities apply to
    /// both peers, but only the server gets the client certificate. Each request has to run in
    /// [`track_handshakes`].
    pub(crate) fn config_behind_proxy(self, proxy: &Url) -> Result<ClientConfig> {
        let authorities = self.authorities.map(Path::to_path_buf);
        let for_proxy = TlsSettings { authorities, ..TlsSettings::default() };
        let for_server = TlsSettings { identity: self.identity.cloned(), ..for_proxy.clone() };
        route_config(Some(&for_server), Some((proxy, &for_proxy)))
    }

    pub(crate) fn config(self) -> Result<ClientConfig> {
        let builder = config_builder(load_authorities(self.authorities)?);
        let Some(ClientIdentity { certificate, key }) = self.identity else {
            return Ok(builder.with_no_client_auth());
        };
        let chain = read_certificates(certificate)?;
        // The parser's own message may quote a line of the key.
        let key = PrivateKeyDer::from_pem_slice(&read(key)?)
            .map_err(|_| Error::input(format!("{} holds no key in PEM format", key.display())))?;
        builder
            .with_client_auth_cert(chain, key)
            .map_err(|cause| Error::input(&cause).with_source(cause))
    }
}

/// Returns the configuration for a route to a server, through a proxy, or both. An argument is `None` if
/// that peer is absent or does not use TLS.
pub(crate) fn route_config(
    server: Option<&TlsSettings>,
    proxy: Option<(&Url, &TlsSettings)>,
) -> Result<ClientConfig> {
    let Some(settings) = server.or(proxy.map(|(_, settings)| settings)) else {
        return Ok(unused_config());
    };
    let config_for = |settings: &TlsSettings| {
        let authorities = settings.authorities.as_deref();
        TlsFiles { authorities, identity: settings.identity.as_ref() }.config()
    };
    let mut config = config_for(settings)?;
    if let Some((_, proxy_settings)) = proxy
        && proxy_settings.identity != settings.identity
    {
        config.client_auth_cert_resolver = Arc::new(IdentityChooser {
            proxy: config_for(proxy_settings)?.client_auth_cert_resolver,
            server: config.client_auth_cert_resolver.clone(),
        });
        // `IdentityChooser` knows that the proxy's handshake is over when a certificate has been checked. A
        // resumed handshake checks none.
        config.resumption = Resumption::disabled();
    }
    let is_default = |settings: &TlsSettings| *settings == TlsSettings::default();
    if is_default(settings) && proxy.is_none_or(|(_, settings)| is_default(settings)) {
        return Ok(config);
    }
    let mut verifier = Verifier {
        server: CertificatePolicy::load(settings)?,
        proxy: None,
        algorithms: config.crypto_provider().signature_verification_algorithms,
    };
    if let Some((url, settings)) = proxy {
        let host = url.host_str().unwrap_or_default().trim_matches(['[', ']']);
        let name = ServerName::try_from(host.to_owned()).context("use the proxy's name in TLS")?;
        verifier.proxy = Some((name, CertificatePolicy::load(settings)?));
    }
    config.dangerous().set_certificate_verifier(Arc::new(verifier));
    Ok(config)
}

/// Returns a configuration that trusts nobody, for connections that do not use TLS. `reqwest` always needs
/// a configuration, and this one saves reading the host's certificates.
pub(crate) fn unused_config() -> ClientConfig {
    config_builder(root_store(Vec::new())).with_no_client_auth()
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
    "to trust a certificate authority of your own, name its file in SSL_CERT_FILE".into()
}

fn config_builder(authorities: Arc<RootCertStore>) -> ConfigBuilder<ClientConfig, WantsClientCert> {
    #[expect(deprecated, reason = "the successor of ring, aws-lc, takes minutes to compile")]
    let provider = rustls::crypto::ring::default_provider();
    ClientConfig::builder_with_provider(Arc::new(provider))
        .with_safe_default_protocol_versions()
        .expect("ring supports the default versions of TLS")
        .with_root_certificates(authorities)
}

/// Returns the authorities in `file`, or else those that the environment chooses.
fn load_authorities(file: Option<&Path>) -> Result<Arc<RootCertStore>> {
    Ok(match file {
        Some(file) => root_store(read_certificates(file)?),
        None => DEFAULT_AUTHORITIES.clone(),
    })
}

fn root_store(certificates: Vec<CertificateDer<'static>>) -> Arc<RootCertStore> {
    let mut store = RootCertStore::empty();
    store.add_parsable_certificates(certificates);
    Arc::new(store)
}

fn read_certificates(file: &Path) -> Result<Vec<CertificateDer<'static>>> {
    let certificates = parse_certificates(&read(file)?);
    if certificates.is_empty() {
        return Err(Error::input(format!("{} holds no certificate in PEM format", file.display())));
    }
    Ok(certificates)
}

fn parse_certificates(pem: &[u8]) -> Vec<CertificateDer<'static>> {
    CertificateDer::pem_slice_iter(pem).map_while(Result::ok).collect()
}

fn read(file: &Path) -> Result<Vec<u8>> {
    fs::read(file)
        .path_context("read", file)
        .map_err(|error| error.with_category(ErrorCategory::Input))
}

fn non_empty_variable(name: &str) -> Option<OsString> {
    env::var_os(name).filter(|value| !value.is_empty())
}

#[cfg(test)]
mod tests {
    use std::process::Command;

    use rustls::SignatureScheme;

    use super::*;
    use crate::RUNTIME;

    #[test]
    fn the_client_certificate_is_offered_to_the_server_but_not_to_the_proxy() {
        let directory = tempfile::tempdir().unwrap();
        let identity = ClientIdentity {
            certificate: directory.path().join("certificate"),
            key: directory.path().join("key"),
        };
        let mut openssl = Command::new("openssl");
        openssl.args(["req", "-x509", "-newkey", "ed25519", "-nodes", "-subj", "/CN=client"]);
        openssl.arg("-out").arg(&identity.certificate).arg("-keyout").arg(&identity.key);
        assert!(openssl.output().unwrap().status.success());

        let files =
            TlsFiles { authorities: Some(&identity.certificate), identity: Some(&identity) };
        let config = files.config_behind_proxy(&Url::parse("https://localhost").unwrap()).unwrap();
        let offers_certificate =
            || config.client_auth_cert_resolver.resolve(&[], &[SignatureScheme::ED25519]).is_some();
        assert!(!offers_certificate());
        RUNTIME.block_on(track_handshakes(async {
            assert!(!offers_certificate());
            super::identity::record_checked_peer();
            assert!(offers_certificate());
        }));
    }
}
