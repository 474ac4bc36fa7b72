//! The flags of the commands that run machines.

use store_driver::Accelerator;

use crate::session::Session;

#[derive(Clone, Copy, clap::ValueEnum)]
pub(crate) enum Backend {
    Qemu,
    Container,
}

#[derive(clap::Args)]
pub(crate) struct BackendFlag {
    /// What runs the machines that do not set `virtualisation.backend`
    #[arg(long, value_enum, help_heading = None)]
    pub backend: Option<Backend>,
}

#[derive(Clone, Copy, Default, clap::ValueEnum)]
enum Accel {
    #[default]
    Auto,
    Kvm,
    Tcg,
}

#[derive(clap::Args)]
pub(crate) struct MachineFlags {
    /// Ignore remembered results and step snapshots
    #[arg(long, help_heading = None)]
    rerun: bool,
    /// Ignore boot snapshots too, and make them again
    #[arg(long, help_heading = None)]
    cold: bool,
    /// How to run guests; `auto` takes KVM where a trial shows that it works
    #[arg(long, value_enum, default_value_t, help_heading = None)]
    accel: Accel,
    #[command(flatten)]
    backend: BackendFlag,
}

impl MachineFlags {
    pub(crate) fn configure(&self, session: &mut Session) {
        session.backend = self.backend.backend;
        (session.tests.rerun, session.tests.cold) = (self.rerun || self.cold, self.cold);
        session.tests.accelerator = match self.accel {
            Accel::Auto => None,
            Accel::Kvm => Some(Accelerator::Kvm),
            Accel::Tcg => Some(Accelerator::Tcg),
        };
    }
}

impl Backend {
    /// As the option has it.
    pub(crate) fn name(self) -> &'static str {
        ["qemu", "container"][self as usize]
    }
}
