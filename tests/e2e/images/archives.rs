//! Tests images that are on the host's disk, and what becomes of their layers.

use std::fs;

use super::{import, make_layout, skopeo_copy, umoci};
use crate::support::{Project, assert_store_verifies, require_root};

#[test]
fn every_format_gives_the_same_layers_and_a_new_top_layer_is_imported_alone() {
    let project = Project::empty();
    make_layout(&project, "layout", &["echo 1 > one", "echo 2 > two"]);
    let first = import(&project, "./layout", &[]).succeeds();
    assert_eq!(first.work().len(), 2, "{}", first.stderr);
    assert_eq!(fs::read_to_string(first.path().join("tree/two")).unwrap(), "2\n");

    skopeo_copy(&project, &["oci:layout:v1", "oci-archive:oci.tar"]);
    skopeo_copy(&project, &["oci:layout:v1", "docker-archive:saved.tar:api:1"]);
    skopeo_copy(
        &project,
        &["--dest-compress-format=zstd", "docker-archive:saved.tar", "oci:zstd:v1"],
    );
    project.shell("gzip -k saved.tar");
    for from in ["./oci.tar", "./saved.tar", "./saved.tar.gz", "./zstd"] {
        let mut other = Project::empty();
        other.directory.clone_from(&project.directory);
        assert_eq!(
            import(&other, from, &[]).succeeds().path().file_name(),
            first.path().file_name(),
            "{from}"
        );
    }

    make_layout(&project, "next", &["echo 1 > one", "echo 2 > two", "echo 3 > three"]);
    assert_eq!(import(&project, "./next", &[]).succeeds().work().len(), 1);
}

#[test]
fn a_bad_image_is_refused_with_its_cause_and_leaves_the_store_sound() {
    let project = Project::empty();
    let refuses =
        |from: &str, status, cause: &str| _ = import(&project, from, &[]).fails(status, &[cause]);
    make_layout(&project, "good", &["seq 100000 > numbers"]);
    skopeo_copy(&project, &["oci:good:v1", "docker-archive:saved.tar:api:1"]);
    project.shell(
        "head -c 300000 saved.tar > short.tar; sed s/^99999$/00000/ saved.tar > changed.tar
        echo text > text.tar; : > empty.tar; tar -cf exported.tar text.tar
        cp -r good flipped; cd flipped/blobs/sha256; printf xx | dd of=$(ls -S | head -n 1) bs=1 seek=9000 conv=notrunc",
    );
    refuses("./short.tar", 2, "is cut short");
    refuses("./changed.tar", 1, "the digest is wrong");
    refuses("./flipped", 2, "it is damaged");
    refuses("./text.tar", 2, "is not a tar archive");
    refuses("./empty.tar", 2, "it has neither index.json nor manifest.json");
    refuses("./exported.tar", 2, "the output of `docker export` is not an image");
    refuses("./absent.tar", 2, "absent.tar");

    make_layout(
        &project,
        "escaping",
        &["touch a; tar -cPf ../layer.tar --transform=s,a,../../a, a"],
    );
    refuses("./escaping", 2, "'../../a' leads out of the root");
    make_layout(&project, "huge", &["truncate -s 50G zeros; tar -cSf ../layer.tar zeros"]);
    refuses("./huge", 2, "expands past its limit");
    umoci(&project, "config --image good:v1 --architecture arm64");
    refuses("./good", 2, "it is for linux/arm64, and machines are linux/amd64");
    assert_store_verifies(&project.store_directory);
}

#[test]
fn owners_modes_capabilities_links_and_whiteouts_are_as_umoci_unpacks_them() {
    require_root();
    let project = Project::with_packages();
    let lower = r#"mkdir -p t/gone/deep t/opaque/old t/real t/swap; cd t
        for name in gone/deep/file opaque/old/file swap/file deleted setuid ping linked; do echo $name > $name; done
        chown 12:34 setuid real; chmod 4751 setuid; chmod 3770 real; chown 56:78 ping; chmod 700 ping
        python3 -c 'import os; os.setxattr("ping", "security.capability", bytes.fromhex("010000020a20" + "00" * 14))'
        ln linked second; ln linked third; ln -s /t/real absolute; ln -s absent dangling; chown -h 9:9 dangling
        : > 'odd name'; chmod 0 'odd name'; cd .."#;
    // The last steps leave a hard link whose target is only in the lower layer, and an entry behind a
    // symbolic link.
    let upper = "mkdir -p t/opaque t/absolute; touch t/.wh.gone t/.wh.deleted t/.wh.third t/opaque/-new t/opaque/.wh..wh..opq
        echo file > t/swap; echo behind > t/absolute/file; touch t/linked; ln t/linked t/z-fourth
        tar -cf ../layer.tar --sort=name --exclude=absolute t; tar -rf ../layer.tar t/absolute/file
        tar --delete -f ../layer.tar t/linked";
    make_layout(&project, "layout", &[lower, upper]);
    umoci(&project, "unpack --image layout:v1 ../bundle");

    // The same program describes the files on the host and in the machine.
    let describe = r#"cd t; find . | sort | while read -r name; do
        stat -c '%N %f %u:%g' "$name" | tr -d "'"; [ -L "$name" ] || [ -d "$name" ] || { stat -c %h "$name"; cat "$name"; }
        done"#;
    project.write("describe.sh", describe);
    let expected = project.shell("cd ../bundle/rootfs; sh ../../project/describe.sh");
    assert!(
        expected.contains("./z-fourth 81a4 0:0\n3\nlinked\n") && !expected.contains("old"),
        "{expected}"
    );
    project.write(
        "default.nix",
        r#"{ pkgs, ... }: { nodes.machine.image = ./layout; testScript = ''
          (driver.out_dir / "files").write_text(machine.succeed(". ${./describe.sh}"))
        ''; }"#,
    );
    project.fetch();
    project.store(&["vm", "--rerun"]).succeeds();
    assert_eq!(project.read("result/files"), expected);

    let store = store_core::Store::open(&project.store_directory).unwrap();
    let top = import(&project, "./layout", &[]).succeeds().path();
    let entries =
        store_core::Rootfs::load_entries(&store, &store.split_path(&top).unwrap().0).unwrap();
    let mut capability = [0; 20];
    rustix::fs::getxattr(
        project.path("../bundle/rootfs/t/ping"),
        "security.capability",
        &mut capability,
    )
    .unwrap();
    assert_eq!(entries[&b"t/ping"[..]].1.capability.as_ref().unwrap()[..], capability);
}

#[test]
fn an_option_that_needs_debian_is_refused_with_its_line() {
    let project = Project::with_packages();
    make_layout(&project, "layout", &["touch file"]);
    for (option, value) in
        [("services.nginx.enable", "true"), ("environment.systemPackages", "[ pkgs.curl ]")]
    {
        let spec = format!(
            "{{ pkgs, ... }}: {{ nodes.a.image = ./layout;\nnodes.a.{option} = {value}; testScript = \"\"; }}"
        );
        let message =
            format!("{option} needs Debian's packages, and this machine runs a container image");
        project.write("default.nix", spec).store(&["vm"]).fails(2, &["default.nix:2", &message]);
    }
    let spec = r#"{ nodes.a.image = { from = ./layout; volumes."/etc/hosts" = ./default.nix; }; testScript = ""; }"#;
    project
        .write("default.nix", spec)
        .store(&["vm"])
        .fails(2, &["nothing can be mounted at /etc/hosts"]);
    make_layout(&project, "nix", &["mkdir -p nix/store; touch nix/store/file"]);
    let root = "(pkgs.runTest { nodes.a.image = ./nix; }).nodes.a.fromImage.root";
    project.store(&["build", "-E", root]).fails(2, &["the image has files in /nix/store"]);
}
