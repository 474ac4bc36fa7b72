//! Makes one layer of a root: installs packages on a copy of the layer below, as Debian would, and
//! keeps the difference.
//!
//! The sandbox has a single user, so dpkg runs under fakeroot, and the owners that it believes in
//! go into the layer's table.

use std::collections::{BTreeSet, HashMap};
use std::fmt::Write;
use std::fs::{self, File};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use bstr::{BString, ByteSlice};
use rayon::prelude::*;
use store_core::{
    Attributes, Context, Derivation, Error, FileType, Kind, Layer, Result, Root, Source, StorePath,
    files,
};
use store_sandbox::{Mount, Sandbox};

use super::{archive, local};
use crate::materialise::{lay_out, real_mode};
use crate::{Activity, Builtin, Job, Task, Verdict, log, sandbox_error};

pub(crate) const BUILTIN: &str = "debian-install";
pub(crate) const SCRIPT: &str = include_str!("install.sh");
/// Comes before the script where there are packages of the user's own. One of them may replace a
/// package below at any version.
pub(crate) const LOCAL_SCRIPT: &str = "export APT_CONFIG=/tmp/apt.conf
echo 'APT::Get { allow-downgrades true; ReInstall true; };' >$APT_CONFIG
";
/// Comes before it where a kernel is asked for by name.
pub(crate) const INITRD_SCRIPT: &str = "unset INITRD\n";
/// Comes before it where there are answers for debconf.
pub(crate) const SELECTIONS_SCRIPT: &str =
    "debconf-set-selections --checkonly /.store/selections 2>&1 |
    sed 's/^/debconf.selections: /' | grep . && exit 1
debconf-set-selections /.store/selections || exit
";
pub(crate) const CREATOR_SOURCE: &str = include_str!("creator.c");
const CREATOR: &[u8] = include_bytes!(concat!(env!("OUT_DIR"), "/creator.so"));

/// Where the script finds its tools. It is no part of the root.
const TOOLS: &str = ".store";

pub(crate) struct Install;

impl Builtin for Install {
    fn task(&self, derivation: &Derivation) -> Task {
        Task { activity: Activity::Install, name: derivation.name.clone() }
    }

    fn check_host(&self) -> Result<()> {
        store_sandbox::check().map_err(sandbox_error)
    }

    fn may_refer_to(&self, job: &Job<'_>) -> Result<BTreeSet<StorePath>> {
        Ok(job.inputs("parent")?.into_iter().collect())
    }

    fn run(&self, job: &Job<'_>) -> Result<Verdict> {
        let scratch = job.store.scratch()?;
        let [top, debs, work] = ["root", "debs", "work"].map(|name| scratch.join(name));
        [&debs, &work].into_iter().try_for_each(|folder| files::create_folder(folder))?;
        let repacked = local::all_files(job)?.into_par_iter().map(|(name, deb)| {
            let target = debs.join(name);
            archive::repack(&deb, &target).map(|()| target)
        });
        let repacked: Vec<_> = repacked.collect::<Result<_>>()?;

        let parent = job.inputs("parent")?.pop();
        let below = parent.as_ref().map(|path| Root::load(job.store, path)).transpose()?;
        let beliefs = match &below {
            Some(below) => {
                lay_out(job.store, below, &top, None).and_then(|()| beliefs(below, &top))
            }
            None => archive::extract_all(&repacked, &top).map(|()| String::new()),
        };
        fs::write(work.join("fakeroot"), beliefs?).path_context("write", &work)?;

        log::run_logged(job, sandbox(job, &top, &debs, &work)?)?;
        let root = read_back(&top, &work, below.as_ref())?;
        Layer::write(&job.output("out")?, parent.as_ref().zip(below.as_ref()), &root, &top)?;
        Ok(Verdict::Passed)
    }
}

fn sandbox(job: &Job<'_>, top: &Path, debs: &Path, work: &Path) -> Result<Sandbox> {
    let fakeroot = job.store.real_path(&job.input("fakeroot")?);
    let selections = job.derivation.variable("selections").unwrap_or_default();
    let mut sandbox = Sandbox::new(store_sandbox::Root::Writable(top.into()), "/bin/sh");
    sandbox
        .mount("/.store/fakeroot", Mount::ReadOnly(fakeroot))
        .mount("/.store/creator.so", Mount::Text(CREATOR.into()))
        .mount("/.store/selections", Mount::Text(selections.into()))
        .mount("/.store/debs", Mount::ReadOnly(debs.into()))
        .mount("/.store/work", Mount::Writable(work.into()))
        .args(["/.store/fakeroot/usr/bin/fakeroot-sysv", "-i", "/.store/work/fakeroot"])
        .args(["--faked", "/.store/fakeroot/usr/bin/faked-sysv", "--lib"])
        .args(["/.store/fakeroot/usr/lib/x86_64-linux-gnu/libfakeroot/libfakeroot-sysv.so"])
        .args(["--", "/bin/sh", "-c", job.text("script")?])
        .env("PATH", "/usr/sbin:/usr/bin")
        .env("HOME", "/root")
        .env("LC_ALL", "C.UTF-8")
        .env("DEBIAN_FRONTEND", "noninteractive")
        // A kernel that only comes along, as with its headers, is never booted.
        .env("INITRD", "No")
        // A real chown to an ID that is not mapped fails in a way that fakeroot passes on.
        .env("FAKEROOTDONTTRYCHOWN", "1");
    Ok(sandbox)
}

/// What fakeroot has to believe of the copy of `root` at `top`, in the format of its `-i`.
fn beliefs(root: &Root, top: &Path) -> Result<String> {
    let mut text = String::new();
    for (position, attributes) in (0..).zip(&root.attributes) {
        let Attributes { mode, uid, gid, .. } = *attributes;
        let real = real_mode(&root.tree.entry(position).kind, attributes);
        if (u32::from(mode), uid, gid) != (real, 0, 0) {
            let path = root.tree.path_under(top, position);
            let real = path.symlink_metadata().path_context("read", &path)?;
            let mode = real.mode() & !0o7777 | u32::from(mode);
            let (dev, ino, nlink) = (real.dev(), real.ino(), real.nlink());
            writeln!(
                text,
                "dev={dev:x},ino={ino},mode={mode:o},uid={uid},gid={gid},nlink={nlink},rdev=0"
            )
            .expect("a string takes any text");
        }
    }
    Ok(text)
}

/// The root as the script left it at `top` and described it in `work`.
fn read_back(top: &Path, work: &Path, below: Option<&Root>) -> Result<Root> {
    for path in ["owners", "capabilities"].map(|name| work.join(name)) {
        // A package's script can write here, and a link would lead to the host's files.
        if !path.symlink_metadata().is_ok_and(|metadata| metadata.is_file()) {
            return Err(Error::failure("a package's script has tampered with the installation"));
        }
    }
    // Sockets and pipes are for programs that run, and those make them again.
    let mut keep = |path: &Path, kind| Ok(kind != FileType::Other && path != Path::new(TOOLS));
    let tree = Source::read(top, Some(&mut keep))?.tree;
    let owners = fs::read(work.join("owners")).path_context("read", work)?;
    let owners: HashMap<_, _> = owners.split_str("\0").filter_map(owner).collect();
    let mut capabilities = capabilities(&work.join("capabilities")).path_context("read", work)?;
    let mut first_names: HashMap<u64, BString> = HashMap::new();
    let mut all = Vec::new();
    for (position, entry) in (0..).zip(tree.entries()) {
        let path = tree.path(position);
        let name = path.as_os_str().as_bytes();
        let unlisted =
            || Error::failure(format!("/{} changed after the installation", path.display()));
        let (mut attributes, inode) = owners.get(name).cloned().ok_or_else(unlisted)?;
        if matches!(entry.kind, Kind::File { .. }) {
            let first = first_names.entry(inode).or_insert_with(|| name.into());
            attributes.hard_link = (first != name).then(|| first.clone());
            // fakeroot cannot be told of capabilities, so an unchanged file keeps those it had.
            attributes.capability = capabilities.remove(name.as_bstr()).or_else(|| {
                let (below, twin) = below.and_then(|root| Some((root, root.tree.find(&path)?)))?;
                let capability = below.attributes[twin as usize].capability.clone();
                capability.filter(|_| below.tree.entry(twin).kind == entry.kind)
            });
        }
        all.push(attributes);
    }
    Ok(Root { tree, attributes: all })
}

/// Reads "UID GID MODE INODE PATH".
fn owner(line: &[u8]) -> Option<(&[u8], (Attributes, u64))> {
    let mut fields = line.splitn_str(5, " ");
    let mut number = |radix| u64::from_str_radix(fields.next()?.to_str().ok()?, radix).ok();
    let (uid, gid) = (number(10)?.try_into().ok()?, number(10)?.try_into().ok()?);
    let (mode, inode) = (number(8)?.try_into().ok()?, number(10)?);
    Some((
        fields.next()?,
        (Attributes { mode, uid, gid, capability: None, hard_link: None }, inode),
    ))
}

fn capabilities(archive: &Path) -> std::io::Result<HashMap<BString, BString>> {
    let mut found = HashMap::new();
    for entry in tar::Archive::new(File::open(archive)?).entries()? {
        let mut entry = entry?;
        let path = BString::from(&*entry.path_bytes());
        for extension in entry.pax_extensions()?.into_iter().flatten() {
            let extension = extension?;
            if extension.key_bytes() == b"SCHILY.xattr.security.capability" {
                found.insert(path.clone(), extension.value_bytes().into());
            }
        }
    }
    Ok(found)
}
