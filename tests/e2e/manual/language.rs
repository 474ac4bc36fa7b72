//! Tests the examples in `docs/reference/language.md`. `manual.rs` says which code blocks each
//! function receives.

use std::fs;

use super::blocks::{Block, substitute};
use crate::support::{Project, Run, Server};

pub(super) fn the_fetchers_get_an_archive_a_commit_and_a_work_tree(expressions: &Block) {
    let [archive, commit, work_tree] = expressions.lines();
    let site = Project::empty();
    site.make_certificates();
    site.write("lib-1.0/default.nix", "{ answer = 42; }");
    // Git can fetch from a static web server once `update-server-info` has listed the refs.
    let revision = site.shell(
        "tar -czf lib-1.0.tar.gz lib-1.0
        git init --quiet part; git init --quiet app
        (cd part; echo part >file; git add .; git commit --quiet -m part)
        (cd app; git -c protocol.file.allow=always submodule --quiet add ../part
            git config --file .gitmodules submodule.part.url ../part.git
            git commit --quiet -am app; git rev-parse HEAD
            git rm --quiet part; git commit --quiet -m later)
        for name in part app; do
            git clone --quiet --bare $name $name.git; git -C $name.git update-server-info
        done",
    );
    let added = site.store(&["add", "lib-1.0"]).succeeds().path();
    let info = site.store(&["path-info", "--json", added.to_str().unwrap()]).succeeds().stdout;
    let hash = info.split('"').find(|word| word.starts_with("sha256-")).unwrap();
    let document_root = site.directory.clone();
    let server = Server::custom(Some(&site.path("server.pem")), move |request| {
        match fs::read(document_root.join(request.path.split('?').next().unwrap())) {
            Ok(file) => ("200 OK".into(), file),
            Err(_) => ("404 Not Found".into(), Vec::new()),
        }
    });

    let project = Project::empty();
    let evaluate = |expression: &str| {
        let mut eval = project.command(&["eval", "-E", expression]);
        eval.env("SSL_CERT_FILE", site.path("authority.pem"));
        Run::of(eval.env("GIT_SSL_CAINFO", site.path("authority.pem"))).succeeds().stdout
    };
    let host = ("https://example.org", server.url.as_str());
    assert_eq!(evaluate(&substitute(archive, &[host, ("sha256-…", hash)])), "{ answer = 42; }\n");

    let commit = substitute(commit, &[host, ("…", revision.trim())]);
    assert_eq!(
        evaluate(&format!(r#"builtins.readFile "${{{commit}}}/part/file""#)),
        "\"part\\n\"\n"
    );

    project.shell(
        "git init --quiet; echo old >tracked; git add .; git commit --quiet -m first
        echo new >tracked; touch untracked",
    );
    let contents = format!(
        "let tree = {work_tree}\n; in \
         builtins.mapAttrs (name: _: builtins.readFile \"${{tree}}/${{name}}\") (builtins.readDir tree)"
    );
    assert_eq!(evaluate(&contents), "{ tracked = \"new\\n\"; }\n");
}

pub(super) fn an_error_shows_its_position_and_a_suggestion(message: &Block) {
    let project = Project::with_packages();
    let quoted_line = message.text.lines().find_map(|line| line.split_once("2 | ")).unwrap().1;
    project.write("a.nix", format!("{{ pkgs }}:\n{quoted_line}\n"));
    let run = project.store(&["eval", "a.nix"]).fails(2, &[]);
    assert_eq!(
        run.stderr,
        substitute(&message.text, &[("/project", project.directory.to_str().unwrap())])
    );
}
