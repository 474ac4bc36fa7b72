//! An HTTP or HTTPS server on loopback.

use std::collections::HashMap;
use std::io::{self, BufRead, BufReader, Read, Write};
use std::net::TcpListener;
use std::path::Path;
use std::sync::Arc;
use std::{fs, thread};

use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer};
use rustls::{ServerConfig, ServerConnection, StreamOwned};

/// It serves until the tests end.
pub(crate) struct Server {
    /// Without a slash at the end.
    pub url: String,
}

pub(crate) struct Request {
    pub method: String,
    /// Without a slash at the start.
    pub path: String,
    /// The names are in lower case.
    pub headers: HashMap<String, String>,
    pub body: Vec<u8>,
}

/// The status with any further lines of the head, and the body.
type Response = (String, Vec<u8>);

impl Server {
    /// `answer` gives the body for a path, which has no slash at its start.
    pub(crate) fn new(answer: impl Fn(&str) -> Option<Vec<u8>> + Send + Sync + 'static) -> Self {
        Self::custom(None, move |request| {
            let body = answer(&request.path.replace("%2b", "+").replace("%7e", "~"));
            let status = if body.is_some() { "200 OK" } else { "404 Not Found" };
            (status.into(), body.unwrap_or_default())
        })
    }

    pub(crate) fn of_folder(folder: &Path) -> Self {
        let folder = folder.to_owned();
        Self::new(move |path| fs::read(folder.join(path)).ok())
    }

    /// With `identity`, a file that holds a certificate and its key, it speaks HTTPS.
    pub(crate) fn custom(
        identity: Option<&Path>,
        answer: impl Fn(&Request) -> Response + Send + Sync + 'static,
    ) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let scheme = if identity.is_some() { "https" } else { "http" };
        let url = format!("{scheme}://{}", listener.local_addr().unwrap());
        let (answer, tls) = (Arc::new(answer), identity.map(tls_settings));
        thread::spawn(move || {
            for client in listener.incoming().flatten() {
                let (answer, tls) = (answer.clone(), tls.clone());
                thread::spawn(move || match tls.map(|tls| ServerConnection::new(tls).unwrap()) {
                    Some(session) => serve(StreamOwned::new(session, client), answer.as_ref()),
                    None => serve(client, answer.as_ref()),
                });
            }
        });
        Self { url }
    }
}

pub(crate) fn tls_settings(identity: &Path) -> Arc<ServerConfig> {
    #[expect(deprecated, reason = "it is the one that the product is built with")]
    let cryptography = Arc::new(rustls::crypto::ring::default_provider());
    let chain = vec![CertificateDer::from_pem_file(identity).unwrap()];
    let key = PrivateKeyDer::from_pem_file(identity).unwrap();
    let builder = ServerConfig::builder_with_provider(cryptography);
    let builder = builder.with_safe_default_protocol_versions().unwrap();
    Arc::new(builder.with_no_client_auth().with_single_cert(chain, key).unwrap())
}

fn serve(client: impl Read + Write, answer: &dyn Fn(&Request) -> Response) -> io::Result<()> {
    let mut client = BufReader::new(client);
    while let Some(request) = read_request(&mut client) {
        let (status, body) = answer(&request);
        let head = format!("HTTP/1.1 {status}\r\nContent-Length: {}\r\n\r\n", body.len());
        client.get_mut().write_all(&[head.as_bytes(), &body].concat())?;
        client.get_mut().flush()?;
    }
    Ok(())
}

fn read_request(client: &mut impl BufRead) -> Option<Request> {
    let mut lines = client.lines().map_while(Result::ok).take_while(|line| !line.is_empty());
    let first = lines.next()?;
    let (method, rest) = first.split_once(" /")?;
    let headers = lines.filter_map(|line| {
        line.split_once(": ").map(|(name, value)| (name.to_lowercase(), value.to_owned()))
    });
    let headers: HashMap<_, _> = headers.collect();
    let mut body = vec![0; headers.get("content-length").map_or(Ok(0), |n| n.parse()).ok()?];
    client.read_exact(&mut body).ok()?;
    Some(Request { method: method.into(), path: rest.split(' ').next()?.into(), headers, body })
}
