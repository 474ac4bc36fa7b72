//! The helper through which the tests load a project. The submodules hold the tables of cases.
//!
//! A fixture is the text of `compose.yaml`. A line `==> PATH` starts another file. The words in the
//! file `profiles` become the request's profiles, and those in `more-files` its further files.

mod files;
mod refusals;
mod robustness;
mod services;
mod variables;

use std::collections::BTreeMap;
use std::fs;
use std::path::Path;

use serde_json::{Value, json};

use crate::{Request, load};

/// The value of the variable `SECRET`, which no message may contain.
const SECRET: &str = "hunter2";

/// Checks that the JSON of the project has `expected` at `pointer`. A pointer without a leading slash
/// is relative to the service `app`. Locations are left out, and paths start with `DIR`.
///
/// If loading fails, the JSON has the keys `error` and `hint`. For these, `expected` is a prefix.
#[track_caller]
fn check(fixture: &str, pointer: &str, expected: Value) {
    let directory = tempfile::tempdir().unwrap();
    write_fixture(directory.path(), fixture);
    let result = load_as_json(directory.path());
    let prefix = if pointer.starts_with('/') { "" } else { "/services/app/" };
    let Some(actual) = result.pointer(&format!("{prefix}{pointer}")) else {
        panic!("{pointer} is not in {result}\n{fixture:.500}");
    };
    if result.get("error").is_some() {
        let (actual, expected) = (actual.as_str().unwrap(), expected.as_str().unwrap());
        assert!(actual.starts_with(expected), "{actual}\nis not\n{expected}\n{fixture:.500}");
    } else {
        assert_eq!(actual, &expected, "\n{fixture:.500}");
    }
}

/// Checks that loading fails on a line of `compose.yaml`, with a message that starts with `message`.
#[track_caller]
fn check_error(fixture: &str, line: usize, message: &str) {
    check(fixture, "/error", json!(format!("DIR/compose.yaml:{line}: {message}")));
}

/// Returns a fixture with the service `app`, in which `keys` starts on line 4. Further lines of `keys`
/// are copied as they are, so they can also start other services, sections and files.
fn app(keys: &str) -> String {
    format!("services:\n  app:\n    image: app\n    {keys}\n")
}

fn write_fixture(directory: &Path, fixture: &str) {
    for file in format!("compose.yaml\n{fixture}").split("\n==> ") {
        let (name, contents) = file.split_once('\n').unwrap_or((file, ""));
        let path = directory.join(name);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::write(path, contents).unwrap();
    }
}

fn load_as_json(directory: &Path) -> Value {
    let words = |name| -> Vec<String> {
        let text = fs::read_to_string(directory.join(name)).unwrap_or_default();
        text.split_whitespace().map(str::to_owned).collect()
    };
    let process_variable = |name: &str| match name {
        "SECRET" => Some(SECRET.to_owned()),
        "PROCESS" | "SPEC" => Some("process".to_owned()),
        "EMPTY" => Some(String::new()),
        "HOME" => Some(format!("{}/home", directory.display())),
        "COMPOSE_PROFILES" | "UNUSED" => panic!("{name} was read from the process environment"),
        _ => None,
    };
    let mut files = vec![directory.join("compose.yaml")];
    files.extend(words("more-files").iter().map(|name| directory.join(name)));
    let request = Request {
        find_override: files.len() == 1,
        files,
        profiles: words("profiles"),
        environment: BTreeMap::from([("SPEC".to_owned(), "spec".to_owned())]),
        process_variable: &process_variable,
    };
    let result = match load(&request) {
        Ok(project) => json!(project),
        Err(error) => {
            assert!(!format!("{error:?}").contains(SECRET), "{error:?}");
            json!({ "error": error.to_string(), "hint": error.hint })
        }
    };
    let text = result.to_string().replace(directory.to_str().unwrap(), "DIR");
    let mut result = serde_json::from_str(&text).unwrap();
    remove_locations(&mut result);
    result
}

fn remove_locations(value: &mut Value) {
    let children: Vec<&mut Value> = match value {
        Value::Object(entries) => {
            entries.remove("location");
            entries.values_mut().collect()
        }
        Value::Array(items) => items.iter_mut().collect(),
        _ => Vec::new(),
    };
    for child in children {
        remove_locations(child);
    }
}
