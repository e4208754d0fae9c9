//! `users`. An account that the host has already gets keys and sudo rules, and is otherwise left as it is.

use std::fs::DirBuilder;
use std::io;
use std::os::unix::fs::{DirBuilderExt, MetadataExt, lchown};
use std::path::{Path, PathBuf};

use nix::unistd::{Gid, Group, User};

use super::changes::{Change, Changes, mounts_around};
use crate::agent::cloud_config::{Error, entry::Entry, yaml::Node};
use crate::agent::host::{Actor, AddedLine, FileWrite, Owner, disk, resolve_links};

/// Those of Cluster API's User.
const KEYS: [&str; 11] = [
    "name",
    "gecos",
    "groups",
    "homedir",
    "inactive",
    "lock_passwd",
    "passwd",
    "primary_group",
    "shell",
    "sudo",
    "ssh_authorized_keys",
];
const SUDOERS: &str = "/etc/sudoers";
const SUDO_DIRECTORY: &str = "/etc/sudoers.d";
const SUDO_RULES: &str = "/etc/sudoers.d/90-byoh-users";

/// One broken file can take sudo away from everyone.
const CHECK_SUDO_RULES: &str = r#"
command -v visudo >/dev/null || exit 0
rules=$(mktemp) || exit
trap 'rm -f "$rules"' EXIT
printf '%s\n' "$1" >"$rules" && visudo -c -f "$rules""#;
const LABEL: &str = r#"! command -v restorecon >/dev/null || restorecon -R "$1" || true"#;

#[derive(Clone, Default)]
pub(in super::super) struct Account {
    pub name: String,
    /// For useradd.
    pub options: Vec<String>,
    /// Made if they are missing.
    groups: Vec<String>,
    home: Option<PathBuf>,
    /// As /etc/shadow has it.
    password: Option<String>,
    pub sudo_rules: Vec<String>,
    keys: Vec<String>,
}

pub(super) fn parse(entries: &[Node]) -> Result<Vec<Account>, Error> {
    let account = |(index, node): (usize, &Node)| {
        let named = node.text().map(|_| Node::Map(vec![("name".into(), node.clone())]));
        Account::read(&Entry::new(format!("users[{index}]"), named.as_ref().unwrap_or(node), &KEYS)?)
    };
    entries.iter().enumerate().map(account).collect()
}

/// Also safe as a word in sudoers and as an argument.
fn is_name(name: &str) -> bool {
    let is_allowed = |c: char| c.is_ascii_alphanumeric() || "_-.@".contains(c);
    (1..=32).contains(&name.len()) && name.chars().all(is_allowed) && !name.starts_with(['-', '.', '@'])
}

impl Account {
    fn read(entry: &Entry) -> Result<Self, Error> {
        let field = |key| match entry.text(key)?.map(str::trim).filter(|text| !text.is_empty()) {
            Some(text) if text.contains(|c: char| c == ':' || c.is_control()) => {
                Err(entry.invalid(key, "must be one line without a colon"))
            }
            text => Ok(text.map(String::from)),
        };
        let not_a_name = |key| entry.invalid(key, "must be a name of up to 32 letters, digits, '_', '-' and '.'");
        let name = field("name")?.filter(|name| is_name(name) && name != "ALL" && name.parse::<u64>().is_err());
        let name = name.ok_or_else(|| not_a_name("name"))?;
        if name == "default" {
            return Err(entry.invalid("name", "asks for a cloud image's default user, which a host lacks; name one"));
        }
        let groups = entry.lines("groups")?.join(",");
        let groups: Vec<_> = groups.split(',').map(str::trim).filter(|it| !it.is_empty()).map(String::from).collect();
        let primary_group = field("primary_group")?;
        for (key, names) in [("groups", &groups[..]), ("primary_group", primary_group.as_slice())] {
            names.iter().all(|name| is_name(name)).then_some(()).ok_or_else(|| not_a_name(key))?;
        }
        let home = field("homedir")?;
        if home.as_ref().is_some_and(|home| !home.starts_with('/')) {
            return Err(entry.invalid("homedir", "must start with /"));
        }
        // cloud-init takes a number of days, and passes over the true or false that Cluster API gives.
        let inactive_days = field("inactive")?.filter(|days| days.parse::<i32>().is_ok());
        if inactive_days.is_none() {
            entry.flag("inactive", false)?;
        }
        let options = [
            ("--comment", field("gecos")?),
            ("--groups", Some(groups.join(",")).filter(|groups| !groups.is_empty())),
            ("--home", home.clone()),
            ("--inactive", inactive_days),
            ("--gid", primary_group.clone()),
            ("--shell", field("shell")?),
        ];
        let lock = if entry.flag("lock_passwd", true)? { "!" } else { "" };
        let has_no_sudo = entry.flag("sudo", true) == Ok(false);
        let sudo = if has_no_sudo { Vec::new() } else { entry.lines("sudo")? };
        Ok(Self {
            options: options
                .into_iter()
                .filter_map(|(option, value)| Some([option.into(), value?]))
                .flatten()
                .collect(),
            groups: groups.into_iter().chain(primary_group).collect(),
            home: home.map(PathBuf::from),
            password: field("passwd")?.map(|hash| format!("{lock}{hash}")),
            sudo_rules: sudo.iter().map(|rule| format!("{name} {rule}")).collect(),
            keys: entry.lines("ssh_authorized_keys")?,
            name,
        })
    }

    /// Whether `owner` names this account, or a group that comes with it. Root is on every host.
    pub fn may_create(&self, owner: &Owner) -> bool {
        let is_new = |name: &String| name != "root" && (*name == self.name || self.groups.contains(name));
        owner.user.iter().chain(&owner.group).any(is_new)
    }

    pub(super) async fn apply(&self, changes: &Changes<'_>) -> io::Result<()> {
        let is_new = User::from_name(&self.name)?.is_none();
        if is_new {
            self.create(changes).await?;
        }
        if !self.sudo_rules.is_empty() {
            self.allow_sudo(changes).await?;
        }
        if !self.keys.is_empty() {
            self.add_keys(changes, is_new).await?;
        }
        Ok(())
    }

    async fn create(&self, changes: &Changes<'_>) -> io::Result<()> {
        for name in &self.groups {
            let by_number = name.parse().ok().map(|gid| Group::from_gid(Gid::from_raw(gid))).transpose()?.flatten();
            if by_number.is_none() && Group::from_name(name)?.is_none() {
                changes.record(Change::Group(name.clone()))?;
                changes.run("groupadd", r#"groupadd "$1""#, &[name]).await?;
            }
        }
        changes.record(match Group::from_name(&self.name)? {
            Some(group) => Change::OldGroup { name: group.name, gid: group.gid.as_raw() },
            None => Change::Group(self.name.clone()),
        })?;
        let home = resolve_links(&self.home.clone().map_or_else(|| default_home(&self.name), Ok)?)?;
        if !home.try_exists()? {
            home.parent().map_or(Ok(()), |parent| changes.make_directory(parent))?;
            changes.record(Change::Home { mounts: mounts_around(&home)?, path: home })?;
        }
        let mailbox = Path::new("/var/mail").join(&self.name);
        if !mailbox.try_exists()? {
            changes.record(Change::File(mailbox))?;
        }
        changes.record(Change::User(self.name.clone()))?;
        changes
            .run(
                "useradd",
                r#"useradd --create-home "$@""#,
                &[&self.options[..], std::slice::from_ref(&self.name)].concat(),
            )
            .await?;

        let Some(password) = &self.password else { return Ok(()) };
        // In the script, which is private, since anyone can read a command's arguments.
        let script = format!("printf '%s:%s\\n' \"$1\" '{}' | chpasswd --encrypted", password.replace('\'', r"'\''"));
        changes.run_hiding("chpasswd", &script, &[&self.name], password.trim_start_matches('!')).await
    }

    async fn allow_sudo(&self, changes: &Changes<'_>) -> io::Result<()> {
        let rules = self.sudo_rules.join("\n");
        changes.run("visudo", CHECK_SUDO_RULES, &[&rules]).await?;
        let includes_directory = |line: &str| {
            let directory = line.trim().strip_prefix(['#', '@']).and_then(|line| line.strip_prefix("includedir"));
            directory.is_some_and(|directory| Path::new(directory.trim()) == Path::new(SUDO_DIRECTORY))
        };
        // A host without that file has no sudo yet, or one whose own defaults include the directory.
        if Path::new(SUDOERS).exists() && !Actor::agent().reads(SUDOERS.as_ref())?.lines().any(includes_directory) {
            changes.add_line(SUDOERS, &format!("#includedir {SUDO_DIRECTORY}"), 0o440)?;
        }
        let content = format!("{rules}\n").into_bytes();
        let file = FileWrite { path: SUDO_RULES.into(), content, mode: 0o440, owner: Owner::default(), append: true };
        changes.files()?.write("writing sudo rules", &file).map_err(io::Error::other)
    }

    async fn add_keys(&self, changes: &Changes<'_>, account_goes: bool) -> io::Result<()> {
        let user = User::from_name(&self.name)?.ok_or(io::Error::other("useradd made no such user"))?;
        let actor = Actor { uid: user.uid.as_raw(), gid: user.gid.as_raw() };
        let (directory, file) = (user.dir.join(".ssh"), user.dir.join(".ssh/authorized_keys"));
        if !actor.does(|| directory.try_exists()).map_err(disk::at(&directory))? {
            changes.record(Change::Directory(directory.clone()))?;
            let make = || DirBuilder::new().mode(0o700).create(&directory);
            // A file that write_files put there leaves the home root's.
            let made = if user.dir.metadata().map_err(disk::at(&user.dir))?.uid() == 0 {
                make().and_then(|()| lchown(&directory, Some(actor.uid), Some(actor.gid)))
            } else {
                actor.does(make)
            };
            made.map_err(disk::at(&directory))?;
        }
        for key in &self.keys {
            if !has_key(&actor.reads(&file)?, key) {
                let line = AddedLine::plan(&file, key, actor)?;
                changes.record(Change::Key { line: line.clone(), account_goes })?;
                line.add(0o600)?;
            }
        }
        changes.run("restorecon", LABEL, &[directory]).await
    }
}

fn default_home(name: &str) -> io::Result<PathBuf> {
    let defaults = Actor::agent().reads("/etc/default/useradd".as_ref())?;
    let base = defaults.lines().rev().find_map(|line| line.strip_prefix("HOME="));
    Ok(Path::new(base.map_or("/home", str::trim)).join(name))
}

/// Whether the key is there under any options and comment. A second line could lift the first one's restrictions.
fn has_key(file: &str, key: &str) -> bool {
    let blob = key.split_whitespace().find(|word| word.starts_with("AAAA"));
    let is_it =
        |line: &str| line == key || (!line.starts_with('#') && line.split_whitespace().any(|word| Some(word) == blob));
    file.lines().map(str::trim).any(is_it)
}
