//! The mount table. Device numbers cannot show a bind mount within one file system; only this table does.

use std::ffi::OsString;
use std::os::unix::ffi::OsStringExt;
use std::path::{Path, PathBuf};
use std::{fs, io};

use super::disk;

#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) struct Mount {
    pub id: u64,
    pub parent: u64,
    pub point: PathBuf,
}

/// Every mount that this process sees, oldest first.
pub(super) fn table() -> io::Result<Vec<Mount>> {
    let path = Path::new("/proc/self/mountinfo");
    Ok(parse(&fs::read(path).map_err(disk::at(path))?))
}

pub fn mount_points() -> io::Result<Vec<PathBuf>> {
    Ok(table()?.into_iter().map(|mount| mount.point).collect())
}

/// The mount point under which `path` lies. `path` has no symbolic links in it.
pub(super) fn holding<'a>(table: &'a [Mount], path: &Path) -> &'a Path {
    let above = table.iter().map(|mount| mount.point.as_path()).filter(|point| path.starts_with(point));
    above.max_by_key(|point| point.as_os_str().len()).unwrap_or(Path::new("/"))
}

fn parse(mountinfo: &[u8]) -> Vec<Mount> {
    let mount = |line: &[u8]| {
        let mut fields = line.split(|&byte| byte == b' ');
        let mut number = || str::from_utf8(fields.next()?).ok()?.parse().ok();
        Some(Mount { id: number()?, parent: number()?, point: unescape(fields.nth(2)?) })
    };
    mountinfo.split(|&byte| byte == b'\n').filter_map(mount).collect()
}

/// The kernel writes a space, a tab, a newline and a backslash as three octal digits.
fn unescape(mut field: &[u8]) -> PathBuf {
    let mut bytes = Vec::new();
    loop {
        let (byte, rest) = match field {
            [b'\\', a @ b'0'..=b'3', b @ b'0'..=b'7', c @ b'0'..=b'7', rest @ ..] => {
                ((a - b'0') * 64 + (b - b'0') * 8 + (c - b'0'), rest)
            }
            [byte, rest @ ..] => (*byte, rest),
            [] => return OsString::from_vec(bytes).into(),
        };
        bytes.push(byte);
        field = rest;
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::api::tests::properties::{damaged, seeded};

    #[test]
    fn escaped_names_are_read() {
        let table =
            parse(b"1 0 8:1 / / rw - ext4 /dev/sda1 rw\n2 1 8:1 /srv /a\\040b rw shared:1 master:2 - xfs x rw\nx\n");
        assert_eq!(table[1..], [Mount { id: 2, parent: 1, point: "/a b".into() }]);
        assert_eq!(holding(&table, Path::new("/a b/c")), Path::new("/a b"));
        assert_eq!(holding(&table, Path::new("/a bc")), Path::new("/"));
    }

    proptest::proptest! {
        #![proptest_config(seeded())]

        #[test]
        fn any_name_of_a_mount_point_is_read_back(name in damaged(&["/var/lib/a b\\040"])) {
            let escape = |c: char| if " \t\n\\".contains(c) { format!("\\{:03o}", u32::from(c)) } else { c.into() };
            let line = format!("2 1 8:1 / {} rw - xfs x rw\n", name.chars().map(escape).collect::<String>());
            proptest::prop_assert_eq!(parse(line.as_bytes()), [Mount { id: 2, parent: 1, point: name.into() }]);
        }
    }
}
