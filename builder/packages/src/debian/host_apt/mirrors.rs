//! Tells Debian's mirrors from the other repositories among the host's apt sources, without the network.
//!
//! A suite's name is not enough: Chrome's repository has the suite `stable`, and HashiCorp's has `bookworm`.
//! A wrong choice cannot get a vendor's packages installed, because Debian's signature is checked later.

use std::fs::File;
use std::io::Read;
use std::path::Path;

use store_http::{Url, strip_credentials};

use super::HostMirror;
use super::sources::Source;

/// The names of Debian's releases. They matter only for a source about which nothing else is known.
const DEBIAN_SUITES: [&str; 12] = [
    "buster",
    "bullseye",
    "bookworm",
    "trixie",
    "forky",
    "duke",
    "sid",
    "oldoldstable",
    "oldstable",
    "stable",
    "testing",
    "unstable",
];
/// Ubuntu, the distributions that build on it, and Raspbian have these components, and Debian does not.
const FOREIGN_COMPONENTS: [&str; 4] = ["restricted", "universe", "multiverse", "rpi"];
/// This server of Debian's has only the releases that are no longer supported.
const RETIRED_RELEASES_HOST: &str = "archive.debian.org";
/// The field `Origin` is within this many bytes of the start of a release file.
const RELEASE_HEAD_SIZE: u64 = 4096;
/// The characters that apt escapes when it turns a URI into the name of a file.
const ESCAPED_IN_LIST_NAMES: &[u8] = b"\\|{}[]<>\"^~_=!@#$%&*";

/// Whether a source is a mirror of Debian.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Verdict {
    Yes,
    /// The source looks like a mirror, but some vendors' repositories look the same.
    Perhaps,
    No,
}

/// Picks the mirrors of Debian out of `sources`. `lists` is the directory with apt's downloaded lists.
pub(super) fn find_debian_mirrors(sources: &[Source], lists: Option<&Path>) -> Vec<HostMirror> {
    let mut candidates = Vec::new();
    for source in sources {
        let (release, is_security) = split_suite(&source.suite);
        // A mirror of a suite such as `trixie-backports` or `trixie-debug` need not have the release itself.
        if release.contains(['-', '/'])
            || !has_component(source, "main")
            || source.is_for_other_architectures()
        {
            continue;
        }
        let is_debian = lists
            .and_then(|lists| has_debian_origin(source, lists))
            .or_else(|| has_debian_keyring(source));
        for url in &source.urls {
            let Ok(parsed) = Url::parse(url) else { continue };
            let verdict = match is_debian {
                _ if parsed.host_str() == Some(RETIRED_RELEASES_HOST) => Verdict::No,
                Some(true) => Verdict::Yes,
                Some(false) => Verdict::No,
                None => judge_by_shape(source, &parsed, sources),
            };
            candidates.push((verdict, HostMirror { url: url.clone(), is_security }));
        }
    }

    // If some source clearly supplies the host's distribution (Debian or another, such as Ubuntu), a source
    // with the verdict `Perhaps` is taken to be a vendor's.
    let has_own_source =
        candidates.iter().any(|(verdict, mirror)| *verdict == Verdict::Yes && !mirror.is_security)
            || sources.iter().any(has_foreign_component);
    let mut mirrors: Vec<HostMirror> = Vec::new();
    for (verdict, mirror) in candidates {
        let is_accepted =
            verdict == Verdict::Yes || (verdict == Verdict::Perhaps && !has_own_source);
        let is_known = mirrors
            .iter()
            .any(|known| known.url == mirror.url && known.is_security == mirror.is_security);
        if is_accepted && !is_known {
            mirrors.push(mirror);
        }
    }
    mirrors
}

/// Returns the release that `suite` belongs to, and whether `suite` has that release's security updates.
fn split_suite(suite: &str) -> (&str, bool) {
    // Up to Debian 10, the suite with the security updates was called RELEASE/updates.
    match suite.strip_suffix("-security").or(suite.strip_suffix("/updates")) {
        Some(release) => (release, true),
        None => (suite, false),
    }
}

/// Whether the release file that apt has downloaded for `source` says that Debian has published it. Returns
/// `None` if apt has no such file, as in most container images.
fn has_debian_origin(source: &Source, lists: &Path) -> Option<bool> {
    let file = ["InRelease", "Release"]
        .iter()
        .find_map(|name| File::open(lists.join(list_name(source, name))).ok())?;
    let mut head = Vec::new();
    file.take(RELEASE_HEAD_SIZE).read_to_end(&mut head).ok()?;
    let head = String::from_utf8_lossy(&head);
    Some(
        head.lines().find_map(|line| line.strip_prefix("Origin:")).map(str::trim) == Some("Debian"),
    )
}

/// Returns the file name that apt gives to its copy of `dists/SUITE/NAME` from `source`.
fn list_name(source: &Source, name: &str) -> String {
    let uri = strip_credentials(source.uri.trim_end_matches('/'));
    let location =
        uri.split_once(':').map_or("", |(_scheme, rest)| rest.strip_prefix("//").unwrap_or(rest));
    let path = format!("{location}/dists/{}/{name}", source.suite);
    let mut escaped = String::new();
    for byte in path.bytes() {
        if byte.is_ascii_graphic() && !ESCAPED_IN_LIST_NAMES.contains(&byte) {
            escaped.push(byte.into());
        } else {
            escaped += &format!("%{byte:02x}");
        }
    }
    escaped.replace('/', "_")
}

/// Whether the source's option `Signed-By` names a keyring of Debian's archive. Returns `None` if the source
/// lacks that option, or if the option has only fingerprints.
fn has_debian_keyring(source: &Source) -> Option<bool> {
    let keys = source.signed_by()?;
    let has_only_fingerprints = keys.chars().all(|c| c.is_ascii_hexdigit() || ", !".contains(c));
    if has_only_fingerprints { None } else { Some(keys.contains("/debian-archive-")) }
}

/// Judges `source` by its suite, its components and its `url`.
fn judge_by_shape(source: &Source, url: &Url, all_sources: &[Source]) -> Verdict {
    let (release, is_security) = split_suite(&source.suite);
    let path = url.path().to_ascii_lowercase();
    if !DEBIAN_SUITES.contains(&release)
        || has_foreign_component(source)
        || path.contains("debian-ports")
    {
        return Verdict::No;
    }
    let is_debians_server = url.host_str().is_some_and(|host| host.ends_with(".debian.org"));
    // Vendors have no suites called RELEASE-security or RELEASE-updates.
    let updates = format!("{release}-updates");
    let has_updates =
        all_sources.iter().any(|other| other.urls == source.urls && other.suite == updates);
    if is_debians_server || is_security || has_updates {
        return Verdict::Yes;
    }
    let is_named_debian = path.rsplit('/').next().is_some_and(|name| name.contains("debian"));
    let has_contrib = has_component(source, "contrib");
    // `stable` is the suite that vendors use most, so it needs both signs.
    let is_plausible = if release == "stable" {
        is_named_debian && has_contrib
    } else {
        is_named_debian || has_contrib
    };
    if is_plausible { Verdict::Perhaps } else { Verdict::No }
}

fn has_component(source: &Source, name: &str) -> bool {
    source.components.iter().any(|component| component == name)
}

fn has_foreign_component(source: &Source) -> bool {
    FOREIGN_COMPONENTS.iter().any(|name| has_component(source, name))
}

#[cfg(test)]
mod tests {
    use std::fs;

    use super::super::sources::parse_lines;
    use super::*;

    const VENDORS: &str = "\
        deb [arch=amd64] https://dl.google.com/linux/chrome/deb/ stable main
        deb [arch=amd64,arm64] https://packages.microsoft.com/repos/code stable main
        deb https://apt.releases.hashicorp.com bookworm main
        deb https://download.docker.com/linux/debian bookworm stable
        deb [signed-by=/etc/apt/keyrings/vendor.gpg] https://vendor.example/debian bookworm main
        deb https://other.example/debian stable main\n";

    /// Checks the mirrors of a host that has `sources` and [`VENDORS`]. `lists` has the name and the origin
    /// of each downloaded release file. In `expected`, " security" follows a mirror of security updates.
    #[track_caller]
    fn check(sources: &str, lists: &[(&str, &str)], expected: &[&str]) {
        let directory = tempfile::tempdir().unwrap();
        for (name, origin) in lists {
            let text =
                format!("-----BEGIN PGP SIGNED MESSAGE-----\nHash: SHA256\n\nOrigin: {origin}\n");
            fs::write(directory.path().join(name), text).unwrap();
        }
        let sources = parse_lines(&format!("{VENDORS}{sources}"));
        let found: Vec<_> = find_debian_mirrors(&sources, Some(directory.path()))
            .into_iter()
            .map(|mirror| mirror.url + if mirror.is_security { " security" } else { "" })
            .collect();
        assert_eq!(found, expected);
    }

    #[test]
    fn the_origin_of_a_downloaded_list_decides_first() {
        check(
            "deb https://me:secret@corp.example:8443/apt_remote~1/ future main
             deb file:/srv/copy stable main
             deb [signed-by=/usr/share/keyrings/debian-archive-keyring.gpg] http://a.example/debian sid main",
            &[
                ("corp.example:8443_apt%5fremote%7e1_dists_future_InRelease", "Debian"),
                ("_srv_copy_dists_stable_Release", "Debian"),
                ("a.example_debian_dists_sid_InRelease", "Debian Ports"),
            ],
            &["https://me:secret@corp.example:8443/apt_remote~1", "file:///srv/copy"],
        );
    }

    #[test]
    fn without_lists_the_keyring_decides() {
        let deb = "deb [signed-by=/usr/share/keyrings/debian-archive-keyring.pgp]";
        let sources = format!(
            "{deb} https://corp.example/main stable main
             {deb} https://corp.example/main testing main
             {deb} https://corp.example/fixes stable-security main
             {deb} https://corp.example/debug stable-debug main
             {deb} http://archive.debian.org/debian buster main"
        );
        check(&sources, &[], &["https://corp.example/main", "https://corp.example/fixes security"]);
    }

    #[test]
    fn without_lists_or_a_keyring_the_shape_decides() {
        for (source, url) in [
            ("stable main", "http://ftp.de.debian.org/debian"),
            ("sid main", "http://mirror.example/debian"),
            ("bookworm main", "https://corp.example/artifactory/debian-remote"),
            ("bookworm main contrib", "https://corp.example/artifactory/apt"),
            (
                "stable main\ndeb https://corp.example/apt/ stable-updates main",
                "https://corp.example/apt",
            ),
        ] {
            check(&format!("deb {url} {source}"), &[], &[url]);
        }
        check(
            "deb http://a.example/fixes buster/updates main",
            &[],
            &["http://a.example/fixes security"],
        );
        check("deb [arch=arm64] http://ftp.debian.org/debian sid main", &[], &[]);
        check("deb http://ftp.ports.debian.org/debian-ports sid main", &[], &[]);
    }

    #[test]
    fn a_lookalike_is_ignored_if_the_host_has_its_system_from_elsewhere() {
        let lookalike = "deb http://archive.raspberrypi.com/debian/ bookworm main\n";
        for (sources, expected) in [
            (
                "deb http://ftp.debian.org/debian bookworm main",
                &["http://ftp.debian.org/debian"][..],
            ),
            (
                "deb http://raspbian.raspberrypi.com/raspbian/ bookworm main contrib non-free rpi",
                &[],
            ),
            (
                "deb http://packages.linuxmint.com wilma main upstream import backport
                 deb http://archive.ubuntu.com/ubuntu noble main restricted universe
                 deb http://security.ubuntu.com/ubuntu noble-security main",
                &[],
            ),
        ] {
            check(&format!("{lookalike}{sources}"), &[], expected);
        }
    }

    #[test]
    fn the_lists_of_a_list_of_mirrors_are_named_after_its_file() {
        for uri in [
            "mirror+file:///etc/apt/mirrors/debian.list",
            "mirror+file:/etc/apt/mirrors/debian.list",
        ] {
            let source = &parse_lines(&format!("deb {uri} trixie main"))[0];
            assert_eq!(
                list_name(source, "InRelease"),
                "_etc_apt_mirrors_debian.list_dists_trixie_InRelease"
            );
        }
    }
}
