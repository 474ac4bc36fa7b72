//! Turns a [`Sandbox`] into the list of steps that the sandbox's init process performs.
//!
//! Init is a fork of a multi-threaded program, in which another thread may have held the allocator's
//! lock. So init must not allocate, and this module prepares every argument of its system calls.

use std::ffi::{CStr, CString, OsStr};
use std::fs::{self, File};
use std::io;
use std::os::fd::{OwnedFd, RawFd};
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use crate::host::{has_mapped_ids, kernel_is_at_least, uses_host_proc};
use crate::{Mount, Sandbox, SandboxError, SandboxLimits, SandboxRootfs};

/// While init sets the sandbox up, its `/` is a staging tmpfs. The host's root file system is here.
pub(crate) const HOST_ROOTFS: &CStr = c"/host";
/// The directory of the staging tmpfs in which the sandbox's root file system is assembled.
pub(crate) const NEW_ROOTFS: &CStr = c"/new";

/// The ID of the user `nobody` and of its group.
const NOBODY: u32 = 65534;
/// The host's devices that every sandbox has in `/dev`.
const DEVICES: [&str; 6] = ["null", "zero", "full", "random", "urandom", "tty"];
/// The name and the target of each symbolic link in `/dev`.
const DEVICE_LINKS: [(&str, &str); 5] = [
    ("fd", "/proc/self/fd"),
    ("stdin", "/proc/self/fd/0"),
    ("stdout", "/proc/self/fd/1"),
    ("stderr", "/proc/self/fd/2"),
    ("ptmx", "pts/ptmx"),
];
/// Entries of `/proc` that control the host, and are therefore mounted read-only. The host's root user
/// can write to them without any capability, and the caller may be that user.
const HOST_CONTROL_FILES: [&str; 6] = ["sys", "sysrq-trigger", "irq", "bus", "fs", "acpi"];

const READ_ONLY: u64 = libc::MOUNT_ATTR_RDONLY | WRITABLE;
const WRITABLE: u64 = libc::MOUNT_ATTR_NOSUID | libc::MOUNT_ATTR_NODEV;
/// A read-only mount prevents `chmod` of a device node, but still allows writing to the device.
const DEVICE: u64 = libc::MOUNT_ATTR_RDONLY | libc::MOUNT_ATTR_NOSUID;

/// Everything that init needs in order to set up a sandbox and to start its command.
pub(crate) struct SandboxSetup {
    /// The `CLONE_NEW*` flags with which init is created.
    pub namespaces: libc::c_int,
    pub steps: Vec<SetupStep>,
    pub command: Vec<CString>,
    pub environment: Vec<CString>,
    /// Pairs of a descriptor number in the command and the open file to put at that number.
    pub descriptors: Vec<(RawFd, OwnedFd)>,
    pub limits: SandboxLimits,
    /// The name and contents of each ID map in init's `/proc` directory that the parent has to write,
    /// because init lacks the privilege.
    pub id_maps: Vec<(&'static str, String)>,
}

/// One operation that init performs before it starts the command.
pub(crate) enum SetupStep {
    /// Writes a file, and creates it if necessary.
    WriteFile {
        path: CString,
        bytes: Vec<u8>,
    },
    /// Writes a kernel setting in `/proc`, and ignores a failure.
    TryWriteSetting {
        path: CString,
        bytes: Vec<u8>,
    },
    /// Makes an empty staging tmpfs the root mount, with the host read-only at [`HOST_ROOTFS`].
    PivotToStaging,
    /// Creates a directory, unless it exists.
    CreateDirectory(CString),
    /// Creates an empty file to serve as a mount point, unless it exists.
    CreateEmptyFile(CString),
    CreateSymlink {
        path: CString,
        target: CString,
    },
    /// Makes a recursive bind mount with the `MOUNT_ATTR_*` flags in `attributes`.
    Bind {
        from: CString,
        to: CString,
        attributes: u64,
    },
    /// Mounts a new instance of a virtual file system, such as tmpfs.
    Mount {
        file_system: &'static CStr,
        to: CString,
        options: CString,
    },
    /// Makes one mount read-only, but not the mounts below it.
    MakeReadOnly(CString),
    /// Makes [`NEW_ROOTFS`] the root mount, and unmounts the staging tmpfs and the host.
    PivotToNewRootfs,
    BringUpLoopback,
    SetHostName,
    ChangeDirectory(CString),
    /// Sets `RLIMIT_NPROC`.
    LimitProcesses(u64),
    /// Makes standard input the controlling terminal.
    SetControllingTerminal,
    /// Waits for the parent to write [`SandboxSetup::id_maps`].
    WaitForIdMaps,
    BecomeUser {
        uid: u32,
        gid: u32,
    },
}

impl SandboxSetup {
    pub(crate) fn new(sandbox: Sandbox) -> Result<Self, SandboxError> {
        let mut setup = Self {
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
            id_maps: Vec::new(),
        };
        setup.add_missing_standard_streams()?;
        let Sandbox { uid, gid, .. } = sandbox;
        let runs_as_nobody = sandbox.drops_root_user
            && rustix::process::geteuid().is_root()
            && has_mapped_ids(NOBODY, 1);
        if runs_as_nobody {
            setup.map_nobody(uid, gid);
        } else {
            setup.map_caller(uid, gid);
        }
        if sandbox.is_killed_first || setup.limits.kernel_process_limit().is_some() {
            setup.try_write_setting(c"/proc/self/oom_score_adj", 1000);
        }
        setup.add_process_limit();
        if sandbox.has_terminal {
            setup.steps.push(SetupStep::SetControllingTerminal);
        }
        setup.steps.push(SetupStep::PivotToStaging);
        setup.add_rootfs(&sandbox.rootfs)?;
        setup.add_system_directories()?;
        for (inside, mount) in sandbox.mounts {
            setup.add_mount(&inside, mount)?;
        }
        if !matches!(sandbox.rootfs, SandboxRootfs::Writable(_)) {
            setup.steps.push(SetupStep::MakeReadOnly(NEW_ROOTFS.into()));
        }
        setup.steps.extend([SetupStep::PivotToNewRootfs, SetupStep::SetHostName]);
        if !sandbox.host_network {
            setup.namespaces |= libc::CLONE_NEWNET;
            setup.steps.push(SetupStep::BringUpLoopback);
        }
        if runs_as_nobody {
            setup.steps.push(SetupStep::BecomeUser { uid, gid });
        }
        setup.steps.push(SetupStep::ChangeDirectory(c_string(&sandbox.working_directory)?));
        Ok(setup)
    }

    /// Uses `/dev/null` for each of the descriptors 0, 1 and 2 that the caller has not given.
    fn add_missing_standard_streams(&mut self) -> Result<(), SandboxError> {
        for number in 0..3 {
            if self.descriptors.iter().all(|(given, _)| *given != number) {
                let null = File::options().read(true).write(true).open("/dev/null");
                let null = null.map_err(|cause| SandboxError::setup("open /dev/null", cause))?;
                self.descriptors.push((number, null.into()));
            }
        }
        Ok(())
    }

    /// Maps the caller's user and group to `uid` and `gid`. The kernel lets init write such a map
    /// itself, once it has disabled `setgroups`.
    fn map_caller(&mut self, uid: u32, gid: u32) {
        let caller_uid = rustix::process::geteuid().as_raw();
        let caller_gid = rustix::process::getegid().as_raw();
        let files = [
            (c"/proc/self/setgroups", "deny".to_owned()),
            (c"/proc/self/uid_map", format!("{uid} {caller_uid} 1")),
            (c"/proc/self/gid_map", format!("{gid} {caller_gid} 1")),
        ];
        for (path, text) in files {
            self.steps.push(SetupStep::WriteFile { path: path.into(), bytes: text.into() });
        }
    }

    /// Maps the host's `nobody` to `uid` and `gid`. The root user is mapped too, because init may need
    /// to enter that user's directories until it has made all mounts.
    fn map_nobody(&mut self, uid: u32, gid: u32) {
        let caller_gid = rustix::process::getegid().as_raw();
        self.id_maps = vec![
            ("uid_map", format!("0 0 1\n{uid} {NOBODY} 1")),
            ("gid_map", format!("0 {caller_gid} 1\n{gid} {NOBODY} 1")),
        ];
        self.steps.push(SetupStep::WaitForIdMaps);
    }

    /// Has the kernel limit the number of processes, in whichever ways its version allows.
    fn add_process_limit(&mut self) {
        let Some(limit) = self.limits.kernel_process_limit() else { return };
        // `RLIMIT_NPROC` does not apply to the host's root user, so the range of PIDs is limited
        // instead. Before Linux 6.14, `pid_max` is global and would limit the host. The kernel
        // never reuses the PIDs up to 300, so those are added to the limit.
        if rustix::process::geteuid().is_root() && kernel_is_at_least((6, 14)) {
            self.try_write_setting(c"/proc/sys/kernel/pid_max", limit.saturating_add(301));
        }
        // Before Linux 5.14, `RLIMIT_NPROC` counts all of the user's processes, not only the namespace's.
        if kernel_is_at_least((5, 14)) {
            self.steps.push(SetupStep::LimitProcesses(limit));
        }
    }

    fn try_write_setting(&mut self, path: &CStr, value: u64) {
        self.steps.push(SetupStep::TryWriteSetting {
            path: path.into(),
            bytes: value.to_string().into(),
        });
    }

    fn add_rootfs(&mut self, rootfs: &SandboxRootfs) -> Result<(), SandboxError> {
        if let SandboxRootfs::Writable(directory) = rootfs {
            return self.bind(directory, Path::new("/"), WRITABLE);
        }
        self.mount(c"tmpfs", "/", c"mode=755")?;
        let SandboxRootfs::ReadOnly(directory) = rootfs else { return Ok(()) };
        let entries: io::Result<Vec<_>> = fs::read_dir(directory).and_then(Iterator::collect);
        for entry in entries.map_err(|cause| read_error(directory, cause))? {
            let name = entry.file_name();
            let is_system_directory = name == "dev" || name == "proc" || name == "tmp";
            if !is_system_directory {
                self.bind(&entry.path(), &Path::new("/").join(name), READ_ONLY)?;
            }
        }
        Ok(())
    }

    /// Adds `/tmp`, `/proc` and `/dev`.
    fn add_system_directories(&mut self) -> Result<(), SandboxError> {
        self.mount(c"tmpfs", "/tmp", c"mode=1777")?;
        self.add_proc()?;
        self.mount(c"tmpfs", "/dev", c"mode=755")?;
        for device in DEVICES.map(|name| Path::new("/dev").join(name)) {
            self.bind(&device, &device, DEVICE)?;
        }
        for (name, target) in DEVICE_LINKS {
            let path = prefixed(NEW_ROOTFS, &Path::new("/dev").join(name))?;
            self.steps.push(SetupStep::CreateSymlink { path, target: c_string(target)? });
        }
        self.mount(c"tmpfs", "/dev/shm", c"mode=1777")?;
        self.mount(c"devpts", "/dev/pts", c"newinstance,ptmxmode=0666,mode=620")
    }

    fn add_proc(&mut self) -> Result<(), SandboxError> {
        if uses_host_proc() {
            return self.bind(Path::new("/proc"), Path::new("/proc"), READ_ONLY);
        }
        // `hidepid` hides init from the command, because init holds a copy of the caller's memory.
        self.mount(c"proc", "/proc", c"hidepid=ptraceable")?;
        for control in HOST_CONTROL_FILES.map(|name| Path::new("/proc").join(name)) {
            if control.exists() {
                let path = prefixed(NEW_ROOTFS, &control)?;
                self.steps.push(SetupStep::Bind {
                    from: path.clone(),
                    to: path,
                    attributes: READ_ONLY,
                });
            }
        }
        Ok(())
    }

    fn add_mount(&mut self, inside: &Path, mount: Mount) -> Result<(), SandboxError> {
        let parents: Vec<_> = inside.ancestors().skip(1).collect();
        for parent in parents.into_iter().rev().skip(1) {
            self.steps.push(SetupStep::CreateDirectory(prefixed(NEW_ROOTFS, parent)?));
        }
        match mount {
            Mount::ReadOnly(host) => self.bind(&host, inside, READ_ONLY),
            Mount::Writable(host) => self.bind(&host, inside, WRITABLE),
            Mount::Device(host) => self.bind(&host, inside, DEVICE),
            Mount::Text(bytes) => {
                // The file is written to the staging tmpfs. The step's index gives it a unique name.
                let from = c_string(format!("/{}", self.steps.len()))?;
                let to = prefixed(NEW_ROOTFS, inside)?;
                self.steps.extend([
                    SetupStep::WriteFile { path: from.clone(), bytes },
                    SetupStep::CreateEmptyFile(to.clone()),
                    SetupStep::Bind { from, to, attributes: READ_ONLY },
                ]);
                Ok(())
            }
        }
    }

    /// Adds the steps that mount a new virtual file system at the path `inside`.
    fn mount(
        &mut self,
        file_system: &'static CStr,
        inside: &str,
        options: &CStr,
    ) -> Result<(), SandboxError> {
        let to = prefixed(NEW_ROOTFS, Path::new(inside))?;
        let mut options = options.to_string_lossy().into_owned();
        if file_system == c"tmpfs"
            && let Some(size) = self.limits.tmpfs_size
        {
            // Inodes are limited too, because even an empty file takes memory. There is one inode
            // for each 4 KiB page, and 64 more for the mount points and links of the sandbox
            // itself.
            options += &format!(",size={size},nr_inodes={}", 64 + size / 4096);
        }
        let options = c_string(options)?;
        self.steps.push(SetupStep::CreateDirectory(to.clone()));
        self.steps.push(SetupStep::Mount { file_system, to, options });
        Ok(())
    }

    /// Adds the steps that make the path `host` appear at the path `inside`.
    fn bind(&mut self, host: &Path, inside: &Path, attributes: u64) -> Result<(), SandboxError> {
        let to = prefixed(NEW_ROOTFS, inside)?;
        let kind = fs::symlink_metadata(host).map_err(|cause| read_error(host, cause))?.file_type();
        if kind.is_symlink() {
            // A bind mount would follow the link on the host, so the link is copied instead.
            let target = fs::read_link(host).map_err(|cause| read_error(host, cause))?;
            self.steps.push(SetupStep::CreateSymlink { path: to, target: c_string(target)? });
            return Ok(());
        }
        // Links in the path are resolved now, because an absolute link would point to the wrong place
        // once the host's root file system has moved.
        let from =
            prefixed(HOST_ROOTFS, &host.canonicalize().map_err(|cause| read_error(host, cause))?)?;
        let mount_point =
            if kind.is_dir() { SetupStep::CreateDirectory } else { SetupStep::CreateEmptyFile };
        self.steps.extend([mount_point(to.clone()), SetupStep::Bind { from, to, attributes }]);
        Ok(())
    }
}

impl SetupStep {
    /// Returns the error to report when this step has failed with `cause`.
    pub(crate) fn error(&self, cause: io::Error) -> SandboxError {
        let step = match self {
            Self::WriteFile { path, .. } | Self::TryWriteSetting { path, .. } => {
                format!("write {}", without_prefix(path, NEW_ROOTFS))
            }
            Self::PivotToStaging | Self::PivotToNewRootfs => "change the root file system".into(),
            Self::CreateDirectory(path)
            | Self::CreateEmptyFile(path)
            | Self::CreateSymlink { path, .. } => {
                format!("create {}", without_prefix(path, NEW_ROOTFS))
            }
            Self::Bind { from, .. } => format!("mount {}", without_prefix(from, HOST_ROOTFS)),
            Self::Mount { to, .. } | Self::MakeReadOnly(to) => {
                format!("mount {}", without_prefix(to, NEW_ROOTFS))
            }
            Self::BringUpLoopback => "bring up the loopback interface".into(),
            Self::LimitProcesses(_) => "limit processes".into(),
            Self::WaitForIdMaps | Self::BecomeUser { .. } => "change the user".into(),
            Self::SetControllingTerminal => "set the controlling terminal".into(),
            Self::SetHostName => "set the host name".into(),
            Self::ChangeDirectory(path) => format!("enter {}", path.to_string_lossy()),
        };
        let needs_capability =
            matches!(self, Self::WriteFile { .. } | Self::PivotToStaging | Self::Mount { .. });
        match cause.raw_os_error() {
            Some(libc::EPERM | libc::EACCES) if needs_capability => {
                SandboxError::Forbidden { step, cause }
            }
            Some(libc::ENOSYS) => SandboxError::Forbidden { step, cause },
            _ => SandboxError::Setup { step, cause },
        }
    }
}

/// Returns the absolute `path` as it appears below the directory `prefix`.
fn prefixed(prefix: &CStr, path: &Path) -> Result<CString, SandboxError> {
    c_string(OsStr::from_bytes(&[prefix.to_bytes(), path.as_os_str().as_bytes()].concat()))
}

/// Undoes [`prefixed`], for an error message.
fn without_prefix(path: &CStr, prefix: &CStr) -> String {
    let path = path.to_bytes();
    String::from_utf8_lossy(path.strip_prefix(prefix.to_bytes()).unwrap_or(path)).into_owned()
}

fn c_string(text: impl AsRef<OsStr>) -> Result<CString, SandboxError> {
    CString::new(text.as_ref().as_bytes())
        .map_err(|cause| SandboxError::setup("pass an argument", cause))
}

fn read_error(path: &Path, cause: io::Error) -> SandboxError {
    SandboxError::setup(format!("read {}", path.display()), cause)
}
