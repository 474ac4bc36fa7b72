//! The configuration that the agent applies to a machine while it boots: host name, users, files,
//! network and jobs. The *agent* is our program that is the machine's init process. A *job* is a
//! background program.
//!
//! `lib/test/manifest.nix` writes the configuration as JSON, so the names of fields and variants
//! must match that file.

use std::collections::BTreeMap;
use std::net::IpAddr;

use serde::{Deserialize, Serialize};

use crate::Job;

/// A machine's configuration. The agent applies the fields in this order.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Setup {
    pub host_name: String,
    pub groups: Vec<Group>,
    pub users: Vec<User>,
    pub files: Vec<DeclaredFile>,
    /// The program that loads kernel modules.
    pub modprobe: String,
    /// The kernel modules to load.
    pub modules: Vec<String>,
    /// The Ethernet devices in their order, followed by the interfaces that are built on them.
    pub interfaces: Vec<Interface>,
    pub routes: Vec<Route>,
    /// Paths relative to `/proc/sys`, with the values to write.
    pub sysctl: BTreeMap<String, String>,
    /// These are sorted by their paths.
    pub volumes: Vec<VolumeMount>,
    pub scripts: Vec<SetupScript>,
    /// The jobs, each after the jobs that it waits for. With systemd, this is empty if systemd can start
    /// all the jobs by itself, and nothing waits for any of them.
    pub jobs: Vec<Job>,
}

/// A group to create or extend.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Group {
    pub name: String,
    pub gid: Option<u32>,
    /// Whether an automatically chosen ID comes from the system range, below 1000.
    pub system: bool,
    pub members: Vec<String>,
}

/// A user to create or modify. A field that is `None` keeps the value that a package gave the user,
/// or else gets Debian's default.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct User {
    pub name: String,
    pub uid: Option<u32>,
    /// Whether this is a system user, which by default has an ID below 1000, no home and no shell.
    pub system: bool,
    pub group: Option<String>,
    pub extra_groups: Vec<String>,
    pub description: Option<String>,
    pub home: Option<String>,
    pub create_home: bool,
    pub shell: Option<String>,
    pub password: Option<String>,
    pub hashed_password: Option<String>,
}

/// A file that the machine's configuration declares.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct DeclaredFile {
    pub path: String,
    pub content: FileContent,
    /// The user and the group, each as a name or a number. The default is root.
    pub owner: Option<(String, String)>,
}

/// What to create at the path of a declared file.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub enum FileContent {
    Text {
        text: String,
        mode: u32,
    },
    /// A copy of the file at `source` in the machine.
    Copy {
        source: String,
        mode: u32,
    },
    /// A symbolic link to this target.
    Link(String),
    /// A symbolic link to this target, unless something already exists at the path.
    LinkIfAbsent(String),
    /// The text of a systemd unit. If a package has a unit of the same name, the text becomes a
    /// drop-in for it.
    Unit(String),
}

/// The configuration of a network interface.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Interface {
    pub name: String,
    pub device: Device,
    pub mac: Option<[u8; 6]>,
    pub mtu: Option<u32>,
    /// The IP addresses, each with its prefix length.
    pub addresses: Vec<(String, u8)>,
}

/// The device behind a network interface.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub enum Device {
    /// The machine's Ethernet device with this index, counted from 0.
    #[serde(rename = "card")]
    Ethernet(u32),
    /// An 802.1Q VLAN with this ID on the interface `parent`.
    Tagged { parent: String, id: u16 },
    /// An interface that the kernel has already created, such as `lo`.
    Present,
}

/// An entry of the kernel's neighbour table, which maps IP addresses to MAC addresses.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Neighbour {
    pub interface: String,
    pub address: IpAddr,
    pub mac: [u8; 6],
}

/// A static route.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Route {
    /// The destination network and its prefix length.
    pub to: (String, u8),
    /// The address of the gateway.
    pub via: Option<String>,
    pub interface: Option<String>,
    pub metric: Option<u32>,
}

/// A bash script that must succeed before any job or service starts.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct SetupScript {
    /// The Nix option that the script comes from, for error messages.
    pub name: String,
    pub text: String,
    /// Whether the script runs only at the first boot.
    pub once: bool,
}

/// A mount point of a machine that runs a container image.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct VolumeMount {
    pub path: String,
    pub read_only: bool,
    /// The mount options of a tmpfs. With `None`, the root file system's own files stay at `path`.
    pub tmpfs: Option<String>,
}

/// What all commands and jobs of a machine start with.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct CommandEnvironment {
    pub variables: BTreeMap<String, String>,
    /// This is set if the machine's root file system is a container image.
    pub image: Option<ImageEnvironment>,
}

/// How commands run in a container image, which need not have a shell.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct ImageEnvironment {
    /// A directory with a statically linked `bash`, and with BusyBox's programs.
    pub tools: String,
    /// The image's working directory.
    pub directory: String,
}

impl Interface {
    /// Returns the interface's addresses, skipping any that do not parse.
    pub fn ip_addresses(&self) -> impl Iterator<Item = IpAddr> {
        self.addresses.iter().filter_map(|(address, _)| address.parse().ok())
    }
}
