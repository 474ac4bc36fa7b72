//! Lexical operations on Nix paths. Paths are byte strings, and no function here touches the file
//! system. A normalised path is absolute and has no `.`, `..` or repeated slash.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

/// Resolves `path` against the normalised directory `base`, and normalises the result.
pub(crate) fn resolve(base: &[u8], path: &[u8]) -> Vec<u8> {
    let mut result = Vec::with_capacity(base.len() + path.len() + 1);
    if !path.starts_with(b"/") && base != b"/" {
        result.extend_from_slice(base);
    }
    for component in path.split(|&byte| byte == b'/') {
        match component {
            b"" | b"." => {}
            b".." => result.truncate(memchr::memrchr(b'/', &result).unwrap_or(0)),
            name => {
                result.push(b'/');
                result.extend_from_slice(name);
            }
        }
    }
    if result.is_empty() {
        result.push(b'/');
    }
    result
}

pub(crate) fn normalize(path: &[u8]) -> Vec<u8> {
    resolve(b"/", path)
}

/// Returns the part before the last run of slashes, as `dirOf` does.
pub(crate) fn parent(path: &[u8]) -> &[u8] {
    match memchr::memrchr(b'/', path) {
        None => b".",
        Some(slash) => match path[..slash].iter().rposition(|&byte| byte != b'/') {
            Some(last) => &path[..=last],
            None if slash + 1 == path.len() => path,
            None => b"/",
        },
    }
}

/// Returns the last component, ignoring one trailing slash, as `baseNameOf` does.
pub(crate) fn base_name(path: &[u8]) -> &[u8] {
    let path = path.strip_suffix(b"/").unwrap_or(path);
    &path[memchr::memrchr(b'/', path).map_or(0, |slash| slash + 1)..]
}

pub(crate) fn from_bytes(path: &[u8]) -> &Path {
    Path::new(OsStr::from_bytes(path))
}

pub(crate) fn to_bytes(path: &Path) -> &[u8] {
    path.as_os_str().as_bytes()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn resolving_normalises_and_stops_at_the_root() {
        assert_eq!(resolve(b"/a/b", b"../c//./d"), b"/a/c/d");
        assert_eq!(resolve(b"/a", b"/b"), b"/b");
        assert_eq!(resolve(b"/a", b"../../.."), b"/");
    }
}
