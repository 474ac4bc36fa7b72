//! Differential tests of the evaluator: `store` and Nix 2.26 evaluate the same expressions. Either
//! both must fail, or both must print the same bytes and write the same `.drv` files.
//!
//! A *case* is one expression. A batch of cases takes four processes. First each implementation's
//! REPL finds out which cases fail. Then each implementation prints all the other cases as one
//! list.
//!
//! Nix's store is not physically at `/nix/store` in these tests. That affects the paths and string
//! contexts of files that Nix reads from its store, so no case depends on them.

#[path = "../../eval/tests/language/generator.rs"]
mod generator;

use std::collections::BTreeSet;
use std::ffi::OsStr;
use std::fs::{self, File};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{PermissionsExt, symlink};
use std::process::Command;

use bstr::{BString, ByteSlice};

use self::generator::ProgramGenerator;
use crate::support::{Project, Run};

/// The text before every case. It brings the builtins and a `drv` shorthand into scope.
const PRELUDE: &str = r#"with builtins; let drv = a: derivation ({ name = "n"; system = "s"; builder = "b"; } // a); in"#;
/// A Nix string that separates the values of the cases in the printed list.
const SEPARATOR: &str = "\"--next-case--\"";

/// The results of a batch of cases on which `store` and Nix agree.
pub(crate) struct Agreement {
    /// The printed value of each case, or `None` if the case failed.
    pub values: Vec<Option<BString>>,
    /// How many `.drv` files were compared.
    derivations: usize,
}

impl Agreement {
    /// Returns the number of cases that evaluated without an error.
    fn successes(&self) -> usize {
        self.values.iter().flatten().count()
    }
}

/// Evaluates `cases` with both `store` and Nix, and panics if they differ on any case. Relative
/// paths in the cases are resolved against the project's directory.
pub(crate) fn compare(project: &Project, cases: &[impl AsRef<[u8]>]) -> Agreement {
    // Nix's REPL echoes its input. The marker is a concatenation, so that its value appears in the
    // output only when it is evaluated.
    let marker = |number| format!(r#"("passed" + " {number} ")"#);
    let mut script = String::new();
    for (number, case) in cases.iter().enumerate() {
        project.write(
            format!("case-{number}.nix"),
            [PRELUDE.as_bytes(), b"\n", case.as_ref()].concat(),
        );
        script += &format!("builtins.deepSeq (import ./case-{number}.nix) {}\n", marker(number));
    }
    project.write("script", script + &marker(cases.len()) + "\n");
    let [ours, theirs] = [project.command(&[]), project.nix("nix")].map(|mut command| {
        let run = Run::of(command.arg("repl").stdin(File::open(project.path("script")).unwrap()));
        let numbers =
            run.stdout.split("passed ").filter_map(|rest| rest.split(' ').next()?.parse().ok());
        let mut passed: BTreeSet<usize> = numbers.collect();
        assert!(passed.remove(&cases.len()), "{command:?} stopped early:\n{}", run.stderr);
        passed
    });
    let describe = |number: usize| format!("case {number}: {}", cases[number].as_ref().as_bstr());
    let mut differences: Vec<_> = (ours.symmetric_difference(&theirs))
        .map(|&number| {
            let only = if ours.contains(&number) { "Nix" } else { "store" };
            format!("{}\n  only {only} fails", describe(number))
        })
        .collect();

    let passed: Vec<_> = ours.intersection(&theirs).copied().collect();
    let items = passed.iter().map(|number| format!("{SEPARATOR} (import ./case-{number}.nix)\n"));
    project.write("all.nix", format!("[ {} {SEPARATOR} ]", items.collect::<String>()));
    let ours = printed_values(project.command(&["eval", "all.nix"]));
    let theirs = printed_values(project.nix_eval(&["all.nix"]));
    let mut agreement = Agreement { values: vec![None; cases.len()], derivations: 0 };
    assert_eq!([ours.len(), theirs.len()], [passed.len(); 2]);
    for ((number, ours), theirs) in passed.into_iter().zip(ours).zip(theirs) {
        if ours != theirs {
            differences.push(format!("{}\n  store: {ours}\n  Nix:   {theirs}", describe(number)));
        }
        for name in drv_file_names(&theirs) {
            let directories =
                [project.store_directory.join("store"), project.nix_root().join("nix/store")];
            let [ours, theirs] =
                directories.map(|directory| fs::read(directory.join(name)).ok().map(BString::from));
            agreement.derivations += usize::from(theirs.is_some());
            if ours != theirs {
                differences
                    .push(format!("{}\n  store: {ours:?}\n  Nix:   {theirs:?}", describe(number)));
            }
        }
        agreement.values[number] = Some(ours);
    }
    assert!(
        differences.is_empty(),
        "{} differences:\n{}",
        differences.len(),
        differences.join("\n")
    );
    agreement
}

/// Runs a command that prints a list, and returns the values between the [`SEPARATOR`]s.
fn printed_values(mut command: Command) -> Vec<BString> {
    let output = command.output().unwrap();
    assert!(output.status.success(), "{command:?}:\n{}", output.stderr.as_bstr());
    let parts: Vec<_> =
        output.stdout.split_str(SEPARATOR).map(|part| part.trim_ascii().into()).collect();
    parts[1..parts.len() - 1].to_vec()
}

/// Returns the file names of the `.drv` store paths in a printed value.
fn drv_file_names(text: &[u8]) -> impl Iterator<Item = &OsStr> {
    let names = text.split_str("/nix/store/").filter_map(|rest| rest.split_str("\"").next());
    names.filter(|name| name.ends_with(b".drv")).map(OsStr::from_bytes)
}

/// Splits a file into cases, one on each line. Empty lines and comments are skipped.
fn case_lines(text: &str) -> Vec<&str> {
    text.lines().filter(|line| !line.is_empty() && !line.starts_with('#')).collect()
}

/// Checks that `store` and Nix give the same value for every case, and returns the printed values.
#[track_caller]
pub(crate) fn all_succeed(project: &Project, cases: &[impl AsRef<[u8]>]) -> Vec<BString> {
    let values = compare(project, cases).values.into_iter().zip(cases);
    let fail = |case: &[u8]| panic!("both fail on {}", case.as_bstr());
    values.map(|(value, case)| value.unwrap_or_else(|| fail(case.as_ref()))).collect()
}

/// Checks that both `store` and Nix fail on every case.
#[track_caller]
pub(crate) fn all_fail(project: &Project, cases: &[impl AsRef<[u8]>]) {
    for (value, case) in compare(project, cases).values.into_iter().zip(cases) {
        assert_eq!(value, None, "both accept {}", case.as_ref().as_bstr());
    }
}

/// Creates a project with source files for the cases to read, including symlinks, an executable and
/// names that are not ASCII. The project's own path contains a space and an accent.
fn project_with_sources() -> Project {
    let project = Project::empty();
    project
        .write("src/a.txt", "a\n")
        .write("src/sub/run", "#!/bin/sh\n")
        .write("src/sub/.hidden", "");
    project.write("src/default.nix", "{ here = ./.; position = __curPos; }");
    project.write("mes données/é.nix", "./x").write("mes données/plain/f", "f");
    project.write(OsStr::from_bytes(b"src/latin-\xe9"), b"\xff\xfe");
    fs::create_dir(project.path("src/empty")).unwrap();
    fs::set_permissions(project.path("src/sub/run"), fs::Permissions::from_mode(0o755)).unwrap();
    for (link, target) in [("src/link", "a.txt"), ("src/dangling", "/no/where"), ("alias", "src")] {
        symlink(target, project.path(link)).unwrap();
    }
    project
}

#[test]
fn values_and_store_paths_match_nix() {
    all_succeed(&project_with_sources(), &case_lines(include_str!("differential/values.txt")));
}

#[test]
fn expressions_that_fail_in_nix_also_fail() {
    all_fail(&project_with_sources(), &case_lines(include_str!("differential/failures.txt")));
}

#[test]
fn line_endings_and_encodings_are_handled_as_in_nix() {
    let project = Project::empty();
    project.write("bom.nix", "\u{feff}1").write("bom.json", "\u{feff}[1]");
    project
        .write("crlf.toml", "a = 1\r\nb = '''\r\nx\r\ny'''\r\n")
        .write("crlf.json", "{\r\n}\r\n");
    project.write("utf16.nix", b"\xff\xfe1\0").write("latin.txt", b"caf\xe9\r\n");
    let accepted: [&[u8]; _] = [
        b"{\r\n  a = 1; # one\r\n  b = \"x\r\ny\rz\";\r\n}\r\n",
        b"''\r\n  a\r\n    b\r\n''\r\n",
        b"# old Mac\r[ 1\r__curPos.line\r\n__curPos.line ]",
        b"/* caf\xe9 */ \"caf\xe9\" # \xff\xfe",
        b"{ \"\xe9\" = 1; \"\xc3\xa9\" = 2; z = stringLength ''\xe9\xc3\xa9''; }",
        b"(drv { text = \"\xe9\r\n\"; \"\xff\" = ''\r\n''; args = [ \"\x80\" ]; }).drvPath",
        b"[ (toFile \"f\" \"\xe9\") (hashString \"md5\" \"\xe9\") (toXML \"\xe9\") ]",
        b"[ (readFile ./latin.txt) \"${./latin.txt}\" (split \"\r\n\" (readFile ./latin.txt)) ]",
        b"[ (readFile ./bom.nix) (fromJSON (readFile ./bom.json)) ]",
        b"[ (fromTOML (readFile ./crlf.toml)) (fromJSON (readFile ./crlf.json)) ]",
    ];
    all_succeed(&project, &accepted);
    let refused: [&[u8]; _] =
        [b"import ./utf16.nix", b"toJSON \"\xe9\"", b"caf\xe9", b"1\xc2\xa0+ 1"];
    all_fail(&project, &refused);
    // Unlike Nix, `store` accepts an expression that starts with a byte order mark.
    assert_eq!(project.store(&["eval", "bom.nix"]).succeeds().stdout, "1\n");
    project.store(&["eval", "utf16.nix"]).fails(2, &["UTF-16"]);
}

#[test]
fn eval_flags_select_and_print_values_as_in_nix() {
    let project = project_with_sources();
    project.write("f.nix", "{ a ? 1, s ? \"\" }: { x.\"y.z\" = [ a s ./src/a.txt 1.5 ]; }");
    for args in [
        &["f.nix", "--arg", "a", "2 + 3", "--argstr", "s", "é \"${x}\""][..],
        &["f.nix", "-A", "x.\"y.z\".2", "-A", "x"],
        &["f.nix", "-A", "x", "--json"],
        &["-I", "p=src", "-I", ".", "-E", "[ <p/sub> <f.nix> (builtins.tryEval <q>) ]"],
        &["-I", "p=/a", "-I", "/b", "-E", "builtins.nixPath"],
        &["alias"],
    ] {
        let ours = Run::of(project.command(&["eval"]).args(args)).succeeds();
        assert_eq!(ours.stdout, Run::of(&mut project.nix_eval(args)).succeeds().stdout, "{args:?}");
    }
}

#[test]
fn generated_expressions_evaluate_as_in_nix() {
    let cases: Vec<_> = (0..1500).map(|seed| ProgramGenerator::new(seed).expression()).collect();
    let successes = compare(&Project::empty(), &cases).successes();
    assert!((cases.len() / 2..cases.len()).contains(&successes), "{successes} have a value");
}

#[test]
fn generated_derivations_have_the_same_text_and_paths_as_in_nix() {
    let cases: Vec<_> = (0..150).map(|seed| ProgramGenerator::new(seed).derivations()).collect();
    let derivations = compare(&Project::empty(), &cases).derivations;
    assert!(derivations > 2 * cases.len(), "only {derivations} derivations were compared");
}
