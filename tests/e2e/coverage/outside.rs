//! Tests coverage of programs that were instrumented outside the store. The Nix file of a system
//! test (its *spec*) lists such programs in the machine option `coverage.objects`.

use super::{counts, counts_at_labels, sample_project};

#[test]
fn go_and_rust_programs_are_counted_whether_they_have_exited_or_still_run() {
    let project = sample_project();
    project.write("default.nix", include_str!("outside.nix"));
    let generated = "package main\n\n//line grammar.y:7\nfunc never() {\n\tprintln()\n}\n";
    project.write("server/parser.go", generated);
    let tools = ["run", "-p", "golang-go", "--input", "server", "--output", "bin"];
    let build = "mkdir bin; cd server; go build -cover -covermode=count -o ../bin/server";
    project.with_mirror(&[&tools[..], &["sh", "-ec", build]].concat());
    // Use the host's `rustc`, whose LLVM version differs from Debian's.
    let mut rustc = std::process::Command::new("rustc");
    rustc.args(["-Cinstrument-coverage", "-o"]).arg(project.path("bin/tool"));
    crate::support::Run::of(rustc.arg(project.path("tool/src/main.rs"))).succeeds();

    project
        .store(&["vm"])
        .fails(0, &["machine: a process of server has ended without writing its counters"]);
    assert_eq!(
        counts_at_labels(&project, "lcov.info", "server/main.go", ["said", "pinged"]),
        [1, 3]
    );
    assert_eq!(counts_at_labels(&project, "cases/killed.info", "server/main.go", ["pinged"]), [2]);
    assert_eq!(
        counts_at_labels(&project, "lcov.info", "tool/src/main.rs", ["said", "waiting", "unused"]),
        [2, 1, 0]
    );

    let counts = counts(&project, "result/coverage/lcov.info");
    assert!(counts.iter().any(|((_, key), count)| key == "FN:never" && *count == 0), "{counts:?}");

    let unstarted = r#"{
      nodes.machine = { systemd.enable = false; coverage.objects = [ ./bin ]; };
      testScript = "machine.succeed('${./bin}/tool a')";
    }"#;
    project
        .write("unstarted.nix", unstarted)
        .store(&["vm", "unstarted.nix", "--fail-under", "1"])
        .fails(1, &["missing from the total", "server.unstarted"]);

    project.edit("default.nix", "[ ./bin/server ", "[ ./shapes.cc ");
    project.store(&["vm"]).fails(2, &["coverage.objects: nothing in 'shapes.cc' is instrumented"]);
}

#[test]
fn a_gcc_program_is_counted_whichever_user_runs_it() {
    let project = sample_project();
    let generated = "#line 1 \"grammar.rl\"\nvoid never(void) {}\n";
    project.write("sum.c", format!("int main(void) {{\n    return 0; /* ran */\n}}\n{generated}"));
    let build = "mkdir build; cd build; cc --coverage -o sum /work/sum.c";
    let tools = ["run", "-p", "lcov", "-p", "g++", "--input", "sum.c", "--output", "build"];
    project.with_mirror(&[&tools[..], &["sh", "-ec", build]].concat());
    let spec = r#"{
      nodes.machine = { systemd.enable = false; coverage.objects = [ ./build ]; };
      testScript = "machine.succeed('${./build}/sum', 'setpriv --reuid=65534 ${./build}/sum')";
    }"#;
    project.write("default.nix", spec).store(&["vm"]).succeeds();
    assert_eq!(counts_at_labels(&project, "lcov.info", "sum.c", ["ran"]), [2]);
    assert!(project.read("result/coverage/lcov.info").contains("FNDA:0,never"));
}
