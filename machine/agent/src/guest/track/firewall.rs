//! Reads the firewall's state for the change tracker: nftables, which also holds the rules of
//! `iptables-nft`, the tables of `iptables-legacy`, and IP sets.
//!
//! Handles and packet counters are left out, so that loading the same rules again is not a change.
//! The numbers of messages and attributes come from the kernel's headers in `linux/netfilter*/`.
//!
//! The *change tracker* scans a machine before and after each run of a configuration script, so
//! that `store converge` can report what the script changes. A *fact* is one thing that a scan
//! finds, with a hash of its state.

use std::collections::{BTreeMap, HashMap};
use std::os::fd::{AsRawFd, OwnedFd};
use std::path::Path;
use std::{fs, io};

use rustix::net::{AddressFamily, SocketFlags, SocketType, netlink};
use store_agent::tracking::Subject;

use super::dump::{self, DumpSocket, DumpedObject, attributes, find, u16_at, u32_at, without};
use super::fact::{Fact, digest, rows};
use crate::netlink::attribute;

/// The first attribute of every nftables object is the name of its table.
const NFTA_TABLE: u16 = 1;
const NFTA_TABLE_FLAGS: u16 = 2;
const NFTA_CHAIN_NAME: u16 = 3;
/// A chain's hook, policy, type and flags.
const CHAIN_SETTINGS: [u16; 4] = [4, 5, 7, 10];
const NFTA_RULE_CHAIN: u16 = 2;
const NFTA_RULE_EXPRESSIONS: u16 = 4;
const NFTA_RULE_USERDATA: u16 = 7;
const NFTA_EXPR_NAME: u16 = 1;
const NFTA_EXPR_DATA: u16 = 2;
/// The name of a set, a stateful object or a flowtable.
const NFTA_NAME: u16 = 2;
const NFTA_SET_FLAGS: u16 = 3;
/// A set's flags, the types and lengths of its keys and values, and its timeout.
const SET_SETTINGS: [u16; 6] = [3, 4, 5, 6, 7, 11];
const NFTA_SET_ELEM_LIST_ELEMENTS: u16 = 3;
/// An element's key, value, flags, timeout, comment, object and end of range.
const ELEMENT_SETTINGS: [u16; 7] = [1, 2, 3, 4, 6, 9, 10];
const NFTA_OBJ_TYPE: u16 = 3;
const NFTA_OBJ_DATA: u16 = 4;
const NFT_OBJECT_COUNTER: u32 = 1;
const NFT_OBJECT_QUOTA: u32 = 2;
const NFTA_QUOTA_BYTES: u16 = 1;
const NFTA_FLOWTABLE_HOOK: u16 = 3;
const NFT_MSG_GETFLOWTABLE: i32 = 23;

const IPSET_CMD_LIST: i32 = 7;
const IPSET_ATTR_PROTOCOL: u16 = 1;
const IPSET_ATTR_SETNAME: u16 = 2;
const IPSET_ATTR_TYPENAME: u16 = 3;
const IPSET_ATTR_ADT: u16 = 8;
const IPSET_PROTOCOL_MIN: u8 = 6;
/// An entry's remaining time, its counters of bytes and packets, and their padding.
const IPSET_VOLATILE: [u16; 4] = [6, 24, 25, 30];

/// Describes the socket options through which one of the legacy programs, such as
/// `iptables-legacy`, reads its tables.
struct LegacyTool {
    program: &'static str,
    /// The file in `/proc/net` that lists the tables.
    list: &'static str,
    family: AddressFamily,
    level: i32,
    /// `IPT_SO_GET_INFO` or its equivalent. The option with the next higher number reads the
    /// entries.
    get_info: i32,
    /// The size of `struct ipt_getinfo` or its equivalent.
    info_size: usize,
    /// The size of `struct ipt_entry` or its equivalent.
    entry_size: usize,
    /// Where an entry has its `next_offset`, which is its size with its matches and its target.
    next_offset: usize,
}

const LEGACY_TOOLS: [LegacyTool; 3] = [
    LegacyTool {
        program: "iptables",
        list: "ip_tables_names",
        family: AddressFamily::INET,
        level: libc::IPPROTO_IP,
        get_info: 64,
        info_size: 84,
        entry_size: 112,
        next_offset: 90,
    },
    LegacyTool {
        program: "ip6tables",
        list: "ip6_tables_names",
        family: AddressFamily::INET6,
        level: libc::IPPROTO_IPV6,
        get_info: 64,
        info_size: 84,
        entry_size: 168,
        next_offset: 142,
    },
    LegacyTool {
        program: "arptables",
        list: "arp_tables_names",
        family: AddressFamily::INET,
        level: libc::IPPROTO_IP,
        get_info: 96,
        info_size: 68,
        entry_size: 192,
        next_offset: 166,
    },
];

/// Returns a fact for each table, chain, set and stateful object.
pub(super) fn read() -> io::Result<Vec<Fact>> {
    let mut facts = Vec::new();
    if can_query("nf_tables") {
        facts.extend(nftables(&DumpSocket::open(Some(netlink::NETFILTER))?)?);
    }
    if can_query("ip_set") {
        facts.extend(ip_sets(&DumpSocket::open(Some(netlink::NETFILTER))?)?);
    }
    for legacy in &LEGACY_TOOLS {
        let tables = match fs::read_to_string(format!("/proc/net/{}", legacy.list)) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => continue,
            tables => tables?,
        };
        for table in tables.lines() {
            facts.extend(legacy.table(table)?);
        }
    }
    Ok(facts)
}

/// Returns whether the kernel module `module` can be queried without side effects. A request would
/// make the kernel load the module, and a module that is not loaded has no rules anyway. If
/// nfnetlink is built into the kernel, `module` may be built in too, so it is queried regardless.
fn can_query(module: &str) -> bool {
    let is_loaded = |name| Path::new(&format!("/sys/module/{name}/initstate")).exists();
    let has_nfnetlink = || {
        let protocols = rows("/proc/net/netlink", |row| row.get(1)?.parse::<i32>().ok());
        protocols.contains(&libc::NETLINK_NETFILTER)
    };
    is_loaded(module) || !is_loaded("nfnetlink") && has_nfnetlink()
}

/// Dumps the objects of a netfilter subsystem. The request starts with a `struct nfgenmsg`, in
/// which the family 0 stands for all families.
fn list(
    socket: &DumpSocket,
    (subsystem, message): (i32, i32),
    family: u8,
    filter: &[u8],
) -> io::Result<Vec<DumpedObject>> {
    socket.dump((subsystem << 8 | message) as u16, &[family, 0, 0, 0], filter)
}

fn nftables(socket: &DumpSocket) -> io::Result<Vec<Fact>> {
    let list_all = |message| list(socket, (libc::NFNL_SUBSYS_NFTABLES, message), 0, &[]);
    let mut facts = Vec::new();
    for table in list_all(libc::NFT_MSG_GETTABLE)? {
        let name = format!("table {}", table_of(&table));
        facts.push(Fact::new(Subject::Firewall, name, table.get(NFTA_TABLE_FLAGS)));
    }
    if facts.is_empty() {
        return Ok(facts);
    }

    // A list that is written inside a rule becomes a set with a generated name.
    let mut anonymous_sets = HashMap::new();
    for set in list_all(libc::NFT_MSG_GETSET)? {
        let flags = u32::from_be(u32_at(set.get(NFTA_SET_FLAGS), 0)) as i32;
        let mut elements = Vec::new();
        // The elements of a dynamic set are skipped, because network traffic adds them.
        if flags & libc::NFT_SET_EVAL == 0 {
            elements = elements_of(socket, &set)?;
        }
        let state = digest((set.only(&SET_SETTINGS), &elements));
        if flags & libc::NFT_SET_ANONYMOUS != 0 {
            anonymous_sets.insert((table_of(&set), set.get(NFTA_NAME).to_vec()), state);
        } else {
            let name = format!("set {} {}", table_of(&set), set.text(NFTA_NAME));
            facts.push(Fact::new(Subject::Firewall, name, state));
        }
    }

    let mut rules = HashMap::<_, Vec<u64>>::new();
    for rule in list_all(libc::NFT_MSG_GETRULE)? {
        let chain = (table_of(&rule), rule.text(NFTA_RULE_CHAIN));
        rules.entry(chain).or_default().push(rule_digest(&rule, &anonymous_sets));
    }
    for chain in list_all(libc::NFT_MSG_GETCHAIN)? {
        let key = (table_of(&chain), chain.text(NFTA_CHAIN_NAME));
        let rules = rules.remove(&key).unwrap_or_default();
        let name = format!("chain {} {}", key.0, key.1);
        let fact = Fact::new(Subject::Firewall, name, (chain.only(&CHAIN_SETTINGS), &rules));
        facts.push(fact.with_summary(count_rules(rules.len())));
    }

    for object in list_all(libc::NFT_MSG_GETOBJ)? {
        let kind = u32::from_be(u32_at(object.get(NFTA_OBJ_TYPE), 0));
        let settings = match kind {
            NFT_OBJECT_COUNTER => &[],
            NFT_OBJECT_QUOTA => find(object.get(NFTA_OBJ_DATA), NFTA_QUOTA_BYTES),
            _ => object.get(NFTA_OBJ_DATA),
        };
        let name = format!("object {} {}", table_of(&object), object.text(NFTA_NAME));
        facts.push(Fact::new(Subject::Firewall, name, (kind, settings)));
    }
    for flowtable in list_all(NFT_MSG_GETFLOWTABLE)? {
        let name = format!("flowtable {} {}", table_of(&flowtable), flowtable.text(NFTA_NAME));
        facts.push(Fact::new(Subject::Firewall, name, flowtable.get(NFTA_FLOWTABLE_HOOK)));
    }
    Ok(facts)
}

/// Returns the family and the name of an object's table, as `nft` prints them.
fn table_of(object: &DumpedObject) -> String {
    let family = match i32::from(object.header[0]) {
        libc::NFPROTO_INET => "inet",
        libc::NFPROTO_IPV4 => "ip",
        libc::NFPROTO_IPV6 => "ip6",
        libc::NFPROTO_ARP => "arp",
        libc::NFPROTO_BRIDGE => "bridge",
        _ => "netdev",
    };
    format!("{family} {}", object.text(NFTA_TABLE))
}

/// Returns the digests of a set's elements. They are sorted, because the kernel lists a hash table
/// in a random order.
fn elements_of(socket: &DumpSocket, set: &DumpedObject) -> io::Result<Vec<u64>> {
    let filter = [NFTA_TABLE, NFTA_NAME].map(|kind| attribute(kind, set.get(kind))).concat();
    let request = (libc::NFNL_SUBSYS_NFTABLES, libc::NFT_MSG_GETSETELEM);
    let mut elements = Vec::new();
    for part in list(socket, request, set.header[0], &filter)? {
        for (_, element) in attributes(part.get(NFTA_SET_ELEM_LIST_ELEMENTS)) {
            elements.push(digest(ELEMENT_SETTINGS.map(|kind| find(element, kind))));
        }
    }
    elements.sort_unstable();
    Ok(elements)
}

/// Hashes a rule without its counters. The generated name of an anonymous set is replaced by the
/// digest of the set's contents, from `anonymous_sets`.
fn rule_digest(rule: &DumpedObject, anonymous_sets: &HashMap<(String, Vec<u8>), u64>) -> u64 {
    let mut parts = vec![digest(rule.get(NFTA_RULE_USERDATA))];
    for (_, expression) in attributes(rule.get(NFTA_RULE_EXPRESSIONS)) {
        let name = dump::text(find(expression, NFTA_EXPR_NAME));
        parts.push(digest(&name));
        for (kind, value) in attributes(find(expression, NFTA_EXPR_DATA)) {
            let counts_packets = match &*name {
                "counter" | "last" => true,
                "quota" => kind != NFTA_QUOTA_BYTES,
                _ => false,
            };
            if !counts_packets {
                let set = anonymous_sets.get(&(table_of(rule), value.to_vec()));
                parts.push(set.copied().unwrap_or_else(|| digest((kind, value))));
            }
        }
    }
    digest(parts)
}

fn ip_sets(socket: &DumpSocket) -> io::Result<Vec<Fact>> {
    let version = attribute(IPSET_ATTR_PROTOCOL, &[IPSET_PROTOCOL_MIN]);
    // A large set takes several messages, of which only the first has its type.
    let mut sets = BTreeMap::<String, (String, Vec<u64>)>::new();
    for part in list(socket, (libc::NFNL_SUBSYS_IPSET, IPSET_CMD_LIST), 0, &version)? {
        let (kind, entries) = sets.entry(part.text(IPSET_ATTR_SETNAME)).or_default();
        kind.push_str(&part.text(IPSET_ATTR_TYPENAME));
        for (_, entry) in attributes(part.get(IPSET_ATTR_ADT)) {
            entries.push(digest(without(entry, &IPSET_VOLATILE)));
        }
    }
    let facts = sets.into_iter().map(|(name, (kind, mut entries))| {
        entries.sort_unstable();
        Fact::new(Subject::Firewall, format!("ipset {name}"), (kind, entries))
    });
    Ok(facts.collect())
}

impl LegacyTool {
    /// Reads one table. Returns `None` if it has no rules and accepts everything, because merely
    /// listing a table creates it in that state.
    fn table(&self, name: &str) -> io::Result<Option<Fact>> {
        const NAME_SIZE: usize = 32;
        /// The size of `struct ipt_get_entries`: a name, a size and padding.
        const ENTRIES_HEADER: usize = 40;
        /// The size of the two counters that end a `struct ipt_entry`.
        const COUNTERS: usize = 16;
        /// The verdict of a standard target, which is followed by four bytes of padding.
        const ACCEPT: u32 = (-libc::NF_ACCEPT - 1) as u32;

        let socket =
            rustix::net::socket_with(self.family, SocketType::DGRAM, SocketFlags::CLOEXEC, None)?;
        let mut info = name.as_bytes().to_vec();
        info.resize(self.info_size, 0);
        self.get_option(&socket, self.get_info, &mut info)?;
        let hooks = u32_at(&info, NAME_SIZE).count_ones() as usize;
        let size = u32_at(&info, self.info_size - 4);

        let mut table = [&info[..NAME_SIZE], &size.to_ne_bytes()].concat();
        table.resize(ENTRIES_HEADER + size as usize, 0);
        self.get_option(&socket, self.get_info + 1, &mut table)?;

        let mut rest = &table[ENTRIES_HEADER..];
        let mut entries = Vec::new();
        let mut accepting = 0;
        while let Some((entry, after)) =
            rest.split_at_checked(u16_at(rest, self.next_offset).into())
            && entry.len() > self.entry_size
        {
            entries.push((&entry[..self.entry_size - COUNTERS], &entry[self.entry_size..]));
            accepting += usize::from(u32_at(entry, entry.len() - 8) == ACCEPT);
            rest = after;
        }
        // Each hook has an entry for its policy, and one more entry ends the table.
        let rules = entries.len().saturating_sub(hooks + 1);
        if rules == 0 && accepting == hooks {
            return Ok(None);
        }
        let fact = Fact::new(Subject::Firewall, format!("{}-legacy {name}", self.program), entries);
        Ok(Some(fact.with_summary(count_rules(rules))))
    }

    fn get_option(&self, socket: &OwnedFd, option: i32, buffer: &mut [u8]) -> io::Result<()> {
        let pointer = buffer.as_mut_ptr().cast();
        let mut length = buffer.len() as libc::socklen_t;
        // SAFETY: the kernel reads and writes at most `length` bytes at `pointer`.
        let status = unsafe {
            libc::getsockopt(socket.as_raw_fd(), self.level, option, pointer, &mut length)
        };
        if status == 0 { Ok(()) } else { Err(io::Error::last_os_error()) }
    }
}

fn count_rules(count: usize) -> String {
    format!("{count} rule{}", if count == 1 { "" } else { "s" })
}
