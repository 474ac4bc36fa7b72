//! Tests of the builtins that use files: imports, copying sources to the store, the search path,
//! pure mode and the fetchers. Each case is an expression and its printed value, or `error: ` and a
//! part of its error.

use std::os::unix::fs::symlink;

use store_eval::EvalOptions;

use crate::{check_in, check_with, evaluator, gc_stress_options, print, temp_directory};

#[test]
fn imports_and_links() {
    let directory = temp_directory(&[
        ("a/default.nix", b"import ./b.nix + 1"),
        ("a/b.nix", b"1"),
        ("x.nix", b"x"),
        ("self.nix", b"import ./self.nix"),
    ]);
    for (target, link) in
        [("a/default.nix", "file"), ("a", "dir"), ("loop", "loop"), ("none", "broken")]
    {
        symlink(target, directory.path().join(link)).unwrap();
    }
    check_in(
        directory.path(),
        &[
            (
                "[ (import ./a) (import ./file) (import ./dir/b.nix) (scopedImport { x = 3; } ./x.nix) ]",
                "[ 2 2 1 3 ]",
            ),
            (
                "[ (readDir ./dir) (readFileType ./dir) ]",
                r#"[ { "b.nix" = "regular"; "default.nix" = "regular"; } "symlink" ]"#,
            ),
            (
                r#"map pathExists [ ./broken ./none "${toString ./x.nix}/" "${toString ./dir}/" ]"#,
                "[ true false false true ]",
            ),
            (r#"hashFile "md5" ./x.nix == hashString "md5" (readFile ./x.nix)"#, "true"),
            ("import ./x.nix", "error: undefined variable 'x'"),
            ("import ./self.nix", "error: infinite recursion"),
            ("import ./none", "error: does not exist"),
            ("readFile ./loop", "error: too many symbolic links"),
            ("readFile ./a", "error: it is a directory"),
            (r#"import "a""#, "error: is not an absolute path"),
        ],
    );
}

#[test]
fn line_endings_encodings_and_unusual_file_names() {
    let directory = temp_directory(&[
        ("crlf.nix", b"# one\r\n{\r\n  a = 1;\r\n}\r\n"),
        ("latin.nix", b"# caf\xe9\nbuiltins.stringLength \"\xe9\xff\""),
        ("mark.nix", b"\xef\xbb\xbf__curPos.column"),
        ("joined.nix", b"1 + \xef\xbb\xbf1"),
        ("wide.nix", b"\xff\xfe1\0"),
        ("nul", b"a\0"),
        ("mes idées/default.nix", b"import ./b.nix"),
        ("mes idées/b.nix", b"baseNameOf ./."),
    ]);
    check_in(
        directory.path(),
        &[
            (
                r#"removeAttrs (unsafeGetAttrPos "a" (import ./crlf.nix)) [ "file" ]"#,
                "{ column = 3; line = 3; }",
            ),
            ("import ./latin.nix", "2"),
            (r#"import (./. + "/mes idées")"#, r#""mes idées""#),
            (r#""${./. + "/mes idées"}""#, "error: builtins.path"),
            ("import ./mark.nix", "1"),
            ("import ./joined.nix", "error: byte-order mark"),
            ("import ./wide.nix", "error: UTF-16"),
            ("readFile ./nul", "error: NUL byte"),
        ],
    );
}

#[test]
fn sources_are_filtered_and_hashed() {
    let directory =
        temp_directory(&[("one/src/a", b"a"), ("two/src/a", b"a"), ("two/src/sub/b", b"b")]);
    check_in(
        directory.path(),
        &[
            (r#""${./one/src}" == "${./two/src}""#, "false"),
            (r#"filterSource (_: type: type != "directory") ./two/src == "${./one/src}""#, "true"),
            (
                r#"path { path = ./two/src; filter = p: _: p == toString ./two/src/a; } == "${./one/src}""#,
                "true",
            ),
            (
                r#"path { path = ./one/src/a; recursive = false; sha256 = hashString "sha256" "a"; } == (drv { name = "a"; outputHash = "sha256:" + hashString "sha256" "a"; }).outPath"#,
                "true",
            ),
            (r#"(tryEval (filterSource (_: _: throw "") ./one/src)).success"#, "false"),
            (
                r#"path { path = ./one/src; sha256 = hashString "sha256" ""; }"#,
                "error: hash mismatch",
            ),
            ("path { path = ./one; fliter = null; }", "error: did you mean 'filter'?"),
        ],
    );
}

#[test]
fn search_path() {
    let directory =
        temp_directory(&[("one/a.nix", b"1"), ("two/a.nix", b"2"), ("two/b.nix", b"3")]);
    let entries = [("", "one"), ("", "two"), ("named", "two")];
    let search_path =
        entries.map(|(prefix, name)| (prefix.to_owned(), directory.path().join(name))).into();
    check_with(
        directory.path(),
        &EvalOptions { search_path, ..EvalOptions::default() },
        &[
            ("map import [ <a.nix> <b.nix> <named/a.nix> ]", "[ 1 3 2 ]"),
            ("<namedx>", "error: -I namedx=DIRECTORY"),
        ],
    );
}

#[test]
fn pure_mode() {
    let directory = temp_directory(&[("inside/a", b"a"), ("outside", b"b")]);
    symlink("../outside", directory.path().join("inside/link")).unwrap();
    let options = EvalOptions {
        pure: true,
        allowed_paths: vec![directory.path().join("inside")],
        ..EvalOptions::default()
    };
    check_with(
        directory.path(),
        &options,
        &[
            (
                r#"[ (builtins ? currentTime) (getEnv "PATH") (pathExists ./outside) ]"#,
                r#"[ false "" false ]"#,
            ),
            (
                r#"[ (readFile ./inside/a) (readFile (toFile "f" "c")) (import (drv { text = "1"; })) ]"#,
                r#"[ "a" "c" 1 ]"#,
            ),
            ("readFile ./inside/link", "error: cannot be read in pure mode"),
            (r#""${./outside}""#, "error: cannot be read in pure mode"),
            ("~/a", "error: pure mode"),
            (r#"fetchurl "file:///a""#, "error: needs a 'sha256'"),
            ("fetchGit ./inside", "error: needs a 'rev'"),
        ],
    );
}

#[test]
fn fetchers() {
    let directory = temp_directory(&[("tree/default.nix", b"7")]);
    let (nix, host) = evaluator(gc_stress_options());
    let url = format!("file://{}/tree", directory.path().display());
    assert_eq!(
        print(&nix, directory.path(), &format!(r#"import (fetchTarball "{url}")"#)).unwrap(),
        "7"
    );
    assert_eq!(
        print(
            &nix,
            directory.path(),
            &format!(r#"readFile (fetchurl {{ url = "{url}/default.nix"; }})"#)
        )
        .unwrap(),
        r#""7""#
    );
    print(&nix, directory.path(), r#"fetchGit { url = /repo; ref = "main"; submodules = true; }"#)
        .unwrap();
    let log = host.log.borrow();
    assert_eq!(log[0], format!("fetch {url} as source, unpack true, hash None"));
    assert_eq!(log[1], format!("fetch {url}/default.nix as default.nix, unpack false, hash None"));
    assert!(log[2].contains(
        r#"url: "/repo", name: "source", rev: None, reference: Some("main"), submodules: true"#
    ));
    assert!(log[2].contains("export_ignore: false"));

    check_in(
        directory.path(),
        &[
            (
                r#"with fetchGit { url = /repo; rev = hashString "sha1" ""; }; [ shortRev revCount lastModifiedDate ]"#,
                r#"[ "da39a3e" 3 "20240229123456" ]"#,
            ),
            (
                "with fetchGit /repo; [ shortRev revCount dirtyShortRev ]",
                r#"[ "0000000" 0 "abababa-dirty" ]"#,
            ),
            (r#"fetchGit { url = /repo; rev = "main"; }"#, "error: not the full hash"),
            (
                r#"fetchGit { url = /repo; narHash = hashString "sha256" "a"; }"#,
                "error: hash mismatch",
            ),
            (r#"fetchurl "file:///a b""#, "error: a valid 'name'"),
        ],
    );
}

#[test]
fn the_search_path_follows_links_and_stays_within_its_entries() {
    let directory = temp_directory(&[("real/a", b""), ("outside", b"")]);
    symlink("real", directory.path().join("link")).unwrap();
    symlink("nowhere", directory.path().join("dangling")).unwrap();
    check_in(
        directory.path(),
        &[
            (r#"findFile [ { prefix = "p"; path = ./link; } ] "p/a" == ./real/a"#, "true"),
            (r#"findFile [ { path = ./.; } ] "link" == ./real"#, "true"),
            (r#"findFile [ { path = ./.; } ] "dangling""#, "error: not found"),
            (r#"findFile [ { path = ./real; } ] "../outside""#, "error: not found"),
        ],
    );
}
