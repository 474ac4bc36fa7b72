//! The bytes and the requests that `--remote` takes, as a relay in front of `buildbox-casd` counts them.

use std::io::{self, Read, Write};
use std::net::{Shutdown, TcpListener, TcpStream};
use std::os::unix::net::UnixStream;
use std::path::Path;
use std::process::{Command, Stdio};
use std::sync::atomic::{AtomicU64, Ordering};
use std::{fs, thread};

use store_builder::size;

use crate::support::{Running, nonce, store, time};

/// Bytes that were sent, bytes that were received, and requests.
static COUNTS: [AtomicU64; 3] = [const { AtomicU64::new(0) }; 3];

pub(crate) fn traffic(work: &Path) {
    let peers = crate::support::peers();
    let python = fs::read_dir(peers.join("python/lib")).unwrap().next().unwrap().unwrap().path();
    let (programs, socket) =
        (python.join("site-packages/buildstream/subprojects/buildbox"), work.join("socket"));
    let mut casd = Command::new(programs.join("buildbox-casd"));
    casd.env("PATH", concat!(env!("CARGO_MANIFEST_DIR"), "/tests/e2e/remote"));
    casd.env("BWRAP", "/usr/bin/bwrap").env("VOLUME", work);
    casd.arg(format!("--bind=unix:{}", socket.display()))
        .arg(format!("--buildbox-run={}/buildbox-run", programs.display()));
    casd.arg(work.join("casd")).stdout(Stdio::null()).stderr(Stdio::null());
    let _casd = Running::server(&mut casd, || socket.exists());
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let url = format!("grpc://{}", listener.local_addr().unwrap());
    thread::spawn(move || {
        listener
            .incoming()
            .flatten()
            .for_each(|it| relay(it, UnixStream::connect(&socket).unwrap()))
    });

    let jobs = [
        (
            "a C program",
            "build",
            r#"pkgs.runCommandCC "c" { } "echo 'int main() { return NONCE % 2; }' | cc -xc -o $out -""#,
        ),
        (
            "a test of one machine",
            "vm",
            r#"{ nodes.machine = { }; testScript = "machine.succeed('echo NONCE')"; }"#,
        ),
    ];
    for (name, verb, expression) in jobs {
        let run = |label: &str, flags: &[&str]| {
            let nonce = nonce().to_string();
            let time = time(
                store(&[verb, "--no-link", "-E", &expression.replace("NONCE", &nonce)]).args(flags),
            );
            let [sent, received, requests] =
                COUNTS.each_ref().map(|count| count.swap(0, Ordering::Relaxed));
            println!(
                "  {label}: {time:.1?}, {} up, {} down, {requests} requests",
                size(sent),
                size(received)
            );
        };
        println!("{name}");
        run("here, perhaps with downloads", &[]);
        run("here", &[]);
        run("first", &["--remote", &url]);
        run("after an edit", &["--remote", &url]);
        let flags = ["--remote", &url, "--remote-root", "/kept/root"];
        run("first with --remote-root", &flags);
        run("after an edit, with --remote-root", &flags);
    }
}

fn relay(client: TcpStream, server: UnixStream) {
    client.set_nodelay(true).unwrap();
    let (mut to_client, mut from_server) =
        (client.try_clone().unwrap(), server.try_clone().unwrap());
    thread::spawn(move || {
        let mut bytes = vec![0; 64 << 10];
        while let Ok(length @ 1..) = from_server.read(&mut bytes) {
            COUNTS[1].fetch_add(length as u64, Ordering::Relaxed);
            let _ = to_client.write_all(&bytes[..length]);
        }
    });
    thread::spawn(move || {
        let _ = pass_frames(&client, &server);
        server.shutdown(Shutdown::Both)
    });
}

/// After HTTP/2's preface, each frame has a head of nine bytes. One of type 1 starts a request.
fn pass_frames(mut client: &TcpStream, mut server: &UnixStream) -> io::Result<()> {
    let (mut length, mut head) = (24, [0; 9]);
    loop {
        COUNTS[0]
            .fetch_add(9 + io::copy(&mut client.take(length), &mut server)?, Ordering::Relaxed);
        client.read_exact(&mut head).and_then(|()| server.write_all(&head))?;
        COUNTS[2].fetch_add((head[3] == 1).into(), Ordering::Relaxed);
        length = u32::from_be_bytes([0, head[0], head[1], head[2]]).into();
    }
}
