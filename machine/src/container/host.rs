//! What this host lets containers have: users, and a control group.

use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::process::Command;

use rustix::fs::Access;
use rustix::process::{getegid, geteuid};
use store_agent::container::{IDS, Ids};
use store_core::{Context, Error, Result};
use store_sandbox::has_ids;
use store_vmimage::Manifest;

/// The first of the host's IDs that root's containers get. Neither shadow nor systemd hands it out.
const SHIFT: u32 = 0x7000_0000;
pub(super) const AS_GUEST: &str = "set `virtualisation.backend = \"qemu\"`";
const GET_IDS: &str = "install `uidmap`, and have root run \
    `usermod --add-subuids 100000-165535 --add-subgids 100000-165535 $USER`";
const GET_CGROUP: &str = "start the command with `systemd-run --user --scope -p Delegate=yes`";

pub(super) enum Users {
    /// The caller's own ID alone, for this reason.
    One(&'static str),
    /// The first further user and group, which `newuidmap` maps unless we are root.
    Further(u32, u32),
    /// The kernel lets the host's root restart the host, from within any namespace.
    Shifted,
}

/// For `store doctor`.
pub fn describe_containers() -> Result<String> {
    if let Users::One(why) = Users::find()? {
        return Err(Error::host(format!("containers have no user but root: {why}")).hint(GET_IDS));
    }
    cgroup().map_err(|error| error.during("containers have no systemd"))?;
    Ok("containers can have several users, and systemd".into())
}

/// Describes what containers take from this host: its kernel, and how their users are mapped. A test
/// can pass on one host and fail on another for either reason, so this is part of its cache key.
pub fn container_host() -> String {
    let read = |name| fs::read_to_string(format!("/proc/sys/kernel/{name}")).unwrap_or_default();
    let users = match Users::find() {
        Ok(Users::One(_)) => "only root",
        Ok(Users::Further(..)) => "subordinate IDs",
        Ok(Users::Shifted) => "IDs shifted by root",
        Err(_) => "no containers",
    };
    format!("Linux {} {}; {users}", read("osrelease").trim(), read("version").trim())
}

/// Fails if a machine needs what it cannot have here.
pub(super) fn check(manifest: &Manifest, users: &Users) -> Result<()> {
    let Manifest { name, setup, systemd, .. } = manifest;
    let refuse = |option: &str, why: &str, fix: &str, otherwise: &str| {
        Error::host(format!("{name}: as a container, {option} needs {why}"))
            .hint(format!("{fix}; or {otherwise}; or {AS_GUEST}"))
    };
    let without = "set `systemd.enable = false`";
    if let Users::One(why) = users {
        let why = format!("several users, and {why}");
        let user = setup.users.iter().find(|it| it.name != "root");
        let job = setup.jobs.iter().find(|it| it.user != "root");
        let file = setup.files.iter().find(|it| it.owner.is_some());
        let options = [
            user.map(|it| format!("users.users.{}", it.name)),
            job.map(|it| format!("jobs.{}.user", it.name)),
            file.map(|it| {
                format!("environment.etc.\"{}\".user", it.path.trim_start_matches("/etc/"))
            }),
        ];
        if *systemd {
            return Err(refuse("systemd.enable", &why, GET_IDS, without));
        } else if let Some(option) = options.into_iter().flatten().next() {
            return Err(refuse(&option, &why, GET_IDS, "leave it out"));
        }
    }
    match systemd.then(cgroup) {
        Some(Err(error)) => {
            let why = format!("a control group, and {}", error.message);
            Err(refuse("systemd.enable", &why, GET_CGROUP, without))
        }
        _ => Ok(()),
    }
}

/// The folder of our own group, if we may make groups in it.
pub(super) fn cgroup() -> Result<PathBuf> {
    let groups = fs::read_to_string("/proc/self/cgroup").unwrap_or_default();
    let own = groups.lines().find_map(|line| line.strip_prefix("0::/"));
    let tops = ["/sys/fs/cgroup", "/sys/fs/cgroup/unified"].map(Path::new);
    let top = tops.into_iter().find(|top| top.join("cgroup.controllers").exists());
    let folder = top.zip(own).map(|(top, own)| top.join(own));
    let folder = folder.ok_or_else(|| Error::host("this host has no cgroup2"))?;
    let may_write = |path: &Path| rustix::fs::access(path, Access::WRITE_OK).is_ok();
    match may_write(&folder) && may_write(&folder.join("cgroup.procs")) {
        true => Ok(folder),
        false => Err(Error::host("you may make none in your own").hint(GET_CGROUP)),
    }
}

impl Users {
    pub(super) fn find() -> Result<Self> {
        // Before that, an overlay on tmpfs cannot mark a folder as replaced.
        if !store_sandbox::kernel_is((6, 6)) {
            return Err(Error::host("containers need Linux 6.6 or later").hint(AS_GUEST));
        }
        let uid = geteuid();
        if uid.is_root() && has_ids(SHIFT, IDS) {
            return Ok(Self::Shifted);
        }
        if Path::new("/proc/sys").metadata().is_ok_and(|it| it.uid() == uid.as_raw()) {
            let why =
                "a container would be the host's root here, since there are no other IDs for it";
            return Err(Error::host(why).hint(format!("run this as another user, or {AS_GUEST}")));
        }
        if uid.is_root() {
            let few = Self::One("the namespace that this runs in has too few IDs");
            return Ok(if has_ids(1, IDS - 1) { Self::Further(1, 1) } else { few });
        }
        let path = std::env::var_os("PATH").unwrap_or_default();
        let has_helper = std::env::split_paths(&path).any(|it| it.join("newuidmap").exists());
        Ok(match subordinate("/etc/subuid").zip(subordinate("/etc/subgid")) {
            None => Self::One("you have no 65,536 subordinate IDs"),
            Some(_) if !has_helper => Self::One("`newuidmap` is not installed"),
            Some((user, group)) => Self::Further(user, group),
        })
    }

    pub(super) fn ids(&self) -> Ids {
        match self {
            Self::One(_) => Ids::One,
            Self::Further(..) => Ids::Same,
            Self::Shifted => Ids::Shifted,
        }
    }

    /// Who a container's root is on the host, if not the caller.
    pub(super) fn owner(&self) -> Option<u32> {
        matches!(self, Self::Shifted).then_some(SHIFT)
    }

    /// Gives a keeper's namespace the caller as its 0, and the further IDs after that.
    pub(super) fn map(&self, keeper: u32) -> Result<()> {
        let folder = PathBuf::from(format!("/proc/{keeper}"));
        let (users, groups) = match *self {
            Self::One(_) => (None, None),
            Self::Further(user, group) => (Some([1, user, IDS - 1]), Some([1, group, IDS - 1])),
            Self::Shifted => (Some([1, SHIFT, IDS]), Some([1, SHIFT, IDS])),
        };
        if users.is_none() {
            fs::write(folder.join("setgroups"), "deny").context("map a container's groups")?;
        }
        for (kind, own, further) in
            [("uid", geteuid().as_raw(), users), ("gid", getegid().as_raw(), groups)]
        {
            let lines = [[0, own, 1]].into_iter().chain(further);
            let lines = lines.map(|line| line.map(|number| number.to_string()));
            if further.is_none() || geteuid().is_root() {
                let map: String = lines.map(|line| line.join(" ") + "\n").collect();
                fs::write(folder.join(format!("{kind}_map")), map)
                    .context("map a container's users")?;
                continue;
            }
            let (program, what) = (format!("new{kind}map"), format!("run new{kind}map"));
            let mut helper = Command::new(program);
            let output =
                helper.arg(keeper.to_string()).args(lines.flatten()).output().context(&what)?;
            let said = String::from_utf8_lossy(&output.stderr);
            output.status.success().then_some(()).ok_or(said.trim()).context(&what)?;
        }
        Ok(())
    }
}

/// The start of the caller's first range in subuid(5) or subgid(5) that is large enough.
fn subordinate(file: &str) -> Option<u32> {
    let uid = geteuid().as_raw().to_string();
    let users = fs::read_to_string("/etc/passwd").unwrap_or_default();
    let user = users.lines().find(|line| line.split(':').nth(2) == Some(&uid));
    let name = user.and_then(|line| line.split(':').next()).map(str::to_owned);
    let name = name.or_else(|| std::env::var("USER").ok());
    fs::read_to_string(file).ok()?.lines().find_map(|line| {
        let [owner, start, count] = Vec::from_iter(line.trim().split(':'))[..] else { return None };
        let is_ours = owner == uid || Some(owner) == name.as_deref();
        start.parse().ok().filter(|_| is_ours && count.parse().is_ok_and(|it: u32| it >= IDS - 1))
    })
}
