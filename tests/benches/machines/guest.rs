//! Boots the guest image of `store` directly in QEMU and talks to its agent, so that the same guest
//! can be timed on any virtio-fs server.

use std::io::BufReader;
use std::os::unix::net::{UnixListener, UnixStream};
use std::path::Path;
use std::time::{Duration, Instant};

use store_agent::{AgentCommand, AgentRequest, CommandInput, Event, receive, send};

use crate::support::{ChildGuard, Peer, time};

/// A running guest. Dropping it kills QEMU.
pub(crate) struct Guest {
    agent: BufReader<UnixStream>,
    _qemu: ChildGuard,
}

impl Guest {
    /// Boots a guest from the boot image `image`. `directory` belongs to this guest alone, and a
    /// virtio-fs server must be listening at the socket `files` in it.
    pub(crate) fn boot(tools: &Peer, image: &Path, directory: &Path) -> Self {
        time(
            tools
                .command("usr/sbin/mke2fs")
                .args(["-qt", "ext4", "disk", "64M"])
                .current_dir(directory),
        );
        let listener = UnixListener::bind(directory.join("agent")).unwrap();
        let machine = "-nodefaults -no-user-config -no-reboot -display none -accel tcg -cpu max,la57=off
            -machine microvm,pcie=on,rtc=on,memory-backend=ram -bios qboot.rom -m 1024M
            -object memory-backend-memfd,id=ram,size=1024M,share=on -serial null
            -chardev socket,id=agent,path=agent -device virtio-serial-pci -device virtserialport,chardev=agent
            -chardev socket,id=files,path=files -device vhost-user-fs-pci,chardev=files,tag=store,queue-size=1024,packed=on
            -drive if=none,id=disk,format=raw,file=disk -device virtio-blk-pci,drive=disk";
        let params =
            "quiet panic=-1 no_timer_check tsc_early_khz=2500000 mitigations=off init_on_alloc=1";
        let mut qemu = tools.qemu();
        qemu.args(machine.split_whitespace());
        qemu.arg("-kernel").arg(image.join("vmlinux")).arg("-initrd").arg(image.join("initramfs"));
        qemu.args(["-append", params]).current_dir(directory);
        let _qemu = ChildGuard(qemu.spawn().unwrap());
        let mut guest = Self { agent: BufReader::new(listener.accept().unwrap().0), _qemu };
        assert_eq!(receive::<Event>(&mut guest.agent).unwrap(), Event::Hello);
        guest.call_agent(AgentCommand::EnterRoot { shows_layers: false, keeps_run: false });
        let variables = [("PATH".into(), "/usr/bin".into())].into();
        let environment = store_agent::CommandEnvironment { variables, image: None };
        guest.call_agent(AgentCommand::SetEnvironment(environment));
        guest
    }

    /// Runs shell commands that have to succeed, and returns their total time. The guest's page
    /// cache is dropped before each command.
    pub(crate) fn time(&mut self, lines: &[String]) -> Duration {
        let command =
            |line: &str| AgentCommand::Execute { line: line.into(), input: CommandInput::Nothing };
        let drop_caches =
            "echo 3 > /proc/sys/vm/drop_caches; find /dev/null -exec cat {} +; dd count=0";
        let mut total = Duration::ZERO;
        for line in lines {
            self.call_agent(command(drop_caches));
            let start = Instant::now();
            self.call_agent(command(line));
            total += start.elapsed();
        }
        total
    }

    /// Sends a command to the agent and waits for it to finish. Panics if the command fails.
    fn call_agent(&mut self, command: AgentCommand) {
        let request = AgentRequest { id: 0, command };
        let mut output = Vec::new();
        send(self.agent.get_mut(), &request).unwrap();
        loop {
            match receive(&mut self.agent).unwrap() {
                Event::Done { result, .. } => {
                    assert_eq!(result, Ok(0), "{request:?}: {}", output.escape_ascii());
                    return;
                }
                Event::Output { bytes, .. } => output.extend(bytes),
                _ => {}
            }
        }
    }
}
