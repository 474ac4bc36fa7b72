//! Tests `pkgs.buildGoModule`, with a module proxy that is a directory.

use super::{assert_only_built, commit_repository, project_with, store};
use crate::support::{Project, Run};

/// Returns the two lines of `go.sum` for the module in `directory`.
fn sum_lines(project: &Project, module: &str, directory: &str) -> String {
    project.shell(&format!(
        r#"cd {directory}; digest() {{ openssl dgst -sha256 -binary | base64; }}
        echo "{module} v1.0.0 h1:$(sha256sum * | sed 's,  ,  {module}@v1.0.0/,' | digest)"
        echo "{module} v1.0.0/go.mod h1:$(sha256sum go.mod | digest)""#
    ))
}

#[test]
#[ignore = "compiling Go's standard library takes minutes; run it with scripts/test --all"]
fn a_workspace_builds_from_a_proxy_and_git_and_an_edit_compiles_no_dependency() {
    let (project, _) =
        project_with(r#"pkgs.buildGoModule { name = "proxy"; src = ./app; GOFLAGS = "-v"; }"#);
    let native = "package native\n// static int answer(void) { return 42; }\nimport \"C\"\nfunc Answer() int { return int(C.answer()) }";
    project
        .write("../example.org/native@v1.0.0/go.mod", "module example.org/native\n")
        .write("../example.org/native@v1.0.0/native.go", native)
        .write("../registry/example.org/native/@v/v1.0.0.mod", "module example.org/native\n")
        .write("../registry/example.org/native/@v/v1.0.0.info", r#"{"Version": "v1.0.0"}"#)
        .write("../repository/go.mod", "module private.invalid/cloned.git\n")
        .write("../repository/cloned.go", "package cloned\nconst Word = \"git\"")
        .shell(
            r#"cd ..; python3 -c 'import sys, zipfile
with zipfile.ZipFile(sys.argv[1], "w") as archive: [archive.write(name) for name in sys.argv[2:]]' \
            registry/example.org/native/@v/v1.0.0.zip example.org/native@v1.0.0/*"#,
        );
    let (repository, _) = commit_repository(&project);
    project.shell(&format!(
        "git -C ../repository tag v1.0.0; git config --global url.{repository}.insteadOf https://private.invalid/cloned"
    ));
    let sums = sum_lines(&project, "example.org/native", "../example.org/native@v1.0.0")
        + &sum_lines(&project, "private.invalid/cloned.git", "../repository");
    let main = r#"package main
import (
	"fmt"
	"example.org/native"
	"example.org/own"
	"private.invalid/cloned.git"
)
func main() { fmt.Print(native.Answer(), " ", cloned.Word, " ", own.Word) }"#;
    project
        .write("app/go.work", "go 1.22\nuse ./proxy\nuse ./own\n")
        .write("app/proxy/go.mod", "module example.org/proxy\ngo 1.22\nrequire example.org/native v1.0.0\nrequire private.invalid/cloned.git v1.0.0\n")
        .write("app/proxy/go.sum", &sums)
        .write("app/proxy/main.go", main)
        .write("app/own/go.mod", "module example.org/own\ngo 1.22\n")
        .write("app/own/own.go", "package own\nconst Word = \"first\"");
    let run = || {
        let mut command = store(&project, &["run", "-p", "default.nix", "--", "proxy"]);
        let proxy = repository.replace("repository", "registry");
        Run::of(command.env("GOPROXY", proxy).env("GOPRIVATE", "private.invalid"))
    };

    assert_eq!(run().succeeds().stdout, "42 git first");
    project.edit("app/own/own.go", "first", "second");
    let edited = run().succeeds();
    assert_eq!(edited.stdout, "42 git second");
    assert_only_built(&edited, "proxy");
    let log = project.store(&["log", "default.nix"]).succeeds().stdout;
    let compiled: Vec<_> = log.lines().filter(|line| !line.contains(' ')).collect();
    assert_eq!(compiled, ["example.org/own", "example.org/proxy"]);

    project.write("app/proxy/go.sum", sums.replacen(&sums[30..36], "AAAAAA", 1));
    run().fails(1, &["checksum mismatch"]);
    project.edit("app/go.work", "1.22", "1.999");
    run().fails(
        1,
        &["asks for Go 1.999 or later, but Debian has", r#"buildImage = "golang:1.999""#],
    );
}
