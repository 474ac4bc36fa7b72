//! One of our guests, on whichever virtio-fs server listens at a socket.

use std::io::BufReader;
use std::os::unix::net::{UnixListener, UnixStream};
use std::path::Path;
use std::time::{Duration, Instant};

use store_agent::{Command, Event, Input, Request, receive, send};

use crate::support::{Peer, Running, time};

pub(crate) struct Guest {
    line: BufReader<UnixStream>,
    _qemu: Running,
}

impl Guest {
    /// `folder` is its own, and has the socket `files`.
    pub(crate) fn boot(tools: &Peer, image: &Path, folder: &Path) -> Self {
        time(
            tools
                .command("usr/sbin/mke2fs")
                .args(["-qt", "ext4", "disk", "64M"])
                .current_dir(folder),
        );
        let listener = UnixListener::bind(folder.join("agent")).unwrap();
        let machine = "-nodefaults -no-user-config -no-reboot -display none -accel tcg -cpu max,la57=off
            -machine microvm,pcie=on,rtc=on,memory-backend=ram -bios qboot.rom -m 1024M
            -object memory-backend-memfd,id=ram,size=1024M,share=on -serial null
            -chardev socket,id=agent,path=agent -device virtio-serial-pci -device virtserialport,chardev=agent
            -chardev socket,id=files,path=files -device vhost-user-fs-pci,chardev=files,tag=store,queue-size=1024
            -drive if=none,id=disk,format=raw,file=disk -device virtio-blk-pci,drive=disk";
        let params =
            "quiet panic=-1 no_timer_check tsc_early_khz=2500000 mitigations=off init_on_alloc=1";
        let mut qemu = tools.qemu();
        qemu.args(machine.split_whitespace());
        qemu.arg("-kernel").arg(image.join("vmlinux")).arg("-initrd").arg(image.join("initramfs"));
        qemu.args(["-append", params]).current_dir(folder);
        let _qemu = Running(qemu.spawn().unwrap());
        let mut guest = Self { line: BufReader::new(listener.accept().unwrap().0), _qemu };
        assert_eq!(receive::<Event>(&mut guest.line).unwrap(), Event::Hello);
        guest.ask(Command::EnterRoot { shows_layers: false });
        guest.ask(Command::SetEnvironment([("PATH".into(), "/usr/bin".into())].into()));
        guest
    }

    /// The time of commands that have to succeed, each on files that the guest has not cached.
    pub(crate) fn time(&mut self, lines: &[String]) -> Duration {
        let command = |line: &str| Command::Execute { line: line.into(), input: Input::Nothing };
        let forget = "echo 3 > /proc/sys/vm/drop_caches; find /dev/null -exec cat {} +; dd count=0";
        let times = lines.iter().map(|line| {
            self.ask(command(forget));
            let start = Instant::now();
            self.ask(command(line));
            start.elapsed()
        });
        times.sum()
    }

    fn ask(&mut self, command: Command) {
        let (request, mut said) = (Request { id: 0, command }, Vec::new());
        send(self.line.get_mut(), &request).unwrap();
        loop {
            match receive(&mut self.line).unwrap() {
                Event::Done { result, .. } => {
                    return assert_eq!(result, Ok(0), "{request:?}: {}", said.escape_ascii());
                }
                Event::Output { bytes, .. } => said.extend(bytes),
                _ => {}
            }
        }
    }
}
