//! Downloads documents and layers from a container registry, with the OCI's distribution protocol.
//!
//! Requests go through the workspace's HTTP client, and so share its rules for proxies, certificates and
//! retries. Credentials are sent only to the registry itself, and to the token service that it names.

use std::fs::File;
use std::io::{Read, Seek, Write};
use std::net::IpAddr;
use std::path::Path;
use std::sync::OnceLock;

use hyper::header::{ACCEPT, AUTHORIZATION, CONTENT_TYPE, LOCATION, RANGE, WWW_AUTHENTICATE};
use hyper::http::request::Builder as RequestBuilder;
use hyper::{Request, Response, StatusCode};
use parking_lot::Mutex;
use serde::Deserialize;
use store_core::{CancellationToken, Context, Error, ErrorKind, Result};
use store_http::{HttpClient, ResponseBody, Url, block_on};

use super::credentials::{Challenge, Credentials, encode_form};
use super::documents::MAX_DOCUMENT_SIZE;
use super::reference::{DOCKER_HUB, Reference, Sha256};

const DOCKER_HUB_HOST: &str = "registry-1.docker.io";
/// The name under which `docker login` saves the credentials for Docker Hub.
const DOCKER_HUB_LOGIN: &str = "https://index.docker.io/v1/";
const MANIFEST_TYPES: &str = "application/vnd.oci.image.index.v1+json, \
    application/vnd.oci.image.manifest.v1+json, \
    application/vnd.docker.distribution.manifest.list.v2+json, \
    application/vnd.docker.distribution.manifest.v2+json, */*;q=0.1";
/// How often in a row a download may break off without getting any further than before.
const MAX_FRUITLESS_ATTEMPTS: u32 = 3;

/// A client for one repository of one registry.
pub(super) struct Registry {
    /// The host name, perhaps with a port.
    host: String,
    /// The repository's path inside the registry.
    path: String,
    /// "https" or "http". For a registry on the loopback interface, the first request finds that out.
    scheme: OnceLock<&'static str>,
    credentials: OnceLock<Credentials>,
    /// The value of the `Authorization` header that the registry has last asked for.
    authorization: Mutex<Option<String>>,
}

impl Registry {
    /// Creates the client for the repository of `reference`. A `mirror` is asked in place of the reference's
    /// own registry. It is `[SCHEME://]HOST[:PORT][/PREFIX]`.
    pub(super) fn new(reference: &Reference, mirror: Option<&str>) -> Result<Self> {
        let own_host =
            if reference.registry == DOCKER_HUB { DOCKER_HUB_HOST } else { &reference.registry };
        let location = mirror.unwrap_or(own_host);
        let (given_scheme, location) = location.split_once("://").unwrap_or(("", location));
        let (host, prefix) = location.split_once('/').unwrap_or((location, ""));
        // The setting is not quoted, because it may hold a password.
        let invalid = || {
            Error::input(
                "registry-mirror must be a host name or an HTTP or HTTPS URL, without a password",
            )
            .hint("to give a password, run `docker login` for the mirror")
        };
        let url = Url::parse(&format!("https://{host}")).ok().filter(|_| !host.contains('@'));
        let url = url.ok_or_else(invalid)?;
        let scheme = match given_scheme {
            "" if is_loopback(&url) => OnceLock::new(),
            "" | "https" => "https".into(),
            "http" => "http".into(),
            _ => return Err(invalid()),
        };
        let prefix =
            prefix.split('/').enumerate().filter(|part| !matches!(part, (_, "") | (0, "v2")));
        let path: Vec<_> = prefix.map(|(_, part)| part).chain([reference.path.as_str()]).collect();
        Ok(Self {
            host: host.to_owned(),
            path: path.join("/"),
            scheme,
            credentials: OnceLock::new(),
            authorization: Mutex::default(),
        })
    }

    /// Downloads a JSON document. `kind` is "manifests" or "blobs", and `name` is a tag or a digest.
    pub(super) fn document(
        &self,
        kind: &str,
        name: &str,
        cancellation: &CancellationToken,
    ) -> Result<Vec<u8>> {
        let body = self.get(&format!("{kind}/{name}"), 0, cancellation)?.into_body();
        read_document(body).map_err(|error| error.during(&self.host))
    }

    /// Downloads a blob of `size` bytes to the new file `target`, and verifies its digest. A download that
    /// breaks off goes on from where it was.
    pub(super) fn download_blob(
        &self,
        digest: &Sha256,
        size: u64,
        target: &Path,
        cancellation: &CancellationToken,
    ) -> Result<()> {
        let mut file = File::create_new(target).path_context("create", target)?;
        let mut hasher = Sha256::hasher();
        let mut buffer = vec![0; 256 << 10];
        let mut length = 0;
        let mut greatest_length = 0;
        let mut fruitless_attempts = 0;
        loop {
            let response = self.get(&format!("blobs/{digest}"), length, cancellation)?;
            if response.status() != StatusCode::PARTIAL_CONTENT {
                file.rewind().and_then(|()| file.set_len(0)).path_context("write", target)?;
                hasher = Sha256::hasher();
                length = 0;
            }
            // One byte more than expected is enough to give a wrong digest.
            let mut body = response.into_body().take(size.saturating_add(1).saturating_sub(length));
            let cause = loop {
                match body.read(&mut buffer) {
                    Ok(0) => return digest.verify(&Sha256::from_hasher(hasher)),
                    Ok(count) => {
                        file.write_all(&buffer[..count]).path_context("write", target)?;
                        hasher.update(&buffer[..count]);
                        length += count as u64;
                    }
                    Err(cause) => break cause,
                }
            };
            fruitless_attempts = if length > greatest_length { 0 } else { fruitless_attempts + 1 };
            greatest_length = greatest_length.max(length);
            if fruitless_attempts >= MAX_FRUITLESS_ATTEMPTS || cancellation.is_cancelled() {
                return Err(cause).context(&format!("read from {}", self.host));
            }
        }
    }

    /// Requests a resource of the repository from the byte `offset` on, and logs in if the registry asks
    /// for that. The response's status is 2xx.
    fn get(
        &self,
        resource: &str,
        offset: u64,
        cancellation: &CancellationToken,
    ) -> Result<Response<ResponseBody>> {
        let url =
            format!("{}://{}/v2/{}/{resource}", self.scheme(cancellation), self.host, self.path);
        let request = |url: &str, authorization: Option<String>| {
            let mut request = Request::get(url).header(ACCEPT, MANIFEST_TYPES);
            if offset > 0 {
                request = request.header(RANGE, format!("bytes={offset}-"));
            }
            with_authorization(request, authorization)
        };
        // Redirects are followed separately below. Otherwise a challenge might come from another server, and
        // would make us send the credentials to a service of that server's choice.
        let client = HttpClient::default().cancelled_by(cancellation);
        let direct = client.clone().without_redirects();
        let get_directly = || {
            let authorization = self.authorization.lock().clone();
            send(&direct, request(&url, authorization), b"", cancellation)
        };
        let mut response = get_directly()?;
        if response.status() == StatusCode::UNAUTHORIZED
            && let Some(challenge) =
                header(&response, WWW_AUTHENTICATE.as_str()).and_then(Challenge::parse)
        {
            *self.authorization.lock() = self.answer(&challenge, &direct, cancellation)?;
            response = get_directly()?;
        }
        if response.status().is_redirection()
            && let Some(location) = header(&response, LOCATION.as_str())
            && let Ok(origin) = Url::parse(&url)
            && let Ok(target) = origin.join(location)
        {
            let authorization =
                self.authorization.lock().clone().filter(|_| target.origin() == origin.origin());
            response = send(&client, request(target.as_str(), authorization), b"", cancellation)?;
        }
        if response.status().is_success() {
            return Ok(response);
        }
        Err(self.status_error(response.status(), resource))
    }

    /// Returns the scheme of the registry's URLs. As in Docker, a registry on the loopback interface may use
    /// plain HTTP.
    fn scheme(&self, cancellation: &CancellationToken) -> &'static str {
        self.scheme.get_or_init(|| {
            let client = HttpClient::default().with_retries(0).without_redirects();
            let probe = Request::get(format!("http://{}/v2/", self.host));
            // An HTTPS server answers a plain request with the status 400, or closes the connection.
            match send(&client, probe, b"", cancellation) {
                Ok(response) if response.status() != StatusCode::BAD_REQUEST => "http",
                _ => "https",
            }
        })
    }

    fn credentials(&self) -> &Credentials {
        let server = if self.host == DOCKER_HUB_HOST { DOCKER_HUB_LOGIN } else { &self.host };
        self.credentials.get_or_init(|| Credentials::find(server))
    }

    /// Returns the `Authorization` header that answers a challenge, or `None` if we have nothing to send.
    fn answer(
        &self,
        challenge: &Challenge,
        client: &HttpClient,
        cancellation: &CancellationToken,
    ) -> Result<Option<String>> {
        #[derive(Deserialize)]
        struct TokenResponse {
            token: Option<String>,
            access_token: Option<String>,
        }
        let credentials = self.credentials();
        let Challenge::Bearer { realm, service } = challenge else {
            return Ok(credentials.basic_authorization());
        };
        if self.scheme(cancellation) == "https" && !realm.starts_with("https://") {
            return Err(Error::host(format!(
                "{} names a token service that does not use HTTPS",
                self.host
            )));
        }
        let scope = format!("repository:{}:pull", self.path);
        let mut fields = vec![("scope", scope.as_str())];
        fields.extend(service.as_deref().map(|service| ("service", service)));
        let response = if let Credentials::IdentityToken(token) = credentials {
            fields.extend([
                ("grant_type", "refresh_token"),
                ("client_id", "store"),
                ("refresh_token", token),
            ]);
            let request =
                Request::post(realm).header(CONTENT_TYPE, "application/x-www-form-urlencoded");
            send(client, request, encode_form(&fields).as_bytes(), cancellation)?
        } else {
            let separator = if realm.contains('?') { '&' } else { '?' };
            let request = Request::get(format!("{realm}{separator}{}", encode_form(&fields)));
            send(
                client,
                with_authorization(request, credentials.basic_authorization()),
                b"",
                cancellation,
            )?
        };
        if !response.status().is_success() {
            return Err(self.status_error(response.status(), "a token"));
        }
        // The parser's own message could quote the token.
        let parsed =
            serde_json::from_slice::<TokenResponse>(&read_document(response.into_body())?).ok();
        match parsed.and_then(|parsed| parsed.token.or(parsed.access_token)) {
            Some(token) => Ok(Some(format!("Bearer {token}"))),
            None => {
                Err(Error::host(format!("the token service of {} has sent no token", self.host)))
            }
        }
    }

    fn status_error(&self, status: StatusCode, resource: &str) -> Error {
        let Self { host, path, .. } = self;
        match status {
            StatusCode::UNAUTHORIZED | StatusCode::FORBIDDEN => {
                let detail = match self.credentials() {
                    Credentials::Missing(reason) if reason.is_empty() => {
                        "without credentials".into()
                    }
                    Credentials::Missing(reason) => format!("without credentials ({reason})"),
                    _ => "with your credentials".into(),
                };
                let login = if host == DOCKER_HUB_HOST {
                    "docker login".into()
                } else {
                    format!("docker login {host}")
                };
                Error::input(format!("{host} refuses access to {path} {detail}")).hint(format!(
                    "check the image's name, and run `{login}` if the image is private"
                ))
            }
            StatusCode::NOT_FOUND => {
                let name = resource.rsplit('/').next().unwrap_or(resource);
                let hint = if name.starts_with("sha256:") {
                    "if the registry has deleted the pinned image, run `store lock --update`"
                } else {
                    "check the image's name and its tag"
                };
                Error::input(format!("{host} has no {name} in {path}"))
                    .with_kind(ErrorKind::NotFound)
                    .hint(hint)
            }
            StatusCode::TOO_MANY_REQUESTS => {
                Error::host(format!("{host} limits the rate of pulls (status 429)"))
                    .hint("log in with `docker login`, or set registry-mirror")
            }
            _ => {
                Error::host(format!("{host} answers {} for {resource} of {path}", status.as_u16()))
            }
        }
    }
}

fn with_authorization(request: RequestBuilder, authorization: Option<String>) -> RequestBuilder {
    match authorization {
        Some(value) => request.header(AUTHORIZATION, value),
        None => request,
    }
}

/// Sends a request, and returns the response whatever its status is.
fn send(
    client: &HttpClient,
    request: RequestBuilder,
    body: &[u8],
    cancellation: &CancellationToken,
) -> Result<Response<ResponseBody>> {
    let request = request
        .body(body)
        .map_err(|_| Error::host("the registry has sent an invalid URL or token"))?;
    let host = request.uri().host().unwrap_or_default().to_owned();
    let response = block_on(cancellation, client.send(request))?;
    response.map_err(|cause| Error::from(cause).during(format!("cannot reach {host}")))
}

fn header<'a>(response: &'a Response<ResponseBody>, name: &str) -> Option<&'a str> {
    response.headers().get(name)?.to_str().ok()
}

fn read_document(body: ResponseBody) -> Result<Vec<u8>> {
    let mut bytes = Vec::new();
    body.take(MAX_DOCUMENT_SIZE + 1).read_to_end(&mut bytes).context("read a document")?;
    if bytes.len() as u64 > MAX_DOCUMENT_SIZE {
        return Err(Error::input(format!(
            "a document is larger than {} MiB",
            MAX_DOCUMENT_SIZE >> 20
        )));
    }
    Ok(bytes)
}

fn is_loopback(url: &Url) -> bool {
    let host = url.host_str().unwrap_or_default();
    host == "localhost"
        || host
            .trim_matches(['[', ']'])
            .parse::<IpAddr>()
            .is_ok_and(|address| address.is_loopback())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_mirror_replaces_the_registry_and_only_loopback_may_fall_back_to_http() {
        let locate = |image, mirror| {
            let Registry { scheme, host, path, .. } =
                Registry::new(&Reference::parse(image)?, mirror)?;
            Ok::<_, Error>(format!("{} {host} {path}", scheme.get().unwrap_or(&"either")))
        };
        for (image, mirror, expected) in [
            ("redis", None, "https registry-1.docker.io library/redis"),
            ("localhost:5000/api", None, "either localhost:5000 api"),
            ("example.org/a/b", Some("cache.example:8443"), "https cache.example:8443 a/b"),
            ("redis", Some("http://cache.example/v2/hub/"), "http cache.example hub/library/redis"),
        ] {
            assert_eq!(locate(image, mirror).unwrap(), expected);
        }
        let error = locate("redis", Some("https://me:secret@cache.example")).unwrap_err();
        assert!(!error.to_string().contains("secret"));
    }
}
