//! Turns a [`Sandbox`] into a list of system calls with all their arguments ready.
//!
//! The sandbox's first process is a copy of a program with many threads, one of which may have held
//! the allocator's lock. So that process must not allocate, and all is prepared here.

use std::ffi::{CStr, CString, OsStr};
use std::fs::{self, File};
use std::io;
use std::os::fd::{OwnedFd, RawFd};
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use crate::host::{borrows_proc, has_ids, kernel_is};
use crate::{Error, Limits, Mount, Root, Sandbox};

/// While the sandbox is built, the host's root and the new one lie side by side under these names.
pub(crate) const HOST: &CStr = c"/host";
pub(crate) const NEW: &CStr = c"/new";

const NOBODY: u32 = 65534;
const DEVICES: [&str; 6] = ["null", "zero", "full", "random", "urandom", "tty"];
const DEVICE_LINKS: [(&str, &str); 5] = [
    ("fd", "/proc/self/fd"),
    ("stdin", "/proc/self/fd/0"),
    ("stdout", "/proc/self/fd/1"),
    ("stderr", "/proc/self/fd/2"),
    ("ptmx", "pts/ptmx"),
];
/// The kernel lets the host's root write to these without any capability, and the caller may be it.
const HOST_CONTROLS: [&str; 6] = ["sys", "sysrq-trigger", "irq", "bus", "fs", "acpi"];

const READ_ONLY: u64 = libc::MOUNT_ATTR_RDONLY | WRITABLE;
const WRITABLE: u64 = libc::MOUNT_ATTR_NOSUID | libc::MOUNT_ATTR_NODEV;
/// A read-only mount keeps a device's mode safe, and still lets the device be written.
const DEVICE: u64 = libc::MOUNT_ATTR_RDONLY | libc::MOUNT_ATTR_NOSUID;

pub(crate) enum Step {
    /// Creates the file if need be.
    Write {
        path: CString,
        bytes: Vec<u8>,
    },
    /// Writes a setting of the kernel's, if the host allows that.
    Attempt {
        path: CString,
        bytes: Vec<u8>,
    },
    /// Moves to an empty root, with the host's at [`HOST`].
    LeaveHost,
    Folder(CString),
    MountPoint(CString),
    Link {
        path: CString,
        target: CString,
    },
    Bind {
        from: CString,
        to: CString,
        attributes: u64,
    },
    Mount {
        kind: &'static CStr,
        to: CString,
        options: CString,
    },
    /// Makes one mount read-only, but not those below it.
    Seal(CString),
    /// Moves to [`NEW`] and lets go of the host's root.
    Enter,
    Loopback,
    HostName,
    ChangeFolder(CString),
    LimitProcesses(u64),
    ControlTerminal,
    /// Waits for the caller to write [`Plan::maps`].
    AwaitMaps,
    BecomeUser(u32, u32),
}

pub(crate) struct Plan {
    pub namespaces: libc::c_int,
    pub steps: Vec<Step>,
    pub command: Vec<CString>,
    pub environment: Vec<CString>,
    pub descriptors: Vec<(RawFd, OwnedFd)>,
    pub limits: Limits,
    /// The files of the first process that only the caller can write.
    pub maps: Vec<(&'static str, String)>,
}

impl Plan {
    pub(crate) fn new(sandbox: Sandbox) -> Result<Self, Error> {
        let mut plan = Self {
            namespaces: libc::CLONE_NEWUSER
                | libc::CLONE_NEWNS
                | libc::CLONE_NEWPID
                | libc::CLONE_NEWIPC
                | libc::CLONE_NEWUTS
                | libc::CLONE_NEWCGROUP,
            steps: Vec::new(),
            command: sandbox.command.iter().map(c_string).collect::<Result<_, _>>()?,
            environment: sandbox.environment.iter().map(c_string).collect::<Result<_, _>>()?,
            descriptors: sandbox.descriptors,
            limits: sandbox.limits,
            maps: Vec::new(),
        };
        for number in 0..3 {
            if plan.descriptors.iter().all(|(given, _)| *given != number) {
                let null = File::options().read(true).write(true).open("/dev/null");
                let null = null.map_err(|cause| Error::setup("open /dev/null", cause))?;
                plan.descriptors.push((number, null.into()));
            }
        }
        let leaves_root =
            sandbox.leaves_root && rustix::process::geteuid().is_root() && has_ids(NOBODY, 1);
        if leaves_root {
            plan.map_nobody(sandbox.user)
        } else {
            plan.map_user(sandbox.user)
        }
        plan.add_limits();
        plan.steps.extend(sandbox.has_terminal.then_some(Step::ControlTerminal));
        plan.steps.push(Step::LeaveHost);
        plan.add_root(&sandbox.root)?;
        plan.add_system_folders()?;
        for (inside, mount) in sandbox.mounts {
            plan.add_mount(&inside, mount)?;
        }
        if !matches!(sandbox.root, Root::Writable(_)) {
            plan.steps.push(Step::Seal(NEW.into()));
        }
        plan.steps.extend([Step::Enter, Step::HostName]);
        if !sandbox.host_network {
            plan.namespaces |= libc::CLONE_NEWNET;
            plan.steps.push(Step::Loopback);
        }
        plan.steps.extend(leaves_root.then_some(Step::BecomeUser(sandbox.user.0, sandbox.user.1)));
        plan.steps.push(Step::ChangeFolder(c_string(&sandbox.folder)?));
        Ok(plan)
    }

    /// A process may map its own IDs from inside, once it has given up `setgroups`.
    fn map_user(&mut self, (uid, gid): (u32, u32)) {
        let outside = (rustix::process::geteuid().as_raw(), rustix::process::getegid().as_raw());
        let files = [
            (c"/proc/self/setgroups", "deny".to_owned()),
            (c"/proc/self/uid_map", format!("{uid} {} 1", outside.0)),
            (c"/proc/self/gid_map", format!("{gid} {} 1", outside.1)),
        ];
        let write =
            |(path, text): (&CStr, String)| Step::Write { path: path.into(), bytes: text.into() };
        self.steps.extend(files.map(write));
    }

    /// The first process stays root until it has mounted all, for which it may need root's folders.
    fn map_nobody(&mut self, (uid, gid): (u32, u32)) {
        let group = rustix::process::getegid().as_raw();
        self.maps = vec![
            ("uid_map", format!("0 0 1\n{uid} {NOBODY} 1")),
            ("gid_map", format!("0 {group} 1\n{gid} {NOBODY} 1")),
        ];
        self.steps.push(Step::AwaitMaps);
    }

    fn add_limits(&mut self) {
        let mut attempt = |path: &CStr, value: u64| {
            self.steps.push(Step::Attempt { path: path.into(), bytes: value.to_string().into() });
        };
        let Some(most) = self.limits.backstop() else { return };
        // If the host runs out of memory, this is what it should kill.
        attempt(c"/proc/self/oom_score_adj", 1000);
        // The resource limit does not bind the host's root. Before 6.14, this setting would be the
        // host's own. The first 300 IDs are not used twice.
        if rustix::process::geteuid().is_root() && kernel_is((6, 14)) {
            attempt(c"/proc/sys/kernel/pid_max", most.saturating_add(301));
        }
        // Before 5.14, it counts all the user's processes, and not those of the namespace.
        self.steps.extend(kernel_is((5, 14)).then_some(Step::LimitProcesses(most)));
    }

    fn add_root(&mut self, root: &Root) -> Result<(), Error> {
        if let Root::Writable(folder) = root {
            return self.bind(folder, Path::new("/"), WRITABLE);
        }
        self.mount(c"tmpfs", "/", c"mode=755")?;
        let Root::ReadOnly(folder) = root else { return Ok(()) };
        let entries: io::Result<Vec<_>> = fs::read_dir(folder).and_then(Iterator::collect);
        for entry in entries.map_err(|cause| unreadable(folder, cause))? {
            let name = entry.file_name();
            if !["dev", "proc", "tmp"].iter().any(|own| name == *own) {
                self.bind(&entry.path(), &Path::new("/").join(name), READ_ONLY)?;
            }
        }
        Ok(())
    }

    fn add_system_folders(&mut self) -> Result<(), Error> {
        self.mount(c"tmpfs", "/tmp", c"mode=1777")?;
        self.add_proc()?;
        self.mount(c"tmpfs", "/dev", c"mode=755")?;
        for device in DEVICES.map(|name| Path::new("/dev").join(name)) {
            self.bind(&device, &device, DEVICE)?;
        }
        for (name, target) in DEVICE_LINKS {
            let path = under(NEW, &Path::new("/dev").join(name))?;
            self.steps.push(Step::Link { path, target: c_string(target)? });
        }
        self.mount(c"tmpfs", "/dev/shm", c"mode=1777")?;
        self.mount(c"devpts", "/dev/pts", c"newinstance,ptmxmode=0666,mode=620")
    }

    fn add_proc(&mut self) -> Result<(), Error> {
        if borrows_proc() {
            return self.bind(Path::new("/proc"), Path::new("/proc"), READ_ONLY);
        }
        // The first process holds a copy of the caller's memory, so it is hidden.
        self.mount(c"proc", "/proc", c"hidepid=ptraceable")?;
        for control in HOST_CONTROLS.map(|name| Path::new("/proc").join(name)) {
            if control.exists() {
                let path = under(NEW, &control)?;
                self.steps.push(Step::Bind { from: path.clone(), to: path, attributes: READ_ONLY });
            }
        }
        Ok(())
    }

    fn add_mount(&mut self, inside: &Path, mount: Mount) -> Result<(), Error> {
        let parents: Vec<_> = inside.ancestors().skip(1).collect();
        for parent in parents.into_iter().rev().skip(1) {
            self.steps.push(Step::Folder(under(NEW, parent)?));
        }
        match mount {
            Mount::ReadOnly(host) => self.bind(&host, inside, READ_ONLY),
            Mount::Writable(host) => self.bind(&host, inside, WRITABLE),
            Mount::Device(host) => self.bind(&host, inside, DEVICE),
            Mount::Text(bytes) => {
                let (from, to) = (c_string(format!("/{}", self.steps.len()))?, under(NEW, inside)?);
                self.steps.extend([
                    Step::Write { path: from.clone(), bytes },
                    Step::MountPoint(to.clone()),
                    Step::Bind { from, to, attributes: READ_ONLY },
                ]);
                Ok(())
            }
        }
    }

    fn mount(
        &mut self,
        kind: &'static CStr,
        at: &str,
        options: &'static CStr,
    ) -> Result<(), Error> {
        let to = under(NEW, Path::new(at))?;
        // An empty file takes memory too.
        let size = self.limits.files.filter(|_| kind == c"tmpfs");
        let size =
            size.map_or(String::new(), |it| format!(",size={it},nr_inodes={}", 64 + it / 4096));
        let options = c_string(format!("{}{size}", options.to_string_lossy()))?;
        self.steps.extend([Step::Folder(to.clone()), Step::Mount { kind, to, options }]);
        Ok(())
    }

    fn bind(&mut self, host: &Path, inside: &Path, attributes: u64) -> Result<(), Error> {
        let to = under(NEW, inside)?;
        let kind = fs::symlink_metadata(host).map_err(|cause| unreadable(host, cause))?.file_type();
        if kind.is_symlink() {
            // Mounting a link would mount what it points to on the host.
            let target = fs::read_link(host).map_err(|cause| unreadable(host, cause))?;
            self.steps.push(Step::Link { path: to, target: c_string(target)? });
            return Ok(());
        }
        // An absolute link on the way would lead astray once the host's root has moved.
        let from = under(HOST, &host.canonicalize().map_err(|cause| unreadable(host, cause))?)?;
        let mount_point = if kind.is_dir() { Step::Folder } else { Step::MountPoint };
        self.steps.extend([mount_point(to.clone()), Step::Bind { from, to, attributes }]);
        Ok(())
    }
}

impl Step {
    /// The error for this step's failure.
    pub(crate) fn failure(&self, cause: io::Error) -> Error {
        let shown = |path: &CStr, prefix: &CStr| {
            let path = path.to_bytes();
            String::from_utf8_lossy(path.strip_prefix(prefix.to_bytes()).unwrap_or(path))
                .into_owned()
        };
        let step = match self {
            Self::Write { path, .. } | Self::Attempt { path, .. } => {
                format!("write {}", shown(path, NEW))
            }
            Self::LeaveHost | Self::Enter => "change the root".into(),
            Self::Folder(path) | Self::MountPoint(path) | Self::Link { path, .. } => {
                format!("create {}", shown(path, NEW))
            }
            Self::Bind { from, .. } => format!("mount {}", shown(from, HOST)),
            Self::Mount { to, .. } | Self::Seal(to) => format!("mount {}", shown(to, NEW)),
            Self::Loopback => "bring up the loopback interface".into(),
            Self::LimitProcesses(_) => "limit processes".into(),
            Self::AwaitMaps | Self::BecomeUser(..) => "change the user".into(),
            Self::ControlTerminal => "take the terminal".into(),
            Self::HostName => "set the host name".into(),
            Self::ChangeFolder(path) => format!("enter {}", shown(path, c"")),
        };
        let needs_capability =
            matches!(self, Self::Write { .. } | Self::LeaveHost | Self::Mount { .. });
        match cause.raw_os_error() {
            Some(libc::EPERM | libc::EACCES) if needs_capability => {
                Error::Forbidden { step, cause }
            }
            Some(libc::ENOSYS) => Error::Forbidden { step, cause },
            _ => Error::Setup { step, cause },
        }
    }
}

fn under(top: &CStr, path: &Path) -> Result<CString, Error> {
    c_string(OsStr::from_bytes(&[top.to_bytes(), path.as_os_str().as_bytes()].concat()))
}

fn c_string(text: impl AsRef<OsStr>) -> Result<CString, Error> {
    CString::new(text.as_ref().as_bytes()).map_err(|cause| Error::setup("pass an argument", cause))
}

fn unreadable(path: &Path, cause: io::Error) -> Error {
    Error::setup(format!("read {}", path.display()), cause)
}
