//! What was served within the last second, which is served again without a look at the store.

use std::collections::HashMap;
use std::sync::Mutex;
use std::time::Duration;

use super::Refusal;
use super::body::Content;
use crate::held;

pub(super) const LIFETIME: Duration = Duration::from_secs(1);
const MOST_BYTES: usize = 16 << 20;
/// Each holds a descriptor.
const MOST_FILES: usize = 256;
/// What an entry counts for, besides its name and its bytes.
const OVERHEAD: usize = 128;

#[derive(Default)]
pub(super) struct Recent(Mutex<Kept>);

#[derive(Default)]
struct Kept {
    contents: HashMap<String, Content>,
    bytes: usize,
    files: usize,
    /// How many writes have ended. What was read beside one may be out of date already.
    writes: u64,
}

impl Recent {
    pub(super) fn get(
        &self,
        name: &str,
        read: impl FnOnce() -> Result<Content, Refusal>,
    ) -> Result<Content, Refusal> {
        let writes = {
            let kept = held(&self.0);
            if let Some(content) = kept.contents.get(name) {
                return Ok(content.clone());
            }
            kept.writes
        };
        let content = read()?;
        let kept = &mut *held(&self.0);
        let (bytes, files) = match &content {
            Content::Bytes(bytes) => (kept.bytes + OVERHEAD + name.len() + bytes.len(), kept.files),
            Content::File(_) => (kept.bytes, kept.files + 1),
        };
        if kept.writes == writes && bytes <= MOST_BYTES && files <= MOST_FILES {
            (kept.bytes, kept.files) = (bytes, files);
            kept.contents.insert(name.to_owned(), content.clone());
        }
        Ok(content)
    }

    /// After a write, and before its answer.
    pub(super) fn forget(&self, name: &str) {
        let mut kept = held(&self.0);
        kept.writes += 1;
        kept.contents.remove(name);
    }

    pub(super) fn clear(&self) {
        let mut kept = held(&self.0);
        (kept.bytes, kept.files) = (0, 0);
        let old = std::mem::take(&mut kept.contents);
        drop((kept, old));
    }
}
