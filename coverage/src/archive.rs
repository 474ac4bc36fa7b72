//! All that a report needs of one package, as a `.tar.gz`. `lib/variants/pack-notes.sh` writes it too.
//!
//! | Entry | Holds |
//! |---|---|
//! | `package` | Its name |
//! | `names` | For each source: its path in the notes, its path in `sources`, and its name, between tabs |
//! | `sources/…` | The sources |
//! | `units/…` | The compilers' notes |

use std::collections::{BTreeMap, HashMap};
use std::io::{self, Read};

const LIMIT: u64 = 4 << 30;

#[derive(Default)]
pub(crate) struct Package {
    pub name: String,
    /// By a path in the notes, the key of its source and its name. Other files are not measured.
    pub names: BTreeMap<String, (String, String)>,
    pub sources: HashMap<String, Vec<u8>>,
    pub units: BTreeMap<String, Vec<u8>>,
}

impl Package {
    pub(crate) fn read(archive: impl Read) -> io::Result<Self> {
        let mut archive = tar::Archive::new(flate2::read::GzDecoder::new(archive).take(LIMIT));
        let mut package = Self::default();
        for entry in archive.entries()? {
            let (mut entry, mut bytes) = (entry?, Vec::new());
            let path = String::from_utf8_lossy(&entry.path_bytes()).into_owned();
            entry.read_to_end(&mut bytes)?;
            if let Some(name) = path.strip_prefix("units/").filter(|it| !it.contains('/')) {
                package.units.insert(name.into(), bytes);
            } else if let Some(key) = path.strip_prefix("sources") {
                package.sources.insert(key.into(), bytes);
            } else if path == "package" {
                package.name = String::from_utf8_lossy(&bytes).trim().into();
            } else if path == "names" {
                for line in String::from_utf8_lossy(&bytes).lines() {
                    if let [path, key, name] = Vec::from_iter(line.split('\t'))[..] {
                        package.names.insert(path.into(), (key.into(), name.into()));
                    }
                }
            }
        }
        // The checksum comes last.
        io::copy(&mut archive.into_inner(), &mut io::sink())?;
        Ok(package)
    }

    pub(crate) fn write(&self) -> io::Result<Vec<u8>> {
        let encoder = flate2::write::GzEncoder::new(Vec::new(), flate2::Compression::fast());
        let mut archive = tar::Builder::new(encoder);
        let names = self.names.iter().map(|(path, (key, name))| format!("{path}\t{key}\t{name}\n"));
        let names: String = names.collect();
        let mut all = BTreeMap::from([
            ("package".into(), self.name.as_bytes()),
            ("names".into(), names.as_bytes()),
        ]);
        all.extend(self.sources.iter().map(|(key, it)| (format!("sources{key}"), &it[..])));
        all.extend(self.units.iter().map(|(name, it)| (format!("units/{name}"), &it[..])));
        for (path, bytes) in all {
            let mut header = tar::Header::new_gnu();
            header.set_size(bytes.len() as u64);
            header.set_mode(0o644);
            archive.append_data(&mut header, path, bytes)?;
        }
        archive.into_inner()?.finish()
    }
}
