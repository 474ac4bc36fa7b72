//! The stock baseline: the time to boot a test VM in the usual way, without `store`.
//!
//! The baseline uses the same QEMU and Debian root file system as `store`, but with the compressed
//! kernel on `q35`, Debian's virtiofsd, and a cold boot to systemd's `multi-user.target`. Its CPU
//! is emulated, as in the benchmarks' own guests.

use std::fs;
use std::io::{BufRead, BufReader};
use std::path::PathBuf;
use std::process::{Command, Stdio};
use std::time::{Duration, Instant};

use store_core::files;

use crate::support::{ChildGuard, Peer, build, materialise_rootfs, time};

/// The programs, the kernel and the root file system that the baseline guest boots with.
pub(crate) struct Baseline {
    tools: Peer,
    kernel: PathBuf,
    root: PathBuf,
}

impl Baseline {
    /// Downloads and builds everything that the baseline guest needs.
    pub(crate) fn prepare() -> Self {
        let linux = r#"{ name = "linux"; packages = "linux-image-cloud-amd64"; only = "linux-"; }"#;
        let mut boot = fs::read_dir(build(&format!("debian.tree {linux}")).join("boot")).unwrap();
        let is_kernel = |path: &PathBuf| path.to_string_lossy().contains("/boot/vmlinuz-");
        let kernel = boot.find_map(|entry| Some(entry.ok()?.path()).filter(is_kernel)).unwrap();
        let root = materialise_rootfs(&build(
            r#"debian.root "stock" "${pkgs.systemd-sysv} ${pkgs.udev}""#,
        ));
        Self { tools: Peer::new("qemu-system-x86 virtiofsd"), kernel, root }
    }

    /// Boots the guest, and returns the time from the start of virtiofsd until systemd has reached
    /// its target. Copying the root file system, which the guest writes to, is not counted, and
    /// neither is shutting down.
    pub(crate) fn boot(&self) -> Duration {
        let work = tempfile::tempdir().unwrap();
        let root = work.path().join("root");
        let socket = work.path().join("socket");
        time(Command::new("cp").arg("-a").arg(&self.root).arg(&root));

        let start = Instant::now();
        let virtiofsd =
            ChildGuard::server(&mut self.tools.virtiofsd(&root, &socket), || socket.exists());
        let mut qemu = ChildGuard(self.qemu().current_dir(work.path()).spawn().unwrap());
        let mut console = String::new();
        let lines = BufReader::new(qemu.0.stdout.take().unwrap()).split(b'\n');
        let reached = lines.map_while(Result::ok).any(|line| {
            let line = String::from_utf8_lossy(&line);
            console += &format!("{line}\n");
            line.contains("Reached target") && line.contains("multi-user.target")
        });
        let elapsed = start.elapsed();
        assert!(reached, "the stock guest did not boot:\n{console}");
        drop(qemu);
        drop(virtiofsd);
        files::remove(&root).unwrap();
        elapsed
    }

    /// Returns the QEMU command, whose stdout is the serial console. It must run in the directory
    /// that holds the socket of virtiofsd.
    fn qemu(&self) -> Command {
        let mut qemu = self.tools.qemu();
        qemu.arg("-L").arg(self.tools.0.join("usr/share/seabios"));
        let machine = "-nodefaults -no-user-config -no-reboot -display none -serial stdio
            -accel tcg -cpu max,la57=off -machine q35,memory-backend=ram -m 1024M
            -object memory-backend-memfd,id=ram,size=1024M,share=on
            -chardev socket,id=root,path=socket -device vhost-user-fs-pci,chardev=root,tag=root";
        let params = "root=root rootfstype=virtiofs rw console=ttyS0 panic=-1 quiet \
                      systemd.show_status=true";
        qemu.args(machine.split_whitespace())
            .args(["-append", params, "-kernel"])
            .arg(&self.kernel);
        qemu.stdout(Stdio::piped());
        qemu
    }
}
