//! Tests of derivations and string contexts. The expected store paths are those that Nix 2.26
//! computes.
//!
//! Each case is an expression and its printed value, or `error: ` and a part of its error. `drv`
//! creates a derivation with defaults for the required attributes. The test host "builds" a
//! derivation by writing its attribute `text` to each output.

use crate::check;

#[test]
fn input_addressed() {
    check(&[
        ("(drv { }).outPath", r#""/nix/store/8qwygm88qsiwpdycf5hhk51zjbh3kgaa-n""#),
        (
            r#"(drv { outputs = [ "lib" "out" ]; }).out.outPath"#,
            r#""/nix/store/h7qrr1sv6xgacgk867sv69f3ckl68hwq-n""#,
        ),
        (
            r#"readFile (drv { a = [ 1 true null "\n" ]; args = [ 1 [ 2 3 ] ]; }).drvPath"#,
            r#""Derive([(\"out\",\"/nix/store/q60wwwmkspppaxmxbq7l75mrg4l7kc1g-n\",\"\",\"\")],[],[],\"s\",\"b\",[\"1\",\"2 3\"],[(\"a\",\"1 1  \\n\"),(\"builder\",\"b\"),(\"name\",\"n\"),(\"out\",\"/nix/store/q60wwwmkspppaxmxbq7l75mrg4l7kc1g-n\"),(\"system\",\"s\")])""#,
        ),
        (
            r#"(drv { a = drv { }; b = toFile "f" "x"; }).drvPath"#,
            r#""/nix/store/2f0plpnc9xz23ykqajsr24v9p0xgzsv1-n.drv""#,
        ),
        (
            r#"(drv { a = (drv { b = drv { }; c = toFile "f" "x"; }).drvPath; }).drvPath"#,
            r#""/nix/store/891yg76gcs343dmngks4kgc2yb5iy9lh-n.drv""#,
        ),
        (
            "(drv { __structuredAttrs = true; __ignoreNulls = true; n = null; a.b = [ (drv { }) 1.0 ]; }).drvPath",
            r#""/nix/store/j2idi96r3lw9q04qj6nrpa0smq2q1fsc-n.drv""#,
        ),
        (
            r#"attrNames (drv { outputs = [ "a" "b" ]; x = throw ""; })"#,
            r#"[ "a" "all" "b" "builder" "drvAttrs" "drvPath" "name" "outPath" "outputName" "outputs" "system" "type" "x" ]"#,
        ),
        (r#"(drv { builder = ""; }).outPath"#, "error: needs the attribute 'builder'"),
        (r#"(drv { name = "a b"; }).outPath"#, "error: 'a b' cannot name a store object"),
        (r#"(drv { outputs = [ "a" "a" ]; }).outPath"#, "error: named twice"),
        ("(drv { a = { }; }).outPath", "error: the attribute 'a' of the derivation 'n'"),
    ]);
}

#[test]
fn fixed_output() {
    check(&[
        (
            r#"(drv { outputHash = hashString "sha1" ""; outputHashAlgo = "sha1"; }).outPath"#,
            r#""/nix/store/agrcq9hgqdvxrp4whnga2vkh430dgz3v-n""#,
        ),
        (
            r#"map (builder: (drv { a = drv { inherit builder; outputHash = "sha256:" + hashString "sha256" ""; outputHashMode = "recursive"; }; }).outPath) [ "x" "y" ]"#,
            r#"[ "/nix/store/8191hma0l1mnqlg7raynglkz444irr02-n" "/nix/store/8191hma0l1mnqlg7raynglkz444irr02-n" ]"#,
        ),
        (
            r#"(import <nix/fetchurl.nix> { url = "file:///a"; sha256 = hashString "sha256" ""; unpack = true; }).drvPath"#,
            r#""/nix/store/sjimkbn75vpiqqnws3jqhf86hr1vq23k-a.drv""#,
        ),
        (r#"(drv { outputHash = "00"; }).outPath"#, "error: does not name its algorithm"),
        (
            r#"(drv { outputHash = ""; outputHashAlgo = "md5"; outputs = [ "a" ]; }).outPath"#,
            "error: only the output 'out'",
        ),
    ]);
}

#[test]
fn content_addressed() {
    check(&[
        (
            r#"let d = drv { __contentAddressed = true; outputs = [ "out" "dev" ]; a = placeholder "dev"; }; in [ d.drvPath d.dev.outPath ]"#,
            r#"[ "/nix/store/7scivjlk412w7shjllx1dm9aq6klvpw9-n.drv" "/1ddaiv94rmrfgnc12q1s2c9x5glrggk611ad5py71lvk5w3j2sxn" ]"#,
        ),
        (
            "readFile (drv { a = drv { __contentAddressed = true; }; }).drvPath",
            r#""Derive([(\"out\",\"\",\"\",\"\")],[(\"/nix/store/kdbkc7z4mwmrgf6cfdi5rxk1cjwynm9i-n.drv\",[\"out\"])],[],\"s\",\"b\",[],[(\"a\",\"/1qi1mmpsw6cj94nynklhy8c68g153b4zvckp79gg7480jabkpkgh\"),(\"builder\",\"b\"),(\"name\",\"n\"),(\"out\",\"\"),(\"system\",\"s\")])""#,
        ),
    ]);
}

#[test]
fn contexts() {
    check(&[
        (
            r#"getContext "${drv { }}${(drv { }).drvPath}${toFile "f" ""}""#,
            r#"{ "/nix/store/4xm65f7dnxj2ahcbhsala7lhgdkrnd73-f" = { path = true; }; "/nix/store/wr1i7p014rsirg48bgmkclzgi393aj0p-n.drv" = { allOutputs = true; outputs = [ "out" ]; }; }"#,
        ),
        (
            r#"let s = "${drv { }}"; in map hasContext [ (substring 0 0 s) (toJSON [ s ]) (baseNameOf s) (hashString "md5" s) (unsafeDiscardStringContext s) ]"#,
            "[ true true true false false ]",
        ),
        (
            r#"let s = "${drv { }}" + (drv { }).drvPath; in getContext (appendContext "" (getContext s)) == getContext s"#,
            "true",
        ),
        (
            "let s = unsafeDiscardOutputDependency (drv { }).drvPath; in map (s: attrValues (getContext s)) [ s (addDrvOutputDependencies s) ]",
            "[ [ { path = true; } ] [ { allOutputs = true; } ] ]",
        ),
        (r#"toFile "f" "${drv { }}""#, "error: cannot refer to the derivation"),
        (r#"{ ${toFile "f" ""} = 1; }"#, "error: refers to a store path"),
    ]);
}

#[test]
fn reading_from_the_store() {
    check(&[
        (r#"import (drv { text = "1 + 1"; })"#, "2"),
        (r#"readFile "${drv { text = "a"; __contentAddressed = true; }}""#, r#""a""#),
        (r#"let d = drv { outputs = [ "a" "b" ]; }; in (import d.drvPath).b == d.b"#, "true"),
        (
            r#"let f = toFile "f" ""; in getContext (readFile (toFile "g" f)) == getContext f"#,
            "true",
        ),
        (r#"hasContext (storePath (unsafeDiscardStringContext (toFile "f" "")))"#, "true"),
        ("storePath /etc", "error: is not in the store"),
        ("tryEval (import (drv { }))", "error: the build failed"),
    ]);
}
