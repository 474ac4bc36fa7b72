//! The flags that `store build` and `store vm` share.

use std::path::PathBuf;

use crate::flags::amounts::parse_jobs;
use crate::flags::cluster::ClusterFlags;
use crate::flags::limits::LimitFlags;
use crate::flags::link::LinkFlags;
use crate::flags::variants::VariantFlags;
use crate::session::Session;
use crate::terminal;

/// How many builds and tests run at once on a remote execution cluster, unless `--jobs` is given.
const DEFAULT_REMOTE_JOBS: usize = 64;

#[derive(clap::Args)]
pub(crate) struct BuildFlags {
    /// How many builds and tests to run at once [default: the number of cores, or 64 with --remote]
    #[arg(short, long, value_name = "N", value_parser = parse_jobs)]
    jobs: Option<usize>,
    /// After a failure, continue with the work that does not depend on what failed
    #[arg(short, long)]
    keep_going: bool,
    #[command(flatten)]
    link: LinkFlags,
    /// Print the result as JSON
    #[arg(long)]
    pub json: bool,
    /// List what would be downloaded, built and tested, without doing it
    #[arg(long)]
    pub dry_run: bool,
    /// Say why each derivation has to be built
    #[arg(long)]
    explain: bool,
    /// Show the output of builds and machines as it is printed
    #[arg(short = 'L', long)]
    pub print_build_logs: bool,
    #[command(flatten)]
    limits: LimitFlags,
    #[command(flatten)]
    variants: VariantFlags,
    #[command(flatten)]
    cluster: ClusterFlags,
}

impl BuildFlags {
    pub(crate) fn apply_to(&self, session: &mut Session) {
        let options = &mut session.build_options;
        options.jobs = self.jobs.unwrap_or(options.jobs);
        options.remote_jobs = self.jobs.unwrap_or(DEFAULT_REMOTE_JOBS);
        options.keep_going = self.keep_going;
        options.explain = self.explain;
        options.dry_run = self.dry_run;
        options.limits = self.limits.override_limits(options.limits);
        session.cluster = self.cluster.clone();
        session.keep_lock_file = self.dry_run;
        session.variants = self.variants.to_variants();
        terminal::show_build_logs(self.print_build_logs);
    }

    /// Returns the path of the link to the result (`--out-link`) without any trailing slash, or
    /// `None` if no link is to be made.
    pub(crate) fn link_path(&self) -> Option<PathBuf> {
        if self.dry_run { None } else { Some(self.link.path()?.components().collect()) }
    }
}
