//! Finds out what this host can give to containers: a range of user IDs, and a control group.
//! Without further IDs a container has only the root user, and without a control group it cannot
//! run systemd.
//!
//! Each container has a *supervisor*: a process on the host, in a user namespace of its own, that
//! sets up the container's mounts. The container itself runs in a second user namespace, nested in
//! the supervisor's.

use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::process::Command;

use rustix::fs::Access;
use rustix::process::{getegid, geteuid};
use store_agent::container::{ID_COUNT, IdMapping};
use store_core::{Context, Error, Result};
use store_sandbox::has_mapped_ids;
use store_vmimage::Manifest;

/// The first of the host's IDs that containers get when root runs `store`. Neither `useradd` nor
/// systemd allocates IDs in this range.
const SHIFTED_FIRST_ID: u32 = 0x7000_0000;
/// The hint for anything that a container cannot do.
pub(super) const USE_GUEST_HINT: &str = "set `virtualisation.backend = \"qemu\"`";
const SUBORDINATE_IDS_HINT: &str = "install `uidmap`, and have root run \
    `usermod --add-subuids 100000-165535 --add-subgids 100000-165535 $USER`";
const CGROUP_HINT: &str = "start the command with `systemd-run --user --scope -p Delegate=yes`";

/// Which of the host's user and group IDs a container gets.
pub(super) enum UserMapping {
    /// Only the current user's ID, which becomes the container's root. The text says why no further
    /// IDs are available.
    OnlyRoot(&'static str),
    /// The current user's ID, and subordinate ranges that start at this user ID and this group ID.
    /// `newuidmap` maps them, unless the current user is root.
    Subordinate(u32, u32),
    /// A range that starts at [`SHIFTED_FIRST_ID`], used when the current user is the host's root.
    /// The container's root must be another user, because the kernel lets the host's root reboot
    /// the host from any namespace.
    Shifted,
}

/// Describes this host's support for containers, for `store doctor`. Fails if containers cannot
/// have several users and systemd.
pub fn describe_containers() -> Result<String> {
    if let UserMapping::OnlyRoot(reason) = UserMapping::find()? {
        return Err(Error::host(format!("containers have no user but root: {reason}"))
            .hint(SUBORDINATE_IDS_HINT));
    }
    cgroup().map_err(|error| error.during("containers have no systemd"))?;
    Ok("containers can have several users, and systemd".into())
}

/// Describes what containers take from this host: its kernel, and how their users are mapped. A
/// test can pass on one host and fail on another for either reason, so this text is part of the
/// test's cache key.
pub fn container_host() -> String {
    let read = |name| fs::read_to_string(format!("/proc/sys/kernel/{name}")).unwrap_or_default();
    let users = match UserMapping::find() {
        Ok(UserMapping::OnlyRoot(_)) => "only root",
        Ok(UserMapping::Subordinate(..)) => "subordinate IDs",
        Ok(UserMapping::Shifted) => "IDs shifted by root",
        Err(_) => "no containers",
    };
    format!("Linux {} {}; {users}", read("osrelease").trim(), read("version").trim())
}

/// Fails if the machine needs something that a container cannot have on this host.
pub(super) fn check(manifest: &Manifest, users: &UserMapping) -> Result<()> {
    let Manifest { name, setup, systemd, .. } = manifest;
    let unsupported = |option: &str, reason: &str, fix: &str, alternative: &str| {
        Error::host(format!("{name}: as a container, {option} needs {reason}"))
            .hint(format!("{fix}; or {alternative}; or {USE_GUEST_HINT}"))
    };
    let disable_systemd = "set `systemd.enable = false`";
    if let UserMapping::OnlyRoot(reason) = users {
        let reason = format!("several users, and {reason}");
        let user = setup.users.iter().find(|user| user.name != "root");
        let job =
            setup.jobs.iter().find(|job| !["root", "0", "root:root", "0:0"].contains(&&*job.user));
        let file = setup.files.iter().find(|file| file.owner.is_some());
        let options = [
            user.map(|user| format!("users.users.{}", user.name)),
            job.map(|job| format!("jobs.{}.user", job.name)),
            file.map(|file| {
                format!("environment.etc.\"{}\".user", file.path.trim_start_matches("/etc/"))
            }),
        ];
        if *systemd {
            return Err(unsupported(
                "systemd.enable",
                &reason,
                SUBORDINATE_IDS_HINT,
                disable_systemd,
            ));
        } else if let Some(option) = options.into_iter().flatten().next() {
            return Err(unsupported(&option, &reason, SUBORDINATE_IDS_HINT, "leave it out"));
        }
    }
    if *systemd && let Err(error) = cgroup() {
        let reason = format!("a control group, and {}", error.message);
        return Err(unsupported("systemd.enable", &reason, CGROUP_HINT, disable_systemd));
    }
    Ok(())
}

/// Returns the directory of this process's control group. Fails unless the process may create
/// groups in it.
pub(super) fn cgroup() -> Result<PathBuf> {
    let groups = fs::read_to_string("/proc/self/cgroup").unwrap_or_default();
    let own = groups.lines().find_map(|line| line.strip_prefix("0::/"));
    let mount_points = ["/sys/fs/cgroup", "/sys/fs/cgroup/unified"].map(Path::new);
    let mount_point = mount_points
        .into_iter()
        .find(|mount_point| mount_point.join("cgroup.controllers").exists());
    let directory = mount_point.zip(own).map(|(mount_point, own)| mount_point.join(own));
    let directory = directory.ok_or_else(|| Error::host("this host has no cgroup2"))?;
    let may_write = |path: &Path| rustix::fs::access(path, Access::WRITE_OK).is_ok();
    if !may_write(&directory) || !may_write(&directory.join("cgroup.procs")) {
        return Err(
            Error::host("you may not create a control group inside your own").hint(CGROUP_HINT)
        );
    }
    Ok(directory)
}

impl UserMapping {
    /// Chooses the best mapping that this host allows. Fails if it cannot run containers at all.
    pub(super) fn find() -> Result<Self> {
        // Before Linux 6.6, tmpfs has no `user.*` attributes, with which an overlay marks a
        // directory as replaced.
        if !store_sandbox::kernel_is_at_least((6, 6)) {
            return Err(Error::host("containers need Linux 6.6 or later").hint(USE_GUEST_HINT));
        }
        let uid = geteuid();
        if uid.is_root() && has_mapped_ids(SHIFTED_FIRST_ID, ID_COUNT) {
            return Ok(Self::Shifted);
        }
        // `/proc/sys` belongs to the host's root user. If the current user owns it, then the
        // current user is the host's root, whichever ID it has in this namespace.
        if Path::new("/proc/sys").metadata().is_ok_and(|metadata| metadata.uid() == uid.as_raw()) {
            let reason =
                "a container would run as the host's root user, because no other IDs are available";
            return Err(
                Error::host(reason).hint(format!("run this as another user, or {USE_GUEST_HINT}"))
            );
        }
        if uid.is_root() {
            let too_few = Self::OnlyRoot("the namespace that this runs in has too few IDs");
            return Ok(if has_mapped_ids(1, ID_COUNT - 1) {
                Self::Subordinate(1, 1)
            } else {
                too_few
            });
        }
        let path = std::env::var_os("PATH").unwrap_or_default();
        let has_helper =
            std::env::split_paths(&path).any(|directory| directory.join("newuidmap").exists());
        Ok(match first_subordinate_id("/etc/subuid").zip(first_subordinate_id("/etc/subgid")) {
            None => Self::OnlyRoot("your user does not have 65,536 subordinate IDs"),
            Some(_) if !has_helper => Self::OnlyRoot("`newuidmap` is not installed"),
            Some((user, group)) => Self::Subordinate(user, group),
        })
    }

    /// Returns how the container's IDs relate to those of its supervisor.
    pub(super) fn ids(&self) -> IdMapping {
        match self {
            Self::OnlyRoot(_) => IdMapping::One,
            Self::Subordinate(..) => IdMapping::Same,
            Self::Shifted => IdMapping::Shifted,
        }
    }

    /// Returns the host's ID for a container's root user, or `None` if that is the current user.
    pub(super) fn owner(&self) -> Option<u32> {
        matches!(self, Self::Shifted).then_some(SHIFTED_FIRST_ID)
    }

    /// Writes the ID maps of a supervisor's user namespace. The current user becomes ID 0, and any
    /// further IDs follow from 1.
    pub(super) fn map(&self, supervisor_pid: u32) -> Result<()> {
        let directory = PathBuf::from(format!("/proc/{supervisor_pid}"));
        // As in user_namespaces(7), a range is the first ID inside, the first ID outside, and the
        // count.
        let (users, groups) = match *self {
            Self::OnlyRoot(_) => (None, None),
            Self::Subordinate(user, group) => {
                (Some([1, user, ID_COUNT - 1]), Some([1, group, ID_COUNT - 1]))
            }
            Self::Shifted => {
                (Some([1, SHIFTED_FIRST_ID, ID_COUNT]), Some([1, SHIFTED_FIRST_ID, ID_COUNT]))
            }
        };
        if users.is_none() {
            // The kernel lets an unprivileged process write a group map only after `setgroups` has
            // been denied.
            fs::write(directory.join("setgroups"), "deny").context("map a container's groups")?;
        }
        for (kind, own, extra_range) in
            [("uid", geteuid().as_raw(), users), ("gid", getegid().as_raw(), groups)]
        {
            let lines = [[0, own, 1]].into_iter().chain(extra_range);
            let lines = lines.map(|line| line.map(|number| number.to_string()));
            if extra_range.is_none() || geteuid().is_root() {
                let map: String = lines.map(|line| line.join(" ") + "\n").collect();
                fs::write(directory.join(format!("{kind}_map")), map)
                    .context("map a container's users")?;
                continue;
            }
            let program = format!("new{kind}map");
            let operation = format!("run {program}");
            let mut helper = Command::new(program);
            let output = helper
                .arg(supervisor_pid.to_string())
                .args(lines.flatten())
                .output()
                .context(&operation)?;
            if !output.status.success() {
                return Err(String::from_utf8_lossy(&output.stderr).trim()).context(&operation);
            }
        }
        Ok(())
    }
}

/// Returns the start of the current user's first range in subuid(5) or subgid(5) that is large
/// enough for a container.
fn first_subordinate_id(file: &str) -> Option<u32> {
    let uid = geteuid().as_raw().to_string();
    let users = fs::read_to_string("/etc/passwd").unwrap_or_default();
    let user = users.lines().find(|line| line.split(':').nth(2) == Some(&uid));
    let name = user.and_then(|line| line.split(':').next()).map(str::to_owned);
    let name = name.or_else(|| std::env::var("USER").ok());
    find_range(&fs::read_to_string(file).ok()?, &uid, name.as_deref())
}

fn find_range(ranges: &str, uid: &str, name: Option<&str>) -> Option<u32> {
    ranges.lines().find_map(|line| {
        let [owner, start, count] = Vec::from_iter(line.trim().split(':'))[..] else { return None };
        let is_ours = owner == uid || Some(owner) == name;
        let is_large_enough = count.parse::<u32>().ok()? >= ID_COUNT - 1;
        if is_ours && is_large_enough { start.parse().ok() } else { None }
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_first_large_enough_range_of_the_user_is_chosen() {
        let ranges = "bob:1:65536\nann:100000:10\n1000:200000:65536\nann:300000:65536\n";
        assert_eq!(find_range(ranges, "1000", Some("ann")), Some(200_000));
        assert_eq!(find_range(ranges, "1001", Some("ann")), Some(300_000));
        assert_eq!(find_range(ranges, "1001", None), None);
    }
}
