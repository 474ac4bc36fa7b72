//! Tests of fetching from local Git repositories and `file` URLs. They need the host's `git`.

use std::fs;
use std::path::Path;
use std::process::Command;
use std::sync::Arc;

use store_builder::{
    FetchSettings, Fetcher, GitFetchOptions, Progress, ProgressTask, UrlFetchOptions,
};
use store_core::Store;
use tempfile::TempDir;

struct SilentProgress;

impl Progress for SilentProgress {
    fn queued(&self, _: &ProgressTask) {}
    fn started(&self, _: &ProgressTask) {}
    fn finished(&self, _: &ProgressTask) {}
    fn printed(&self, _: &ProgressTask, _: &str) {}
    fn note(&self, _: &str) {}
}

/// Runs a shell script in `directory`, with a Git identity and without the user's Git settings.
fn shell(directory: &Path, script: &str) {
    let identity =
        ["GIT_AUTHOR_NAME", "GIT_AUTHOR_EMAIL", "GIT_COMMITTER_NAME", "GIT_COMMITTER_EMAIL"];
    let status = Command::new("sh")
        .args(["-ec", script])
        .current_dir(directory)
        .env_clear()
        .env("PATH", std::env::var_os("PATH").unwrap())
        .envs(identity.map(|variable| (variable, "test")))
        .status();
    assert!(status.unwrap().success(), "{script}");
}

#[test]
fn a_work_tree_a_bare_repository_and_an_archive_of_one_commit_give_the_same_object() {
    let directory = TempDir::new().unwrap();
    let store = Arc::new(Store::open(&directory.path().join("store")).unwrap());
    let settings = FetchSettings { offline: true, read_only: false, dry_run: false };
    let fetcher = Fetcher::new(store, Arc::new(SilentProgress), settings);
    shell(
        directory.path(),
        "git init -q work; cd work; mkdir sub; echo text >sub/file; ln -s sub/file link
         git add .; git commit -qm first; git clone -q --bare . ../bare
         git archive --prefix=top/ -o ../archive.tar.gz HEAD; touch untracked",
    );
    let fetch_git = |name: &str| {
        let url = format!("file://{}/{name}", directory.path().display());
        let request = GitFetchOptions {
            url: &url,
            name: "source",
            rev: None,
            reference: None,
            submodules: false,
            shallow: false,
            all_refs: false,
            export_ignore: true,
        };
        fetcher.fetch_git(request).unwrap()
    };

    let clean = fetch_git("work");
    assert!(!clean.dirty);
    // The second fetch is a cache hit.
    for _ in 0..2 {
        let bare = fetch_git("bare");
        assert_eq!((&bare.path, &bare.rev, bare.rev_count), (&clean.path, &clean.rev, 1));
    }
    let url = &format!("file://{}/archive.tar.gz", directory.path().display());
    let unpacked = fetcher.fetch_url(UrlFetchOptions {
        url,
        name: "source",
        unpack: true,
        expected_hash: None,
    });
    assert_eq!(unpacked.unwrap(), clean.path);

    fs::write(directory.path().join("work/sub/file"), "changed").unwrap();
    let dirty = fetch_git("work");
    assert!(dirty.dirty && dirty.path != clean.path);
}
