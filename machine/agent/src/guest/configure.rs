//! Applies a machine's configuration during its boot: host name, users, files, kernel modules,
//! network, sysctl values, volumes and setup scripts.
//!
//! This module is part of the *agent*, our program that runs inside each machine of a test and
//! carries out the host's requests.

use std::fs;

use store_agent::Setup;

use crate::{Agent, OperationContext, Result, execute, files, network, system, users, volumes};

/// Applies `setup`, except for its jobs (background programs), which the host starts with a later
/// request. Users and files are created only at the first boot, so that a test's later changes to
/// them survive a reboot.
pub(crate) fn apply(agent: &Agent, setup: Setup, is_first_boot: bool) -> Result<()> {
    rustix::system::sethostname(setup.host_name.as_bytes()).context("set the host name")?;
    if is_first_boot {
        users::apply(agent, &setup.groups, &setup.users)?;
        for file in &setup.files {
            files::create(file)?;
        }
    }
    if !system::is_container() {
        // The kernel runs this program to load modules on demand. A container may not change the
        // setting.
        fs::write("/proc/sys/kernel/modprobe", &setup.modprobe)
            .context("set the path of modprobe")?;
    }
    if !setup.modules.is_empty() {
        let mut modprobe = agent.command(&setup.modprobe);
        modprobe.args(["--all", "--"]).args(&setup.modules);
        execute::output(agent, modprobe).context("load boot.kernelModules")?;
    }
    network::configure(&setup.interfaces, &setup.routes)?;
    for (path, value) in &setup.sysctl {
        fs::write(format!("/proc/sys/{path}"), format!("{value}\n"))
            .context(format_args!("set boot.kernel.sysctl {path} to '{value}'"))?;
    }
    volumes::mount_all(&setup.volumes)?;
    for script in setup.scripts.iter().filter(|script| is_first_boot || !script.once) {
        execute::output(agent, execute::bash(agent, &script.text))
            .context(format_args!("apply {}", script.name))?;
    }
    if is_first_boot {
        system::sync();
    }
    // This comes last, because the scripts may have to write to a read-only root file system.
    volumes::protect_all(&setup.volumes)
}
