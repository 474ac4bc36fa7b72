//! Programs that were instrumented outside the store.

use super::{marked, project};

#[test]
#[ignore = "it takes a minute; run it with --ignored"]
fn go_and_rust_join_whether_they_end_or_still_run() {
    let project = project();
    project.write("default.nix", include_str!("outside.nix"));
    let tools = ["run", "-p", "golang-go", "--input", "server", "--output", "bin"];
    let build = "mkdir bin; cd server; go build -cover -covermode=count -o ../bin/server";
    project.with_mirror(&[&tools[..], &["sh", "-ec", build]].concat());
    // The host's own compiler, whose LLVM is not Debian's.
    let mut rustc = std::process::Command::new("rustc");
    rustc.args(["-Cinstrument-coverage", "-o"]).arg(project.path("bin/tool"));
    crate::support::Run::of(rustc.arg(project.path("tool/src/main.rs"))).succeeds();

    project
        .store(&["vm"])
        .fails(0, &["machine: a process of server has ended without writing its counters"]);
    assert_eq!(marked(&project, "lcov.info", "server/main.go", ["said", "pinged"]), [1, 2]);
    assert_eq!(marked(&project, "cases/killed.info", "server/main.go", ["pinged"]), [1]);
    assert_eq!(
        marked(&project, "lcov.info", "tool/src/main.rs", ["said", "waiting", "unused"]),
        [2, 1, 0]
    );

    project.edit("default.nix", "[ ./bin/server ", "[ ./shapes.cc ");
    project.store(&["vm"]).fails(2, &["coverage.objects: nothing in 'shapes.cc' is instrumented"]);
}

#[test]
fn a_program_of_gccs_counts_for_every_user() {
    let project = project();
    project.write("sum.c", "int main(void) {\n    return 0; /* ran */\n}\n");
    let build = "mkdir build; cd build; cc --coverage -o sum /work/sum.c";
    let tools = ["run", "-p", "lcov", "-p", "g++", "--input", "sum.c", "--output", "build"];
    project.with_mirror(&[&tools[..], &["sh", "-ec", build]].concat());
    let spec = r#"{
      nodes.machine = { systemd.enable = false; coverage.objects = [ ./build ]; };
      testScript = "machine.succeed('${./build}/sum', 'setpriv --reuid=65534 ${./build}/sum')";
    }"#;
    project.write("default.nix", spec).store(&["vm"]).succeeds();
    assert_eq!(marked(&project, "lcov.info", "sum.c", ["ran"]), [2]);
}
