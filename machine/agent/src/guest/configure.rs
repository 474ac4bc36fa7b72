//! Makes a machine itself.

use std::fs;

use store_agent::Setup;

use crate::{Agent, Context, Result, container, execute, files, network, system, users};

/// Users and files are made only at the `first` boot: what a test does to them later survives.
pub(crate) fn apply(agent: &Agent, setup: Setup, first: bool) -> Result<()> {
    rustix::system::sethostname(setup.host_name.as_bytes()).to("set the host name")?;
    if first {
        users::apply(agent, &setup.groups, &setup.users)?;
        setup.files.iter().try_for_each(files::create)?;
    }
    if !container::is_inside() {
        fs::write("/proc/sys/kernel/modprobe", &setup.modprobe).to("name modprobe")?;
    }
    if !setup.modules.is_empty() {
        let mut modprobe = agent.command(&setup.modprobe);
        modprobe.args(["--all", "--"]).args(&setup.modules);
        execute::output(agent, modprobe).to("load boot.kernelModules")?;
    }
    network::configure(&setup.interfaces, &setup.routes)?;
    for (path, value) in &setup.sysctl {
        fs::write(format!("/proc/sys/{path}"), format!("{value}\n"))
            .to(format_args!("set boot.kernel.sysctl {path} to '{value}'"))?;
    }
    for script in setup.scripts.iter().filter(|script| first || !script.once) {
        execute::output(agent, execute::bash(agent, &script.text))
            .to(format_args!("apply {}", script.name))?;
    }
    if first {
        system::sync();
    }
    Ok(())
}
