//! Writes source text to parse, in the manner of a generated package set.

use std::fs::File;
use std::io::{BufWriter, Seek, Write};
use std::path::{Path, PathBuf};

/// Writes one file of about `bytes`, whose value is the number of its packages.
pub(crate) fn write(folder: &Path, bytes: usize) -> PathBuf {
    store_core::files::create_folder(folder).unwrap();
    let path = folder.join("default.nix");
    let mut file = BufWriter::new(File::create(&path).unwrap());
    writeln!(file, "builtins.length (builtins.attrNames {{").unwrap();
    let mut count = 0;
    while file.stream_position().unwrap() < bytes as u64 {
        (count..count + 100).for_each(|number| file.write_all(package(number).as_bytes()).unwrap());
        count += 100;
    }
    writeln!(file, "}})").and_then(|()| file.flush()).unwrap();
    path
}

fn package(number: usize) -> String {
    let (a, b, minor) = (number * 7 % 5003, number * 13 % 4999, number % 40);
    let hash = store_core::hash_bytes(store_core::HashAlgorithm::Sha256, &number.to_le_bytes());
    let hash = hash.to_sri_string();
    format!(
        r#"  # Package number {number}.
  "package-{number}" =
    {{ lib, stdenv, fetchurl, left{a}, right{b}, withDocs ? false, ... }}@args:
    let
      inherit (lib) optionals;
      flags = map (name: "--enable-${{name}}") [ "shared" "threads" ];
    in
    stdenv.mkDerivation rec {{
      pname = "package-{number}";
      version = "1.{minor}.0";
      src = fetchurl {{ url = "https://example.invalid/${{pname}}-${{version}}.tar.gz"; hash = "{hash}"; }};
      patches = [ ./patches/{number}.patch ];
      buildInputs = [ left{a} ] ++ optionals (withDocs && !stdenv.isDarwin) [ right{b}.dev ];
      jobs = if args ? jobs then args.jobs * 2 + 1 else {minor};
      postInstall = ''
        mkdir -p $out/share/${{pname}}
        echo ${{toString flags}} > $out/share/${{pname}}/flags
      '';
      meta.description = "The package with the number {number}";
      meta.license = with lib.licenses; [ mit asl20 ];
    }};
"#
    )
}
