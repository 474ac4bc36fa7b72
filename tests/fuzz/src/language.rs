//! Fuzz targets for the Nix evaluator's parsers. Each returns whether the input was accepted. The
//! evaluator reaches the outside world through an [`EvalHost`], which here refuses every request.

use std::collections::BTreeSet;
use std::ffi::OsString;
use std::path::{Path, PathBuf};
use std::rc::Rc;

use store_core::{Derivation, FileType, StorePath};
use store_eval::{
    EvalHost, EvalOptions, Evaluator, GitRequest, GitTree, HostResult, PathFilter, SourceRequest,
    UrlRequest, with_large_stack,
};

/// A host that fails every request.
struct EmptyHost;

/// Parses and compiles Nix code, and checks that any error has a position. The code becomes the
/// body of a function, so it never runs.
pub(crate) fn syntax(bytes: &[u8]) -> bool {
    with_evaluator(|nix| {
        let result = nix.eval_text(&[b"_: ", bytes].concat(), Path::new("/"), &[]);
        if let Err(error) = &result {
            assert!(error.location().is_some(), "{error}");
        }
        result.is_ok()
    })
}

/// Matches a regular expression, and checks that splitting a text loses none of it. The input's
/// first line is the pattern, and the rest is the text.
pub(crate) fn regex(bytes: &[u8]) -> bool {
    let program = br#"with builtins; let parts = split "(${pattern})" text; in
        deepSeq [ (match pattern text) (split pattern text) ]
          (concatStringsSep "" (map (x: if isList x then head x else x) parts))"#;
    let mut lines = bytes.splitn(2, |byte| *byte == b'\n');
    let pattern = lines.next().unwrap_or_default();
    let text = lines.next().unwrap_or_default();
    with_evaluator(|nix| {
        let scope = [("pattern", nix.string(pattern)), ("text", nix.string(text))];
        let joined =
            nix.eval_text(program, Path::new("/"), &scope).and_then(|value| nix.print_raw(value));
        let Ok(joined) = joined else { return false };
        assert_eq!(joined, text);
        true
    })
}

/// Gives the input to each parser that reads a string: JSON, TOML, versions, hashes and attribute
/// paths.
pub(crate) fn strings(bytes: &[u8]) -> bool {
    let programs = [
        "toJSON (fromJSON text)",
        "toXML (fromTOML text)",
        "toJSON [ (parseDrvName text) (splitVersion text) (compareVersions text \"1.0pre2\") ]",
        "convertHash { hash = text; toHashFormat = \"nix32\"; }",
    ];
    with_evaluator(|nix| {
        let _ = nix.select(nix.set(&[]), &String::from_utf8_lossy(bytes), &[]);
        let mut succeeded = 0;
        for program in programs {
            let program = format!("with builtins; {program}");
            let scope = [("text", nix.string(bytes))];
            if nix.eval_text(program.as_bytes(), Path::new("/"), &scope).is_ok() {
                succeeded += 1;
            }
        }
        // The program for versions accepts almost any text, so one success means nothing.
        succeeded > 1
    })
}

fn with_evaluator(work: impl FnOnce(&Evaluator) -> bool + Send) -> bool {
    with_large_stack(|| work(&Evaluator::new(Rc::new(EmptyHost), EvalOptions::default())))
}

fn refuse<T>() -> HostResult<T> {
    Err("the fuzzing host provides nothing".into())
}

impl EvalHost for EmptyHost {
    fn file_type(&self, _: &Path) -> HostResult<Option<FileType>> {
        refuse()
    }
    fn read_file(&self, _: &Path) -> HostResult<Vec<u8>> {
        refuse()
    }
    fn read_dir(&self, _: &Path) -> HostResult<Vec<(OsString, FileType)>> {
        refuse()
    }
    fn read_link(&self, _: &Path) -> HostResult<PathBuf> {
        refuse()
    }
    fn add_path(&self, _: &SourceRequest, _: Option<PathFilter>) -> HostResult<StorePath> {
        refuse()
    }
    fn add_text(&self, _: &str, _: &[u8], _: &BTreeSet<StorePath>) -> HostResult<StorePath> {
        refuse()
    }
    fn add_derivation(&self, _: &StorePath, _: Derivation, _: Vec<u8>) -> HostResult<()> {
        refuse()
    }
    fn read_derivation(&self, _: &StorePath) -> HostResult<Derivation> {
        refuse()
    }
    fn references(&self, _: &StorePath) -> HostResult<Vec<StorePath>> {
        refuse()
    }
    fn ensure_valid(&self, _: &StorePath) -> HostResult<()> {
        refuse()
    }
    fn realise(&self, _: &[(StorePath, String)]) -> HostResult<Vec<StorePath>> {
        refuse()
    }
    fn fetch_url(&self, _: &UrlRequest) -> HostResult<StorePath> {
        refuse()
    }
    fn fetch_git(&self, _: &GitRequest) -> HostResult<GitTree> {
        refuse()
    }
    fn trace(&self, _: &[u8]) {}
    fn warn(&self, _: &[u8]) {}
}
