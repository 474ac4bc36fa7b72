//! Tests `builtins.fetchGit`, mostly by checking that `store` and Nix give the same store paths and
//! attributes for the same repository.

mod ignored;

use std::fs;
use std::io::Write;
use std::path::Path;
use std::process::{Command, Stdio};

use bstr::ByteSlice;

use crate::differential::{all_fail, all_succeed};
use crate::support::{DEAD_MIRROR, Project, Run, Server, assert_store_verifies};

/// A script that creates the repository `repo` and its bare clone `bare.git`. They have three
/// commits on `main` and one more on `side`. The tags `annotated` and `light` point to the second
/// commit.
const HISTORY: &str = r#"
    git init -qb main repo; cd repo
    mkdir -p bin docs/deep hollow notes; echo 1 > default.nix; echo '$Format:%H$' > subst
    touch bin/run docs/deep/a hollow/a.tmp notes/a ./-dash 'é "b"'; chmod +x bin/run; ln -s bin link
    printf 'a\nb\n' > text; git add .; git commit -qm one
    printf '%s\n' '/docs export-ignore' '*.tmp export-ignore' 'notes/ export-ignore' \
        'subst export-subst' 'text eol=crlf' > .gitattributes
    git add .; git commit -qm two; git tag -am tag annotated; git tag light
    git checkout -qb side; echo 3 > default.nix; git commit -qam side; git checkout -q main
    echo 2 > default.nix; git commit -qam three; touch untracked
    git clone -q --bare . ../bare.git; git -C ../bare.git update-server-info
"#;

/// A project, some Git repositories, and an HTTP server for the repositories.
///
/// Nix cannot fetch a repository whose path contains an accent, as the project's path does. The
/// repositories are therefore in a separate temporary directory.
struct Repositories {
    project: Project,
    directory: tempfile::TempDir,
    server: Server,
}

impl Repositories {
    /// Creates the repositories of [`HISTORY`], and then runs `script` in their parent directory.
    fn new(script: &str) -> Self {
        let project = Project::empty();
        let directory = tempfile::tempdir().unwrap();
        let top = directory.path().to_owned();
        // Git's "dumb" HTTP protocol needs only a static file server.
        let server = Server::new(move |path| fs::read(top.join(path.split('?').next()?)).ok());
        let repositories = Self { project, directory, server };
        repositories.shell(HISTORY);
        repositories.shell(script);
        repositories
    }

    /// Runs `script` in the repositories' parent directory, and returns its standard output.
    fn shell(&self, script: &str) -> String {
        self.project.shell(&format!("cd '{}'; {script}", self.directory.path().display()))
    }

    /// Turns each argument into a `fetchGit` call, and replaces these placeholders:
    ///
    /// - `TOP`: the repositories' parent directory.
    /// - `HTTP`: the server's URL.
    /// - `TAGGED` and `SIDE`: the commit hashes of the tag `light` and the branch `side`.
    fn cases<const N: usize>(&self, cases: [&str; N]) -> [String; N] {
        let [tagged, side] =
            ["light", "side"].map(|name| self.shell(&format!("git -C repo rev-parse {name}")));
        cases.map(|case| {
            let case = case.replace("TAGGED", tagged.trim()).replace("SIDE", side.trim());
            let case = case.replace("HTTP", &self.server.url);
            let case = case.replace("TOP", self.directory.path().to_str().unwrap());
            format!("fetchGit {case}")
        })
    }

    /// Runs `store eval` on `fetchGit` with the argument `case`, which may contain placeholders.
    fn eval(&self, flags: &[&str], case: &str) -> Run {
        let [text] = self.cases([case]);
        Run::of(self.project.command(&["eval"]).args(flags).args(["-E", &text]))
    }
}

#[test]
fn commits_of_local_repositories_match_nix() {
    let repositories = Repositories::new("git clone -q --depth 1 \"file://$PWD/repo\" cut");
    let cases = repositories.cases([
        "TOP/repo",
        r#"{ url = "file://TOP/repo"; name = "named"; exportIgnore = false; }"#,
        r#"{ url = TOP/repo; ref = "HEAD"; }"#,
        r#"{ url = TOP/repo; ref = "side"; shallow = true; }"#,
        r#"{ url = TOP/repo; ref = "annotated"; }"#,
        r#"{ url = TOP/repo; rev = "TAGGED"; }"#,
        r#"{ url = TOP/cut; ref = "main"; shallow = true; }"#,
    ]);
    all_succeed(&repositories.project, &cases);
}

#[test]
fn commits_of_bare_and_remote_repositories_match_nix() {
    let repositories = Repositories::new("");
    let cases = repositories.cases([
        "TOP/bare.git",
        r#"{ url = "file://TOP/bare.git"; ref = "side"; shallow = true; }"#,
        r#"{ url = TOP/bare.git; ref = "refs/tags/light"; }"#,
        r#"{ url = TOP/bare.git; rev = "SIDE"; exportIgnore = false; }"#,
        r#""HTTP/bare.git""#,
        r#"{ url = "HTTP/bare.git"; rev = "SIDE"; allRefs = true; }"#,
        r#"{ url = "HTTP/bare.git"; ref = "refs/tags/annotated"; }"#,
    ]);
    all_succeed(&repositories.project, &cases);
    assert_store_verifies(&repositories.project.store_directory);
}

/// Starts a server for the repositories in `top` that speaks Git's "smart" HTTP protocol, by
/// running `git http-backend` as a CGI program.
fn smart_server(top: &Path) -> Server {
    let top = top.to_owned();
    Server::custom(None, move |request| {
        let (path, query) = request.path.split_once('?').unwrap_or((&request.path, ""));
        let mut git = Command::new("git");
        git.arg("http-backend").env_clear().env("PATH", "/usr/bin:/bin");
        git.env("GIT_PROJECT_ROOT", &top).env("GIT_HTTP_EXPORT_ALL", "");
        git.env("REQUEST_METHOD", &request.method).env("QUERY_STRING", query);
        git.env("PATH_INFO", format!("/{path}"));
        for (header, variable) in
            [("content-type", "CONTENT_TYPE"), ("git-protocol", "GIT_PROTOCOL")]
        {
            if let Some(value) = request.headers.get(header) {
                git.env(variable, value);
            }
        }
        let mut git = git.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().unwrap();
        git.stdin.take().unwrap().write_all(&request.body).unwrap();
        let output = git.wait_with_output().unwrap().stdout;
        let (head, body) = output.split_once_str("\r\n\r\n").unwrap();
        let head = head.to_str().unwrap();
        let status = head.strip_prefix("Status: ").map_or(format!("200 OK\r\n{head}"), Into::into);
        (status, body.into())
    })
}

#[test]
fn commits_fetched_over_smart_http_match_nix() {
    let mut repositories = Repositories::new("rm bare.git/info/refs");
    repositories.server = smart_server(repositories.directory.path());
    let cases = repositories.cases([
        r#""HTTP/bare.git""#,
        r#"{ url = "HTTP/bare.git"; rev = "SIDE"; }"#,
        r#"{ url = "HTTP/bare.git"; ref = "side"; shallow = true; }"#,
        r#"{ url = "HTTP/bare.git"; rev = "TAGGED"; shallow = true; }"#,
    ]);
    all_succeed(&repositories.project, &cases);
    repositories.eval(&[], r#"{ url = "HTTP/bare.git"; ref = "none"; }"#).fails(2, &["none"]);
    repositories.eval(&[], r#""HTTP/none.git""#).fails(2, &["not found"]);
}

#[test]
fn work_trees_match_nix() {
    let repositories = Repositories::new(
        "for name in edited staged deleted; do git clone -q repo $name; done
        echo 9 > edited/default.nix; touch staged/new; git -C staged add new; rm -r deleted/bin
        git -C repo worktree add -q ../linked side
        git init -q unborn; git init -q first; touch first/a; git -C first add a",
    );
    let names = ["edited", "staged", "deleted", "linked", "unborn", "first"];
    let paths = names.map(|name| format!("TOP/{name}"));
    let values = all_succeed(
        &repositories.project,
        &repositories.cases(paths.each_ref().map(|path| &**path)),
    );
    assert!(values[0].to_string().contains("-dirty"), "{}", values[0]);
    let run = repositories.eval(&[], "TOP/edited").succeeds();
    assert!(run.stderr.contains("not committed"), "{}", run.stderr);
}

#[test]
fn submodules_match_nix() {
    let repositories = Repositories::new(
        "git init -qb main outer; cd outer; echo 0 > a
        git -c protocol.file.allow=always submodule -q add ../bare.git deps/inner
        git add .; git commit -qm outer; cd ..
        git clone -q --bare outer outer.git; git -C outer.git update-server-info
        cp -a outer dirty; echo 9 > dirty/deps/inner/default.nix",
    );
    let work_trees = repositories.cases([
        "TOP/outer",
        "TOP/dirty",
        "{ url = TOP/outer; submodules = true; }",
        "{ url = TOP/dirty; submodules = true; }",
    ]);
    // The work trees use a separate project, because Nix treats a clean work tree and its commit as
    // the same input once it has fetched either.
    all_succeed(&Project::empty(), &work_trees);
    let commits = repositories.cases([
        r#"{ url = TOP/outer; ref = "main"; }"#,
        r#"{ url = TOP/outer; ref = "main"; submodules = true; }"#,
        r#"{ url = "HTTP/outer.git"; submodules = true; }"#,
    ]);
    let values = all_succeed(&repositories.project, &commits);
    // Nix cannot resolve a relative submodule URL against a local bare repository, so this case is
    // compared with the same repository fetched over HTTP.
    let bare = repositories.eval(&[], "{ url = TOP/outer.git; submodules = true; }").succeeds();
    assert_eq!(values.last().unwrap(), bare.stdout.trim_end());

    repositories.shell(
        "cd outer; git config -f .gitmodules submodule.deps/inner.url \"$PWD/../repo\"
        git commit -qam local; git push -q ../outer.git main:local; git -C ../outer.git update-server-info",
    );
    let case = r#"{ url = "HTTP/outer.git"; ref = "local"; submodules = true; }"#;
    repositories.eval(&[], case).fails(2, &["submodule 'deps/inner'", "may not name the local"]);
}

#[test]
fn a_failed_fetch_reports_its_cause() {
    let repositories = Repositories::new("git clone -q --depth 1 \"file://$PWD/repo\" cut");
    let absent = format!("rev = \"{}\";", "1".repeat(40));
    let cases = [
        (r#"{ url = TOP/repo; ref = "none"; }"#, 2, "no branch or tag 'none'"),
        (r#"{ url = TOP/repo; ref = "main~1"; }"#, 2, "cannot name a branch"),
        (r#"{ url = TOP/bare.git; ref = "light"; }"#, 2, "refs/tags/NAME"),
        (&format!("{{ url = TOP/repo; {absent} }}"), 2, "has no commit 1111"),
        (&format!("{{ url = TOP/bare.git; {absent} }}"), 2, "allRefs"),
        (r#"{ url = TOP/cut; ref = "main"; }"#, 2, "shallow = true"),
        ("{ url = TOP/repo; submodules = true; exportIgnore = true; }", 2, "does not go with"),
        ("TOP/repo/bin", 2, "not appear to be a git repository"),
        (&format!("\"{DEAD_MIRROR}\""), 3, DEAD_MIRROR),
    ];
    for (case, status, part) in cases {
        repositories.eval(&[], case).fails(status, &[part]);
    }
    all_fail(&repositories.project, &repositories.cases(cases.map(|(case, ..)| case)));
    let mut without_git = repositories.project.command(&["eval", "-E", "fetchGit ./."]);
    Run::of(without_git.env("PATH", "/no/where")).fails(3, &["git is not installed"]);
}

#[test]
fn a_url_or_ref_is_never_interpreted_as_a_git_option_or_command() {
    let repositories = Repositories::new("git -C bare.git update-ref refs/heads/--all side");
    let run = repositories.eval(&[], r#"{ url = TOP/bare.git; ref = "--all"; }"#).succeeds();
    assert!(run.stdout.contains(repositories.shell("git -C repo rev-parse side").trim()));
    repositories.eval(&[], r#"{ url = TOP/repo; ref = "--all"; }"#).fails(2, &["no branch or tag"]);
    repositories.eval(&[], r#""--upload-pack=touch marker""#).fails(2, &["not appear to be"]);
    repositories.eval(&[], r#""ext::touch marker""#).fails(2, &["not allowed"]);
    assert!(!repositories.project.path("marker").exists());
}

#[test]
fn offline_uses_earlier_fetches_and_read_only_stores_nothing() {
    let repositories = Repositories::new("");
    let remote = r#""HTTP/bare.git""#;
    let project = &repositories.project;
    repositories.eval(&["--offline"], remote).fails(3, &["--offline"]);
    for case in repositories.cases([remote, "TOP/repo"]) {
        let text = format!(
            r#"let t = {case}; in [ (import t) (builtins.pathExists "${{t}}/untracked") ]"#
        );
        let run = project.store(&["eval", "--read-only", "-E", &text]).succeeds();
        assert_eq!(run.stdout, "[ 2 false ]\n");
    }
    assert_eq!(fs::read_dir(project.store_directory.join("store")).unwrap().count(), 0);
    let fetched = repositories.eval(&[], remote).succeeds().stdout;
    repositories.shell("rm -r bare.git");
    assert_eq!(repositories.eval(&["--offline"], remote).succeeds().stdout, fetched);
    repositories.eval(&["--offline"], r#"{ url = "HTTP/bare.git"; rev = "TAGGED"; }"#).succeeds();
}

#[test]
fn a_repository_path_may_contain_spaces_and_accents() {
    let project = Project::empty();
    project.shell(HISTORY);
    let text =
        r#"map (url: import (fetchGit url)) [ ./repo ./bare.git { url = ./repo; ref = "side"; } ]"#;
    assert_eq!(project.store(&["eval", "-E", text]).succeeds().stdout, "[ 2 2 3 ]\n");
}
