//! What makes a machine itself. The Nix library writes it as JSON, in `lib/test/manifest.nix`.

use std::collections::BTreeMap;
use std::net::IpAddr;

use serde::{Deserialize, Serialize};

/// In the order in which it is applied.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Setup {
    pub host_name: String,
    pub groups: Vec<Group>,
    pub users: Vec<User>,
    pub files: Vec<File>,
    /// The program that loads kernel modules.
    pub modprobe: String,
    pub modules: Vec<String>,
    /// The network cards in their order, then what lies on them.
    pub interfaces: Vec<Interface>,
    pub routes: Vec<Route>,
    /// Paths under `/proc/sys`, with their values.
    pub sysctl: BTreeMap<String, String>,
    pub scripts: Vec<Script>,
    /// Those that the agent supervises, in the order in which they start.
    pub jobs: Vec<Job>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Group {
    pub name: String,
    pub gid: Option<u32>,
    pub system: bool,
    pub members: Vec<String>,
}

/// What is left open stays as a package has made it, or else gets Debian's default.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct User {
    pub name: String,
    pub uid: Option<u32>,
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

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct File {
    pub path: String,
    pub content: Content,
    /// A user and a group, each by name or number. Without them it is root's.
    pub owner: Option<(String, String)>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub enum Content {
    Text {
        text: String,
        mode: u32,
    },
    Copy {
        source: String,
        mode: u32,
    },
    Link(String),
    LinkIfAbsent(String),
    /// A unit of systemd's. If a package has one of this name, it is added to that.
    Unit(String),
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Interface {
    pub name: String,
    pub device: Device,
    pub mac: Option<[u8; 6]>,
    pub mtu: Option<u32>,
    /// Each with the length of its prefix.
    pub addresses: Vec<(String, u8)>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub enum Device {
    /// From 0.
    Card(u32),
    /// 802.1Q frames on another interface.
    Tagged { parent: String, id: u16 },
    /// One that the kernel has made, such as `lo`.
    Present,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Neighbour {
    pub interface: String,
    pub address: IpAddr,
    pub mac: [u8; 6],
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Route {
    pub to: (String, u8),
    pub via: Option<String>,
    pub interface: Option<String>,
    pub metric: Option<u32>,
}

/// A line of bash that has to succeed before anything starts.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Script {
    /// The option that it stands for.
    pub name: String,
    pub text: String,
    /// It runs at the first boot alone.
    pub once: bool,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Job {
    pub name: String,
    pub command: Vec<String>,
    pub user: String,
    pub environment: BTreeMap<String, String>,
    pub restart: Restart,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Restart {
    No,
    OnFailure,
    Always,
}

impl Interface {
    pub fn ip_addresses(&self) -> impl Iterator<Item = IpAddr> {
        self.addresses.iter().filter_map(|(address, _)| address.parse().ok())
    }
}
