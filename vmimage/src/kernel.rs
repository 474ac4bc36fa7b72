//! Extracts the kernel image and the modules from the files of a kernel package.
//!
//! The package is not trusted. A symlink that leads out of it is never followed, because that would
//! copy one of the host's files into a guest.

use std::collections::BTreeMap;
use std::fs;
use std::io::{self, Read};
use std::path::{Path, PathBuf};

use bstr::ByteSlice;
use store_core::{Context, Error, Result};

/// The type and name of the ELF note that contains the PVH entry point. QEMU can boot an ELF kernel
/// only if it has this note.
const PVH_NOTE: &[u8] = b"\x12\0\0\0Xen\0";

/// The canonical locations of the files in a kernel package.
pub(crate) struct KernelPackage {
    image: PathBuf,
    /// The directory `lib/modules/VERSION`, unless the kernel has no modules.
    modules_directory: Option<PathBuf>,
}

pub(crate) struct KernelModule {
    pub name: String,
    /// The decompressed `.ko` file.
    pub elf: Vec<u8>,
}

impl KernelPackage {
    /// Finds the files in a package that is laid out as by Debian, `make install` or nixpkgs.
    pub(crate) fn open(package: &Path) -> Result<Self> {
        let package = package.canonicalize().path_context("read", package)?;
        let is_image = |name: &str| name.starts_with("vmlinu") || name == "bzImage";
        let Some(image) = find_entry(&package, ["boot", ""], is_image) else {
            return Err(Error::input("the package in boot.kernelPackages has no kernel")
                .hint("the package must contain boot/vmlinuz-*, bzImage or vmlinux"));
        };
        let modules_directory = find_entry(&package, ["usr/lib/modules", "lib/modules"], |_| true);
        Ok(Self { image, modules_directory })
    }

    /// Returns the decompressed ELF image if QEMU can boot that, and otherwise the bzImage.
    pub(crate) fn bootable_image(&self) -> Result<Vec<u8>> {
        let image = fs::read(&self.image).path_context("read", &self.image)?;
        let payload = bzimage_payload(&image);
        if let Ok(elf) = decompress(payload.unwrap_or(&image))
            && elf.contains_str(PVH_NOTE)
        {
            return Ok(elf);
        }
        if payload.is_none() {
            return Err(Error::input("the kernel is neither a bzImage nor built with CONFIG_PVH"));
        }
        Ok(image)
    }

    /// Returns the modules called `names` and their dependencies, each after those that it depends
    /// on. A name without a module file is assumed to be built in, and is skipped.
    pub(crate) fn modules_in_load_order(&self, names: &[&str]) -> Result<Vec<KernelModule>> {
        let Some(directory) = &self.modules_directory else { return Ok(Vec::new()) };
        let file_list = read_inside(directory, &directory.join("modules.order"))?;
        let file_list = String::from_utf8_lossy(&file_list);
        let mut unread_files = BTreeMap::new();
        for file in file_list.lines() {
            if let Some(name) = Path::new(file).file_stem().and_then(|stem| stem.to_str()) {
                unread_files.insert(normalise_module_name(name), file);
            }
        }
        let mut modules = Vec::new();
        for name in names {
            add_module(directory, name, &mut unread_files, &mut modules)?;
        }
        Ok(modules)
    }
}

/// Finds the entries of `directories` whose name matches, and returns the first of their canonical
/// paths in sorted order. `package` must be canonical.
fn find_entry(
    package: &Path,
    directories: [&str; 2],
    matches: fn(&str) -> bool,
) -> Option<PathBuf> {
    let mut found = Vec::new();
    for directory in directories {
        let Ok(entries) = fs::read_dir(package.join(directory)) else { continue };
        for entry in entries.flatten() {
            if entry.file_name().to_str().is_some_and(matches)
                && let Ok(path) = entry.path().canonicalize()
                && path.starts_with(package)
            {
                found.push(path);
            }
        }
    }
    found.into_iter().min()
}

/// Appends the dependencies of a module to `modules`, and then the module. `unread_files` maps the
/// name of each module that has not been added to its path under `directory`.
fn add_module(
    directory: &Path,
    name: &str,
    unread_files: &mut BTreeMap<String, &str>,
    modules: &mut Vec<KernelModule>,
) -> Result<()> {
    let Some(file) = unread_files.remove(&normalise_module_name(name)) else { return Ok(()) };
    // `modules.order` omits the suffix of a compressed module.
    let candidates =
        ["", ".xz", ".zst", ".gz"].map(|suffix| directory.join(format!("{file}{suffix}")));
    let path = candidates.iter().find(|path| path.exists()).unwrap_or(&candidates[0]);
    let elf = decompress(&read_inside(directory, path)?).path_context("read", path)?;
    // The section `.modinfo` is a sequence of `key=value` strings that end with zero bytes.
    let dependencies = elf.split_str("\0").find_map(|text| text.strip_prefix(b"depends="));
    for dependency in dependencies.unwrap_or_default().split_str(",") {
        add_module(directory, &dependency.to_str_lossy(), unread_files, modules)?;
    }
    modules.push(KernelModule { name: name.to_owned(), elf });
    Ok(())
}

/// Reads `file`, unless it resolves to a path outside `directory`.
fn read_inside(directory: &Path, file: &Path) -> Result<Vec<u8>> {
    let canonical = file.canonicalize().path_context("read", file)?;
    if !canonical.starts_with(directory) {
        return Err(Error::input(format!(
            "{} is a symbolic link to a file outside the kernel's package",
            file.display()
        )));
    }
    fs::read(canonical).path_context("read", file)
}

/// The kernel treats dashes and underscores in a module's name as equal.
fn normalise_module_name(name: &str) -> String {
    name.replace('-', "_")
}

/// Returns the compressed ELF image inside a bzImage, or `None` if `image` is not a bzImage.
fn bzimage_payload(image: &[u8]) -> Option<&[u8]> {
    // The offsets of fields in the setup header, from the kernel's x86 boot protocol.
    const SETUP_SECTORS: usize = 0x1f1;
    const MAGIC: usize = 0x202;
    const PAYLOAD_OFFSET: usize = 0x248;
    const PAYLOAD_LENGTH: usize = 0x24c;

    let read_u32 =
        |offset: usize| Some(u32::from_le_bytes(*image.get(offset..)?.first_chunk()?) as usize);
    if !image.get(MAGIC..)?.starts_with(b"HdrS") {
        return None;
    }
    let protected_mode_start = (usize::from(*image.get(SETUP_SECTORS)?) + 1) * 512;
    let payload_start = protected_mode_start + read_u32(PAYLOAD_OFFSET)?;
    image.get(payload_start..)?.get(..read_u32(PAYLOAD_LENGTH)?)
}

/// The entry point for `tests/fuzz/`. Returns whether `image` is a bzImage that can be
/// decompressed.
#[cfg(feature = "fuzzing")]
pub fn fuzz_kernel(image: &[u8]) -> bool {
    bzimage_payload(image).is_some_and(|payload| decompress(payload).is_ok())
}

/// Decompresses zstd, xz or gzip, and returns an ELF file unchanged. Anything after the first
/// compressed stream is ignored, because the kernel's build appends the uncompressed size there.
fn decompress(bytes: &[u8]) -> io::Result<Vec<u8>> {
    let mut reader: Box<dyn Read> = match bytes {
        [0x7f, b'E', b'L', b'F', ..] => Box::new(bytes),
        [0x28, 0xb5, 0x2f, 0xfd, ..] => Box::new(zstd::Decoder::new(bytes)?.single_frame()),
        [0xfd, b'7', b'z', b'X', b'Z', ..] => Box::new(liblzma::read::XzDecoder::new(bytes)),
        [0x1f, 0x8b, ..] => Box::new(flate2::read::GzDecoder::new(bytes)),
        _ => {
            return Err(io::Error::other(
                "it is not an ELF file, and is not compressed with zstd, xz or gzip",
            ));
        }
    };
    let mut decompressed = Vec::new();
    reader.read_to_end(&mut decompressed)?;
    Ok(decompressed)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn modules_come_once_each_and_after_their_dependencies() {
        let package = tempfile::tempdir().unwrap();
        let directory = package.path().join("lib/modules/1.0");
        fs::create_dir_all(&directory).unwrap();
        fs::write(package.path().join("vmlinux"), "").unwrap();
        fs::write(directory.join("modules.order"), "top.ko\nthe-base.ko\nunused.ko\n").unwrap();
        fs::write(directory.join("top.ko"), b"\x7fELF\0depends=the_base,built_in\0").unwrap();
        let compressed = zstd::encode_all(&b"\x7fELF\0depends=\0"[..], 1).unwrap();
        fs::write(directory.join("the-base.ko.zst"), compressed).unwrap();

        let kernel = KernelPackage::open(package.path()).unwrap();
        let modules = kernel.modules_in_load_order(&["top", "the_base"]).unwrap();
        let names: Vec<_> = modules.iter().map(|module| &module.name).collect();
        assert_eq!(names, ["the_base", "top"]);
    }

    #[test]
    fn a_symlink_out_of_the_package_is_not_a_kernel() {
        let package = tempfile::tempdir().unwrap();
        let outside = tempfile::NamedTempFile::new().unwrap();
        std::os::unix::fs::symlink(outside.path(), package.path().join("vmlinux")).unwrap();
        assert!(KernelPackage::open(package.path()).is_err());
    }
}
