//! Tests of the sandbox's isolation, which run the host's bash in real sandboxes.

use std::io::Read;
use std::net::TcpListener;
use std::os::unix::process::ExitStatusExt;
use std::path::Path;
use std::time::Duration;

use store_sandbox::{Mount, Sandbox, SandboxError, SandboxLimits, SandboxRootfs};

/// Describes a sandbox that runs `script` with the host's programs.
fn shell(script: &str) -> Sandbox {
    let mut sandbox = Sandbox::new(SandboxRootfs::Empty, "/bin/bash");
    for directory in ["/usr", "/bin", "/lib", "/lib64"].map(Path::new) {
        if directory.exists() {
            sandbox.mount(directory, Mount::ReadOnly(directory.into()));
        }
    }
    sandbox.env("PATH", "/usr/bin:/bin").args(["-c", script]);
    sandbox
}

/// Runs `sandbox`, and returns its output. The pipe closes only when all its processes are gone.
fn output(mut sandbox: Sandbox) -> String {
    let (mut reader, writer) = std::io::pipe().unwrap();
    sandbox.output(writer).unwrap();
    let process = sandbox.spawn().unwrap();
    let mut text = String::new();
    reader.read_to_string(&mut text).unwrap();
    assert!(process.wait().success(), "{text}");
    text
}

#[test]
fn the_command_has_only_what_it_was_given() {
    let mut sandbox = shell(
        "id -u; id -g; uname -n; cat /etc/note; echo \"$HOME\"; ls /etc /tmp; ls /proc/$$/fd
         grep CapEff /proc/self/status; echo /proc/[0-9]*",
    );
    sandbox.user(1000, 100).mount("/etc/note", Mount::Text(b"hello\n".into()));
    let expected = "1000\n100\nlocalhost\nhello\n\n/etc:\nnote\n\n/tmp:\n0\n1\n2\n\
                    CapEff:\t0000000000000000\n/proc/2\n";
    assert_eq!(output(sandbox), expected);
}

#[test]
fn only_writable_mounts_can_be_written() {
    let input = tempfile::tempdir().unwrap();
    let work = tempfile::tempdir().unwrap();
    let mut sandbox = shell(
        "for place in / /input /work /tmp; do touch $place/x 2>/dev/null && echo $place; done
         test -w /proc/sys/kernel/core_pattern && echo sysctl
         umount /input 2>/dev/null && echo unmounted; true",
    );
    sandbox.mount("/input", Mount::ReadOnly(input.path().into()));
    sandbox.mount("/work", Mount::Writable(work.path().into()));
    assert_eq!(output(sandbox), "/work\n/tmp\n");
    assert!(work.path().join("x").exists() && !input.path().join("x").exists());
}

#[test]
fn the_hosts_loopback_is_out_of_reach_unless_shared() {
    let server = TcpListener::bind("127.0.0.1:0").unwrap();
    let port = server.local_addr().unwrap().port();
    let script = format!("(: >/dev/tcp/127.0.0.1/{port}) 2>&1 | grep -om1 refused || echo reached");
    assert_eq!(output(shell(&script)), "refused\n");
    let mut shared = shell(&script);
    shared.host_network();
    assert_eq!(output(shared), "reached\n");
}

#[test]
fn no_process_outlives_the_command() {
    assert_eq!(output(shell("setsid sleep 1000 & echo done")), "done\n");
}

#[test]
fn wait_returns_the_exit_status_of_the_command() {
    assert_eq!(shell("exit 7").spawn().unwrap().wait().code(), Some(7));
    assert_eq!(shell("kill -TERM $$").spawn().unwrap().wait().signal(), Some(15));
    let sleeper = shell("sleep 1000").spawn().unwrap();
    assert_eq!(sleeper.wait_timeout(Duration::from_millis(10)), None);
    sleeper.kill();
    assert_eq!(sleeper.wait().signal(), Some(9));
}

#[test]
fn a_kill_handle_ends_a_wait_on_another_thread() {
    let process = shell("sleep 1000").spawn().unwrap();
    let handle = process.kill_handle();
    let waiter = std::thread::spawn(move || process.wait());
    handle.kill();
    assert_eq!(waiter.join().unwrap().signal(), Some(9));
    // The sandbox is gone now, so this does nothing.
    handle.kill();
}

#[test]
fn the_error_for_a_missing_program_names_it() {
    let error = Sandbox::new(SandboxRootfs::Empty, "/bin/none").spawn().err().unwrap();
    assert!(matches!(error, SandboxError::Execute { .. }));
    assert!(error.to_string().starts_with("cannot execute /bin/none: No such file"), "{error}");
    store_sandbox::check().unwrap();
}

#[test]
fn the_kernels_keyrings_are_out_of_reach() {
    // On x86-64, 248 to 250 are the keyring calls. Their two neighbours must not be blocked.
    let calls = "for (247..251) { syscall($_, -1, 0, 0, 0, 0); print $!{ENOSYS} ? 'n' : 'y' }";
    assert_eq!(output(shell(&format!("perl -e \"{}\"", calls.replace('$', "\\$")))), "ynnny");
}

#[test]
fn the_kernel_stops_a_fork_bomb_even_if_usage_is_not_polled() {
    let mut sandbox = shell(
        "exec perl -e 'for (1..2000) { $child = fork // last; $child or sleep 99; $n++ } print $n < 999'",
    );
    sandbox.limit(SandboxLimits { processes: Some(20), ..SandboxLimits::default() });
    assert_eq!(output(sandbox), "1");
}

#[test]
fn a_symlink_in_the_rootfs_cannot_create_a_mount_point_on_the_host() {
    let rootfs = tempfile::tempdir().unwrap();
    let outside = tempfile::tempdir().unwrap();
    // While the sandbox is being set up, the host's root is mounted at `/host`.
    std::os::unix::fs::symlink(
        format!("/host{}", outside.path().display()),
        rootfs.path().join("etc"),
    )
    .unwrap();
    let mut sandbox = Sandbox::new(SandboxRootfs::ReadOnly(rootfs.path().into()), "/nothing");
    sandbox.mount("/etc/passwd", Mount::Text(Vec::new()));
    assert!(matches!(sandbox.spawn().err(), Some(SandboxError::Setup { .. })));
    assert_eq!(std::fs::read_dir(outside.path()).unwrap().count(), 0);
}
