//! Adds the declared users and groups to those that packages have made.

use std::fs::{self, Permissions};
use std::ops::RangeInclusive;
use std::os::unix::fs::{PermissionsExt, chown};
use std::path::Path;

use store_agent::{Group, User};

use crate::{Agent, Context, Result, accounts, execute};

/// One of the files in `/etc` that have a line for each name, with colons between the fields.
struct Table {
    file: &'static str,
    rows: Vec<Vec<String>>,
}

struct Accounts {
    passwd: Table,
    shadow: Table,
    group: Table,
    gshadow: Table,
}

pub(crate) fn apply(agent: &Agent, groups: &[Group], users: &[User]) -> Result<()> {
    if groups.is_empty() && users.is_empty() {
        return Ok(());
    }
    let [passwd, shadow, group, gshadow] =
        ["/etc/passwd", "/etc/shadow", "/etc/group", "/etc/gshadow"].map(Table::read);
    let mut all = Accounts { passwd, shadow, group, gshadow };
    // Those with a number of their own come first, so that no other takes it.
    let (mut groups, mut users): (Vec<_>, Vec<_>) =
        (groups.iter().collect(), users.iter().collect());
    groups.sort_by_key(|group| group.gid.is_none());
    users.sort_by_key(|user| user.uid.is_none());
    for Group { name, gid, system, members } in groups {
        all.add_group(name, *gid, *system).to(format_args!("apply users.groups.{name}"))?;
        members.iter().try_for_each(|member| all.join(name, member))?;
    }
    for user in users {
        all.add_user(agent, user).to(format_args!("apply users.users.{}", user.name))?;
    }
    [all.passwd, all.shadow, all.group, all.gshadow].iter().try_for_each(Table::write)
}

impl Accounts {
    fn add_group(&mut self, name: &str, gid: Option<u32>, system: bool) -> Result<u32> {
        let gid = self.group.number(name, gid, system)?;
        self.group.row(name, "x:0:")[2] = gid.to_string();
        self.gshadow.row(name, "!::");
        Ok(gid)
    }

    fn join(&mut self, group: &str, user: &str) -> Result<()> {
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
        let uid = self.passwd.number(name, user.uid, user.system)?;
        let gid = match (&user.group, self.passwd.find(name)) {
            (Some(group), _) => self.add_group(group, None, user.system)?,
            (None, Some(row)) => row[3].parse().to("read /etc/passwd")?,
            (None, None) => {
                let twin = self.group.find(name).is_none() && self.group.holder(uid).is_none();
                self.add_group(name, twin.then_some(uid), user.system)?
            }
        };
        let hash = match (&user.hashed_password, user.password.as_deref()) {
            (None, Some("")) => Some(String::new()),
            (None, Some(password)) => Some(hash(agent, password)?),
            (hash, _) => hash.clone(),
        };
        let defaults = match user.system {
            true => "*:0:0::/nonexistent:/usr/sbin/nologin".to_owned(),
            false => format!("*:0:0::/home/{name}:/bin/bash"),
        };
        let row = self.passwd.row(name, &defaults);
        (row[2], row[3]) = (uid.to_string(), gid.to_string());
        for (field, value) in row[4..].iter_mut().zip([&user.description, &user.home, &user.shell])
        {
            value.iter().for_each(|value| field.clone_from(value));
        }
        // Debian keeps shadow files only once its package `passwd` is installed.
        let password = match self.shadow.rows.is_empty() {
            true => &mut row[1],
            false => {
                row[1] = "x".into();
                &mut self.shadow.row(name, "*:1:0:99999:7:::")[1]
            }
        };
        hash.into_iter().for_each(|hash| *password = hash);
        if user.create_home {
            create_home(Path::new(&row[5]), uid, gid).to(format_args!("create {}", row[5]))?;
        }
        user.extra_groups.iter().try_for_each(|group| self.join(group, name))
    }
}

impl Table {
    fn read(file: &'static str) -> Self {
        let text = accounts::read(file).unwrap_or_default();
        let rows = text.lines().map(|line| line.split(':').map(str::to_owned).collect::<Vec<_>>());
        Self { file, rows: rows.filter(|row| row.len() >= 4).collect() }
    }

    fn write(&self) -> Result<()> {
        let text: String = self.rows.iter().map(|row| row.join(":") + "\n").collect();
        let exists = Path::new(self.file).exists();
        if exists {
            fs::write(self.file, text).to(format_args!("write {}", self.file))
        } else {
            Ok(())
        }
    }

    fn find(&self, name: &str) -> Option<&Vec<String>> {
        self.rows.iter().find(|row| row[0] == name)
    }

    fn holder(&self, number: u32) -> Option<&str> {
        self.rows.iter().find(|row| row[2].parse() == Ok(number)).map(|row| &*row[0])
    }

    /// The row of this name. A new one gets the `other` fields.
    fn row(&mut self, name: &str, other: &str) -> &mut Vec<String> {
        let at = self.rows.iter().position(|row| row[0] == name).unwrap_or_else(|| {
            self.rows.push([name].into_iter().chain(other.split(':')).map(str::to_owned).collect());
            self.rows.len() - 1
        });
        &mut self.rows[at]
    }

    /// The number that a name is to have.
    fn number(&self, name: &str, wanted: Option<u32>, system: bool) -> Result<u32> {
        let present = self.find(name).and_then(|row| row[2].parse().ok());
        let range: RangeInclusive<u32> = if system { 100..=999 } else { 1000..=59999 };
        match (wanted, present) {
            (Some(wanted), Some(present)) if wanted != present => {
                Err(format!("a package has given it the number {present}, and files to match"))
            }
            (_, Some(present)) => Ok(present),
            (Some(wanted), None) => {
                self.holder(wanted).map_or(Ok(wanted), |it| Err(format!("{wanted} is {it}'s")))
            }
            (None, None) => {
                let mut free = range.filter(|number| self.holder(*number).is_none());
                if system { free.next_back() } else { free.next() }
                    .ok_or("no number is free".into())
            }
        }
    }
}

/// Every Debian has Perl, and with it the C library's `crypt`.
fn hash(agent: &Agent, password: &str) -> Result<String> {
    let mut perl = agent.command("/usr/bin/perl");
    perl.args(["-e", "print crypt($ARGV[0], '$6$rounds=1000$store$')", "--", password]);
    execute::output(agent, perl).to("hash the password")
}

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
