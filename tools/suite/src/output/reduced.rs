//! The reduced suite: a zip, or a folder if its name is not that of a zip.

use std::fs::{self, File};
use std::io::{BufWriter, Write};
use std::path::Path;
use std::time::SystemTime;

use store_core::{Context, Error, HashAlgorithm, Result, files, hash_file};
use store_markup::escape;
use zip::ZipWriter;
use zip::write::SimpleFileOptions;

use crate::Options;
use crate::cases::{METADATA, Suite};

const DOCTYPE: &str = "<!DOCTYPE test-metadata PUBLIC \"+//IDN sosy-lab.org//DTD test-format test-metadata 1.1//EN\" \
    \"https://sosy-lab.org/test-format/test-metadata-1.1.dtd\">";

pub(super) fn clear(target: &Path, options: &Options) -> Result<()> {
    let is_input = target
        .canonicalize()
        .is_ok_and(|it| options.suite.canonicalize().is_ok_and(|suite| suite.starts_with(it)));
    let is_other = target.is_dir()
        && !target.join(METADATA).exists()
        && target.read_dir().is_ok_and(|mut it| it.next().is_some());
    if is_input
        || is_other
        || options.program.starts_with(target.canonicalize().as_deref().unwrap_or(target))
    {
        let problem = format!(
            "the reduced suite would replace {}, which is an input or no suite",
            target.display()
        );
        return Err(Error::input(problem).hint("give another --output or --reduction-output"));
    }
    files::remove(target)
}

/// With no test, there is none.
pub(super) fn write(
    target: &Path,
    suite: &mut Suite,
    chosen: &[usize],
    options: &Options,
) -> Result<()> {
    if chosen.is_empty() {
        return Ok(());
    }
    let first = (METADATA.to_owned(), Ok(metadata(suite, options)?.into_bytes()));
    let all = [first]
        .into_iter()
        .chain(chosen.iter().map(|it| (suite.name(*it).to_owned(), suite.file(*it))));
    files::create_folder(target.parent().unwrap_or(target))?;
    let is_zip = target.extension().is_some_and(|it| it == "zip");
    let mut zip = is_zip
        .then(|| File::create(target).path_context("create", target))
        .transpose()?
        .map(|it| ZipWriter::new(BufWriter::new(it)));
    for (name, bytes) in all {
        let (bytes, path) =
            (bytes.map_err(|why| Error::input(why).during(&name))?, target.join(&name));
        match &mut zip {
            Some(zip) => zip
                .start_file(name, SimpleFileOptions::default())
                .and_then(|()| Ok(zip.write_all(&bytes)?))
                .path_context("write", target)?,
            None => files::create_folder(path.parent().unwrap_or(target))
                .and_then(|()| fs::write(&path, bytes).path_context("write", &path))?,
        }
    }
    zip.map_or(Ok(()), |zip| {
        zip.finish().and_then(|mut it| Ok(it.flush()?)).path_context("write", target)
    })
}

fn metadata(suite: &Suite, options: &Options) -> Result<String> {
    let hash = |file| {
        hash_file(file, HashAlgorithm::Sha1)
            .map(|it| it.digest_as_bytes().iter().map(|byte| format!("{byte:02x}")).collect())
    };
    let name =
        |path: &Path| Some(path.file_name().unwrap_or_default().to_string_lossy().into_owned());
    let fields: [(&str, Option<String>); 10] = [
        ("sourcecodelang", Some("C".into())),
        ("producer", Some(format!("store {}", env!("CARGO_PKG_VERSION")))),
        ("specification", Some(options.goal.specification())),
        ("programfile", name(&options.program)),
        ("programhash", Some(hash(&options.program)?)),
        ("entryfunction", Some(suite.field("entryfunction").unwrap_or("main").into())),
        (
            "architecture",
            Some(
                suite
                    .architecture()
                    .map_or(format!("{}bit", options.bits.unwrap_or(suite.bits())), str::to_owned),
            ),
        ),
        ("inputtestsuitefile", name(&options.suite)),
        ("inputtestsuitehash", options.suite.is_file().then(|| hash(&options.suite)).transpose()?),
        ("creationtime", Some(humantime::format_rfc3339_seconds(SystemTime::now()).to_string())),
    ];
    let lines: String = fields
        .into_iter()
        .filter_map(|(tag, text)| Some(format!("  <{tag}>{}</{tag}>\n", escape(&text?))))
        .collect();
    Ok(format!(
        "<?xml version=\"1.0\" encoding=\"UTF-8\"?>\n{DOCTYPE}\n<test-metadata>\n{lines}</test-metadata>\n"
    ))
}
