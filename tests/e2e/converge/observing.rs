//! What counts as a change, and that each assertion starts from a clean copy.

use super::findings;
use crate::support::Project;

/// An action, and what its second run changes.
const CHANGES: [(&str, &str); 21] = [
    ("echo $RANDOM$RANDOM >/dev/shm/a", "file /dev/shm/a content"),
    ("test -e /a && ip address add 10.0.0.1/32 dev eth1 || touch /a", "address 10.0.0.1 added"),
    (
        "test -e /a && sysctl net.ipv4.ip_default_ttl=9 || touch /a",
        "sysctl net.ipv4.ip_default_ttl replaced",
    ),
    ("#!/usr/bin/perl\r\nmkdir '/a' or mkdir '/b'", "file /b added"),
    ("date +%N >/etc/a", "file /etc/a content"),
    ("cp -p /etc/passwd /etc/a", "file /etc/a rewritten"),
    ("cp -p /etc/passwd /etc/b; mv /etc/b /etc/a", "file /etc/a rewritten"),
    ("test -e /a && chmod u+s /usr/bin/env || touch /a", "file /usr/bin/env mode"),
    ("test -e /a && chown -h nobody /bin || touch /a", "file /bin owner"),
    ("ln -sfn $RANDOM$RANDOM /a", "file /a target"),
    ("test -e /a && rm -r /usr/share/doc || touch /a", "file /usr/share/doc removed"),
    (
        "test -e /a && rm -r /etc/skel && mkdir /etc/skel && touch /etc/skel/.{bashrc,bash_logout} -r /etc/passwd || touch /a",
        "file /etc/skel/.bash_logout content, file /etc/skel/.bashrc content, file /etc/skel/.profile removed",
    ),
    ("test -e /run/a && rm /run/a && mkdir /run/a || touch /run/a", "file /run/a replaced"),
    ("test -e /a && setcap cap_kill=ep /a || touch /a", "file /a attributes"),
    ("sleep 999 &", "process sleep 999 added"),
    (
        "test -e /a && { socat -u UDP6-RECV:7 - & until grep -q :0007 /proc/net/udp6; do :; done; } || touch /a",
        "process socat -u UDP6-RECV:7 - added, port udp [::]:7 added",
    ),
    ("mount -t tmpfs none /mnt", "mount /mnt added"),
    (
        "test -e /a && ip route add 10.0.0.0/8 via 192.168.1.9 || touch /a",
        "route 10.0.0.0/8 via 192.168.1.9 dev eth1 metric 0 added",
    ),
    (
        "chmod 644 /etc/passwd; chown root /usr/bin/env; ln -sfn /etc /a; mkdir -p /b; touch /tmp/x; rm /tmp/x",
        "",
    ),
    ("date >>/var/log/mine.log; date >>/srv/ignored", ""),
    (
        "pgrep -f 'tick[s]' || setsid -f sh -c 'while date +%N >/srv/tick$0; do sleep 0.02; done' s ticks",
        "",
    ),
];

#[test]
fn every_kind_of_change_is_seen_and_noise_is_not() {
    let machine = r#"machine.environment.systemPackages = with pkgs; [ iproute2 libcap2-bin mount procps socat ];"#;
    let project = Project::with_actions(&format!(
        r#"{machine} ignore.files = [ "/srv/ign*/" ]; actions.a = ./action.sh;"#
    ));
    project.write("action.sh", ":").fetch_configuration(&[]);
    for (action, expected) in CHANGES {
        // As Windows saves it.
        project.write("action.sh", format!("\u{feff}{action}\r\n"));
        let report = project.store(&["converge", "--rerun", "--json"]).json();
        let changes = report["findings"][0]["changes"].as_array().into_iter().flatten();
        let changes = changes
            .map(|it| ["subject", "name", "how"].map(|key| it[key].as_str().unwrap()).join(" "));
        assert_eq!(Vec::from_iter(changes).join(", "), expected, "{action}: {report}");
        assert_eq!(report["passed"], expected.is_empty(), "{action}: {report}");
    }
}

/// `check` fails unless the files are just as on a new machine, or just as `wreck` leaves them.
const WRECK: &str = r#"actions = let list = "find /etc /opt /usr/share/doc/bash /usr/bin/su -printf '%p %y %m %U %l' -type f -printf ' %s' , -printf '\\n' | sort"; in {
    note = "test -e /list || ${list} >/list";
    wreck = {
      run = "test -e /opt/done || { rm -r /usr/share/doc/bash /etc/skel; mkdir /etc/skel; chown nobody /usr/bin/su; echo >>/etc/passwd; ln -sf x /etc/shells; mkfifo /opt/done; }";
      after = [ "note" ];
    };
    check = { run = "test -e /opt/done || ${list} | diff /list -"; after = [ "note" ]; };
  };"#;

#[test]
fn files_are_put_back_exactly_on_both_back_ends() {
    for backend in ["container", "qemu"] {
        let report = Project::with_actions(WRECK)
            .store(&["converge", "--rerun", "--json", "--backend", backend])
            .succeeds()
            .json();
        assert_eq!(
            (&report["counts"]["starts"], &report["counts"]["replays"]),
            (&1.into(), &0.into())
        );
        assert_eq!(report["unconfirmed"], serde_json::json!([]), "{report}");
    }
}

#[test]
fn a_state_with_a_daemon_is_forked_by_a_guest_and_replayed_by_a_container() {
    let actions = r#"actions = {
      daemon = "test -e /pid || { sleep 999 & echo $! >/pid; until grep -qx sleep /proc/$!/comm; do :; done; }";
      a = { run = "kill -0 $(</pid); mkdir -p /a"; after = [ "daemon" ]; };
      b = { run = "kill -0 $(</pid); mkdir -p /b"; after = [ "daemon" ]; };
    };"#;
    for (backend, replays) in [("container", 1), ("qemu", 0)] {
        let report = Project::with_actions(actions)
            .store(&["converge", "--rerun", "--json", "--backend", backend])
            .succeeds()
            .json();
        assert_eq!(
            (findings(&report), &report["counts"]["replays"]),
            (String::new(), &replays.into())
        );
    }
}

#[test]
fn state_that_is_not_observed_blames_nobody() {
    let actions = r#"actions = {
      a = "test -e /a || { mkdir /dev/app; touch /a; }";
      b = "mkdir -p /b";
      c = "mkdir -p /c";
    };"#;
    let report =
        Project::with_actions(actions).store(&["converge", "--rerun", "--json"]).succeeds().json();
    assert_eq!(report["unconfirmed"].as_array().unwrap().len(), 1, "{report}");
}
