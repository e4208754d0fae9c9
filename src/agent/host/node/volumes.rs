//! Clears the directories that a reset empties of every mount, since it would delete straight across one.

use std::io;
use std::path::{Path, PathBuf};
use std::time::Duration;

use super::{KUBELET_DIR, PreClaimState, RebootRequired};
use crate::agent::host::mounts::{self, Mount};
use crate::agent::host::{Runner, Step, StepFailure, paths};

const STEP: &str = "unmounting volumes";
const UNMOUNT_TIMEOUT: Duration = Duration::from_secs(30);

#[derive(Debug, PartialEq)]
enum Next<'a> {
    Unmount(&'a Path),
    /// The operator's mount, which we may neither remove nor leave to kubeadm.
    Blocked {
        mount: &'a Path,
        directory: &'a Path,
    },
    Clear,
}

pub(super) async fn unmount(
    runner: &Runner,
    pre_claim: Option<&PreClaimState>,
    directories: &[PathBuf],
    reboot: &RebootRequired,
) -> Result<(), StepFailure> {
    let failed = |error: io::Error| StepFailure::new(STEP, error);
    let directories: io::Result<Vec<_>> = directories.iter().map(|directory| paths::resolve(directory)).collect();
    let directories = directories.map_err(failed)?;
    let earlier = pre_claim.map(|pre_claim| &pre_claim.mount_points[..]);
    // One unmount can take others with it, so the table is read anew each time.
    for _ in 0..=mounts::table().map_err(failed)?.len() {
        match next(&mounts::table().map_err(failed)?, &directories, earlier) {
            Next::Clear => return Ok(()),
            Next::Unmount(point) => unmount_one(runner, point, reboot).await?,
            Next::Blocked { mount, directory } => {
                let (mount, directory) = (mount.display(), directory.display());
                let cause = format!(
                    "{mount} was mounted before this host was claimed, but lies in {directory}, which a reset \
                     empties; unmount it, or mount it elsewhere"
                );
                return Err(StepFailure::new(STEP, cause));
            }
        }
    }
    Err(StepFailure::new(
        STEP,
        format!("something keeps mounting under {KUBELET_DIR} or the node's other directories; stop it"),
    ))
}

/// Never lazily: whatever still uses a volume would go on writing to it while another node mounts it.
async fn unmount_one(runner: &Runner, point: &Path, reboot: &RebootRequired) -> Result<(), StepFailure> {
    // The path goes in the output, where a long one is not cut short as a step's name is.
    let script = r#"echo "unmounting $1"
        umount --no-canonicalize "${@:2}" -- "$1" || { echo "end what uses it; nothing has been deleted"; exit 1; }"#;
    let umount = |options: &[&str]| {
        let arguments = [point.into()].into_iter().chain(options.iter().map(Into::into)).collect();
        runner.run(Step { name: STEP, script, arguments, timeout: Some(UNMOUNT_TIMEOUT), ..Step::default() })
    };
    match umount(&[]).await {
        Err(failure) if failure.timed_out() => {}
        other => return other,
    }
    // The kernel takes a mount out of the table before it flushes it, so a hung one may soon seem to be gone.
    reboot.add("a volume whose storage does not answer")?;
    // This helps where it is a network file system whose server is gone.
    umount(&["--force"]).await.map_err(|_| {
        let cause = format!("the storage of {} does not answer; bring it back, or reboot the host", point.display());
        StepFailure::new(STEP, cause)
    })
}

/// `earlier` are the mount points from before the claim, if they are known.
fn next<'a>(table: &'a [Mount], directories: &'a [PathBuf], earlier: Option<&[PathBuf]>) -> Next<'a> {
    let mut removable = Vec::new();
    for (position, Mount { point, .. }) in table.iter().enumerate() {
        let Some(directory) = directories.iter().filter(|directory| point.starts_with(directory)).min() else {
            continue;
        };
        let beneath = table[..position].iter().filter(|mount| mount.point == *point).count();
        let was_there = earlier.map(|points| points.iter().filter(|earlier| *earlier == point).count() > beneath);
        let is_volume = ["pods", "plugins"].iter().any(|name| point.starts_with(directory.join(name)));
        match was_there {
            // A disk for this very directory, which holds just what a reset is meant to delete.
            Some(true) | None if point == directory => {}
            Some(true) if !is_volume => return Next::Blocked { mount: point, directory },
            _ => removable.push(point.as_path()),
        }
    }
    // A later mount may hide an earlier one, and a moved one may come before its parent.
    let Some(&newest) = removable.last() else { return Next::Clear };
    let is_on_top =
        |mount: &&Mount| table.iter().any(|parent| parent.id == mount.parent && parent.point.starts_with(newest));
    let is_leaf = |mount: &&Mount| !table.iter().any(|child| child.parent == mount.id);
    let child =
        table.iter().rev().filter(|mount| removable.contains(&mount.point.as_path())).filter(is_on_top).find(is_leaf);
    Next::Unmount(child.map_or(newest, |mount| &mount.point))
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The order in which `points` are unmounted, or the mount that blocks the reset.
    fn plan(points: &[&str], earlier: Option<&[&str]>) -> Result<Vec<String>, String> {
        let mut table: Vec<Mount> = Vec::new();
        for (point, id) in points.iter().map(PathBuf::from).zip(1..) {
            let parent = table.iter().rfind(|mount| point.starts_with(&mount.point)).map_or(0, |mount| mount.id);
            table.push(Mount { id, parent, point });
        }
        let directories = ["/kubelet", "/etcd"].map(PathBuf::from);
        let earlier: Option<Vec<_>> = earlier.map(|points| points.iter().map(PathBuf::from).collect());
        let mut order = Vec::new();
        loop {
            match next(&table.clone(), &directories, earlier.as_deref()) {
                Next::Clear => return Ok(order),
                Next::Blocked { mount, .. } => return Err(mount.display().to_string()),
                Next::Unmount(point) => {
                    table.remove(table.iter().rposition(|mount| mount.point == point).unwrap());
                    order.push(point.display().to_string());
                }
            }
        }
    }

    #[test]
    fn volumes_go_from_the_top_and_the_operators_disks_stay() {
        let points =
            ["/", "/kubelet", "/kubelet2", "/kubelet/pods/a", "/kubelet/pods/a/b", "/etcd", "/etcd", "/etcd/x"];
        let order = plan(&points, Some(&["/", "/kubelet", "/etcd", "/kubelet/pods/a"])).unwrap();
        assert_eq!(order, ["/etcd/x", "/etcd", "/kubelet/pods/a/b", "/kubelet/pods/a"]);
        assert_eq!(plan(&points, None).unwrap(), ["/etcd/x", "/kubelet/pods/a/b", "/kubelet/pods/a"]);
    }

    #[test]
    fn an_operators_mount_inside_blocks_before_anything_is_unmounted() {
        assert_eq!(
            plan(&["/", "/etcd/backups", "/kubelet/pods/a"], Some(&["/etcd/backups"])),
            Err("/etcd/backups".into())
        );
    }

    #[test]
    fn a_child_that_is_listed_first_goes_first() {
        let mount = |id, parent, point: &str| Mount { id, parent, point: point.into() };
        let table = [mount(2, 3, "/kubelet/pods/a/b"), mount(3, 1, "/kubelet/pods/a")];
        assert_eq!(next(&table, &["/kubelet".into()], None), Next::Unmount(Path::new("/kubelet/pods/a/b")));
    }
}
