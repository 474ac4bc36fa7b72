//! `store doctor`

use indicatif::HumanBytes;
use serde_json::json;
use store_builder::sandbox_error;
use store_core::{Context, Error, Store};

use crate::failure::Result;
use crate::session::Session;
use crate::settings::Settings;
use crate::ui;

/// About what a first test takes.
const ROOM: u64 = 3 << 30;
/// Checks that a test can do without, and what is lost if they fail.
const OPTIONAL: [(&str, &str); 3] = [
    ("kvm", "guests are emulated, which is slower"),
    ("fuse", "only `store mount` needs it"),
    ("containers", "guests need none of that"),
];

#[derive(clap::Args)]
pub(crate) struct Arguments {
    /// Print the findings as JSON
    #[arg(long)]
    json: bool,
}

pub(crate) fn run(arguments: &Arguments, settings: Settings) -> Result {
    let session = Session::here(settings)?;
    let store = session.store().map(AsRef::as_ref);
    let sandbox = store_sandbox::check().map(|()| "user namespaces work".into());
    let mut checks =
        vec![("store", store.clone().and_then(room)), ("sandbox", sandbox.map_err(sandbox_error))];
    checks.extend(session.debian().into_iter().flat_map(|debian| debian.check()));
    checks.push(("kvm", store_driver::describe_kvm(store.ok())));
    checks.push(("fuse", store_fuse::check_fuse().map(|()| "the store can be mounted".into())));
    checks.push(("containers", store_driver::describe_containers()));

    let (mut findings, mut lacking) = (Vec::new(), Vec::new());
    for (name, result) in checks {
        let loss = OPTIONAL.iter().find(|(optional, _)| *optional == name).map(|(_, loss)| loss);
        let (status, detail, fix) = match (result, loss) {
            (Ok(detail), _) => ("ok", detail, None),
            (Err(error), Some(loss)) => {
                ("absent", format!("{}; {loss}", error.message), error.hint)
            }
            (Err(error), None) => {
                lacking.push(name);
                ("failed", error.message, error.hint)
            }
        };
        if !arguments.json {
            let fix = fix.as_ref().map_or(String::new(), |fix| format!("\n{:19}fix: {fix}", ""));
            ui::print(format!("{name:11}{status:8}{detail}{fix}"))?;
        }
        findings.push(json!({ "check": name, "status": status, "detail": detail, "fix": fix }));
    }
    if arguments.json {
        ui::print(json!(findings).to_string())?;
    }
    match lacking.is_empty() {
        true => Ok(()),
        false => Err(Error::host(format!("this host is not ready: {}", lacking.join(", "))).into()),
    }
}

fn room(store: &Store) -> store_core::Result<String> {
    let disk = rustix::fs::statvfs(store.root()).path_context("measure", store.root())?;
    let free = disk.f_bavail * disk.f_frsize;
    let detail = format!("{}, with {} free", store.root().display(), HumanBytes(free));
    let fix = format!("a first test needs {}: make room, or set STORE_ROOT", HumanBytes(ROOM));
    if free < ROOM { Err(Error::host(detail).hint(fix)) } else { Ok(detail) }
}
