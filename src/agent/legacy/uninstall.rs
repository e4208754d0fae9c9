//! Undoes v0.5.0's built-in installation, in place of its own script.
//!
//! That script switches ufw and all swap on, whatever they were before, and fails if the bundle's directory is gone. v0.5.0
//! kept no record of the host's earlier state, so the firewall, swap and kernel modules are left as they are.

use std::{
    fs::{self, File},
    io::{self, BufRead, BufReader, Read},
    path::{Component, Path, PathBuf},
    time::Duration,
};

use flate2::bufread::MultiGzDecoder;
use ring::digest::{Context, SHA256};

use crate::agent::host::{Runner, StepFailure, disk};

const TIMEOUT: Duration = Duration::from_secs(10 * 60);
/// What was unpacked onto `/`.
const ARCHIVES: [&str; 2] = ["containerd.tar", "conf.tar"];
const CONTAINERD_UNIT: &str = "/etc/systemd/system/containerd.service";

const STOP_CONTAINERD: &str = "systemctl disable --now containerd || ! systemctl is-active --quiet containerd";
/// The installation held each package that it had installed.
const PURGE: &str = r#"
command -v dpkg >/dev/null || exit 0
for package in kubeadm kubelet kubectl kubernetes-cni cri-tools; do
    [[ $(dpkg-query --show --showformat='${db:Status-Want}' "$package" 2>/dev/null) =~ ^(hold|purge)$ ]] || continue
    dpkg --purge --force-hold "$package" || exit
done"#;

/// `address` is the bundle's, and its directory in `downloads`. Safe to repeat.
pub async fn uninstall_bundle(runner: &Runner, downloads: &Path, address: &str) -> Result<(), StepFailure> {
    let failed = |error| StepFailure::new("undoing v0.5.0's installation", error);
    let bundle = below(downloads, address.as_ref()).filter(|directory| directory.is_dir());
    let mut files = Vec::new();
    match &bundle {
        Some(bundle) => {
            for archive in ARCHIVES.map(|name| bundle.join(name)) {
                files.extend(unchanged_files(&archive, "/".as_ref()).map_err(disk::at(&archive)).map_err(failed)?);
            }
        }
        None => tracing::warn!("v0.5.0's bundle is no longer in {}, so its containerd stays", downloads.display()),
    }
    if files.iter().any(|file| file == Path::new(CONTAINERD_UNIT)) {
        runner.run_script("stopping containerd", STOP_CONTAINERD, TIMEOUT).await?;
    }
    runner.run_script("removing v0.5.0's packages", PURGE, TIMEOUT).await?;
    files.iter().try_for_each(|file| disk::remove_file(file).map_err(disk::at(file))).map_err(failed)?;
    runner.run_script("reloading systemd", "systemctl daemon-reload", TIMEOUT).await?;
    bundle.map_or(Ok(()), |bundle| disk::discard_dir(&bundle)).map_err(failed)
}

/// `relative` inside `directory`, unless it leads out of it or nowhere.
fn below(directory: &Path, relative: &Path) -> Option<PathBuf> {
    let parts = relative.components().filter(|part| !matches!(part, Component::CurDir | Component::RootDir));
    let parts: Vec<_> = parts.collect();
    let stays_inside = !parts.is_empty() && parts.iter().all(|part| matches!(part, Component::Normal(_)));
    stays_inside.then(|| directory.join(parts.iter().collect::<PathBuf>()))
}

/// The files under `root` that are still as the archive has them. Any other is the operator's by now, or always was.
fn unchanged_files(archive: &Path, root: &Path) -> io::Result<Vec<PathBuf>> {
    let Some(file) = disk::if_present(File::open(archive))? else { return Ok(Vec::new()) };
    let mut file = BufReader::new(file);
    let is_gzipped = file.fill_buf()?.starts_with(&[0x1f, 0x8b]);
    let content: Box<dyn Read> = if is_gzipped { Box::new(MultiGzDecoder::new(file)) } else { Box::new(file) };
    let mut unchanged = Vec::new();
    for entry in tar::Archive::new(content).entries()? {
        let mut entry = entry?;
        let Some(path) = below(root, &entry.path()?) else { continue };
        let Ok(found) = path.symlink_metadata() else { continue };
        let is_same = match entry.link_name()? {
            Some(target) => fs::read_link(&path).is_ok_and(|found| found == target),
            None if found.is_file() && found.len() == entry.size() => {
                digest(File::open(&path)?)? == digest(&mut entry)?
            }
            None => false,
        };
        unchanged.extend(is_same.then_some(path));
    }
    Ok(unchanged)
}

fn digest(content: impl Read) -> io::Result<Vec<u8>> {
    let (mut content, mut digest) = (BufReader::with_capacity(1 << 16, content), Context::new(&SHA256));
    while let chunk @ [_, ..] = content.fill_buf()? {
        digest.update(chunk);
        let length = chunk.len();
        content.consume(length);
    }
    Ok(digest.finish().as_ref().into())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_what_is_still_the_archives_is_removed() {
        let dir = tempfile::tempdir().unwrap();
        let (root, archive) = (dir.path().join("root"), dir.path().join("conf.tar"));
        let mut builder = tar::Builder::new(File::create(&archive).unwrap());
        for name in ["./etc/same", "etc/edited", "etc/gone", "../outside"] {
            let mut header = tar::Header::new_old();
            header.as_old_mut().name[..name.len()].copy_from_slice(name.as_bytes());
            header.set_size(4);
            header.set_cksum();
            builder.append(&header, &b"ours"[..]).unwrap();
        }
        builder.finish().unwrap();
        for (name, content) in [("etc/same", "ours"), ("etc/edited", "mine"), ("../outside", "ours")] {
            disk::write_private(&root.join(name), content.as_bytes()).unwrap();
        }
        assert_eq!(unchanged_files(&archive, &root).unwrap(), [root.join("etc/same")]);
        assert_eq!(unchanged_files(&dir.path().join("none.tar"), &root).unwrap(), [] as [PathBuf; 0]);
    }

    #[test]
    fn no_address_leads_out_of_the_downloads() {
        let directory = |address: &str| below("/downloads".as_ref(), address.as_ref());
        assert_eq!(directory("example.org/bundle:v1"), Some("/downloads/example.org/bundle:v1".into()));
        assert_eq!(directory("/etc"), Some("/downloads/etc".into()));
        assert_eq!(["", ".", "/", "a/../../etc"].map(directory), [None, None, None, None]);
    }
}
