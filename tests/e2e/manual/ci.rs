//! Tests the GitHub Actions workflow in `docs/guides/ci.md`. The workflow's `run:` steps are really
//! executed, and this file simulates the actions that its `uses:` steps name.

use std::fs;
use std::path::Path;

use serde_json::Value;

use super::REPOSITORY;
use super::blocks::Block;
use super::output::assert_shows;
use crate::support::{Project, Run, STORE, Server, fixture};

pub(super) fn the_workflow_keeps_the_store_and_the_report(workflow: &Block) {
    let mut service = CiService::new(&workflow.text);
    // Returns the Nix file of a system test whose only machine runs `command`.
    let spec = |command: &str| {
        format!(
            r#"{{ nodes.machine.systemd.enable = false; testScript = "machine.succeed('{command}')"; }}"#
        )
    };

    let first = service.run_job(&spec("true"));
    assert!(first.passed, "{}", first.log);
    assert_shows("downloading …\ntest: passed in …", &first.log);
    assert_shows(
        "sudo sysctl -w kernel.apparmor_restrict_unprivileged_userns=0",
        &first.runner.recorded_commands(),
    );
    assert!(first.runner.read("../artifacts/report/junit.xml").contains(r#"failures="0""#));
    drop(first);

    let unchanged = service.run_job(&spec("true"));
    assert!(unchanged.passed, "{}", unchanged.log);
    assert_shows("test: passed (remembered)…", &unchanged.log);
    drop(unchanged);

    let broken = service.run_job(&spec("false"));
    assert!(!broken.passed && !broken.log.contains("downloading "), "{}", broken.log);
    assert!(broken.runner.read("../artifacts/report/junit.xml").contains(r#"failures="1""#));
    let report = broken.runner.read("../artifacts/report/report.json");
    assert!(!report.contains(r#""subject": "cold""#), "the machine was booted again: {report}");
    assert_eq!(service.cache_keys.len(), 3, "the store is saved after a failure too");
}

/// A simulated CI service. It holds what lasts from one job to the next.
struct CiService {
    /// The definition of the workflow's only job.
    job: Value,
    /// The repository's variables, such as `vars.DEBIAN_MIRROR`, with their values.
    variables: [(&'static str, String); 2],
    /// Holds the release archive, and a tar file for each key of the cache.
    storage: Project,
    /// The keys that the cache has, oldest first.
    cache_keys: Vec<String>,
    /// The value of `github.run_id` for the latest job.
    run_id: u32,
}

/// The result of one run of the job.
struct FinishedJob {
    /// The simulated runner, with the files that the job has left on it.
    runner: Project,
    passed: bool,
    log: String,
}

impl CiService {
    /// Parses the workflow's YAML, and serves the release archive and the Debian mirror it needs.
    fn new(workflow: &str) -> Self {
        let storage = Project::with_packages();
        storage.write("workflow.yml", workflow);
        let python = ["run", "-p", "python3-yaml", "--input", "workflow.yml", "python3", "-c"];
        let to_json = "import json, yaml; print(json.dumps(yaml.safe_load(open('workflow.yml'))))";
        storage.with_mirror(&[&python[..], &["pass"]].concat());
        let workflow = storage.store(&[&python[..], &[to_json]].concat()).succeeds().json();
        let jobs: Vec<_> = workflow["jobs"].as_object().unwrap().values().collect();
        let [job] = jobs[..] else { panic!("only one job is run: {workflow}") };

        let mut release = storage.program(Path::new(REPOSITORY).join("scripts/release"));
        let archive = Run::of(release.arg(STORE).arg(&storage.directory)).succeeds().path();
        let downloads = Server::for_directory(&storage.directory).url;
        let variables = [
            (
                "vars.DEBIAN_MIRROR",
                fixture().mirrors(&Server::for_directory(&fixture().mirror).url),
            ),
            (
                "vars.STORE_RELEASE",
                format!("{downloads}/{}", archive.file_name().unwrap().display()),
            ),
        ];
        Self { job: job.clone(), variables, storage, cache_keys: Vec::new(), run_id: 0 }
    }

    /// Runs the job on a new runner, for a commit whose `default.nix` is `spec`.
    fn run_job(&mut self, spec: &str) -> FinishedJob {
        self.run_id += 1;
        let mut job = FinishedJob { runner: Project::empty(), passed: true, log: String::new() };
        for step in self.job["steps"].as_array().unwrap().clone() {
            let should_run = match step["if"].as_str() {
                None => job.passed,
                Some("always()") => true,
                Some(other) => panic!("this test does not know the condition {other}"),
            };
            if !should_run {
                continue;
            }
            if let Some(action) = step["uses"].as_str() {
                self.run_action(&job.runner, action, &step["with"], spec);
            } else {
                let run = self.run_script(&job.runner, &step["run"]);
                job.passed &= run.status == Some(0);
                job.log += &run.stdout;
            }
        }
        job
    }

    /// Runs a `run:` step.
    fn run_script(&self, runner: &Project, script: &Value) -> Run {
        // The step must use the `store` that the workflow installs, with the default store
        // directory. So remove the wrapper that `Project::bash` puts on the PATH.
        let script = format!(
            "exec 2>&1; rm ~/bin/store; PATH=$PATH:~/usr/local/bin\n{}",
            self.expand(script)
        );
        let mut bash = runner.bash(&script);
        bash.env_remove("STORE_ROOT");
        for (name, value) in self.job["env"].as_object().unwrap() {
            bash.env(name, self.expand(value));
        }
        Run::of(&mut bash)
    }

    /// Simulates a `uses:` step. `inputs` is its `with:` table.
    fn run_action(&mut self, runner: &Project, action: &str, inputs: &Value, spec: &str) {
        let input = |name: &str| self.expand(&inputs[name]);
        let tar = |operation: &str, key: &str| {
            let archive = self.storage.path(key);
            let path = input("path");
            let script =
                format!("mkdir -p {path}; tar --posix {operation} \"$ARCHIVE\" -C {path} .");
            Run::of(runner.bash(&script).env("ARCHIVE", archive)).succeeds();
        };
        match action.split_once('@').unwrap().0 {
            "actions/checkout" => {
                runner.write("default.nix", spec);
                fs::copy(&fixture().lock, runner.path("store.lock")).unwrap();
            }
            "actions/cache/restore" => {
                let prefixes = [input("key"), input("restore-keys")];
                let newest =
                    |prefix: &String| self.cache_keys.iter().rfind(|key| key.starts_with(prefix));
                if let Some(key) = prefixes.iter().find_map(newest) {
                    tar("-xf", key);
                }
            }
            "actions/cache/save" => {
                let key = input("key");
                assert!(!self.cache_keys.contains(&key), "a key cannot be saved twice: {key}");
                tar("-cf", &key);
                self.cache_keys.push(key);
            }
            "actions/upload-artifact" => {
                let path = input("path");
                let name = input("name");
                runner.shell(&format!("mkdir -p ~/artifacts; cp -RT {path} ~/artifacts/{name}"));
            }
            _ => panic!("this test does not know the action {action}"),
        }
    }

    /// Fills in the `${{ … }}` expressions of a string.
    fn expand(&self, text: &Value) -> String {
        let mut text = text.as_str().unwrap().to_owned();
        let run_id = ("github.run_id", self.run_id.to_string());
        for (name, value) in self.variables.iter().chain([&run_id]) {
            text = text.replace(&["${{ ", name, " }}"].concat(), value);
        }
        assert!(!text.contains("${{"), "this test does not know an expression in: {text}");
        text
    }
}

#[test]
fn a_store_copied_with_tar_keeps_its_cached_results() {
    let mut project = Project::with_own_base();
    let build = ["build", r#"pkgs.runCommand "carried" { } "echo made >$out""#];
    assert_eq!(project.store(&build).succeeds().work(), ["building carried"]);
    project.shell("mkdir ../new; tar --posix -cC ../root . | tar -xC ../new");
    project.store_directory = project.directory.with_file_name("new");
    assert_eq!(project.store(&build).succeeds().work(), [""; 0]);
    project.store(&["verify", "result"]).succeeds();
}
