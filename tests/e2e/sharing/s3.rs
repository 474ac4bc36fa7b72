//! Tests a binary cache in an S3 bucket, against a SeaweedFS server on loopback.

use std::io::Read;

use super::{consumer, producer, store_path_of};
use crate::support::{Daemon, Project, Run, free_port, third_party_program};

/// SeaweedFS's S3 accounts: one that may write, and one that may only read.
const IDENTITIES: &str = r#"{"identities": [
  {"name": "writer", "credentials": [{"accessKey": "writer", "secretKey": "w/secret"}], "actions": ["Admin", "Read", "List", "Write"]},
  {"name": "reader", "credentials": [{"accessKey": "reader", "secretKey": "r/secret"}], "actions": ["Read", "List"]}
]}"#;

/// Starts SeaweedFS with the bucket `cache`. Returns the process, and its S3 endpoint as
/// `127.0.0.1:PORT`.
pub(crate) fn start_seaweedfs(project: &Project) -> (Daemon, String) {
    project.write("s3.json", IDENTITIES).shell("mkdir data");
    let mut weed = project.program(third_party_program("conda/bin/weed"));
    weed.args(
        "server -s3 -s3.config=s3.json -dir=data -ip=127.0.0.1 -ip.bind=127.0.0.1".split(' '),
    );
    weed.args([
        "-master.volumeSizeLimitMB=64",
        "-volume.max=20",
        "-master.telemetry=false",
        "-s3.port.iceberg=0",
    ]);
    let [master, _, filer, s3] = ["master", "volume", "filer", "s3"].map(|name| {
        let ports = [free_port(), free_port()];
        weed.arg(format!("-{name}.port={}", ports[0]))
            .arg(format!("-{name}.port.grpc={}", ports[1]));
        ports
    });
    let daemon = Daemon::start(&mut weed, project.path("weed.log")).listening(s3[0]);
    let mut shell = project.program("sh");
    shell
        .args(["-c", r#"echo s3.bucket.create -name cache | "$0" "$@""#])
        .arg(third_party_program("conda/bin/weed"))
        .arg("shell");
    shell.args([("master", master), ("filer", filer)].map(|(name, [http_port, grpc_port])| {
        format!("-{name}=127.0.0.1:{http_port}.{grpc_port}")
    }));
    Run::of(&mut shell).succeeds();
    (daemon, format!("127.0.0.1:{}", s3[0]))
}

#[test]
#[ignore = "it needs SeaweedFS from conda-forge; run it with scripts/test --all"]
fn a_bucket_takes_credentials_from_the_environment_or_a_profile() {
    let first = producer();
    let (server, endpoint) = start_seaweedfs(&first);
    let url = format!("s3://cache/a b?endpoint={endpoint}&scheme=http").replace(' ', "%20");
    let key = first.key();
    let store_as = |project: &Project, id: &str, secret: &str, args: &[&str]| {
        Run::of(
            project.command(args).env("AWS_ACCESS_KEY_ID", id).env("AWS_SECRET_ACCESS_KEY", secret),
        )
    };
    // This file is large enough to need a multipart upload.
    let mut large = Vec::new();
    blake3::Hasher::new().finalize_xof().take(20 << 20).read_to_end(&mut large).unwrap();
    let added = first.write("large", &large).store(&["add", "large"]).succeeds().path();
    let push = ["push", &url, "result", added.to_str().unwrap(), "--closure-only"];
    store_as(&first, "reader", "r/secret", &push)
        .fails(3, &["cannot push to s3://cache", "AccessDenied"]);
    store_as(&first, "writer", "w/secret", &push).succeeds();
    assert!(
        store_as(&first, "writer", "w/secret", &push)
            .succeeds()
            .stdout
            .starts_with("pushed 0 of 5")
    );

    let second = consumer(&first);
    let fetch = ["fetch", &store_path_of(&added), "--substituter", &url];
    store_as(&second, "reader", "wrong", &fetch)
        .fails(1, &["warning: the cache s3://cache", "SignatureDoesNotMatch"]);
    second.write("../.aws/credentials", "\u{feff}# keys\r\n[ci]\r\naws_access_key_id = reader\r\naws_secret_access_key = r/secret\r\n");
    second.write(
        "../.aws/config",
        format!(
            "[profile ci]\nendpoint_url = http://{endpoint}\ns3 =\n  addressing_style = path\n"
        ),
    );
    let profile_url = "s3://cache/a%20b?profile=ci";
    assert_eq!(super::build_from(&second, profile_url, &key).succeeds().fetched(), ["program"]);
    let fetched = Run::of(second.command(&fetch).env("AWS_PROFILE", "ci")).succeeds().path();
    assert!(std::fs::read(fetched).unwrap() == large);
    first
        .store(&["push", &format!("{url}&profile=absent"), "result"])
        .fails(2, &["profile 'absent'"]);
    first.store(&["push", &format!("{url}&endpiont=x"), "result"]).fails(2, &["'endpiont'"]);

    drop(server);
    store_as(&consumer(&first), "reader", "r/secret", &fetch).fails(1, &["going on without it"]);
}
