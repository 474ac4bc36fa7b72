//! Our exporter beside Debian's virtiofsd, under the same guest and with the same files.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::Arc;

use store_core::{Store, files};
use store_fuse::{Exporter, VirtioFs};

use crate::guest::Guest;
use crate::support::{Peer, Running, build, folder, in_turn, judge, laid_out, memory, time};

/// The argument with which this program is our exporter, so that its memory is its own.
pub(crate) const EXPORTER: &str = "exporter";
const DATA: &str = r#"pkgs.runCommand "data" { } ''
  mkdir $out; cd $out; head -c 400M /dev/urandom > large
  for n in {1,2}/{1..100}; do mkdir -p $n; head -c 400K /dev/urandom | split -b 4K - $n/; done
''"#;

struct Rig {
    tools: Peer,
    image: PathBuf,
    root: PathBuf,
    data: PathBuf,
    /// What virtiofsd shares: copies of the root and of the data.
    shared: PathBuf,
}

pub(crate) fn compare_speed() {
    let work = tempfile::tempdir().unwrap();
    let rig = Rig::new(work.path().join("shared"));
    let name = rig.data.file_name().unwrap().display();
    // In two halves, since virtiofsd holds a descriptor for each file that the guest has cached.
    let small = [1, 2]
        .map(|half| format!("find /nix/store/{name}/{half} -type f -exec cat {{}} + > /dev/null"));
    let large = [format!("dd if=/nix/store/{name}/large of=/dev/null bs=1M")];

    let mut sides =
        [true, false].map(|ours| rig.start(ours, &work.path().join(format!("one-{ours}")), 1));
    for (what, line, target) in
        [("20,000 small files", &small[..], 1.3), ("a file of 400 MiB", &large, 1.0)]
    {
        let mut round = || sides.each_mut().map(|(guests, _)| guests[0].time(line));
        round();
        let [ours, theirs] = in_turn(5, round);
        println!("reading {what}\n  store     {ours}\n  virtiofsd {theirs}");
        println!("  {:.2} times as fast", theirs.median() / ours.median());
        judge("  time over virtiofsd's", ours.median() / theirs.median(), 1.0 / target);
    }
}

pub(crate) fn compare_memory() {
    let work = tempfile::tempdir().unwrap();
    let rig = Rig::new(work.path().join("shared"));
    let small =
        [format!("cat /nix/store/{}/1/?/* > /dev/null", rig.data.file_name().unwrap().display())];
    let [ours, theirs] = [true, false].map(|ours| {
        let (mut guests, servers) = rig.start(ours, &work.path().join(format!("eight-{ours}")), 8);
        std::thread::scope(|scope| {
            guests.iter_mut().for_each(|it| drop(scope.spawn(|| it.time(&small))))
        });
        memory::mib(servers.iter().map(|server| memory::own(server.0.id())).sum())
    });
    println!(
        "serving 8 guests that have read 900 small files\n  store     {ours:.1} MiB\n  virtiofsd {theirs:.1} MiB"
    );
    judge("  memory over virtiofsd's", ours / theirs, 1.0);
}

/// Takes the real paths of a root and of an object, and the sockets to serve them at.
pub(crate) fn export(words: &[String]) {
    let store = Arc::new(Store::open(&folder().join("root")).unwrap());
    let [root, data] = [0, 1].map(|at| store.split_path(Path::new(&words[at])).unwrap().0);
    let exporter = Exporter::new(store);
    let serve = |socket: &String| {
        VirtioFs::serve(exporter.machine(&root, [data.clone()].into())?, socket.as_ref())
    };
    let _servers: Vec<_> = words[2..].iter().map(|socket| serve(socket).unwrap()).collect();
    loop {
        std::thread::park();
    }
}

impl Rig {
    fn new(shared: PathBuf) -> Self {
        let (root, data) = (build(r#"debian.root "base" """#), build(DATA));
        fs::create_dir_all(shared.join("store")).unwrap();
        time(Command::new("cp").arg("-a").arg(laid_out(&root)).arg(shared.join("root")));
        time(Command::new("cp").arg("-a").arg(&data).arg(shared.join("store")));
        let (tools, image) = (
            Peer::new("e2fsprogs qemu-system-x86 virtiofsd"),
            build("(pkgs.runTest { nodes.machine = { }; }).bootImage"),
        );
        Self { tools, image, root, data, shared }
    }

    fn start(&self, ours: bool, folder: &Path, count: usize) -> (Vec<Guest>, Vec<Running>) {
        let folders: Vec<_> = (0..count).map(|number| folder.join(number.to_string())).collect();
        folders.iter().for_each(|folder| fs::create_dir_all(folder).unwrap());
        let sockets: Vec<_> = folders.iter().map(|folder| folder.join("files")).collect();
        let servers = if ours {
            let mut exporter = Command::new(std::env::current_exe().unwrap());
            exporter.arg(EXPORTER).arg(&self.root).arg(&self.data).args(&sockets);
            vec![Running::server(&mut exporter, || sockets.iter().all(|it| it.exists()))]
        } else {
            let serve = |socket: &PathBuf| {
                Running::server(&mut self.tools.virtiofsd(&self.shared, socket), || socket.exists())
            };
            sockets.iter().map(serve).collect()
        };
        (
            folders.iter().map(|folder| Guest::boot(&self.tools, &self.image, folder)).collect(),
            servers,
        )
    }
}

impl Drop for Rig {
    fn drop(&mut self) {
        let _ = files::remove(&self.shared);
    }
}
