//! The builtin `image-volumes`, which puts the files that are mounted into a container image on top of that
//! image, as one more layer of its root file system.
//!
//! So a machine reads those files as it reads the image's own, and its writes go to its own disk. Nothing is
//! copied when the machine boots, and the host's files never change.

use std::collections::BTreeSet;
use std::path::Path;

use bstr::{BStr, ByteSlice};
use serde::Deserialize;
use store_builder::{BuildJob, Builtin, Verdict};
use store_core::{EntryKind, Error, FileAttributes, Result, Store, StorePath, files};

use super::file_tree::{self, FileTree};
use super::layer::NewLayer;

/// Docker gives every container this file, and some entrypoints read it.
const RESOLV_CONF: &str = "etc/resolv.conf";

/// The builtin `image-volumes`. Its attributes are `parent` (the image's top layer, or nothing), `volumes`
/// (a JSON list of [`Volume`]) and `user` (the image's user, who owns the mounted files).
pub(super) struct AddVolumes;

/// What to put at one path. `lib/machine/image.nix` writes this.
#[derive(Deserialize)]
struct Volume {
    path: String,
    contents: Contents,
    /// These three replace the defaults for the entry at `path` itself.
    mode: Option<u16>,
    uid: Option<u32>,
    gid: Option<u32>,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
enum Contents {
    /// What the image has at that path, or else an empty directory.
    Image,
    Empty,
    /// The file or directory at this path in the store.
    Source(String),
    /// A file with this text.
    Text(String),
}

impl Builtin for AddVolumes {
    fn run(&self, job: &BuildJob<'_>) -> Result<Verdict> {
        let mut volumes: Vec<Volume> =
            serde_json::from_str(job.attribute("volumes")?).map_err(Error::input)?;
        // A volume comes before the volumes inside it.
        volumes.sort_by(|left, right| Path::new(&left.path).cmp(Path::new(&right.path)));
        let mut layer = NewLayer::on_parent(job)?;
        let image = layer.tree.clone();
        if image.has_entries_in("nix/store".into()) {
            return Err(Error::input(
                "the image has files in /nix/store, where a machine has the store of its test",
            )
            .hint("images that were built with Nix are not supported"));
        }
        let owner = find_owner(job.store, &image, job.attribute("user")?)?;
        for volume in &volumes {
            add_volume(job, &mut layer, &image, volume, owner)
                .map_err(|error| error.during(format!("cannot mount {}", volume.path)))?;
        }
        if layer.tree.kind(RESOLV_CONF.into()).is_none() {
            let kind = layer.add_contents("# A test has no DNS server.\n".as_bytes(), false)?;
            let path = layer.tree.locate(RESOLV_CONF.as_bytes())?;
            layer.tree.insert(path.as_bstr(), kind.clone(), FileAttributes::default_for(&kind))?;
        }
        layer.write(job)
    }

    fn may_refer_to(&self, job: &BuildJob<'_>) -> Result<BTreeSet<StorePath>> {
        Ok(job.inputs("parent")?.into_iter().collect())
    }
}

fn add_volume(
    job: &BuildJob<'_>,
    layer: &mut NewLayer,
    image: &FileTree,
    volume: &Volume,
    owner: (u32, u32),
) -> Result<()> {
    let path = layer.tree.locate_target(volume.path.as_bytes())?;
    let path = path.as_bstr();
    // As in Docker, a new directory belongs to root, even if the image's user then cannot write to it.
    let is_new_directory = matches!(volume.contents, Contents::Image | Contents::Empty);
    let owner = if is_new_directory { (0, 0) } else { owner };
    let attributes = |kind: &EntryKind| FileAttributes {
        uid: owner.0,
        gid: owner.1,
        ..FileAttributes::default_for(kind)
    };
    let insert_top = |layer: &mut NewLayer, kind: EntryKind| {
        let defaults = attributes(&kind);
        let attributes = FileAttributes {
            mode: volume.mode.map_or(defaults.mode, |mode| mode & 0o7777),
            uid: volume.uid.unwrap_or(defaults.uid),
            gid: volume.gid.unwrap_or(defaults.gid),
            ..defaults
        };
        layer.tree.remove(path);
        layer.tree.insert(path, kind, attributes)
    };
    match &volume.contents {
        Contents::Image => {
            let original = image.locate_target(volume.path.as_bytes())?;
            match image.kind(original.as_bstr()) {
                _ if original.is_empty() => Ok(()),
                Some(_) => layer.tree.insert_copy(path, image, original.as_bstr()),
                None => insert_top(layer, EntryKind::DIRECTORY),
            }
        }
        Contents::Empty => insert_top(layer, EntryKind::DIRECTORY),
        Contents::Text(text) => {
            let kind = layer.add_contents(text.as_bytes(), false)?;
            insert_top(layer, kind)
        }
        Contents::Source(source) => {
            let missing = || Error::input(format!("{source} does not exist"));
            let (object, relative) = job.store.split_path(Path::new(source)).ok_or_else(missing)?;
            let tree = job.store.tree(&job.declared_input(&object.to_string())?)?;
            let top = tree.find(relative).ok_or_else(missing)?;
            let kind_at = |position| tree.entry(position).kind.without_children();
            if let EntryKind::Symlink(target) = kind_at(top) {
                return Err(Error::input(format!("its source is a symbolic link to {target}"))
                    .hint("name the link's target"));
            }
            insert_top(layer, kind_at(top))?;
            let mut pending = vec![(top, path.to_owned())];
            while let Some((directory, directory_path)) = pending.pop() {
                for child in tree.children(directory) {
                    let child_path = file_tree::join(&directory_path, &tree.entry(child).name);
                    layer.tree.insert(
                        child_path.as_bstr(),
                        kind_at(child),
                        attributes(&kind_at(child)),
                    )?;
                    pending.push((child, child_path));
                }
            }
            Ok(())
        }
    }
}

/// Returns the user ID and the group ID for `USER` or `USER:GROUP`, according to the image's account files.
/// An unknown name counts as root here. The job that needs that user reports the mistake.
fn find_owner(store: &Store, image: &FileTree, user: &str) -> Result<(u32, u32)> {
    let (user, group) = user.split_once(':').unwrap_or((user, ""));
    // Returns the numbers in the third and the fourth field of the line for `name`.
    let look_up = |file: &str, name: &str| -> Result<[Option<u32>; 2]> {
        let text = read_file(store, image, file)?;
        for line in text.to_str_lossy().lines() {
            if let [listed_name, _, id, next, ..] = line.split(':').collect::<Vec<_>>()[..]
                && [listed_name, id].contains(&name)
            {
                return Ok([id.parse().ok(), next.parse().ok()]);
            }
        }
        Ok([name.parse().ok(), None])
    };
    let [uid, mut gid] = look_up("/etc/passwd", user)?;
    if !group.is_empty() {
        [gid, _] = look_up("/etc/group", group)?;
    }
    Ok((uid.unwrap_or(0), gid.unwrap_or(0)))
}

/// Reads a small file of the image. A missing file counts as empty.
fn read_file(store: &Store, image: &FileTree, name: &str) -> Result<Vec<u8>> {
    const MAX_SIZE: u64 = 16 << 20;
    let path = image.locate_target(name.as_bytes())?;
    let Some(EntryKind::File { size: 1..MAX_SIZE, executable, digest }) =
        image.kind(BStr::new(&path))
    else {
        return Ok(Vec::new());
    };
    Ok(files::read_optional(&store.blob_path(digest, *executable))?.unwrap_or_default())
}
