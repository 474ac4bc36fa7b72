//! Takes the ELF image and modules out of the files of a kernel's package.

use std::collections::BTreeMap;
use std::fs;
use std::io::{self, Read};
use std::path::{Path, PathBuf};

use bstr::ByteSlice;
use store_core::{Context, Error, Result};

/// The type and name of the ELF note that gives the entry point for a boot without firmware.
const PVH_NOTE: &[u8] = b"\x12\0\0\0Xen\0";

pub(crate) struct Kernel {
    image: PathBuf,
    /// A kernel may have none.
    modules: Option<PathBuf>,
}

impl Kernel {
    /// It is laid out as by Debian, by `make install`, or by nixpkgs.
    pub(crate) fn find(package: &Path) -> Result<Self> {
        // A link would lead to the host's files.
        let package = package.canonicalize().path_context("read", package)?;
        let list = |folder| fs::read_dir(package.join(folder)).into_iter().flatten().flatten();
        let first = |folders: [&'static str; 2], is_it: fn(&str) -> bool| {
            let entries = folders.into_iter().flat_map(list);
            let named = entries.filter(|entry| entry.file_name().to_str().is_some_and(is_it));
            let real = named.filter_map(|entry| entry.path().canonicalize().ok());
            real.filter(|path| path.starts_with(&package)).min()
        };
        let image = first(["boot", ""], |name| name.starts_with("vmlinu") || name == "bzImage");
        let image = image.ok_or_else(|| {
            Error::input("the package in boot.kernelPackages has no kernel")
                .hint("it needs boot/vmlinuz-*, bzImage or vmlinux")
        })?;
        Ok(Self { image, modules: first(["usr/lib/modules", "lib/modules"], |_| true) })
    }

    /// Unpacked, unless it can then not be booted.
    pub(crate) fn bootable(&self) -> Result<Vec<u8>> {
        let image = fs::read(&self.image).path_context("read", &self.image)?;
        let packed = payload(&image);
        match decompress(packed.unwrap_or(&image)) {
            Ok(elf) if elf.contains_str(PVH_NOTE) => Ok(elf),
            _ if packed.is_some() => Ok(image),
            _ => Err(Error::input("the kernel is neither a bzImage nor built with CONFIG_PVH")),
        }
    }

    /// Those of `names` that are not built in, each after the modules that it depends on.
    pub(crate) fn modules<'a>(
        &self,
        mut names: impl Iterator<Item = &'a str>,
    ) -> Result<Vec<(String, Vec<u8>)>> {
        let Some(folder) = &self.modules else { return Ok(Vec::new()) };
        let list = folder.join("modules.order");
        let list = String::from_utf8_lossy(&read_inside(folder, &list)?).into_owned();
        let mut unloaded: BTreeMap<_, _> = (list.lines())
            .filter_map(|file| Some((module_name(Path::new(file).file_stem()?.to_str()?), file)))
            .collect();
        let mut modules = Vec::new();
        names.try_for_each(|name| add_module(folder, name, &mut unloaded, &mut modules))?;
        Ok(modules)
    }
}

fn add_module(
    folder: &Path,
    name: &str,
    unloaded: &mut BTreeMap<String, &str>,
    modules: &mut Vec<(String, Vec<u8>)>,
) -> Result<()> {
    let Some(file) = unloaded.remove(&module_name(name)) else { return Ok(()) };
    let files = ["", ".xz", ".zst", ".gz"].map(|end| folder.join(format!("{file}{end}")));
    let file = files.iter().find(|file| file.exists()).unwrap_or(&files[0]);
    let module = decompress(&read_inside(folder, file)?).path_context("read", file)?;
    // The section `.modinfo` is a run of `key=value` strings.
    let depends = module.split_str("\0").find_map(|text| text.strip_prefix(b"depends="));
    for dependency in depends.unwrap_or_default().split_str(",") {
        add_module(folder, &dependency.to_str_lossy(), unloaded, modules)?;
    }
    modules.push((name.to_owned(), module));
    Ok(())
}

fn read_inside(folder: &Path, file: &Path) -> Result<Vec<u8>> {
    match file.canonicalize().path_context("read", file)? {
        real if real.starts_with(folder) => fs::read(real).path_context("read", file),
        _ => Err(Error::input(format!("{} leads out of the kernel's package", file.display()))),
    }
}

/// The kernel takes a dash and an underscore in a module's name for the same.
fn module_name(name: &str) -> String {
    name.replace('-', "_")
}

/// The compressed ELF image in a bzImage, as the x86 boot protocol locates it.
fn payload(image: &[u8]) -> Option<&[u8]> {
    let number = |at: usize| Some(u32::from_le_bytes(*image.get(at..)?.first_chunk()?) as usize);
    image.get(0x202..0x206).filter(|magic| magic == b"HdrS")?;
    let protected_mode = (usize::from(*image.get(0x1f1)?) + 1) * 512;
    image.get(protected_mode + number(0x248)?..)?.get(..number(0x24c)?)
}

/// For `tests/fuzz/`: says whether this is a kernel that can be unpacked.
#[cfg(feature = "fuzzing")]
pub fn fuzz_kernel(image: &[u8]) -> bool {
    payload(image).is_some_and(|payload| decompress(payload).is_ok())
}

/// Stops at the end of the first stream: the kernel's build appends the size to it.
fn decompress(bytes: &[u8]) -> io::Result<Vec<u8>> {
    let mut reader: Box<dyn Read> = match bytes {
        [0x7f, b'E', b'L', b'F', ..] => Box::new(bytes),
        [0x28, 0xb5, 0x2f, 0xfd, ..] => Box::new(zstd::Decoder::new(bytes)?.single_frame()),
        [0xfd, b'7', b'z', b'X', b'Z', ..] => Box::new(liblzma::read::XzDecoder::new(bytes)),
        [0x1f, 0x8b, ..] => Box::new(flate2::read::GzDecoder::new(bytes)),
        _ => return Err(io::Error::other("it is compressed with neither zstd, xz nor gzip")),
    };
    let mut plain = Vec::new();
    reader.read_to_end(&mut plain).map(|_| plain)
}
