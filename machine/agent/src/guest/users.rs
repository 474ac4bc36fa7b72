//! Adds the users and groups that a machine's configuration declares to those that packages have
//! created. It edits the account files in `/etc` directly, because running `useradd` would be slow
//! under emulation.

use std::fs::{self, Permissions};
use std::ops::RangeInclusive;
use std::os::unix::fs::{PermissionsExt, chown};
use std::path::Path;

use store_agent::{Group, User};

use crate::{Agent, OperationContext, Result, accounts, execute};

/// One of the account files, such as `/etc/passwd`. Each row has colon-separated fields, of which
/// the first is a name. In `passwd` and `group`, the third is the ID.
struct AccountFile {
    file: &'static str,
    rows: Vec<Vec<String>>,
}

struct AccountDatabase {
    passwd: AccountFile,
    shadow: AccountFile,
    group: AccountFile,
    gshadow: AccountFile,
}

/// Creates or updates the groups, and then the users.
pub(crate) fn apply(agent: &Agent, groups: &[Group], users: &[User]) -> Result<()> {
    if groups.is_empty() && users.is_empty() {
        return Ok(());
    }
    let [passwd, shadow, group, gshadow] =
        ["/etc/passwd", "/etc/shadow", "/etc/group", "/etc/gshadow"].map(AccountFile::read);
    let mut database = AccountDatabase { passwd, shadow, group, gshadow };
    // Entries with a fixed ID come first, so that their IDs cannot be chosen automatically for
    // another entry.
    let mut groups: Vec<_> = groups.iter().collect();
    let mut users: Vec<_> = users.iter().collect();
    groups.sort_by_key(|group| group.gid.is_none());
    users.sort_by_key(|user| user.uid.is_none());
    for Group { name, gid, system, members } in groups {
        database
            .add_group(name, *gid, *system)
            .context(format_args!("apply users.groups.{name}"))?;
        for member in members {
            database.add_member(name, member)?;
        }
    }
    for user in users {
        database.add_user(agent, user).context(format_args!("apply users.users.{}", user.name))?;
    }
    for table in [database.passwd, database.shadow, database.group, database.gshadow] {
        table.write()?;
    }
    Ok(())
}

impl AccountDatabase {
    /// Creates a group unless it exists, and returns its ID.
    fn add_group(&mut self, name: &str, gid: Option<u32>, system: bool) -> Result<u32> {
        let gid = self.group.choose_id(name, gid, system)?;
        self.group.row(name, "x:0:")[2] = gid.to_string();
        self.gshadow.row(name, "!::");
        Ok(gid)
    }

    fn add_member(&mut self, group: &str, user: &str) -> Result<()> {
        self.group.find(group).ok_or(format!("there is no group '{group}'"))?;
        for table in [&mut self.group, &mut self.gshadow] {
            let members = &mut table.row(group, "!::")[3];
            if !members.split(',').any(|member| member == user) {
                *members = format!("{members},{user}").trim_start_matches(',').to_owned();
            }
        }
        Ok(())
    }

    fn add_user(&mut self, agent: &Agent, user: &User) -> Result<()> {
        let name = &user.name;
        let uid = self.passwd.choose_id(name, user.uid, user.system)?;
        let gid = match (&user.group, self.passwd.find(name)) {
            (Some(group), _) => self.add_group(group, None, user.system)?,
            (None, Some(row)) => row[3].parse().context("read /etc/passwd")?,
            (None, None) => {
                // A new user gets a group of the same name, with the same ID if that is free.
                let can_match_uid =
                    self.group.find(name).is_none() && self.group.name_with_id(uid).is_none();
                self.add_group(name, can_match_uid.then_some(uid), user.system)?
            }
        };
        let hash = match (&user.hashed_password, user.password.as_deref()) {
            (None, Some("")) => Some(String::new()),
            (None, Some(password)) => Some(hash(agent, password)?),
            (hash, _) => hash.clone(),
        };
        let defaults = if user.system {
            "*:0:0::/nonexistent:/usr/sbin/nologin".to_owned()
        } else {
            format!("*:0:0::/home/{name}:/bin/bash")
        };
        let row = self.passwd.row(name, &defaults);
        row[2] = uid.to_string();
        row[3] = gid.to_string();
        for (field, value) in row[4..].iter_mut().zip([&user.description, &user.home, &user.shell])
        {
            if let Some(value) = value {
                field.clone_from(value);
            }
        }
        // Debian has shadow files only if its package `passwd` is installed.
        let password = if self.shadow.rows.is_empty() {
            &mut row[1]
        } else {
            row[1] = "x".into();
            &mut self.shadow.row(name, "*:1:0:99999:7:::")[1]
        };
        if let Some(hash) = hash {
            *password = hash;
        }
        if user.create_home {
            create_home(Path::new(&row[5]), uid, gid).context(format_args!("create {}", row[5]))?;
        }
        for group in &user.extra_groups {
            self.add_member(group, name)?;
        }
        Ok(())
    }
}

impl AccountFile {
    /// Reads an account file. A missing file counts as empty.
    fn read(file: &'static str) -> Self {
        let text = accounts::read(file).unwrap_or_default();
        let rows = text.lines().map(|line| line.split(':').map(str::to_owned).collect::<Vec<_>>());
        Self { file, rows: rows.filter(|row| row.len() >= 4).collect() }
    }

    /// Writes the file back. A file that does not exist is not created.
    fn write(&self) -> Result<()> {
        if !Path::new(self.file).exists() {
            return Ok(());
        }
        let text: String = self.rows.iter().map(|row| row.join(":") + "\n").collect();
        fs::write(self.file, text).context(format_args!("write {}", self.file))
    }

    fn find(&self, name: &str) -> Option<&Vec<String>> {
        self.rows.iter().find(|row| row[0] == name)
    }

    fn name_with_id(&self, id: u32) -> Option<&str> {
        self.rows.iter().find(|row| row[2].parse() == Ok(id)).map(|row| &*row[0])
    }

    /// Returns the row for `name`. If there is none, it is added with `default_fields` after the
    /// name.
    fn row(&mut self, name: &str, default_fields: &str) -> &mut Vec<String> {
        let index = self.rows.iter().position(|row| row[0] == name).unwrap_or_else(|| {
            self.rows.push(
                [name].into_iter().chain(default_fields.split(':')).map(str::to_owned).collect(),
            );
            self.rows.len() - 1
        });
        &mut self.rows[index]
    }

    /// Returns the ID for `name`: the ID that it already has, or else `wanted`, or else a free ID.
    /// Free system IDs are taken from the top of their range.
    fn choose_id(&self, name: &str, wanted: Option<u32>, system: bool) -> Result<u32> {
        let existing = self.find(name).and_then(|row| row[2].parse().ok());
        let range: RangeInclusive<u32> = if system { 100..=999 } else { 1000..=59999 };
        match (wanted, existing) {
            (Some(wanted), Some(existing)) if wanted != existing => Err(format!(
                "a package has already given it the ID {existing}, and its files have that ID too"
            )),
            (_, Some(existing)) => Ok(existing),
            (Some(wanted), None) => match self.name_with_id(wanted) {
                Some(owner) => Err(format!("the ID {wanted} already belongs to {owner}")),
                None => Ok(wanted),
            },
            (None, None) => {
                let mut free = range.filter(|id| self.name_with_id(*id).is_none());
                let id = if system { free.next_back() } else { free.next() };
                id.ok_or("no ID is free".into())
            }
        }
    }
}

/// Hashes a password with Perl, which every Debian system has, and which calls the machine's own
/// `crypt`.
fn hash(agent: &Agent, password: &str) -> Result<String> {
    let mut perl = agent.command("/usr/bin/perl");
    perl.args(["-e", "print crypt($ARGV[0], '$6$rounds=1000$store$')", "--", password]);
    execute::output(agent, perl).context("hash the password")
}

/// Creates a home directory with the files from `/etc/skel`. An existing directory only changes its
/// owner.
fn create_home(home: &Path, uid: u32, gid: u32) -> std::io::Result<()> {
    if home.exists() {
        return chown(home, Some(uid), Some(gid));
    }
    fs::create_dir_all(home)?;
    for entry in fs::read_dir("/etc/skel")?.flatten().filter(|entry| entry.path().is_file()) {
        fs::copy(entry.path(), home.join(entry.file_name()))?;
        chown(home.join(entry.file_name()), Some(uid), Some(gid))?;
    }
    fs::set_permissions(home, Permissions::from_mode(0o700))?;
    chown(home, Some(uid), Some(gid))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn table(lines: &[&str]) -> AccountFile {
        let rows = lines.iter().map(|line| line.split(':').map(str::to_owned).collect());
        AccountFile { file: "", rows: rows.collect() }
    }

    #[test]
    fn free_ids_come_from_opposite_ends_of_the_two_ranges() {
        let groups = table(&["a:x:999:", "b:x:1000:"]);
        assert_eq!(groups.choose_id("new", None, true), Ok(998));
        assert_eq!(groups.choose_id("new", None, false), Ok(1001));
        assert_eq!(groups.choose_id("a", None, false), Ok(999));
    }

    #[test]
    fn a_fixed_id_may_neither_renumber_nor_collide() {
        let groups = table(&["a:x:999:"]);
        assert!(groups.choose_id("a", Some(5), true).is_err());
        assert!(groups.choose_id("new", Some(999), true).is_err());
    }

    #[test]
    fn a_member_is_added_once() {
        let mut database = AccountDatabase {
            passwd: table(&[]),
            shadow: table(&[]),
            group: table(&["sudo:x:27:"]),
            gshadow: table(&[]),
        };
        for user in ["ann", "bob", "ann"] {
            database.add_member("sudo", user).unwrap();
        }
        assert_eq!(database.group.rows[0][3], "ann,bob");
        assert!(database.add_member("missing", "ann").is_err());
    }
}
