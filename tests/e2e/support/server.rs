//! An HTTP server on loopback.

use std::io::{self, BufRead, BufReader, Write};
use std::net::{TcpListener, TcpStream};
use std::path::Path;
use std::sync::Arc;
use std::{fs, thread};

/// It serves until the tests end.
pub(crate) struct Server {
    /// Without a slash at the end.
    pub url: String,
}

impl Server {
    /// `answer` gives the body for a path, which has no slash at its start.
    pub(crate) fn new(answer: impl Fn(&str) -> Option<Vec<u8>> + Send + Sync + 'static) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let url = format!("http://{}", listener.local_addr().unwrap());
        let answer = Arc::new(answer);
        thread::spawn(move || {
            for client in listener.incoming().flatten() {
                let answer = answer.clone();
                thread::spawn(move || serve(&client, answer.as_ref()));
            }
        });
        Self { url }
    }

    pub(crate) fn of_folder(folder: &Path) -> Self {
        let folder = folder.to_owned();
        Self::new(move |path| fs::read(folder.join(path)).ok())
    }
}

fn serve(mut client: &TcpStream, answer: &dyn Fn(&str) -> Option<Vec<u8>>) -> io::Result<()> {
    let mut lines = BufReader::new(client).lines().map_while(Result::ok);
    while let Some(request) = lines.next() {
        lines.by_ref().take_while(|header| !header.is_empty()).for_each(drop);
        let path = request.split(' ').nth(1).unwrap_or("/")[1..].to_owned();
        let body = answer(&path.replace("%2b", "+").replace("%7e", "~"));
        let status = if body.is_some() { "200 OK" } else { "404 Not Found" };
        let body = body.unwrap_or_default();
        let head = format!("HTTP/1.1 {status}\r\nContent-Length: {}\r\n\r\n", body.len());
        client.write_all(&[head.as_bytes(), &body].concat())?;
    }
    Ok(())
}
