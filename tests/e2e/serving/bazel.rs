//! Tests of `store serve` as Bazel's HTTP cache. The server must not return an action result when a
//! blob that the result refers to is gone.

use std::fs;

use bazel_remote_apis::build::bazel::remote::execution::v2::{
    ActionResult, Digest, Directory, DirectoryNode, FileNode, OutputDirectory, OutputFile, Tree,
};
use prost::Message;
use store_core::{HashAlgorithm, hash_bytes};

use super::{metric, random_bytes, send_as_writer};
use crate::support::{Project, Run, third_party_program};

/// A Bazel rule with three actions. Two create a random file and a random directory tree. The third
/// reads both, and also depends on `--define n`.
const RULES: &str = r#"
def _join(ctx):
    file, tree = ctx.actions.declare_file("file"), ctx.actions.declare_directory("tree")
    draw = "cat /proc/sys/kernel/random/uuid"
    for output, path in [(file, file.path), (tree, tree.path + "/deep/leaf")]:
        command = "mkdir -p $(dirname {0}); {1} >{0}".format(path, draw)
        ctx.actions.run_shell(outputs = [output], command = command)
    out = ctx.actions.declare_file("joined")
    command = "cat {} {}/deep/leaf >{} # {}".format(file.path, tree.path, out.path, ctx.var["n"])
    ctx.actions.run_shell(inputs = [file, tree], outputs = [out], command = command)
    return DefaultInfo(files = depset([out]))
join = rule(implementation = _join)"#;

/// Returns the SHA-256 digest of `blob`, in the Remote Execution API's form.
fn digest(blob: &[u8]) -> Digest {
    let hash = hash_bytes(HashAlgorithm::Sha256, blob).to_nix_base16_string();
    Digest { hash: hash.replace("sha256:", ""), size_bytes: blob.len() as i64 }
}

/// Sends a request for `blob` to the content-addressed storage, and returns the status.
fn request_blob(url: &str, method: &str, blob: &[u8]) -> u16 {
    let body = if method == "PUT" { blob } else { b"" };
    send_as_writer(url, &format!("{method} /bazel/cas/{}", digest(blob).hash), body).0
}

/// Uploads an action result that refers to a blob in every way that the protocol allows. Returns
/// the result's URL path and the blobs.
fn upload_result(url: &str) -> (String, Vec<Vec<u8>>) {
    let mut blobs = Vec::new();
    let mut add = |blob: &[u8]| {
        assert_eq!(request_blob(url, "PUT", blob), 200);
        blobs.push(blob.to_vec());
        Some(digest(blob))
    };
    let directory = |digest| Directory {
        files: vec![FileNode { digest, ..Default::default() }],
        ..Default::default()
    };
    let tree = Tree { root: Some(directory(add(b"top"))), children: vec![directory(add(b"deep"))] };
    let child = directory(add(b"leaf")).encode_to_vec();
    let root = Directory {
        directories: vec![DirectoryNode { digest: add(&child), ..Default::default() }],
        ..Default::default()
    };
    let file = |digest| OutputFile { digest, ..Default::default() };
    let result = ActionResult {
        // The empty blob is never uploaded.
        output_files: vec![file(add(b"file")), file(Some(digest(b"")))],
        output_directories: vec![
            OutputDirectory { tree_digest: add(&tree.encode_to_vec()), ..Default::default() },
            OutputDirectory {
                root_directory_digest: add(&root.encode_to_vec()),
                ..Default::default()
            },
        ],
        stdout_digest: add(b"stdout"),
        stderr_digest: add(b"stderr"),
        ..Default::default()
    };
    let path = format!("/bazel/ac/{}", "0".repeat(64));
    assert_eq!(send_as_writer(url, &format!("PUT {path}"), &result.encode_to_vec()).0, 200);
    (path, blobs)
}

#[test]
fn a_result_is_a_miss_while_any_of_its_blobs_is_missing() {
    let project = Project::empty();
    let (_server, url) = &project.serve(&[]);
    let (path, blobs) = upload_result(url);
    let statuses =
        || ["GET", "HEAD"].map(|method| send_as_writer(url, &format!("{method} {path}"), b"").0);
    for blob in blobs {
        assert_eq!(statuses(), [200; 2]);
        assert_eq!(request_blob(url, "DELETE", &blob), 200);
        assert_eq!(statuses(), [404; 2], "{}", blob.escape_ascii());
        assert_eq!(request_blob(url, "PUT", &blob), 200);
    }
}

#[test]
fn a_hit_keeps_the_blobs_of_a_result_from_eviction() {
    let project = Project::empty();
    let (_server, url) = &project.serve(&["--max-size", "6M"]);
    let (path, blobs) = upload_result(url);
    for seed in 0..20 {
        assert_eq!(
            send_as_writer(url, &format!("PUT /kv/{seed}"), &random_bytes(seed, 500_000)).0,
            200
        );
        assert_eq!(send_as_writer(url, &format!("GET {path}"), b"").0, 200);
    }
    assert!(metric(url, "store_evicted_objects_total") > 0);
    for blob in blobs {
        assert_eq!(request_blob(url, "GET", &blob), 200, "{}", blob.escape_ascii());
    }
}

#[test]
#[ignore = "it needs Bazel from conda-forge; run it with scripts/test --all"]
fn bazel_hits_after_a_clean_and_reruns_an_action_whose_output_is_gone() {
    let project = Project::empty();
    let (_server, url) = project.serve(&[]);
    project.write("rule.bzl", RULES).write("MODULE.bazel", "").write("WORKSPACE", "");
    project
        .write("BUILD", "load(':rule.bzl', 'join')\njoin(name = 'join')\nplatform(name = 'host')");
    // Bazel refuses a workspace whose path contains a space.
    let base = tempfile::tempdir().unwrap();
    let workspace = base.path().join("workspace");
    fs::rename(&project.directory, &workspace).unwrap();
    let build = |name: &str, token: &str, version: &str| {
        let mut bazel = project.program(third_party_program("conda/bin/bazel-real"));
        bazel.current_dir(&workspace);
        bazel
            .env("CONDA_PREFIX", third_party_program("conda"))
            .env("JAVA_HOME", third_party_program("conda/lib/jvm"));
        bazel.args(["--batch", "--ignore_all_rc_files", "--host_jvm_args=-XX:TieredStopAtLevel=1"]);
        // Bazel's helper programs find their libraries only when they are installed under this
        // path.
        bazel.arg(format!(
            "--output_user_root={}",
            third_party_program("conda/share/bazel").display()
        ));
        bazel.arg(format!("--output_base={}/{name}", base.path().display()));
        bazel.args(["build", ":join", "--repository_disable_download"]);
        bazel.args(["--noenable_bzlmod", "--enable_workspace"]);
        bazel.args(["--host_platform=//:host", "--platforms=//:host", "--spawn_strategy=local"]);
        // Otherwise Bazel answers a missing blob by starting the whole build again.
        bazel.arg("--experimental_remote_cache_eviction_retries=0");
        bazel.arg(format!("--define=n={version}")).arg(format!("--remote_cache={url}/bazel"));
        bazel.arg(format!("--remote_header=Authorization=Bearer {token}"));
        let stderr = Run::of(&mut bazel).succeeds().stderr;
        let joined = fs::read_to_string(workspace.join("bazel-bin/joined")).unwrap();
        (stderr, Vec::from_iter(joined.split_inclusive('\n').map(str::to_owned)))
    };
    let (_, first_values) = build("first", "w", "1");
    let (stderr, cached_values) = build("second", "r", "1");
    assert!(stderr.contains("3 remote cache hit") && cached_values == first_values, "{stderr}");

    // The last action has changed, so Bazel needs the bytes of the file and of the tree.
    for line in &first_values {
        assert_eq!(request_blob(&url, "GET", line.as_bytes()), 200);
        assert_eq!(request_blob(&url, "DELETE", line.as_bytes()), 200);
    }
    let (stderr, new_values) = build("third", "w", "2");
    assert!(new_values[0] != first_values[0] && new_values[1] != first_values[1], "{stderr}");
    store_core::files::remove(base.path()).unwrap();
}
