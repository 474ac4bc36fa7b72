//! Tests an image of another distribution that boots its own systemd.

use super::make_layout;
use crate::support::{Project, Run, STORE, require_root};

const SPEC: &str = r#"{
  nodes.bookworm = {
    image = ./bookworm;
    systemd.enable = true;
    jobs.web = { exec = "echo serving; exec sleep inf"; after = [ "prepare" ]; };
    jobs.prepare = { exec = "touch /srv/prepared"; oneshot = true; };
  };
  nodes.trixie.systemd.enable = false;
  testScript = ''
    start_all()
    bookworm.wait_for_unit("multi-user.target")
    bookworm.succeed("grep ^12 /etc/debian_version", "systemctl --version | grep 'systemd 252'")
    assert bookworm.succeed("systemctl is-system-running --wait || systemctl --failed") == "running\n"
    bookworm.wait_for_unit("cron")
    bookworm.wait_for_job("web")
    bookworm.succeed("test -e /srv/prepared", "ping -c 1 trixie")
    bookworm.succeed("systemctl disable cron")
    bookworm.reboot()
    bookworm.wait_for_job("web")
    bookworm.fail("systemctl is-active cron")
  '';
}"#;

#[test]
#[ignore = "it takes minutes to install and boot Debian 12; run it with scripts/test --all"]
fn debian_12_boots_with_its_own_systemd() {
    require_root();
    let project = Project::with_packages();
    let mut doctor = std::process::Command::new(STORE);
    doctor
        .args(["doctor", "--json"])
        .env("STORE_ROOT", &project.store_directory)
        .env("STORE_ARCHIVE", "");
    let checks = Run::of(&mut doctor).json();
    let mirrors =
        checks.as_array().unwrap().iter().find(|check| check["check"] == "mirror").unwrap();
    let mirror = mirrors["detail"].as_str().unwrap().split(' ').next().unwrap();
    // mmdebstrap runs in the host's environment, which may have settings for a proxy.
    let mut install = std::process::Command::new("mmdebstrap");
    install.args(["--variant=essential", "--include=cron,dbus,systemd", "bookworm"]);
    install.arg(project.home().join("layer.tar")).arg(mirror);
    Run::of(&mut install).succeeds();
    make_layout(&project, "bookworm", &["true"]);

    project.write("default.nix", SPEC).fetch();
    for backend in ["container", "qemu"] {
        project.store(&["vm", "--rerun", "--backend", backend]).succeeds();
        assert!(project.read("result/machines/bookworm/jobs/web.log").contains(" serving\n"));
        assert!(
            project.read("result/machines/bookworm/journal.log").contains("Started cron.service")
        );
    }
}
