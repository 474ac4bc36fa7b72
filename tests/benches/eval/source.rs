//! Generates the input of the parsing workload: a large Nix file that resembles a generated package
//! set.

use std::fs::File;
use std::io::{BufWriter, Seek, Write};
use std::path::{Path, PathBuf};

/// Writes a `default.nix` of about `bytes` bytes into `directory`, and returns its path. The file
/// evaluates to the number of its packages.
pub(crate) fn write(directory: &Path, bytes: usize) -> PathBuf {
    store_core::files::create_directory(directory).unwrap();
    let path = directory.join("default.nix");
    let mut file = BufWriter::new(File::create(&path).unwrap());
    writeln!(file, "builtins.length (builtins.attrNames {{").unwrap();
    let mut count = 0;
    while file.stream_position().unwrap() < bytes as u64 {
        for number in count..count + 100 {
            file.write_all(package(number).as_bytes()).unwrap();
        }
        count += 100;
    }
    writeln!(file, "}})").unwrap();
    file.flush().unwrap();
    path
}

/// Returns the source text of one attribute of the package set.
fn package(number: usize) -> String {
    let left = number * 7 % 5003;
    let right = number * 13 % 4999;
    let minor = number % 40;
    let hash = store_core::hash_bytes(store_core::HashAlgorithm::Sha256, &number.to_le_bytes());
    let hash = hash.to_sri_string();
    format!(
        r#"  # Package number {number}.
  "package-{number}" =
    {{ lib, stdenv, fetchurl, left{left}, right{right}, withDocs ? false, ... }}@args:
    let
      inherit (lib) optionals;
      flags = map (name: "--enable-${{name}}") [ "shared" "threads" ];
    in
    stdenv.mkDerivation rec {{
      pname = "package-{number}";
      version = "1.{minor}.0";
      src = fetchurl {{ url = "https://example.invalid/${{pname}}-${{version}}.tar.gz"; hash = "{hash}"; }};
      patches = [ ./patches/{number}.patch ];
      buildInputs = [ left{left} ] ++ optionals (withDocs && !stdenv.isDarwin) [ right{right}.dev ];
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
