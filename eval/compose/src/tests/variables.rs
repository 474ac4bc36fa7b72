//! Tests of interpolation, `.env`, `environment` and `env_file`.

use serde_json::json;

use super::{app, check, check_error};

#[test]
fn interpolation() {
    for (template, expected) in [
        ("$SPEC/${SPEC}x", "spec/specx"),
        ("$$SPEC $${SPEC} $ $1 é$", "$SPEC ${SPEC} $ $1 é$"),
        ("a${UNSET}b", "ab"),
        ("${UNSET:-a} ${EMPTY:-b} ${SPEC:-c}", "a b spec"),
        ("${UNSET-a} ${EMPTY-b} ${SPEC-c}", "a  spec"),
        ("${UNSET:+a} ${EMPTY:+b} ${SPEC:+c}", "  c"),
        ("${UNSET+a} ${EMPTY+b} ${SPEC+c}", " b c"),
        ("${SPEC:?no} ${EMPTY?no}", "spec "),
        ("${UNSET:-${EMPTY:-a-$SPEC}}!", "a-spec!"),
        ("${SPEC:-${UNUSED:?no}}", "spec"),
        (r#"${UNSET:-{"a": {"b": 1}}} ${UNSET:-{}"#, r#"{"a": {"b": 1}} {"#),
    ] {
        check(&app(&format!("environment: {{A: '{template}'}}")), "environment/A", json!(expected));
    }
    let fixture = app("user: $COMPOSE_PROJECT_NAME\nname: demo");
    check(&fixture, "user", json!("demo"));
    let warning = "DIR/compose.yaml:4: the variable UNSET is not set, so it counts as empty";
    check(&app("user: $UNSET$UNSET"), "/warnings", json!([warning]));
}

#[test]
fn invalid_interpolation() {
    for template in ["${", "${}", "${1}", "${A B}", "${A:}", "${A:é}", "${A/a/b}"] {
        check_error(&app(&format!("user: '{template}'")), 4, "`${` does not start a valid");
    }
    check_error(&app("user: ${EMPTY:?not $SECRET}"), 4, "the variable EMPTY needs a value: not $S");
    check_error(&app("user: ${UNSET?}"), 4, "the variable UNSET needs a value");
}

#[test]
fn precedence_of_variables() {
    let fixture = app("user: $SPEC $PROCESS $FILE\n==> .env\nSPEC=file\nPROCESS=file\nFILE=file");
    check(&fixture, "user", json!("spec process file"));
    check(&fixture, "/filesRead", json!(["DIR/.env", "DIR/compose.yaml"]));
    check(&app("user: a\n==> .env/pyvenv.cfg"), "user", json!("a"));
}

#[test]
fn private_values() {
    for (keys, expected) in [
        ("user: $SPEC ${UNSET:-a}", false),
        ("user: a\n==> .env\nUNUSED=$PROCESS", false),
        ("user: $PROCESS", true),
        ("user: $A\n==> .env\nA=1", true),
        ("environment: [PROCESS]", true),
        ("env_file: vars\n==> vars\nA=1", true),
    ] {
        check(&app(keys), "/hasPrivateValues", json!(expected));
    }
}

#[test]
fn environment() {
    for (keys, expected) in [
        ("[A=1=2, B=, SPEC, UNSET]", json!({"A": "1=2", "B": "", "SPEC": "spec", "UNSET": null})),
        ("{SPEC: , UNSET: ~, B: ''}", json!({"SPEC": "spec", "UNSET": null, "B": ""})),
        ("{A: True, B: yes, C: 'True'}", json!({"A": "true", "B": "yes", "C": "True"})),
        ("{A: 010, B: 0x10, C: 1_000}", json!({"A": "8", "B": "16", "C": "1000"})),
        ("{A: 1.10, B: 1e7, C: 1.2.3}", json!({"A": "1.1", "B": "1e+07", "C": "1.2.3"})),
        ("{A: !!str 1.10, B: 22:22}", json!({"A": "1.10", "B": "22:22"})),
    ] {
        check(&app(&format!("environment: {keys}")), "environment", expected);
    }
}

#[test]
fn env_files() {
    let files = "==> a\nA=a\nB=a\n==> b\nB=b$A$C\n==> raw\nA='$B' # c";
    for (keys, expected) in [
        ("env_file: a", json!({"A": "a", "B": "a"})),
        ("env_file: [a, b]\n    environment: [C=c]", json!({"A": "a", "B": "bac", "C": "c"})),
        ("env_file: a\n    environment: [A=x, B]", json!({"A": "x", "B": null})),
        ("env_file: [{path: missing, required: false}]", json!({})),
        ("env_file: [{path: raw, format: raw}]", json!({"A": "'$B' # c"})),
    ] {
        check(&app(&format!("{keys}\n{files}")), "environment", expected);
    }
    check_error(&app("env_file: $SECRET"), 4, "cannot read `$SECRET`: No such file");
}

#[test]
fn dotenv_syntax() {
    for (text, expected) in [
        ("# comment\n\n  export A = b c  # comment", "b c"),
        ("A: b#c", "b#c"),
        ("A=", ""),
        ("\tA\t=\tb\t# comment", "b"),
        (r"A='$SPEC \n \' #' # comment", r"$SPEC \n ' #"),
        (r#"A="$SPEC \$SPEC \n\t\"\\ \q \0101""#, "spec $SPEC \n\t\"\\ \\q A"),
        (r"A=a\nb", r"a\nb"),
        ("A=\"a\n# b\"\nB=c", "a\n# b"),
        ("B=b\nA=${B}-${UNSET:-c}", "b-c"),
        ("SPEC\nUNSET\nA=$SPEC", "spec"),
        ("\u{feff}A='a\r\nb'\r\nB=c\r\n", "a\nb"),
    ] {
        check(&app(&format!("env_file: vars\n==> vars\n{text}")), "environment/A", json!(expected));
        let fixture = app(&format!("environment: [A]\n==> .env\n{text}"));
        check(&fixture, "environment/A", json!(expected));
    }
    for (text, error) in [
        ("A='a\nb'\nhunter2 x=1", "DIR/.env:3: expected NAME=VALUE"),
        ("\n\nA=\"hunter2", "DIR/.env:3: the value has no closing quote"),
        ("A=hunter2${", "DIR/.env:1: `${` does not start"),
    ] {
        check(&app(&format!("\n==> .env\n{text}")), "/error", json!(error));
    }
}
