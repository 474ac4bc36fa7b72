//! `store why-depends`

use std::collections::{HashMap, VecDeque};
use std::path::{Path, PathBuf};

use serde_json::json;
use store_core::{Store, StorePath};

use crate::failure::Result;
use crate::settings::Settings;
use crate::{subject, ui};

/// How many of the files that mention a reference are named.
const SHOWN: usize = 3;

#[derive(clap::Args)]
pub(crate) struct Arguments {
    /// A logical path, a real path or a link
    #[arg(value_name = "PATH")]
    from: PathBuf,
    /// Another, or the name of an object or of a Debian package
    #[arg(value_name = "DEPENDENCY")]
    to: PathBuf,
    /// Print the result as JSON
    #[arg(long)]
    json: bool,
}

pub(crate) fn run(Arguments { from, to, json }: &Arguments, settings: &Settings) -> Result {
    let store = Store::open_to_look(&settings.root)?;
    let start = subject::object(&store, from)?;
    let chain = match (subject::object(&store, to), to.to_str().filter(|it| !it.contains('/'))) {
        (Ok(end), _) => store
            .info(&end)
            .map_err(Into::into)
            .and_then(|_| shortest(&store, &start, |it| *it == end))?,
        (_, Some(name)) => shortest(&store, &start, |path| is_called(path, name))?,
        (Err(failure), None) => return Err(failure),
    };
    let mut steps = Vec::new();
    for (index, path) in chain.iter().enumerate() {
        let files = chain.get(index + 1).map(|next| store.mentions(path, next)).transpose()?;
        let name = |file: &PathBuf| {
            Path::new(".").join(file).to_string_lossy().trim_end_matches('/').to_owned()
        };
        steps.push((path, files.map(|files| files.iter().map(name).collect::<Vec<_>>())));
    }
    if *json {
        let steps =
            steps.iter().map(|(path, files)| json!({ "path": path.to_string(), "files": files }));
        let steps: Vec<_> = steps.collect();
        return Ok(ui::print(json!({ "depends": !steps.is_empty(), "chain": steps }).to_string())?);
    }
    if steps.is_empty() {
        return Ok(ui::print(format!("{start} does not depend on {}", to.display()))?);
    }
    for (path, files) in steps {
        ui::print(path.to_string())?;
        let reason = match files.as_deref() {
            None => break,
            Some([]) => "has in its buildInputs".into(),
            Some([only]) if only == "." => "mentions".into(),
            Some(files) => {
                let more = (files.len() > SHOWN).then(|| format!("{} more", files.len() - SHOWN));
                let named: Vec<_> = files.iter().take(SHOWN).cloned().chain(more).collect();
                format!("in {}, mentions", named.join(", "))
            }
        };
        ui::print(ui::harmless(&format!("  {reason}")))?;
    }
    Ok(())
}

/// With or without its version.
fn is_called(path: &StorePath, name: &str) -> bool {
    let whole = path.name().trim_end_matches(".drv");
    let rests = [Some(whole), whole.strip_prefix("debian-")].map(|it| it?.strip_prefix(name));
    let is_version =
        |rest: &str| rest.strip_prefix('-').is_some_and(|it| it.starts_with(char::is_numeric));
    path.name() == name
        || rests.into_iter().flatten().any(|rest| rest.is_empty() || is_version(rest))
}

/// Empty if there is no way.
fn shortest(
    store: &Store,
    start: &StorePath,
    is_end: impl Fn(&StorePath) -> bool,
) -> Result<Vec<StorePath>> {
    let mut reached_from = HashMap::from([(start.clone(), None)]);
    let mut pending = VecDeque::from([start.clone()]);
    while let Some(path) = pending.pop_front() {
        let references = store.info(&path)?.references;
        if is_end(&path) {
            let mut chain: Vec<_> =
                std::iter::successors(Some(path), |it| reached_from[it].clone()).collect();
            chain.reverse();
            return Ok(chain);
        }
        for reference in references {
            reached_from.entry(reference.clone()).or_insert_with(|| {
                pending.push_back(reference);
                Some(path.clone())
            });
        }
    }
    Ok(Vec::new())
}
