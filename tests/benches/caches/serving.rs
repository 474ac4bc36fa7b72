//! `store serve`, beside nginx.

use std::fs;
use std::io::{BufRead, BufReader, Read, Write};
use std::net::{TcpListener, TcpStream};
use std::path::Path;
use std::process::Stdio;
use std::sync::atomic::{AtomicU64, Ordering};
use std::thread;
use std::time::{Duration, Instant};

use rustix::process::{Pid, Signal, kill_process};

use crate::support::{Peer, Running, memory, store};

const TOKEN: &str = "benchmark";

/// With a worker for each core, `sendfile`, and no log.
pub(crate) struct Nginx {
    master: Running,
    pub url: String,
}

/// A connection that is kept open.
struct Client(BufReader<TcpStream>);

impl Nginx {
    pub(crate) fn start(work: &Path, files: &Path) -> Self {
        let address = TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap();
        let folders = ["client_body", "proxy", "fastcgi", "uwsgi", "scgi"]
            .map(|it| format!("{it}_temp_path {it};"));
        let user = if rustix::process::getuid().is_root() { "user root;" } else { "" };
        let settings = format!(
            "daemon off; {user} worker_processes auto; pid nginx.pid; events {{ }}
             http {{ access_log off; log_not_found off; sendfile on; tcp_nopush on; keepalive_requests 100000000; {}
               server {{ listen {address} reuseport; root '{}'; }} }}",
            folders.concat(),
            files.display()
        );
        fs::write(work.join("nginx.conf"), settings).unwrap();
        let mut nginx = Peer::new("nginx").command("usr/sbin/nginx");
        nginx.args(["-e", "stderr", "-c", "nginx.conf", "-p"]).arg(work);
        let master = Running::server(&mut nginx, || TcpStream::connect(address).is_ok());
        Self { master, url: format!("http://{address}") }
    }
}

impl Drop for Nginx {
    /// Killed, it would leave its workers.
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

    fn ask(&mut self, line: &str, body: &[u8]) -> (u16, Vec<u8>) {
        let head = format!(
            "{line} HTTP/1.1\r\nHost: x\r\nAuthorization: Bearer {TOKEN}\r\nContent-Length: {}\r\n\r\n",
            body.len()
        );
        self.0.get_mut().write_all(&[head.as_bytes(), body].concat()).unwrap();
        let head = Vec::from_iter(
            self.0.by_ref().lines().map(Result::unwrap).take_while(|it| !it.is_empty()),
        );
        let length = head.iter().find_map(|it| it.strip_prefix("content-length: ")).unwrap();
        let mut body = vec![0; length.parse().unwrap()];
        self.0.read_exact(&mut body).unwrap();
        (head[0][9..12].parse().unwrap(), body)
    }
}

fn serve(work: &Path, flags: &[&str]) -> (Running, String) {
    let mut command = store(&[&["serve", "--listen", "0"], flags].concat());
    fs::write(work.join("tokens"), TOKEN).unwrap();
    command.arg("--root").arg(work.join("root")).arg("--token-file").arg(work.join("tokens"));
    command.stdout(Stdio::piped());
    let mut server = Running(command.spawn().unwrap());
    let url = BufReader::new(server.0.stdout.take().unwrap()).lines().next().unwrap().unwrap();
    (server, url)
}

/// It starts with its seed.
fn value(seed: u64, size: usize) -> Vec<u8> {
    let mut bytes = vec![0; size];
    blake3::Hasher::new().update(&seed.to_le_bytes()).finalize_xof().fill(&mut bytes);
    bytes[..8].copy_from_slice(&seed.to_le_bytes());
    bytes
}

pub(crate) fn throughput(work: &Path) {
    let (wrk, files) = (Peer::new("wrk"), work.join("files"));
    fs::create_dir_all(files.join("kv")).unwrap();
    let ((_server, ours), nginx) = (serve(work, &[]), Nginx::start(work, &files));
    for (size, count) in [(1 << 10, 10_000), (100 << 10, 1000), (16 << 20, 16)] {
        thread::scope(|scope| {
            for first in 0..16 {
                let (mut client, files) = (Client::new(&ours), &files);
                scope.spawn(move || {
                    for number in (first..count).step_by(16) {
                        let (name, bytes) = (format!("kv/{size}-{number}"), value(number, size));
                        assert_eq!(client.ask(&format!("PUT /{name}"), &bytes).0, 200);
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
        let [ours, theirs] = [0, 1].map(|at| {
            let mut rates = Vec::from_iter(runs.iter().map(|run| run[at]));
            rates.sort_by(f64::total_cmp);
            rates[1]
        });
        let verdict = if ours >= 0.7 * theirs { "met" } else { "MISSED" };
        println!(
            "{count} values of {} KiB, a second: store {ours:.0}, nginx {theirs:.0}",
            size >> 10
        );
        println!("  ratio: {:.2}, target 0.70 or more: {verdict}", ours / theirs);
    }
}

/// One request in twenty replaces a value, and there is room for half of them.
pub(crate) fn crowd(work: &Path) {
    let (server, url) = serve(work, &["--max-size", "100M"]);
    let (began, counts) = (Instant::now(), &[const { AtomicU64::new(0) }; 3]);
    let size = |seed: u64| [500, 5000, 50_000, 700_000][seed as usize % 4];
    let memory = thread::scope(|scope| {
        for client in 0..256_u64 {
            let mut connection = Client::new(&url);
            scope.spawn(move || {
                let draws = (0..).map(|turn| {
                    u64::from_le_bytes(value(client << 32 | turn, 16)[8..].try_into().unwrap())
                });
                for draw in draws.take_while(|_| began.elapsed().as_secs() < 60) {
                    let (key, seed) = (draw % 1000, draw >> 32);
                    let kind = if (draw >> 16) % 20 == 0 {
                        assert_eq!(
                            connection
                                .ask(
                                    &format!("PUT /kv/{key}"),
                                    &value(seed << 10 | key, size(seed))
                                )
                                .0,
                            200
                        );
                        0
                    } else {
                        let (status, got) = connection.ask(&format!("GET /kv/{key}"), b"");
                        let seed = u64::from_le_bytes(*got.first_chunk().unwrap());
                        assert!(
                            status == 404
                                || seed % 1024 == key && got == value(seed, size(seed >> 10))
                        );
                        1 + usize::from(status == 404)
                    };
                    counts[kind].fetch_add(1, Ordering::Relaxed);
                }
            });
        }
        let samples = (0..6).map(|_| thread::sleep(Duration::from_secs_f64(9.9)));
        Vec::from_iter(samples.map(|()| memory::total(server.0.id()) >> 20))
    });
    println!("256 clients for a minute, with no wrong byte: {counts:?} writes, hits and misses");
    println!("  MiB of memory every ten seconds: {memory:?}");
}
