//! Tests that `lib.cleanSource` and `store run --input` leave out the files that Git ignores.

use crate::support::{Project, Run};

/// Lists the files that `lib.cleanSource` keeps of `directory`, a Nix path expression. The list is
/// one sorted line, and omits names that start with `.git`.
fn cleaned_files(project: &Project, directory: &str) -> String {
    let expression = format!(r#"baseNameOf (lib.cleanSource {directory})"#);
    let name = project.store(&["eval", "--raw", "-E", &expression]).succeeds().stdout;
    project.shell(&format!(
        r#"cd "$STORE_ROOT/store/{name}"; find . -type f ! -name '.git*' | sort | xargs"#
    ))
}

#[test]
fn ignore_rules_of_nested_repositories_and_submodules_apply() {
    let project = Project::with_own_base();
    project.shell(
        "new() { git init -q $1; (cd $1; echo \"*.$2\" >.gitignore; touch kept; git add .; git commit -qm a); }
        add() { git -C $1 -c protocol.file.allow=always submodule -q add \"$PWD/$2\" $3; git -C $1 commit -qm b; }
        new ../inner inner; new ../middle middle; new top top; new top/nested nested
        add ../middle ../inner inner; add top ../middle sub
        git -C top -c protocol.file.allow=always submodule -q update --init --recursive
        cd top; mkdir -p out.top/a/b
        touch a.top forced.top sub/a.middle sub/inner/a.inner nested/a.nested out.top/a/b/named
        git add --force forced.top; ln -s top ../link",
    );
    let kept = "./forced.top ./kept ./nested/kept ./sub/inner/kept ./sub/kept\n";
    assert_eq!(cleaned_files(&project, "./top"), kept);
    assert_eq!(cleaned_files(&project, "./link"), kept);
    assert_eq!(cleaned_files(&project, "./."), kept.replace("./", "./top/"));
    assert_eq!(cleaned_files(&project, "./top/sub"), "./inner/kept ./kept\n");
    assert_eq!(cleaned_files(&project, "./top/out.top/a/b"), "./named\n");
    let list = "cd top; find . -type f ! -name '.git*' | sort | xargs";
    assert_eq!(project.store(&["run", "--input", "top", "sh", "-c", list]).succeeds().stdout, kept);
    project.store(&["eval", r#""${./top/sub}""#]).fails(0, &["a.middle", "and 1 more"]);
}

#[test]
fn nothing_is_copied_if_git_cannot_say_what_it_ignores() {
    let project = Project::empty();
    project.write("app/.gitignore", ".env\n").write("app/.env", "KEY=1");
    project.shell("git init -q app");
    let arguments = ["eval", r#""${lib.cleanSource ./.}""#];
    Run::of(project.command(&arguments).env("PATH", "/absent"))
        .fails(3, &["cannot ask Git what to ignore in", "cannot run git"]);
    project.write("app/.git/index", "damaged");
    project.store(&arguments).fails(3, &["cannot ask Git what to ignore in", "index"]);
    assert_eq!(project.shell("find .. -name .env"), "../project/app/.env\n");

    // Git is not asked about a directory that the user's own filter excludes.
    let filtered =
        r#""${lib.cleanSourceWith { src = ./.; filter = _: type: type != "directory"; }}""#;
    project.store(&["eval", filtered]).succeeds();
}
