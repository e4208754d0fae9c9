//! `mounts`: a line in fstab and a mount for each entry. No line that is there already is changed.

use std::io;
use std::path::{Component, Path, PathBuf};
use std::sync::LazyLock;

use regex::Regex;

use super::changes::{Change, Changes};
use crate::agent::cloud_config::{Error, yaml::Node};
use crate::agent::host::{Actor, mount_points, node, resolve_links};

const FSTAB: &str = "/etc/fstab";
/// cloud-init's, but for its dependency on cloud-init's own unit.
const DEFAULTS: [&str; 6] = ["", "", "auto", "defaults,nofail,_netdev", "0", "2"];

static SHORT_NAME: LazyLock<Regex> = LazyLock::new(|| pattern(r"^(x?[shv]d[a-z][0-9]*|sr[0-9]+)(\.[0-9]+)?$"));
static CLOUD_NAME: LazyLock<Regex> = LazyLock::new(|| pattern(r"^(ami|root|swap|(ephemeral|ebs)[0-9.]*)$"));

fn pattern(text: &str) -> Regex {
    Regex::new(text).expect("the pattern is a constant")
}

#[derive(Clone)]
pub(in super::super) struct Mount {
    index: usize,
    /// As fstab has them.
    pub fields: [String; 6],
    /// The entry itself says `nofail`, so the bootstrap goes on without it.
    optional: bool,
}

pub(super) fn parse(entries: &[Node]) -> Result<Vec<Mount>, Error> {
    let mut mounts: Vec<Mount> = Vec::new();
    for (index, node) in entries.iter().enumerate() {
        let invalid = |problem| Error::invalid(&format!("mounts[{index}]"), problem);
        let not_fields = || invalid("must be a list of fstab's fields, such as [LABEL=data, /srv/data]");
        let given = match node {
            Node::List(given) if (1..=DEFAULTS.len()).contains(&given.len()) => given,
            _ => return Err(not_fields()),
        };
        let mut fields = DEFAULTS.map(String::from);
        for (field, node) in fields.iter_mut().zip(given).filter(|(_, node)| !matches!(node, Node::Null)) {
            let text = node.text().map(str::trim).filter(|text| !text.is_empty() && !text.contains(char::is_control));
            *field = text.ok_or_else(not_fields)?.replace(' ', r"\040");
        }
        let [device, point, kind, options, dump, pass] = &fields;
        if device.is_empty() || device.starts_with('#') || [dump, pass].iter().any(|it| it.parse::<u8>().is_err()) {
            return Err(not_fields());
        }
        if point.is_empty() {
            // That is how cloud-init is told to leave a device alone.
            mounts.retain(|earlier| earlier.fields[0] != *device);
        } else if kind == "swap" {
            return Err(invalid("is swap, which a node keeps off; remove it, or use swapon in preKubeadmCommands"));
        } else if CLOUD_NAME.is_match(device) {
            return Err(invalid("names a cloud's device, which a host lacks; use a path, LABEL= or UUID="));
        } else if !is_mount_point(Path::new(point)) {
            return Err(invalid("must have a directory under / as its second field"));
        } else {
            let optional = given.get(3).and_then(Node::text).is_some() && has_option(options, "nofail");
            mounts.push(Mount { index, fields, optional });
        }
    }
    Ok(mounts)
}

fn is_mount_point(path: &Path) -> bool {
    path.is_absolute() && path.parent().is_some() && !path.components().any(|part| part == Component::ParentDir)
}

fn has_option(options: &str, wanted: &str) -> bool {
    options.split(',').any(|option| option == wanted)
}

fn directory(field: &str) -> io::Result<PathBuf> {
    resolve_links(field.replace(r"\040", " ").as_ref())
}

impl Mount {
    pub(super) fn step(&self) -> String {
        format!("mounts[{}] ({})", self.index, self.fields[1])
    }

    pub(super) async fn apply(&self, changes: &Changes<'_>) -> io::Result<()> {
        let [given_device, given_point, kind, options, dump, pass] = &self.fields;
        let (device, point) = (device(given_device, Path::new("/sys/block")), directory(given_point)?);
        let is_mounted = || Ok::<_, io::Error>(mount_points()?.contains(&point));
        let fstab = Actor::agent().reads(FSTAB.as_ref())?;
        let listed = fstab.lines().find_map(|line| {
            let mut fields = line.split_whitespace();
            let (device, at) = (fields.next()?, fields.next().filter(|at| at.starts_with('/'))?);
            (!device.starts_with('#') && directory(at).is_ok_and(|at| at == point)).then_some(device)
        });
        let taken = |by: &str| Err(io::Error::other(format!("{by}; remove that, or choose another directory")));
        match listed {
            Some(listed) if listed != device && listed != given_device => {
                return taken("/etc/fstab has another device there");
            }
            None if is_mounted()? => return taken("something that /etc/fstab lacks is mounted there"),
            Some(_) => changes.make_directory(&point)?,
            None => {
                changes.make_directory(&point)?;
                changes.record(Change::Systemctl(vec!["daemon-reload".into()]))?;
                let line = format!("{device}\t{given_point}\t{kind}\t{options},comment=byoh\t{dump}\t{pass}");
                changes.add_line(FSTAB, &line, 0o644)?;
            }
        }
        if is_mounted()? {
            return Ok(());
        }
        // Also for one that is not mounted now, since a bootstrap command or the next boot may do it.
        changes.record(Change::Mount(point.clone()))?;
        changes.run("systemctl", "systemctl daemon-reload", &[""; 0]).await?;
        if has_option(options, "noauto") {
            return Ok(());
        }
        let mounted = changes.run("mount", r#"mount --target "$1""#, &[given_point.replace(r"\040", " ")]).await;
        if is_mounted()? {
            let entries = node::data_names().map(|name| point.join(name));
            let entries =
                entries.filter(|path| !path.symlink_metadata().is_err_and(|it| it.kind() == io::ErrorKind::NotFound));
            return changes.record(Change::Disk { entries: entries.collect(), point });
        }
        if self.optional {
            return Ok(());
        }
        // With nofail, mount says nothing of a missing device.
        mounted.and(Err(io::Error::other("this host has no such device; correct it, or give the option nofail")))
    }
}

/// As cloud-init reads it: `sdb` is /dev/sdb, `sdb.2` its second partition, and a partitioned disk means its first.
fn device(given: &str, disks: &Path) -> String {
    let Some(name) = given.strip_prefix("/dev/").or(SHORT_NAME.is_match(given).then_some(given)) else {
        return given.into();
    };
    let (disk, number) = name.rsplit_once('.').unwrap_or((name, "1"));
    let is_partition = |partition: &String| disks.join(disk).join(partition).join("partition").exists();
    let partition = ["", "p"].map(|between| format!("{disk}{between}{number}")).into_iter().find(is_partition);
    format!("/dev/{}", partition.as_deref().unwrap_or(name))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_disk_means_its_first_partition() {
        let disks = tempfile::tempdir().unwrap();
        for partition in ["sdb/sdb1", "sdb/sdb2", "sdb/sdb11", "nvme0n1/nvme0n1p1"] {
            crate::agent::host::disk::write_private(&disks.path().join(partition).join("partition"), b"").unwrap();
        }
        for (given, meant) in [
            ("sdb", "/dev/sdb1"),
            ("sdb.2", "/dev/sdb2"),
            ("/dev/sdb1", "/dev/sdb1"),
            ("sdc", "/dev/sdc"),
            ("/dev/nvme0n1", "/dev/nvme0n1p1"),
            ("LABEL=sdb", "LABEL=sdb"),
            ("nas.example.org:/sdb", "nas.example.org:/sdb"),
        ] {
            assert_eq!(device(given, disks.path()), meant);
        }
    }
}
