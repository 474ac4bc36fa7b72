//! Takes the ELF image and modules out of the files of a Debian kernel package.

use std::collections::BTreeMap;
use std::fs;
use std::io::{self, Read};
use std::path::{Path, PathBuf};

use bstr::ByteSlice;
use store_core::{Context, Error, Result};

pub(crate) struct Kernel {
    image: PathBuf,
    modules: PathBuf,
}

impl Kernel {
    pub(crate) fn find(package: &Path) -> Result<Self> {
        let boot = package.join("boot");
        let mut names = fs::read_dir(&boot).into_iter().flatten().flatten().map(|e| e.file_name());
        let version = names.find_map(|n| Some(n.to_str()?.strip_prefix("vmlinuz-")?.to_owned()));
        let version = version.ok_or_else(|| Error::input("the package has no boot/vmlinuz-*"))?;
        let image = boot.join(format!("vmlinuz-{version}"));
        Ok(Self { image, modules: package.join("usr/lib/modules").join(version) })
    }

    pub(crate) fn elf(&self) -> Result<Vec<u8>> {
        let image = fs::read(&self.image).at("read", &self.image)?;
        let payload = payload(&image).ok_or("it is not a bzImage").at("unpack", &self.image)?;
        decompress(payload).at("unpack", &self.image)
    }

    /// Those of `names` that are not built in, each after the modules that it depends on.
    pub(crate) fn modules(&self, names: &[&str]) -> Result<Vec<(String, Vec<u8>)>> {
        let list = self.modules.join("modules.order");
        let list = fs::read_to_string(&list).at("read", &list)?;
        let mut unloaded: BTreeMap<_, _> = (list.lines())
            .filter_map(|file| Some((module_name(Path::new(file).file_stem()?.to_str()?), file)))
            .collect();
        let mut modules = Vec::new();
        names.iter().try_for_each(|name| self.add_module(name, &mut unloaded, &mut modules))?;
        Ok(modules)
    }

    fn add_module(
        &self,
        name: &str,
        unloaded: &mut BTreeMap<String, &str>,
        modules: &mut Vec<(String, Vec<u8>)>,
    ) -> Result<()> {
        let Some(file) = unloaded.remove(&module_name(name)) else { return Ok(()) };
        let files = ["", ".xz", ".zst", ".gz"].map(|end| self.modules.join(format!("{file}{end}")));
        let file = files.iter().find(|file| file.exists()).unwrap_or(&files[0]);
        let module = fs::read(file).and_then(|bytes| decompress(&bytes)).at("read", file)?;
        // The section `.modinfo` is a run of `key=value` strings.
        let depends = module.split_str("\0").find_map(|text| text.strip_prefix(b"depends="));
        for dependency in depends.unwrap_or_default().split_str(",") {
            self.add_module(&dependency.to_str_lossy(), unloaded, modules)?;
        }
        modules.push((name.to_owned(), module));
        Ok(())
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

/// For `fuzz/`: says whether this is a kernel that can be unpacked.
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
