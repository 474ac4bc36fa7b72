//! Compares the virtio-fs exporter of `store` with Debian's virtiofsd, in read speed and in memory
//! use. Both serve the same files to the same kind of guest.

use std::fs::{self, File};
use std::os::unix::net::UnixListener;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::Arc;

use store_core::{Store, files};
use store_fuse::{Exporter, VirtioFs};

use crate::guest::Guest;
use crate::support::{
    ChildGuard, Peer, bench_directory, build, materialise_rootfs, memory, print_figure,
    sample_alternately, time,
};

/// The argument that makes this program run as the exporter. The exporter gets a process of its own
/// so that its memory can be measured alone.
pub(crate) const EXPORTER: &str = "exporter";
/// A derivation with the files to read: one of 400 MiB, and 20,000 of 4 KiB.
const DATA: &str = r#"pkgs.runCommand "data" { } ''
  mkdir $out; cd $out; head -c 400M /dev/urandom > large
  for n in {1,2}/{1..100}; do mkdir -p $n; head -c 400K /dev/urandom | split -b 4K - $n/; done
''"#;

/// Which virtio-fs server the guests use.
#[derive(Clone, Copy)]
enum FileServer {
    Store,
    Virtiofsd,
}

/// The programs, the boot image and the files that both sides of the comparison use.
struct Fixture {
    tools: Peer,
    image: PathBuf,
    /// The guests' root file system.
    root: PathBuf,
    /// The output of [`DATA`].
    data: PathBuf,
    /// The directory that virtiofsd serves, with copies of the root file system and the data.
    shared: PathBuf,
}

/// Times one guest on each server as it reads many small files, and then one large file.
pub(crate) fn compare_speed() {
    let work = tempfile::tempdir().unwrap();
    let fixture = Fixture::new(work.path().join("shared"));
    let name = fixture.data.file_name().unwrap().display();
    // The small files are read in two halves, because virtiofsd holds a file descriptor for each
    // file that the guest has cached.
    let small = [1, 2]
        .map(|half| format!("find /nix/store/{name}/{half} -type f -exec cat {{}} + > /dev/null"));
    let large = [format!("dd if=/nix/store/{name}/large of=/dev/null bs=1M")];

    let mut sides = [(FileServer::Store, "one-store"), (FileServer::Virtiofsd, "one-virtiofsd")]
        .map(|(server, name)| fixture.start(server, &work.path().join(name), 1));
    for (what, line) in [("20,000 small files", &small[..]), ("a file of 400 MiB", &large)] {
        let mut round = || sides.each_mut().map(|(guests, _)| guests[0].time(line));
        round();
        let [ours, theirs] = sample_alternately(5, round);
        println!("reading {what}\n  store     {ours}\n  virtiofsd {theirs}");
        print_figure("  time, as a ratio to virtiofsd's", ours.median() / theirs.median());
    }
}

/// Measures the memory of the servers after eight guests have read the same small files.
pub(crate) fn compare_memory() {
    let work = tempfile::tempdir().unwrap();
    let fixture = Fixture::new(work.path().join("shared"));
    let small = [format!(
        "cat /nix/store/{}/1/?/* > /dev/null",
        fixture.data.file_name().unwrap().display()
    )];
    let sides = [(FileServer::Store, "eight-store"), (FileServer::Virtiofsd, "eight-virtiofsd")];
    let [ours, theirs] = sides.map(|(server, name)| {
        let (mut guests, servers) = fixture.start(server, &work.path().join(name), 8);
        std::thread::scope(|scope| {
            for guest in &mut guests {
                scope.spawn(|| guest.time(&small));
            }
        });
        memory::mib(servers.iter().map(|server| memory::process_bytes(server.0.id())).sum())
    });
    println!(
        "serving 8 guests that have read 900 small files\n  store     {ours:.1} MiB\n  virtiofsd {theirs:.1} MiB"
    );
    print_figure("  memory, as a ratio to virtiofsd's", ours / theirs);
}

/// Runs the exporter until the process is killed. `args` holds the host paths of a root file system
/// and of a store object, followed by the sockets to serve them at.
pub(crate) fn export(args: &[String]) {
    let store = Arc::new(Store::open(&bench_directory().join("root")).unwrap());
    let [root, data] = [0, 1].map(|index| store.split_path(Path::new(&args[index])).unwrap().0);
    let exporter = Exporter::new(store);
    let listeners: Vec<_> =
        args[2..].iter().map(|path| UnixListener::bind(path).unwrap()).collect();
    // The guests are booted in the order of their sockets.
    let serve = |listener: &UnixListener| {
        let (socket, _) = listener.accept().unwrap();
        let qemu = rustix::net::sockopt::socket_peercred(&socket).unwrap().pid.as_raw_pid();
        let memory =
            File::options().read(true).write(true).open(format!("/proc/{qemu}/mem")).unwrap();
        let view = exporter.guest_view(&root, [data.clone()].into()).unwrap();
        VirtioFs::serve(view, socket, memory).unwrap()
    };
    let _servers: Vec<_> = listeners.iter().map(serve).collect();
    loop {
        std::thread::park();
    }
}

impl Fixture {
    /// Builds the files, and copies them to `shared` for virtiofsd.
    fn new(shared: PathBuf) -> Self {
        let root = build(r#"debian.root "base" """#);
        let data = build(DATA);
        fs::create_dir_all(shared.join("store")).unwrap();
        time(Command::new("cp").arg("-a").arg(materialise_rootfs(&root)).arg(shared.join("root")));
        time(Command::new("cp").arg("-a").arg(&data).arg(shared.join("store")));
        let tools = Peer::new("e2fsprogs qemu-system-x86 virtiofsd");
        let image = build("(pkgs.runTest { nodes.machine = { }; }).bootImage");
        Self { tools, image, root, data, shared }
    }

    /// Boots `count` guests, and returns them with the server processes. One exporter serves all
    /// guests, whereas each guest needs its own virtiofsd.
    fn start(
        &self,
        server: FileServer,
        directory: &Path,
        count: usize,
    ) -> (Vec<Guest>, Vec<ChildGuard>) {
        let directories: Vec<_> =
            (0..count).map(|number| directory.join(number.to_string())).collect();
        for directory in &directories {
            fs::create_dir_all(directory).unwrap();
        }
        let sockets: Vec<_> = directories.iter().map(|directory| directory.join("files")).collect();
        let servers = if matches!(server, FileServer::Store) {
            let mut exporter = Command::new(std::env::current_exe().unwrap());
            exporter.arg(EXPORTER).arg(&self.root).arg(&self.data).args(&sockets);
            vec![ChildGuard::server(&mut exporter, || sockets.iter().all(|socket| socket.exists()))]
        } else {
            let serve = |socket: &PathBuf| {
                ChildGuard::server(&mut self.tools.virtiofsd(&self.shared, socket), || {
                    socket.exists()
                })
            };
            sockets.iter().map(serve).collect()
        };
        let guests = directories
            .iter()
            .map(|directory| Guest::boot(&self.tools, &self.image, directory))
            .collect();
        (guests, servers)
    }
}

impl Drop for Fixture {
    fn drop(&mut self) {
        let _ = files::remove(&self.shared);
    }
}
