//! Tests of `store repl`, the interactive Nix evaluator, with input from a pipe and from a
//! terminal.

use std::fs::File;
use std::io::{BufRead, BufReader, Write};
use std::process::Stdio;

use crate::support::{Project, Run, Terminal, nonce};

/// Runs `store repl` with `input` as its standard input.
fn repl(project: &Project, args: &[&str], input: &str) -> Run {
    let input = File::open(project.write("input", input).path("input")).unwrap();
    Run::of(project.command(&["repl"]).args(args).stdin(input))
}

#[test]
fn entries_can_bind_names_print_values_and_span_lines() {
    let input = "x = 1\nx = x + 1;\nx == 2\n# a comment\n\nlazy = throw \"never\"\nf = a:\n  a * x\n\
                 { a = f 3;\n  b.c = [ 1 ]; }\n:p { b.c = [ 1 ]; }\n:p ''\n  a\n\n  b''\n:t f\n\
                 :a { y = 5; }\nlib.optional true y\n:q\nx";
    let expected =
        "true\n{ a = 6; b = { ... }; }\n{ b = { c = [ 1 ]; }; }\na\n\nb\na function\n[ 5 ]\n";
    assert_eq!(repl(&Project::empty(), &[], input).succeeds().stdout, expected);
}

#[test]
fn an_error_is_shown_and_the_next_entry_runs() {
    let run = repl(&Project::empty(), &[], "a = nope\n:x\n:l\n:l none.nix\n1 / 0\n7\n(1 +");
    let parts =
        ["'nope'", "no command :x", "usage: :l FILE", "none.nix", "by zero", "end of input"];
    assert_eq!(run.fails(2, &parts).stdout, "7\n");
}

#[test]
fn files_can_be_loaded_and_reloaded() {
    let project = Project::empty();
    project
        .write("default.nix", "{ lib, n }: { a = lib.optionalString true n; }")
        .write("my file.nix", "{ b = 1; }");
    let mut command = project.command(&["repl", ".", "--argstr", "n", "X"]);
    command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::null());
    let mut child = command.spawn().unwrap();
    let mut lines = BufReader::new(child.stdout.take().unwrap()).lines();
    let mut evaluate = |text: &str| {
        writeln!(child.stdin.as_ref().unwrap(), "{text}").unwrap();
        lines.next().unwrap().unwrap()
    };
    assert_eq!(evaluate(":l my file.nix\nc = b + 1\n[ a c ]"), r#"[ "X" 2 ]"#);
    project.write("my file.nix", "{ b = 10; }");
    assert_eq!(evaluate(":r\n[ a c ]"), r#"[ "X" 11 ]"#);
    project.write("my file.nix", "{");
    assert_eq!(evaluate(":r\nc"), "11");
    assert_eq!(child.wait().unwrap().code(), Some(2));
}

#[test]
fn the_build_command_builds_a_derivation() {
    let input = format!("d = pkgs.runCommand \"d\" {{ }} \"echo {} > $out\"\n:t d\n:b d", nonce());
    let project = Project::with_packages();
    let run = repl(&project, &[], &input).succeeds();
    let path = run.stdout.strip_prefix("a derivation\nout -> ").unwrap().trim_end();
    assert!(input.contains(project.read(path).trim_end()) && run.work().contains(&"building d"));
}

/// Runs `store repl` on a terminal, and ends it with Ctrl-D. Each entry of `dialogue` holds the
/// keys to type at the prompt, and the output to wait for. If that output contains "interrupted",
/// Ctrl-C is pressed once the evaluation has started.
fn on_terminal(project: &Project, dialogue: &[(&str, &str)]) {
    // The line editor enables bracketed paste with this escape sequence whenever it reads a line.
    const PROMPT: &str = "[?2004h";
    let mut terminal = Terminal::run(project.command(&["repl"]));
    terminal.expect(PROMPT);
    for (keys, answer) in dialogue {
        terminal.send(keys);
        if answer.contains("interrupted") {
            terminal.expect("trace: busy");
            terminal.send("\x03");
        }
        terminal.expect(answer);
        terminal.expect(PROMPT);
    }
    terminal.send("\x04");
    assert_eq!(terminal.status(), Some(0));
}

#[test]
fn a_terminal_has_completion_history_and_ctrl_c() {
    let project = Project::empty();
    on_terminal(
        &project,
        &[
            ("[ (\r", ""),
            ("1 +\x03", ""),
            ("numbers = { \"g++\" = 1200; }\r", ""),
            ("numb\t.g\t + builtins.stringLen\t \"abc\"\r", "1203\r\n"),
            ("4000 + 321\r", "4321\r\n"),
        ],
    );
    on_terminal(&project, &[("\x1b[A\r", "4321\r\n")]);
}

#[test]
fn ctrl_c_stops_an_evaluation_and_keeps_the_scope() {
    on_terminal(
        &Project::empty(),
        &[
            ("f = let f = n: if n < 2 then n else f (n - 1) + f (n - 2); in f\r", ""),
            ("slow = builtins.trace \"busy\" (f 99)\r", ""),
            ("slow\r", "error: interrupted"),
            ("{ a = slow; }\r", "error: interrupted"),
            ("f 20\r", "6765\r\n"),
        ],
    );
}
