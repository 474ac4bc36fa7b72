//! Sorts the keys of a service into those that are honoured, those that have no effect, and those that
//! are refused. The tables in `docs/reference/compose.md` follow the lists here.

use crate::error::Result;
use crate::node::Node;
use crate::syntax::scalars;

const HONOURED: &str = "build command configs depends_on deploy entrypoint env_file environment \
    extends extra_hosts group_add healthcheck hostname image links mem_limit network_mode networks \
    ports profiles read_only restart scale secrets shm_size stop_grace_period stop_signal sysctls \
    tmpfs user volumes working_dir container_name";

const WITHOUT_EFFECT: &str = "annotations attach blkio_config cap_add cap_drop cgroup_parent \
    cpu_count cpu_percent cpu_period cpu_quota cpu_rt_period cpu_rt_runtime cpu_shares cpus cpuset \
    develop device_cgroup_rules dns dns_opt dns_search domainname expose init isolation label_file \
    labels logging mem_reservation mem_swappiness memswap_limit oom_kill_disable oom_score_adj \
    pids_limit privileged pull_policy pull_refresh_after security_opt stdin_open storage_opt tty \
    ulimits userns_mode";

/// The spellings of the one platform that machines have.
pub(super) const PLATFORMS: &[&str] = &[
    "linux",
    "amd64",
    "x86_64",
    "linux/amd64",
    "linux/x86_64",
    "linux/amd64/v1",
    "linux/amd64/v2",
];

const NO_DAEMON: &str = "a test has no Docker daemon";
const NO_DEVICES: &str = "a machine has none of the host's devices";
const NO_HOOKS: &str = "lifecycle hooks are not run";
const OWN_NAMESPACES: &str = "a machine shares no namespace with the host or another machine";

/// Each row has a key, the values of the key that are harmless, and the reason to refuse the others.
/// An empty value is always harmless.
const REFUSED: &[(&str, &[&str], &str)] = &[
    ("cgroup", &["private"], OWN_NAMESPACES),
    ("credential_spec", &[], "it applies only to Windows"),
    ("devices", &[], NO_DEVICES),
    ("external_links", &[], "a machine cannot reach containers outside the test"),
    ("gpus", &[], NO_DEVICES),
    ("ipc", &["private", "shareable", "none"], OWN_NAMESPACES),
    ("mac_address", &[], "the test assigns the addresses of machines"),
    ("models", &[], "a test has no model runner"),
    ("network_mode", &["none", "bridge", "default"], OWN_NAMESPACES),
    ("pid", &[], OWN_NAMESPACES),
    ("platform", PLATFORMS, "a machine runs only `linux/amd64`"),
    ("post_start", &[], NO_HOOKS),
    ("pre_start", &[], NO_HOOKS),
    ("pre_stop", &[], NO_HOOKS),
    ("provider", &[], "a test runs no plugins of Docker Compose"),
    ("runtime", &["runc", "crun", "io.containerd.runc.v2"], "a machine has no container runtime"),
    ("use_api_socket", &["false"], NO_DAEMON),
    ("uts", &[], OWN_NAMESPACES),
    ("volumes_from", &[], "machines cannot share volumes"),
];

/// Checks that a service has no unknown keys and no refused keys.
pub(super) fn check(service: &Node) -> Result<()> {
    let refused: Vec<&str> = REFUSED.iter().map(|(key, ..)| *key).collect();
    service.check_keys(&[HONOURED, WITHOUT_EFFECT, &refused.join(" ")].join(" "))?;
    for &(key, harmless, reason) in REFUSED {
        refuse_key(service, key, harmless, reason)?;
    }
    service.read("deploy", check_deploy)?;
    Ok(())
}

/// Refuses `key` in the mapping `node`, unless its value is empty or among the `harmless` values.
pub(super) fn refuse_key(node: &Node, key: &str, harmless: &[&str], reason: &str) -> Result<()> {
    let Some(value) = node.get_nonempty(key) else { return Ok(()) };
    let mut subject = format!("`{key}`");
    if !harmless.is_empty() && value.scalar().is_some() {
        if harmless.contains(&scalars::typed_text(value)?.as_str()) {
            return Ok(());
        }
        subject = format!("the value {} of `{key}`", value.quoted());
    }
    Err(value.error(format!("{subject} is not supported, because {reason}")).with_reset_hint(key))
}

fn check_deploy(deploy: &Node) -> Result<()> {
    deploy.check_keys(
        "endpoint_mode labels mode placement replicas resources restart_policy rollback_config \
         update_config",
    )?;
    let Some(resources) = deploy.get("resources") else { return Ok(()) };
    resources.check_keys("limits reservations")?;
    if let Some(limits) = resources.get("limits") {
        limits.check_keys("cpus memory pids")?;
    }
    if let Some(reservations) = resources.get("reservations") {
        reservations.check_keys("cpus memory devices generic_resources")?;
        refuse_key(reservations, "devices", &[], NO_DEVICES)?;
        refuse_key(reservations, "generic_resources", &[], NO_DEVICES)?;
    }
    Ok(())
}
