//! Measures how fast `store` pulls and imports a container image, beside `skopeo copy` and `umoci unpack`, and
//! how fast it forks the stack of `examples/compose`, beside starting that stack again.
//!
//! The images come from Debian's docker-registry on the loopback interface. An argument selects the sections
//! whose names contain it.

mod support;

use std::fs;
use std::net::{TcpListener, TcpStream};
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::time::Duration;

use crate::support::{
    ChildGuard, MeasuredRun, Peer, RunSummary, Samples, bench_directory, build, is_selected, nonce,
    print_figure, sample_alternately, store, time,
};

/// The files of these packages and of their dependencies have about 500 MB.
const PACKAGES: &str = "g++ git python3";
const ROUNDS: usize = 3;

/// A running registry, and the programs that work with it.
struct Bench {
    programs: Peer,
    /// `127.0.0.1:PORT`.
    address: String,
    directory: PathBuf,
    _registry: ChildGuard,
}

fn main() {
    let bench = Bench::new();
    if is_selected("import") {
        bench.compare_imports();
    }
    if is_selected("stack") {
        bench.compare_fork_with_start();
    }
    store_core::files::remove(&bench.directory).unwrap();
}

impl Bench {
    fn new() -> Self {
        let programs = Peer::new("docker-registry skopeo umoci");
        let directory = bench_directory().join("images");
        store_core::files::remove(&directory).unwrap();
        fs::create_dir_all(directory.join(".git")).unwrap();
        let address = TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap().to_string();
        let settings = serde_json::json!({
            "version": 0.1,
            "http": { "addr": address },
            "storage": { "filesystem": { "rootdirectory": directory.join("registry") } },
        });
        fs::write(directory.join("registry.json"), settings.to_string()).unwrap();
        let mut serve = programs.command("usr/bin/docker-registry");
        serve
            .arg("serve")
            .arg(directory.join("registry.json"))
            .stdout(Stdio::null())
            .stderr(Stdio::null());
        let _registry = ChildGuard::server(&mut serve, || TcpStream::connect(&address).is_ok());
        Self { programs, address, directory, _registry }
    }

    /// Runs skopeo or umoci, and returns its wall time.
    fn run(&self, line: &str) -> Duration {
        let (program, arguments) = line.split_once(' ').unwrap();
        let mut command = self.programs.command(&format!("usr/bin/{program}"));
        time(command.args(arguments.split(' ')).current_dir(&self.directory))
    }

    fn push(&self, source: &str, name: &str) {
        let address = &self.address;
        self.run(&format!("skopeo --insecure-policy copy --dest-tls-verify=false oci:{source} docker://{address}/{name}"));
    }

    /// Adds a layer to the local image `layout:TAG`. `script` has to create the file `layer.tar`.
    fn add_layer(&self, tag: &str, script: &str, argument: &Path) {
        time(Command::new("bash").args(["-ec", script]).arg(argument).current_dir(&self.directory));
        self.run(&format!("umoci raw add-layer --image layout:{tag} layer.tar"));
    }

    /// Has `store` pull and import the image `name`, into a store directory of its own.
    fn import(&self, name: &str) -> MeasuredRun {
        let root =
            format!(r#"((import <store/pkgs/image.nix>).read "" "{}/{name}").root"#, self.address);
        let mut command = store(&["build", "--no-link", "-E", &root]);
        command.current_dir(&self.directory).env("STORE_ROOT", self.directory.join("root"));
        MeasuredRun::of(&mut command, &self.directory)
    }

    /// Deletes what earlier pulls have written, and lets the disk finish its work.
    fn clean(&self) {
        for name in ["root", "pulled", "bundle"] {
            store_core::files::remove(&self.directory.join(name)).unwrap();
        }
        rustix::fs::sync();
    }

    fn compare_imports(&self) {
        let files = Peer::new(PACKAGES).0;
        self.run("umoci init --layout layout");
        self.run("umoci new --image layout:v1");
        let archive = r#"tar -cf layer.tar --hard-dereference --mode=u+w -C "$0""#;
        for part in ["usr/lib", "usr/libexec", "--exclude=./usr/lib --exclude=./usr/libexec ."] {
            self.add_layer("v1", &format!("{archive} {part}"), &files);
        }
        self.push("layout:v1", "large");
        let size = Command::new("du")
            .args(["-s", "--si", "--apparent-size"])
            .arg(&files)
            .output()
            .unwrap();
        println!(
            "an image of {}",
            String::from_utf8_lossy(&size.stdout).split('\t').next().unwrap()
        );

        let mut our_runs = Vec::new();
        let mut their_times = Vec::new();
        for _ in 0..ROUNDS {
            self.clean();
            let source = format!("docker://{}/large", self.address);
            let copy = self.run(&format!(
                "skopeo --insecure-policy copy --src-tls-verify=false {source} oci:pulled:v1"
            ));
            their_times.push(copy + self.run("umoci unpack --rootless --image pulled:v1 bundle"));
            self.clean();
            our_runs.push(self.import("large"));
        }
        let ours = RunSummary::of(&our_runs);
        let theirs = Samples::from_iter(their_times);
        println!("  store {ours}\n  skopeo copy and umoci unpack {theirs}");
        print_figure("  ratio of the times", ours.time.median() / theirs.median());

        let random_layer = r#"head -c "$0" /dev/urandom | split -b 1M - part-$RANDOM-; tar -cf layer.tar --remove-files part-*"#;
        let (mut on_top, mut alone) = (Vec::new(), Vec::new());
        for round in 0..ROUNDS {
            self.add_layer("v1", random_layer, Path::new("10M"));
            self.push("layout:v1", &format!("changed-{round}"));
            self.run("umoci new --image layout:alone");
            self.add_layer("alone", random_layer, Path::new("10M"));
            self.push("layout:alone", &format!("alone-{round}"));
            rustix::fs::sync();
            on_top.push(self.import(&format!("changed-{round}")));
            alone.push(self.import(&format!("alone-{round}")));
        }
        println!("with a new top layer of 10 MiB: {}", RunSummary::of(&on_top));
        println!("an image that has only such a layer: {}", RunSummary::of(&alone));

        self.add_layer("v1", random_layer, Path::new("4500M"));
        self.push("layout:v1", "huge");
        self.clean();
        println!("with 4.5 GB more in one layer: {}", RunSummary::of(&[self.import("huge")]));
    }

    /// A fork is timed as the cost of one more case, which queries the API of its own copy of the stack. The
    /// peer is a test that starts the stack on machines that are restored from snapshots of their boot.
    fn compare_fork_with_start(&self) {
        const CASES: u32 = 10;
        let repository = env!("CARGO_MANIFEST_DIR");
        for (attribute, tag) in [("postgres", "17"), ("python", "3.13-slim")] {
            let layout = build(&format!(
                "(import {repository}/tests/e2e/images/assembled.nix {{ inherit pkgs; }}).{attribute}"
            ));
            self.push(&layout.display().to_string(), &format!("library/{attribute}:{tag}"));
        }
        let run = |case_count: u32, flags: &[&str]| {
            let spec = format!(
                r#"import {repository}/examples/compose // {{ cases = lib.genAttrs (map toString (lib.range 1 {case_count}))
                  (name: "assert place_order() == '1' # ${{name}} {}"); }}"#,
                nonce()
            );
            time(
                store(&["vm", "-j", "1", "--registry-mirror", &self.address, "-E", &spec])
                    .args(flags),
            )
        };
        run(1, &[]);
        let [start, fork] = sample_alternately(ROUNDS, || {
            let start = run(1, &["--rerun"]);
            [start, (run(1 + CASES, &[]) - run(1, &[])) / CASES]
        });
        println!(
            "the example's stack, up to the first order\n  started again {start}\n  forked {fork}"
        );
        print_figure("  ratio of the times", fork.median() / start.median());
    }
}
