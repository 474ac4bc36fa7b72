//! Tests of unusual encodings, of the limits on size, and of damaged files.

use std::fs;

use serde_json::json;

use super::{app, check, check_error, load_as_json, write_fixture};

/// A project that uses most of the syntax.
const SAMPLE: &str = r#"x-base: &base
  restart: on-failure:3
  environment: {A: 1.5, B: "${UNSET:-${SPEC}}", C: ~}
include: [{path: other.yaml}]
services:
  app:
    <<: *base
    build: {context: ., args: [A=1]}
    command: sh -c 'echo "é" $$(a b)'
    env_file: [.env]
    depends_on: {db: {condition: service_healthy}}
    ports: ["127.0.0.1:90-91:80-81/tcp", {target: 82}]
    volumes: [".:/src:ro", "data:/data", {type: tmpfs, target: /t, tmpfs: {size: 1m}}]
    tmpfs: /run:mode=755,size=1k
    secrets: [{source: key, mode: 0440}]
    extra_hosts: ["a=[::1]"]
    healthcheck:
      interval: 1m30s
      test: |
        true
        true
  db:
    extends: {file: other.yaml, service: other}
    networks: !override {default: {aliases: [sql]}}
    user: !reset null
volumes: {data: }
secrets: {key: {environment: SECRET}}"#;
const OTHER: &str = "services: {other: {image: other, user: me}}";
const DOTENV: &str = "# comment\nexport D=\"a\\n\\0101 ${SPEC:+é}\" # comment\nE='a\nb'\nF: $D\nG";

#[test]
fn encodings_and_line_endings() {
    let directory = tempfile::tempdir().unwrap();
    let load = |encode: fn(&str) -> Vec<u8>| {
        for (name, text) in [("compose.yaml", SAMPLE), ("other.yaml", OTHER), (".env", DOTENV)] {
            fs::write(directory.path().join(name), encode(text)).unwrap();
        }
        load_as_json(directory.path())
    };
    let clean = load(|text| format!("{text}\n").into());
    assert_eq!(clean.get("error"), None);
    assert_eq!(load(|text| text.into()), clean);
    assert_eq!(load(|text| format!("\u{feff}{text}").replace('\n', "\r\n").into()), clean);
    let utf16 = |text: &str| -> Vec<u8> {
        format!("\u{feff}{text}").encode_utf16().flat_map(u16::to_le_bytes).collect()
    };
    assert_eq!(load(utf16)["error"], "DIR/.env:1: this line is not UTF-8 text");
    let latin1 = load(|text| text.chars().map(|c| c as u8).collect());
    assert_eq!(latin1["error"], "DIR/.env:2: this line is not UTF-8 text");
}

#[test]
fn limits() {
    let too_large = "the project expands to more than 64 MiB";
    let mut aliases = format!("x-a: [&a0 {}", "a".repeat(10_000));
    let mut variables = "A=aaaaaaaa".to_owned();
    let mut nested_aliases = "x-a: [&a0 a".to_owned();
    let mut services = "services: {s0: {image: a}".to_owned();
    for level in 1..70 {
        let below = level - 1;
        aliases += &format!(", &a{level} [*a{below}, *a{below}]");
        variables += "\nA=$A$A";
        nested_aliases += &format!(", &a{level} [*a{below}]");
        services += &format!(", s{level}: {{extends: s{below}}}");
    }
    check_error(&format!("{aliases}]"), 1, too_large);
    let fixture = app(&format!("\n==> .env\n{variables}"));
    check(&fixture, "/error", json!(format!("DIR/.env:22: {too_large}")));
    check_error(&format!("{nested_aliases}]"), 1, "the YAML is nested more than 64 levels");
    check_error(&"- ".repeat(10_000), 1, "the YAML is nested more than 64 levels");
    check_error(&"[".repeat(10_000), 1, "");
    check_error(&format!("{services}}}"), 1, "`extends` is nested more than 64 levels");
    let template = format!("{}{}", "${A:-".repeat(100), "}".repeat(100));
    check_error(&app(&format!("user: {template}")), 4, "variables are nested more than 64 levels");
    let error = "cannot read DIR/compose.yaml: it is larger than 4 MiB";
    check(&"#".repeat(5 << 20), "/error", json!(error));
    check_error("\n\0", 2, "this line is not UTF-8 text");
}

/// `load_as_json` also checks that no error reveals the secret.
#[test]
fn damaged_files_cause_no_panic() {
    const INSERTIONS: &str = "$ ${ } { [ ] : , - ' \" \\ # é \n \t ~ *base &base !reset !override \
                              $SECRET 0 99999999999999999999 . / = --- <<: ? | null";
    let insertions: Vec<&str> = INSERTIONS.split(' ').chain([" ", ""]).collect();
    let directory = tempfile::tempdir().unwrap();
    write_fixture(directory.path(), &format!("\n==> other.yaml\n{OTHER}"));
    let mut random = fastrand::Rng::with_seed(1);
    for _ in 0..1000 {
        let mut texts = [SAMPLE.to_owned(), DOTENV.to_owned()];
        for _ in 0..random.usize(1..3) {
            let text = &mut texts[random.usize(..4) / 3];
            let start = text.floor_char_boundary(random.usize(..text.len()));
            let end = text.floor_char_boundary(start + random.usize(..6));
            text.replace_range(start..end, insertions[random.usize(..insertions.len())]);
        }
        fs::write(directory.path().join("compose.yaml"), &texts[0]).unwrap();
        fs::write(directory.path().join(".env"), &texts[1]).unwrap();
        load_as_json(directory.path());
    }
}
