//! The flags of the subcommands that run virtual machines or containers.

use store_driver::Accelerator;

use crate::session::Session;

#[derive(clap::Args)]
pub(crate) struct MachineFlags {
    /// Run the tests even if their results are cached, and run all of their Python, instead of resuming from a snapshot that an earlier run took
    #[arg(long, help_heading = None)]
    rerun: bool,
    /// Boot the machines from scratch instead of restoring snapshots of an earlier boot, and save new snapshots; implies --rerun
    #[arg(long, help_heading = None)]
    cold: bool,
    /// The QEMU accelerator; `auto` uses KVM if a trial boot shows that it works, and otherwise emulation (TCG)
    #[arg(long, value_enum, default_value_t, help_heading = None)]
    accel: AcceleratorFlag,
    #[command(flatten)]
    backend: BackendFlag,
}

#[derive(clap::Args)]
pub(crate) struct BackendFlag {
    /// Whether machines are QEMU guests or containers, unless they set `virtualisation.backend`
    #[arg(long, value_enum, help_heading = None)]
    backend: Option<BackendName>,
}

#[derive(Clone, Copy, clap::ValueEnum)]
enum BackendName {
    Qemu,
    Container,
}

#[derive(Clone, Copy, Default, clap::ValueEnum)]
enum AcceleratorFlag {
    #[default]
    Auto,
    Kvm,
    Tcg,
}

impl MachineFlags {
    pub(crate) fn apply_to(&self, session: &mut Session) {
        self.backend.apply_to(session);
        session.test_settings.rerun = self.rerun || self.cold;
        session.test_settings.cold = self.cold;
        session.test_settings.accelerator = match self.accel {
            AcceleratorFlag::Auto => None,
            AcceleratorFlag::Kvm => Some(Accelerator::Kvm),
            AcceleratorFlag::Tcg => Some(Accelerator::Tcg),
        };
    }
}

impl BackendFlag {
    pub(crate) fn apply_to(&self, session: &mut Session) {
        session.backend = self.backend.map(|backend| match backend {
            BackendName::Qemu => "qemu",
            BackendName::Container => "container",
        });
    }
}
