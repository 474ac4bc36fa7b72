//! The built-in builder `debian-install`, which builds one layer of a root file system. A layer is a store
//! object with the files that differ from the layer below.
//!
//! It copies the layers below into a temporary directory, installs packages there with apt and dpkg as
//! Debian would, and stores the difference. The sandbox has only one user, so dpkg runs under fakeroot. The
//! owners and modes that fakeroot simulates cannot be kept on files in the store, so the layer lists them
//! in a table.
//!
//! A layer's derivation contains `install.sh`, `creator.c` and whichever of this file's shell scripts the
//! layer needs. Any edit of one of them, even of a comment, rebuilds every layer that contains it.

use std::collections::{BTreeSet, HashMap};
use std::fmt::Write;
use std::fs::{self, File};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use bstr::{BString, ByteSlice};
use rayon::prelude::*;
use store_builder::{
    Activity, BuildJob, Builtin, ProgressTask, Verdict, host_mode, run_logged, sandbox_error,
    write_rootfs,
};
use store_core::{
    Context, Derivation, EntryKind, Error, FileAttributes, FileType, HashedFiles, Result, Rootfs,
    RootfsLayer, StorePath, files,
};
use store_sandbox::{Mount, Sandbox};

use super::{deb_file, local};

pub(super) const BUILTIN: &str = "debian-install";

/// The shell script that installs the packages. The next three scripts are put before it as needed.
pub(crate) const SCRIPT: &str = include_str!("install.sh");
/// Lets a package replace one of a lower layer, whatever their versions. It is needed for packages that
/// do not come from Debian.
pub(crate) const ALLOW_DOWNGRADES_SCRIPT: &str = "export APT_CONFIG=/tmp/apt.conf
echo 'APT::Get { allow-downgrades true; ReInstall true; };' >$APT_CONFIG
";
/// Lets a kernel package generate its initramfs. It is needed when a kernel is asked for by name.
pub(crate) const ENABLE_INITRD_SCRIPT: &str = "unset INITRD\n";
/// Checks and loads the answers for debconf.
pub(crate) const DEBCONF_SCRIPT: &str =
    "debconf-set-selections --checkonly /.store/selections 2>&1 |
    sed 's/^/debconf.selections: /' | grep . && exit 1
debconf-set-selections /.store/selections || exit
";
/// The source of a library that is preloaded into maintainer scripts. When a script acts as another user,
/// the library makes that user the owner of the files that the script creates, which fakeroot does not.
pub(crate) const PRELOAD_LIBRARY_SOURCE: &str = include_str!("creator.c");
const CREATOR_LIBRARY: &[u8] = include_bytes!(concat!(env!("OUT_DIR"), "/creator.so"));

/// The top-level directory in which the script's tools and inputs are mounted. The layer leaves it out.
const TOOLS_DIRECTORY: &str = ".store";

/// Builds a layer from a derivation with its [input packages](local::input_debs) and these attributes:
///
/// - `parent` is the layer below, and is empty for the base system (Debian's essential packages and apt).
/// - `fakeroot` is the unpacked fakeroot package.
/// - `script` is the shell script to run, and `selections` has any answers for debconf.
pub(super) struct InstallLayer;

/// One line of the file `owners`, in which the script lists every file as fakeroot sees it.
struct OwnerRecord {
    attributes: FileAttributes,
    /// Files with the same inode number are hard links of each other.
    inode: u64,
}

impl Builtin for InstallLayer {
    fn task(&self, derivation: &Derivation) -> ProgressTask {
        ProgressTask { activity: Activity::Install, name: derivation.name.clone() }
    }

    fn check_host(&self) -> Result<()> {
        store_sandbox::check().map_err(sandbox_error)
    }

    fn may_refer_to(&self, job: &BuildJob<'_>) -> Result<BTreeSet<StorePath>> {
        Ok(job.inputs("parent")?.into_iter().collect())
    }

    fn run(&self, job: &BuildJob<'_>) -> Result<Verdict> {
        let scratch = job.store.scratch()?;
        let [rootfs_directory, debs_directory, work_directory] =
            ["root", "debs", "work"].map(|name| scratch.join(name));
        files::create_directory(&debs_directory)?;
        files::create_directory(&work_directory)?;
        let repack = |deb: local::DebFile| {
            let repacked = debs_directory.join(deb.name);
            deb_file::repack(&deb.path, &repacked)?;
            Ok(repacked)
        };
        let debs: Vec<_> =
            local::input_debs(job)?.into_par_iter().map(repack).collect::<Result<_>>()?;

        let parent_path = job.inputs("parent")?.pop();
        let parent = parent_path.as_ref().map(|path| Rootfs::load(job.store, path)).transpose()?;
        let fakeroot_state = if let Some(parent) = &parent {
            write_rootfs(job.store, parent, &rootfs_directory, None)?;
            fakeroot_state(parent, &rootfs_directory)?
        } else {
            // The base system has no dpkg to run yet, so its files are extracted first.
            deb_file::extract_all(&debs, &rootfs_directory)?;
            String::new()
        };
        fs::write(work_directory.join("fakeroot"), fakeroot_state)
            .path_context("write", &work_directory)?;

        run_logged(
            job,
            install_sandbox(job, &rootfs_directory, &debs_directory, &work_directory)?,
        )?;
        let rootfs = read_installed_rootfs(&rootfs_directory, &work_directory, parent.as_ref())?;
        RootfsLayer::write(
            &job.output("out")?,
            parent_path.as_ref().zip(parent.as_ref()),
            &rootfs,
            &rootfs_directory,
        )?;
        Ok(Verdict::Passed)
    }
}

/// Describes the sandbox that runs the installation script under fakeroot.
fn install_sandbox(
    job: &BuildJob<'_>,
    rootfs_directory: &Path,
    debs_directory: &Path,
    work_directory: &Path,
) -> Result<Sandbox> {
    let fakeroot = job.store.real_path(&job.input("fakeroot")?);
    let selections = job.derivation.variable("selections").unwrap_or_default();
    let mut sandbox =
        Sandbox::new(store_sandbox::SandboxRootfs::Writable(rootfs_directory.into()), "/bin/sh");
    sandbox
        .mount("/.store/fakeroot", Mount::ReadOnly(fakeroot))
        .mount("/.store/creator.so", Mount::Text(CREATOR_LIBRARY.into()))
        .mount("/.store/selections", Mount::Text(selections.into()))
        .mount("/.store/debs", Mount::ReadOnly(debs_directory.into()))
        .mount("/.store/work", Mount::Writable(work_directory.into()))
        .args(["/.store/fakeroot/usr/bin/fakeroot-sysv", "-i", "/.store/work/fakeroot"])
        .args(["--faked", "/.store/fakeroot/usr/bin/faked-sysv", "--lib"])
        .args(["/.store/fakeroot/usr/lib/x86_64-linux-gnu/libfakeroot/libfakeroot-sysv.so"])
        .args(["--", "/bin/sh", "-c", job.attribute("script")?])
        .env("PATH", "/usr/sbin:/usr/bin")
        .env("HOME", "/root")
        .env("LC_ALL", "C.UTF-8")
        .env("DEBIAN_FRONTEND", "noninteractive")
        // A kernel that is installed only as a dependency, for example of its headers, is never booted and
        // needs no initramfs.
        .env("INITRD", "No")
        // By default, fakeroot also tries the real chown. For an ID that the sandbox does not map, that
        // call fails with an error which fakeroot would pass on.
        .env("FAKEROOTDONTTRYCHOWN", "1");
    Ok(sandbox)
}

/// Returns the state file for `fakeroot -i` that gives the copy of `rootfs` in `directory` its true owners
/// and modes. The state lists only the files whose owner or mode differs from what fakeroot would report.
fn fakeroot_state(rootfs: &Rootfs, directory: &Path) -> Result<String> {
    let mut state = String::new();
    for (position, attributes) in (0..).zip(&rootfs.attributes) {
        let FileAttributes { mode, uid, gid, .. } = *attributes;
        if uid == 0
            && gid == 0
            && u32::from(mode) == host_mode(&rootfs.tree.entry(position).kind, attributes)
        {
            continue;
        }
        let path = rootfs.tree.path_under(directory, position);
        let metadata = path.symlink_metadata().path_context("read", &path)?;
        let file_type = metadata.mode() & !0o7777;
        writeln!(
            state,
            "dev={:x},ino={},mode={:o},uid={uid},gid={gid},nlink={},rdev=0",
            metadata.dev(),
            metadata.ino(),
            file_type | u32::from(mode),
            metadata.nlink()
        )
        .expect("writing to a string cannot fail");
    }
    Ok(state)
}

/// Reads the root file system that the script has left in `directory`. The attributes come from the files
/// `owners` and `capabilities`, which the script has written to `work_directory`.
fn read_installed_rootfs(
    directory: &Path,
    work_directory: &Path,
    parent: Option<&Rootfs>,
) -> Result<Rootfs> {
    let owners_file = work_directory.join("owners");
    let capabilities_file = work_directory.join("capabilities");
    for file in [&owners_file, &capabilities_file] {
        // A maintainer script could replace these files with symbolic links, which would lead to the host's
        // files.
        if !file.symlink_metadata().is_ok_and(|metadata| metadata.is_file()) {
            return Err(Error::failure("a package's script has tampered with the installation"));
        }
    }
    // Sockets and FIFOs are left out. They belong to running programs, which create them again.
    let mut keep = |path: &Path, file_type| {
        Ok(file_type != FileType::Other && path != Path::new(TOOLS_DIRECTORY))
    };
    let tree = HashedFiles::read(directory, Some(&mut keep))?.tree;
    let owners = fs::read(owners_file).path_context("read", work_directory)?;
    let owners: HashMap<_, _> = owners.split_str("\0").filter_map(parse_owner_record).collect();
    let mut capabilities =
        read_capabilities(&capabilities_file).path_context("read", work_directory)?;

    let mut first_name_by_inode: HashMap<u64, BString> = HashMap::new();
    let mut all_attributes = Vec::new();
    for (position, entry) in (0..).zip(tree.entries()) {
        let path = tree.path(position);
        let name = path.as_os_str().as_bytes();
        let Some(record) = owners.get(name) else {
            return Err(Error::failure(format!(
                "/{} changed after the installation",
                path.display()
            )));
        };
        let mut attributes = record.attributes.clone();
        if matches!(entry.kind, EntryKind::File { .. }) {
            let first_name = first_name_by_inode.entry(record.inode).or_insert_with(|| name.into());
            if first_name != name {
                attributes.hard_link = Some(first_name.clone());
            }
            attributes.capability = capabilities
                .remove(name.as_bstr())
                .or_else(|| inherited_capability(parent?, &path, &entry.kind));
        }
        all_attributes.push(attributes);
    }
    Ok(Rootfs { tree, attributes: all_attributes })
}

/// Returns the capability that the file at `path` has in the parent layer, if the file is unchanged.
/// fakeroot's state file cannot hold capabilities, so the script does not see those of lower layers.
fn inherited_capability(parent: &Rootfs, path: &Path, kind: &EntryKind) -> Option<BString> {
    let position = parent.tree.find(path)?;
    if parent.tree.entry(position).kind != *kind {
        return None;
    }
    parent.attributes[position as usize].capability.clone()
}

/// Parses "UID GID MODE INODE PATH", and returns the path and the other fields.
fn parse_owner_record(line: &[u8]) -> Option<(&[u8], OwnerRecord)> {
    let mut fields = line.splitn_str(5, " ");
    let mut next_number = |radix| u64::from_str_radix(fields.next()?.to_str().ok()?, radix).ok();
    let uid = next_number(10)?.try_into().ok()?;
    let gid = next_number(10)?.try_into().ok()?;
    let mode = next_number(8)?.try_into().ok()?;
    let inode = next_number(10)?;
    let attributes = FileAttributes { mode, uid, gid, capability: None, hard_link: None };
    Some((fields.next()?, OwnerRecord { attributes, inode }))
}

/// Reads a tar archive of the files that have capabilities. Returns the value of each file's extended
/// attribute `security.capability`, by the file's path.
fn read_capabilities(archive: &Path) -> std::io::Result<HashMap<BString, BString>> {
    let mut found = HashMap::new();
    for entry in tar::Archive::new(File::open(archive)?).entries()? {
        let mut entry = entry?;
        let path = BString::from(&*entry.path_bytes());
        let Some(extensions) = entry.pax_extensions()? else { continue };
        for extension in extensions {
            let extension = extension?;
            if extension.key_bytes() == b"SCHILY.xattr.security.capability" {
                found.insert(path.clone(), extension.value_bytes().into());
            }
        }
    }
    Ok(found)
}
