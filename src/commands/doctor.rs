//! `store doctor` checks that the host has what `store` needs, and says how to fix what is missing.

use indicatif::HumanBytes;
use serde_json::json;
use store_builder::sandbox_error;
use store_core::{Context, Error, Store};
use store_eval_host::HostServices;

use crate::error::Result;
use crate::session::Session;
use crate::settings::GlobalSettings;
use crate::{output, terminal};

/// Roughly the disk space, in bytes, that running a first test takes.
const REQUIRED_SPACE: u64 = 3 << 30;

#[derive(clap::Args)]
pub(crate) struct DoctorArguments {
    /// Print the results of the checks as JSON
    #[arg(long)]
    json: bool,
}

pub(crate) fn run(arguments: &DoctorArguments, settings: GlobalSettings) -> Result {
    let session = Session::in_current_directory(settings)?;
    let mut results = Vec::new();
    let mut failed_checks = Vec::new();
    for (name, result) in run_checks(&session) {
        let (status, detail, fix) = match result {
            Ok(detail) => ("ok", detail, None),
            Err(error) if let Some(consequence) = consequence_if_optional(name) => {
                ("absent", format!("{}; {consequence}", error.message), error.hint)
            }
            Err(error) => {
                failed_checks.push(name);
                ("failed", error.message, error.hint)
            }
        };
        if !arguments.json {
            terminal::print(format!("{name:11}{status:8}{detail}"))?;
            if let Some(fix) = &fix {
                terminal::print(format!("{:19}fix: {fix}", ""))?;
            }
        }
        results.push(json!({ "check": name, "status": status, "detail": detail, "fix": fix }));
    }
    if arguments.json {
        output::print_json(&results.into())?;
    }
    if !failed_checks.is_empty() {
        return Err(
            Error::host(format!("this host is not ready: {}", failed_checks.join(", "))).into()
        );
    }
    Ok(())
}

/// Returns the name of each check, with its result. A check that passes gives a description of what
/// it has found.
fn run_checks(session: &Session) -> Vec<(&'static str, store_core::Result<String>)> {
    let store = session.store().map(AsRef::as_ref);
    let sandbox =
        store_sandbox::check().map(|()| "user namespaces work".into()).map_err(sandbox_error);
    let mut checks =
        vec![("store", store.clone().and_then(check_free_space)), ("sandbox", sandbox)];
    if let Ok(debian) = session.debian() {
        checks.extend(debian.check_host());
    }
    checks.push(("kvm", store_driver::describe_kvm(store.ok())));
    checks.push(("fuse", store_fuse::check_fuse().map(|()| "the store can be mounted".into())));
    checks.push(("containers", store_driver::describe_containers()));
    checks
}

/// If tests can run even though the check `name` has failed, returns what the failure means for the user.
fn consequence_if_optional(name: &str) -> Option<&'static str> {
    match name {
        "kvm" => Some("guests are emulated, which is slower"),
        "fuse" => Some("only `store mount` needs it"),
        "containers" => Some("only the container back end needs this"),
        _ => None,
    }
}

fn check_free_space(store: &Store) -> store_core::Result<String> {
    let disk = rustix::fs::statvfs(store.directory()).path_context("measure", store.directory())?;
    let free = disk.f_bavail * disk.f_frsize;
    let detail = format!("{}, with {} free", store.directory().display(), HumanBytes(free));
    if free < REQUIRED_SPACE {
        let fix = format!(
            "a first test needs {}: make room, or set STORE_ROOT",
            HumanBytes(REQUIRED_SPACE)
        );
        return Err(Error::host(detail).hint(fix));
    }
    Ok(detail)
}
