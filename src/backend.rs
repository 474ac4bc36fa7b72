//! `--backend`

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

impl Backend {
    /// As the option has it.
    pub(crate) fn name(self) -> &'static str {
        ["qemu", "container"][self as usize]
    }
}
