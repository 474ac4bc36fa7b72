//! Imports, sources, the search path, pure mode and the fetchers.

use std::os::unix::fs::symlink;

use store_eval::Options;

use crate::{check_in, check_with, evaluator, folder, print, stressed};

#[test]
fn imports_and_links() {
    let top = folder(&[
        ("a/default.nix", b"import ./b.nix + 1"),
        ("a/b.nix", b"1"),
        ("x.nix", b"x"),
        ("self.nix", b"import ./self.nix"),
    ]);
    for (target, link) in
        [("a/default.nix", "file"), ("a", "dir"), ("loop", "loop"), ("none", "broken")]
    {
        symlink(target, top.path().join(link)).unwrap();
    }
    check_in(
        top.path(),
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
            ("readFile ./a", "error: it is a folder"),
            (r#"import "a""#, "error: is not an absolute path"),
        ],
    );
}

#[test]
fn files_as_people_save_them() {
    let top = folder(&[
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
        top.path(),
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
fn sources() {
    let top = folder(&[("one/src/a", b"a"), ("two/src/a", b"a"), ("two/src/sub/b", b"b")]);
    check_in(
        top.path(),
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
    let top = folder(&[("one/a.nix", b"1"), ("two/a.nix", b"2"), ("two/b.nix", b"3")]);
    let entries = [("", "one"), ("", "two"), ("named", "two")];
    let search_path =
        entries.map(|(prefix, name)| (prefix.to_owned(), top.path().join(name))).into();
    check_with(
        top.path(),
        &Options { search_path, ..stressed() },
        &[
            ("map import [ <a.nix> <b.nix> <named/a.nix> ]", "[ 1 3 2 ]"),
            ("<namedx>", "error: -I namedx=FOLDER"),
        ],
    );
}

#[test]
fn pure_mode() {
    let top = folder(&[("inside/a", b"a"), ("outside", b"b")]);
    symlink("../outside", top.path().join("inside/link")).unwrap();
    let options =
        Options { pure: true, allowed_paths: vec![top.path().join("inside")], ..stressed() };
    check_with(
        top.path(),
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
    let top = folder(&[("tree/default.nix", b"7")]);
    let (nix, host) = evaluator(stressed());
    let url = format!("file://{}/tree", top.path().display());
    assert_eq!(print(&nix, top.path(), &format!(r#"import (fetchTarball "{url}")"#)).unwrap(), "7");
    assert_eq!(
        print(
            &nix,
            top.path(),
            &format!(r#"readFile (fetchurl {{ url = "{url}/default.nix"; }})"#)
        )
        .unwrap(),
        r#""7""#
    );
    print(&nix, top.path(), r#"fetchGit { url = /repo; ref = "main"; submodules = true; }"#)
        .unwrap();
    let log = host.log.borrow();
    assert_eq!(log[0], format!("fetch {url} as source, unpack true, hash None"));
    assert_eq!(log[1], format!("fetch {url}/default.nix as default.nix, unpack false, hash None"));
    assert!(log[2].contains(
        r#"url: "/repo", name: "source", rev: None, reference: Some("main"), submodules: true"#
    ));
    assert!(log[2].contains("export_ignore: false"));

    check_with(
        top.path(),
        &stressed(),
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
    let top = folder(&[("real/a", b""), ("outside", b"")]);
    std::os::unix::fs::symlink("real", top.path().join("link")).unwrap();
    std::os::unix::fs::symlink("nowhere", top.path().join("dangling")).unwrap();
    check_in(
        top.path(),
        &[
            (r#"findFile [ { prefix = "p"; path = ./link; } ] "p/a" == ./real/a"#, "true"),
            (r#"findFile [ { path = ./.; } ] "link" == ./real"#, "true"),
            (r#"findFile [ { path = ./.; } ] "dangling""#, "error: not found"),
            (r#"findFile [ { path = ./real; } ] "../outside""#, "error: not found"),
        ],
    );
}
