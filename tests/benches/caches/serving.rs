//! Measures the key-value API of `store serve`: its request rate beside nginx serving the same
//! files, and its correctness and memory use under many clients.

use std::fs;
use std::io::{BufRead, BufReader, Read, Write};
use std::net::{TcpListener, TcpStream};
use std::path::Path;
use std::process::Stdio;
use std::sync::atomic::{AtomicU64, Ordering};
use std::thread;
use std::time::{Duration, Instant};

use rustix::process::{Pid, Signal, kill_process};

use crate::support::{ChildGuard, Peer, memory, store};

/// The bearer token that the benchmark's server accepts.
const TOKEN: &str = "benchmark";

/// A running nginx with a worker for each core, `sendfile`, and no access log.
pub(crate) struct Nginx {
    master: ChildGuard,
    pub url: String,
}

/// A minimal HTTP/1.1 client that keeps its connection open.
struct Client(BufReader<TcpStream>);

impl Nginx {
    /// Serves the directory `files` on a free local port, with the configuration kept in `work`.
    pub(crate) fn start(work: &Path, files: &Path) -> Self {
        let address = TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap();
        let temp_paths = ["client_body", "proxy", "fastcgi", "uwsgi", "scgi"]
            .map(|kind| format!("{kind}_temp_path {kind};"));
        let user = if rustix::process::getuid().is_root() { "user root;" } else { "" };
        let settings = format!(
            "daemon off; {user} worker_processes auto; pid nginx.pid; events {{ }}
             http {{ access_log off; log_not_found off; sendfile on; tcp_nopush on; keepalive_requests 100000000; {}
               server {{ listen {address} reuseport; root '{}'; }} }}",
            temp_paths.concat(),
            files.display()
        );
        fs::write(work.join("nginx.conf"), settings).unwrap();
        let mut nginx = Peer::new("nginx").command("usr/sbin/nginx");
        nginx.args(["-e", "stderr", "-c", "nginx.conf", "-p"]).arg(work);
        let master = ChildGuard::server(&mut nginx, || TcpStream::connect(address).is_ok());
        Self { master, url: format!("http://{address}") }
    }
}

impl Drop for Nginx {
    /// Stops nginx with SIGTERM, because SIGKILL would leave its workers running.
    fn drop(&mut self) {
        kill_process(Pid::from_child(&self.master.0), Signal::TERM).unwrap();
        self.master.0.wait().unwrap();
    }
}

impl Client {
    fn new(url: &str) -> Self {
        let socket = TcpStream::connect(&url["http://".len()..]).unwrap();
        socket.set_nodelay(true).unwrap();
        Self(BufReader::new(socket))
    }

    /// Sends a request, and returns the status and the body of the response. `line` is the method
    /// and the path, such as `GET /kv/1`.
    fn request(&mut self, line: &str, body: &[u8]) -> (u16, Vec<u8>) {
        let head = format!(
            "{line} HTTP/1.1\r\nHost: x\r\nAuthorization: Bearer {TOKEN}\r\nContent-Length: {}\r\n\r\n",
            body.len()
        );
        self.0.get_mut().write_all(&[head.as_bytes(), body].concat()).unwrap();
        let head = Vec::from_iter(
            self.0.by_ref().lines().map(Result::unwrap).take_while(|header| !header.is_empty()),
        );
        let length =
            head.iter().find_map(|header| header.strip_prefix("content-length: ")).unwrap();
        let mut body = vec![0; length.parse().unwrap()];
        self.0.read_exact(&mut body).unwrap();
        (head[0][9..12].parse().unwrap(), body)
    }
}

/// Starts `store serve` on a free port, and returns the process and its URL.
fn serve(work: &Path, flags: &[&str]) -> (ChildGuard, String) {
    let mut command = store(&[&["serve", "--listen", "0"], flags].concat());
    fs::write(work.join("tokens"), TOKEN).unwrap();
    command.arg("--root").arg(work.join("root")).arg("--token-file").arg(work.join("tokens"));
    command.stdout(Stdio::piped());
    let mut server = ChildGuard(command.spawn().unwrap());
    let url = BufReader::new(server.0.stdout.take().unwrap()).lines().next().unwrap().unwrap();
    (server, url)
}

/// Returns `size` pseudo-random bytes. The first eight are `seed`, so a reader can check the rest.
fn value(seed: u64, size: usize) -> Vec<u8> {
    let mut bytes = vec![0; size];
    blake3::Hasher::new().update(&seed.to_le_bytes()).finalize_xof().fill(&mut bytes);
    bytes[..8].copy_from_slice(&seed.to_le_bytes());
    bytes
}

/// Gives both servers the same values, and compares their GET rates under wrk, as the median of
/// three runs for each size of value.
pub(crate) fn throughput(work: &Path) {
    let wrk = Peer::new("wrk");
    let files = work.join("files");
    fs::create_dir_all(files.join("kv")).unwrap();
    let (_server, ours) = serve(work, &[]);
    let nginx = Nginx::start(work, &files);
    for (size, count) in [(1 << 10, 10_000), (100 << 10, 1000), (16 << 20, 16)] {
        thread::scope(|scope| {
            for first in 0..16 {
                let mut client = Client::new(&ours);
                let files = &files;
                scope.spawn(move || {
                    for number in (first..count).step_by(16) {
                        let name = format!("kv/{size}-{number}");
                        let bytes = value(number, size);
                        assert_eq!(client.request(&format!("PUT /{name}"), &bytes).0, 200);
                        fs::write(files.join(name), bytes).unwrap();
                    }
                });
            }
        });
        store_core::files::sync_file_system(work).unwrap();
        let script = format!(
            r#"request = function() return "GET /kv/{size}-" .. math.random(0, {count} - 1) .. " HTTP/1.1\r\nHost: x\r\nAuthorization: Bearer {TOKEN}\r\n\r\n" end"#
        );
        fs::write(work.join("script.lua"), script).unwrap();
        let rate = |url: &str| -> f64 {
            let mut command = wrk.command("usr/bin/wrk");
            command.env("LUA_PATH", wrk.0.join("usr/share/luajit-2.1/?.lua"));
            let output = command
                .args(["-t1", "-c32", "-d4s", "-s"])
                .arg(work.join("script.lua"))
                .arg(url)
                .output();
            let text = String::from_utf8(output.unwrap().stdout).unwrap();
            assert!(!text.contains("Non-2xx") && !text.contains("errors"), "{text}");
            text.lines()
                .find_map(|line| line.strip_prefix("Requests/sec:"))
                .expect(&text)
                .trim()
                .parse()
                .unwrap()
        };
        let runs = Vec::from_iter((0..3).map(|_| [rate(&ours), rate(&nginx.url)]));
        let [ours, theirs] = [0, 1].map(|side| {
            let mut rates = Vec::from_iter(runs.iter().map(|run| run[side]));
            rates.sort_by(f64::total_cmp);
            rates[1]
        });
        println!(
            "{count} values of {} KiB, requests a second: store {ours:.0}, nginx {theirs:.0}",
            size >> 10
        );
        println!("  ratio of the rates: {:.2}", ours / theirs);
    }
}

/// Runs 256 clients for a minute, checks every value that they read, and samples the server's
/// memory. One request in twenty replaces a value, and the size limit has room for half of the
/// values.
pub(crate) fn many_clients(work: &Path) {
    let (server, url) = serve(work, &["--max-size", "100M"]);
    let start = Instant::now();
    // The numbers of writes, hits and misses, in that order.
    let counts = &[const { AtomicU64::new(0) }; 3];
    let size = |seed: u64| [500, 5000, 50_000, 700_000][seed as usize % 4];
    let memory = thread::scope(|scope| {
        for client in 0..256_u64 {
            let mut connection = Client::new(&url);
            scope.spawn(move || {
                let randoms = (0..).map(|index| {
                    u64::from_le_bytes(value(client << 32 | index, 16)[8..].try_into().unwrap())
                });
                for random in randoms.take_while(|_| start.elapsed().as_secs() < 60) {
                    let key = random % 1000;
                    let seed = random >> 32;
                    let kind = if (random >> 16) % 20 == 0 {
                        // The low ten bits of the stored seed hold the key, for readers to check.
                        let body = value(seed << 10 | key, size(seed));
                        let (status, _) = connection.request(&format!("PUT /kv/{key}"), &body);
                        assert_eq!(status, 200);
                        0
                    } else {
                        let (status, body) = connection.request(&format!("GET /kv/{key}"), b"");
                        let seed = u64::from_le_bytes(*body.first_chunk().unwrap());
                        assert!(
                            status == 404
                                || seed % 1024 == key && body == value(seed, size(seed >> 10))
                        );
                        1 + usize::from(status == 404)
                    };
                    counts[kind].fetch_add(1, Ordering::Relaxed);
                }
            });
        }
        let mut samples = Vec::new();
        for _ in 0..6 {
            thread::sleep(Duration::from_secs_f64(9.9));
            samples.push(memory::total(server.0.id()) >> 20);
        }
        samples
    });
    println!("256 clients for a minute, with no wrong byte: {counts:?} writes, hits and misses");
    println!("  MiB of memory every ten seconds: {memory:?}");
}
