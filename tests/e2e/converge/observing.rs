//! Tests which changes to a machine `store converge` detects, and which it ignores as noise.
//!
//! `store converge` runs each action (here, a shell command) of a configuration script a second time.
//! That run is called an assertion, and any change that it makes is reported as a finding. These tests
//! also check that the machine's state is restored before each assertion. The machine is a container
//! or a guest, which is a QEMU virtual machine.

use serde_json::Value;

use super::findings;
use crate::support::{Project, Run};

/// Commands that change files, processes and mounts, for [`check_second_run`].
const SYSTEM_CHANGES: &[(&str, &[&str])] = &[
    ("echo $n >/dev/shm/a", &["file /dev/shm/a content"]),
    ("date +%N >/etc/a", &["file /etc/a content"]),
    ("cp -p /etc/passwd /etc/b", &["file /etc/b rewritten"]),
    ("cp -p /etc/passwd /etc/c.new; mv /etc/c.new /etc/c", &["file /etc/c rewritten"]),
    ("[ $n = 1 ] || chmod u+s /usr/bin/env", &["file /usr/bin/env mode"]),
    ("[ $n = 1 ] || chown -h nobody /bin", &["file /bin owner"]),
    ("ln -sfn $n /link", &["file /link target"]),
    ("[ $n = 1 ] || rm -rf /usr/share/doc", &["file /usr/share/doc removed"]),
    (
        "[ $n = 1 ] || { rm -r /etc/skel; mkdir /etc/skel; touch /etc/skel/.{bashrc,bash_logout} -r /etc/passwd; }",
        &[
            "file /etc/skel/.bash_logout content",
            "file /etc/skel/.bashrc content",
            "file /etc/skel/.profile removed",
        ],
    ),
    (
        "if [ $n = 1 ]; then touch /run/a; else rm -r /run/a; mkdir /run/a; fi",
        &["file /run/a replaced"],
    ),
    ("[ $n = 1 ] || setcap cap_kill=ep /ran", &["file /ran attributes"]),
    (
        "[ $n = 1 ] || { sleep 999 & until grep -qa ^sleep /proc/$!/cmdline; do :; done; }",
        &["process sleep 999 added"],
    ),
    (
        "[ $n = 1 ] || { socat -u UDP6-RECV:7 - & until grep -q :0007 /proc/net/udp6; do :; done; }",
        &["process socat -u UDP6-RECV:7 - added", "port udp [::]:7 added"],
    ),
    ("mount -t tmpfs none /mnt", &["mount /mnt added"]),
    ("[ $n = 1 ] || ip address replace 10.0.0.1/32 dev eth1", &["address 10.0.0.1 added"]),
    (
        "[ $n = 1 ] || ip route replace 10.0.0.0/8 via 192.168.1.9",
        &["route 10.0.0.0/8 via 192.168.1.9 dev eth1 metric 0 added"],
    ),
    (
        "[ $n = 1 ] || sysctl net.ipv4.ip_default_ttl=9",
        &["sysctl net.ipv4.ip_default_ttl replaced"],
    ),
];

#[test]
fn changes_to_files_processes_ports_and_mounts_are_detected() {
    check_second_run(TOOLS, "systemd.enable = false;", "container", SYSTEM_CHANGES);
}

/// Runs `store converge --json` on a spec whose only action is a file that holds `script`. The file has a
/// byte order mark and CRLF line endings, as if a Windows editor had saved it.
fn converge_windows_file(script: &str) -> Run {
    let project =
        Project::with_actions(r#"ignore.files = [ "/srv/ign*/" ]; actions.a = ./action.sh;"#);
    project.write("action.sh", format!("\u{feff}{script}\n").replace('\n', "\r\n"));
    project.store(&["converge", "--rerun", "--json"])
}

#[test]
fn an_action_can_name_its_interpreter() {
    let run = converge_windows_file("#!/usr/bin/perl\nmkdir '/a' or mkdir '/b'");
    let report = run.fails(1, &[]).json();
    assert_eq!(changes(&report), ["file /b added"], "{report}");
}

#[test]
fn unchanged_settings_ignored_files_and_the_writes_of_a_daemon_are_not_reported() {
    // The first run starts a daemon that keeps appending to `/srv/ticks`. Each run waits for such a
    // write, so that the file always changes during the assertion.
    let script = r#"
        chmod 644 /etc/passwd; chown root /usr/bin/env; ln -sfn /etc /a; mkdir -p /b
        touch /tmp/x; rm /tmp/x
        date >>/var/log/mine.log; date >>/srv/ignored
        if [ ! -e /srv/ticks ]; then
          touch /srv/ticks
          perl -e 'exit if fork; open F, ">>/srv/ticks";
            while (1) { syswrite F, "x"; select undef, undef, undef, 0.02 }' >/dev/null 2>&1
        fi
        size=$(stat -c %s /srv/ticks)
        until [ $(stat -c %s /srv/ticks) -gt $size ]; do :; done"#;
    converge_windows_file(script).succeeds();
}

/// Returns the changes of the report's first finding, each in the form "file /a added".
fn changes(report: &Value) -> Vec<String> {
    let entries = report["findings"][0]["changes"].as_array().into_iter().flatten();
    entries
        .map(|change| ["subject", "name", "how"].map(|key| change[key].as_str().unwrap()).join(" "))
        .collect()
}

/// Runs all `lines` as one action, in which `$n` is 1 in the first run and 2 in the second. Each
/// line is paired with the changes that its second run makes. The report must list exactly those
/// changes.
///
/// `packages` names the packages to install, `machine` holds further options of the machine, and
/// `backend` is `container` or `qemu`.
fn check_second_run(packages: &str, machine: &str, backend: &str, lines: &[(&str, &[&str])]) {
    let project = Project::with_packages();
    let script = Vec::from_iter(lines.iter().map(|(line, _)| *line)).join("\n");
    project.write(
        "action.sh",
        format!("n=1; if [ -e /ran ]; then n=2; else touch /ran; fi\n{script}"),
    );
    let spec = format!(
        "{{ pkgs }}: {{ actions.a = ./action.sh;
           machine = {{ environment.systemPackages = with pkgs; [ {packages} ]; {machine} }}; }}"
    );
    project.write("default.nix", spec).fetch_configuration(&[]);
    let run = project.store(&["converge", "--rerun", "--json", "--backend", backend]);
    let report = run.fails(1, &[]).json();
    let mut expected = Vec::from_iter(lines.iter().flat_map(|(_, changes)| *changes).copied());
    let mut seen = changes(&report);
    expected.sort_unstable();
    seen.sort_unstable();
    assert_eq!(seen, expected, "{report}");
}

/// The packages that the commands in this file need. One list serves several tests, so that they share
/// one root file system.
const TOOLS: &str =
    "e2fsprogs iproute2 ipset iptables kmod libcap2-bin mount nftables procps socat";

/// Network commands that work in both containers and guests, for [`check_second_run`]. A command
/// with an empty list leaves the configuration as it was.
const NETWORK_CHANGES: &[(&str, &[&str])] = &[
    ("nft add table t; nft add chain t c; nft add rule t c accept", &["firewall chain ip t c replaced"]),
    (
        "nft 'add set t s { type inet_service; }'; nft add element t s { $n }",
        &["firewall set ip t s replaced"],
    ),
    (
        r#"nft add chain t ports; nft "flush chain t ports; add rule t ports tcp dport { 80, 9$n } accept""#,
        &["firewall chain ip t ports replaced"],
    ),
    (
        "nft 'add table inet same; flush table inet same
           add chain inet same out { type filter hook output priority 0; }; add counter inet same total
           add rule inet same out counter counter name total udp dport { 7, 9, 11 } accept'
         for i in $(seq $n); do echo >/dev/udp/127.0.0.1/9; done",
        &[],
    ),
    ("iptables-nft -A INPUT -p tcp --dport 1 -j DROP", &["firewall chain ip filter INPUT replaced"]),
    ("ip6tables-nft -F; ip6tables-nft -A INPUT -m limit --limit 1/s -j ACCEPT", &[]),
    ("iptables-legacy -A INPUT -p tcp --dport 1 -j DROP", &["firewall iptables-legacy filter replaced"]),
    ("ip6tables-legacy -L; [ $n = 1 ] || ip6tables-legacy -P FORWARD DROP", &["firewall ip6tables-legacy filter added"]),
    (
        "iptables-legacy -t mangle -F; iptables-legacy -t mangle -A OUTPUT -p udp -j ACCEPT
         for i in $(seq $n); do echo >/dev/udp/127.0.0.1/9; done",
        &[],
    ),
    ("ipset -! create grown hash:ip; ipset add grown 10.0.0.$n", &["firewall ipset grown replaced"]),
    ("ipset -! create same hash:ip timeout 999; ipset -! add same 10.0.0.1", &[]),
    ("ip rule add from 10.0.0.1 table 7", &["rule ipv4 priority 32764 table 7 added"]),
    (
        "ip route replace 10.$n.0.0/16 dev eth1 table 7; ip route replace 10.9.0.0/16 dev eth1",
        &["route 10.2.0.0/16 dev eth1 metric 0 table 7 added"],
    ),
    ("ip link set eth1 mtu 140$n", &["interface eth1 replaced", "sysctl net.ipv6.conf.eth1.mtu replaced"]),
    (
        "ip neighbour replace 192.168.1.9 lladdr 02:00:00:00:00:0$n dev eth1",
        &["neighbour 192.168.1.9 dev eth1 replaced"],
    ),
    ("[ $n = 1 ] || tc qdisc add dev eth1 root pfifo", &["traffic qdisc pfifo dev eth1 added"]),
    ("sysctl net.ipv4.conf.eth1.arp_ignore=$n", &["sysctl net.ipv4.conf.eth1.arp_ignore replaced"]),
    ("sysctl kernel.msgmax=900$n net.ipv4.ip_default_ttl=9", &["sysctl kernel.msgmax replaced"]),
];

#[test]
fn firewall_and_network_changes_are_detected() {
    check_second_run(TOOLS, "systemd.enable = false;", "container", NETWORK_CHANGES);
}

#[test]
#[ignore = "it loads many kernel modules under emulation; run it with scripts/test --all"]
fn kernel_and_network_changes_are_detected_in_a_guest() {
    let guest_only: &[(&str, &[&str])] = &[
        ("sysctl vm.swappiness=$n", &["sysctl vm.swappiness replaced"]),
        (
            "echo 100$n >/sys/kernel/mm/ksm/sleep_millisecs",
            &["sysctl /sys/kernel/mm/ksm/sleep_millisecs replaced"],
        ),
        ("[ $n = 1 ] || modprobe nls_koi8-r", &["module nls_koi8_r added"]),
        ("mkfs.ext4 -qF /dev/vdb", &["device vdb replaced"]),
        ("[ $n = 1 ] || chattr +i /ran", &["file /ran attributes"]),
    ];
    let machine = r#"systemd.enable = false;
      virtualisation = { backend = "qemu"; emptyDiskImages = [ 16 ]; };"#;
    check_second_run(TOOLS, machine, "qemu", &[NETWORK_CHANGES, guest_only].concat());
}

#[test]
fn the_default_ignore_rules_do_not_hide_changes_made_by_the_script() {
    // The names of these units and files are close to the patterns that are ignored by default.
    let machine = r#"systemd.services = let unit.serviceConfig = { Type = "oneshot"; RemainAfterExit = true; ExecStart = "/bin/true"; };
      in { users-api = unit; run-backup = unit; session-store = unit; };
      systemd.timers.run-backup.timerConfig.OnActiveSec = "1d";"#;
    let lines: &[(&str, &[&str])] = &[
        ("systemctl restart users-api", &["unit users-api.service replaced"]),
        ("systemctl restart run-backup", &["unit run-backup.service replaced"]),
        ("systemctl restart session-store", &["unit session-store.service replaced"]),
        ("systemctl restart run-backup.timer", &["unit run-backup.timer replaced"]),
        (
            "echo '#' >>/run/systemd/system/a.service",
            &["file /run/systemd/system/a.service content"],
        ),
        ("date >>/var/log/a.log; chmod 60$n /var/log/a.log", &["file /var/log/a.log mode"]),
        (
            "mkdir -p /var/cache/$n /var/cache/1/$n; touch /var/log/$n.log",
            &["file /var/cache/2 added"],
        ),
        ("echo >>/run/mounted", &["file /run/mounted content"]),
        ("echo >>/var/lib/systemd/mine", &["file /var/lib/systemd/mine content"]),
        ("mkdir -p /root/.ansible/{roles,tmp}/$n", &["file /root/.ansible/roles/2 added"]),
        ("ln -sfn null$n /dev/mine", &["file /dev/mine target"]),
    ];
    check_second_run("", machine, "container", lines);
}

#[test]
fn a_late_change_by_a_background_job_is_not_ignored_as_daemon_noise() {
    // The action leaves a process running, which writes the file again while `store` watches the idle
    // machine for noise. If `store` took that write for noise, it would also ignore the first write.
    let project = Project::with_actions(
        r#"actions.a = ''
          echo >>/etc/late
          perl -e 'exit if fork; sleep 2; open F, ">>/etc/late"; print F "late"' >/dev/null 2>&1
        '';"#,
    );
    let report = project.store(&["converge", "--rerun", "--json"]).fails(1, &[]).json();
    assert_eq!(findings(&report), "idempotence a", "{report}");
    assert!(changes(&report).contains(&"file /etc/late content".to_owned()), "{report}");
}

/// Actions that reveal an inexact restore. `note` lists some files, and `wreck` damages them.
/// `check` fails unless the files match the list or `wreck` has run.
const DESTRUCTIVE_ACTIONS: &str = r#"actions = let list = "find /etc /opt /usr/share/doc/bash /usr/bin/su -printf '%p %y %m %U %l' -type f -printf ' %s' , -printf '\\n' | sort"; in {
    note = "test -e /list || ${list} >/list";
    wreck = {
      run = "test -e /opt/done || { rm -r /usr/share/doc/bash /etc/skel; mkdir /etc/skel; chown nobody /usr/bin/su; echo >>/etc/passwd; ln -sf x /etc/shells; mkfifo /opt/done; }";
      after = [ "note" ];
    };
    check = { run = "test -e /opt/done || ${list} | diff /list -"; after = [ "note" ]; };
  };"#;

#[test]
fn files_are_restored_exactly_on_both_backends() {
    for backend in ["container", "qemu"] {
        let report = Project::with_actions(DESTRUCTIVE_ACTIONS)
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
    // Restoring files cannot bring back a process. So a guest returns to the state after `daemon` through
    // a snapshot, and a container has to run `daemon` again, which the report counts as a replay.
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
fn a_finding_that_cannot_be_reproduced_still_fails_the_run() {
    // `/run/store` is not observed, so the new directory survives when the files are restored. The action
    // `a` then fails in a later order, but never on a new machine.
    let actions = r#"actions = {
      a = "test -e /a || { mkdir /run/store/app; touch /a; }";
      b = "mkdir -p /b";
      c = "mkdir -p /c";
    };"#;
    let project = Project::with_actions(actions);
    let report = project.store(&["converge", "--json"]).fails(1, &[]).json();
    assert_eq!(findings(&report), "", "{report}");
    assert_eq!(report["unconfirmed"].as_array().unwrap().len(), 1, "{report}");
    assert!(project.read("result/junit.xml").contains(r#"failures="1""#));
    let run = project.store(&["converge"]).fails(1, &["testing project"]);
    assert!(
        run.stdout.contains("(unconfirmed)") && run.stdout.contains("reuseMachine"),
        "{}",
        run.stdout
    );

    project.edit("default.nix", "actions = {", "reuseMachine = false; actions = {");
    project.store(&["converge", "--rerun"]).succeeds();
}
