//! Downloading a snapshot from the node's etcd member, and those that are taken before an upgrade.

use std::{
    fs,
    io::Write,
    path::{Path, PathBuf},
    time::Duration,
};

use anyhow::{anyhow, ensure};
use futures::{AsyncBufReadExt, TryStreamExt};
use k8s_openapi::ByteString;
use ring::digest;
use serde::Deserialize;

use super::member::{self, Manifest};
use crate::{
    agent::host::{
        StepFailure, disk,
        node::{self, ETCD_POD},
    },
    client::describe,
};

/// In the claim's directory, so that the release removes it.
pub(super) const OF_UPGRADES: &str = "etcd-snapshots";
pub(super) const TIMEOUT: Duration = Duration::from_secs(10 * 60);
const SPARE_BYTES: u64 = 128 << 20;

/// The snapshot needs room, and so does kubeadm's copy of the data directory. They may share a disk.
pub fn check_room(claim_directory: &Path) -> Result<(), StepFailure> {
    let pod = fs::read_to_string(ETCD_POD).unwrap_or_default();
    let Some(member) = node::etcd_data_dir(&pod).map(|it| Path::new(it).join("member")) else { return Ok(()) };
    let needed = disk::used_bytes(&member) + disk::used_bytes(&member.join("snap/db")) + SPARE_BYTES;
    let is_full = |path: &&Path| disk::free_bytes(path).is_some_and(|free| free < needed);
    [Path::new("/etc/kubernetes"), claim_directory].into_iter().find(is_full).map_or(Ok(()), |path| {
        let cause = format!("{} needs {} MiB free for a copy of etcd. Make room", path.display(), needed >> 20);
        Err(StepFailure::new("checking the disks", cause))
    })
}

pub(super) fn check_room_for_one(manifest: &Manifest, directory: &Path) -> anyhow::Result<()> {
    let needed = disk::used_bytes(&manifest.data_dir()?.join("member/snap/db")) + SPARE_BYTES;
    ensure!(
        disk::free_bytes(directory).is_none_or(|free| free >= needed),
        "it needs {} MiB free. Make room",
        needed >> 20
    );
    Ok(())
}

/// Does nothing on a node without etcd. At most two snapshots are kept: from before the first attempt at the latest
/// upgrade, and from before its last retry.
pub async fn before_upgrade(
    claim_directory: &Path,
    version: &str,
    on_step: &(dyn Fn(&str) + Sync),
) -> Result<(), StepFailure> {
    const STEP: &str = "taking a snapshot of etcd";
    let Ok(pod) = fs::read_to_string(ETCD_POD) else { return Ok(()) };
    on_step(STEP);
    let directory = claim_directory.join(OF_UPGRADES);
    let [first, retry] =
        ["", "-retry"].map(|end| directory.join(format!("before-{}{end}.db", version.replace('/', "_"))));
    let save = async {
        disk::create_private_dir(&directory)?;
        let mut draft = tempfile::NamedTempFile::new_in(&directory)?;
        download(&Manifest(pod), draft.as_file_mut()).await?;
        draft.as_file().sync_all()?;
        draft.persist(if first.exists() { &retry } else { &first })?;
        let older: Vec<PathBuf> =
            disk::list(&directory)?.into_iter().filter(|it| *it != first && *it != retry).collect();
        older.iter().try_for_each(|path| disk::remove_file(path))?;
        Ok(disk::sync_dir(&directory)?)
    };
    let saved =
        tokio::time::timeout(TIMEOUT, save).await.unwrap_or_else(|_| Err(anyhow!("etcd did not finish in time")));
    saved.map_err(|error| StepFailure::new(STEP, format!("{error:#}")))
}

pub(super) async fn download(manifest: &Manifest, file: &mut impl Write) -> anyhow::Result<()> {
    let url = manifest.flag("listen-client-urls")?;
    let request = http::Request::post("/v3/maintenance/snapshot").body(b"{}".into())?;
    let response = member::connect(url)?.request_stream(request).await;
    let mut lines = std::pin::pin!(response.map_err(|error| anyhow!("{url}: {}", describe(&error)))?.lines());
    let mut snapshot = Snapshot::new(file);
    while let Some(line) = lines.try_next().await? {
        snapshot.add(&line)?;
    }
    snapshot.verify()
}

/// etcd sends its database in chunks, and then a chunk with the database's SHA-256. All of them go into the file.
struct Snapshot<'a, W> {
    file: &'a mut W,
    digest: digest::Context,
    last_chunk: Vec<u8>,
}

impl<'a, W: Write> Snapshot<'a, W> {
    fn new(file: &'a mut W) -> Self {
        Self { file, digest: digest::Context::new(&digest::SHA256), last_chunk: Vec::new() }
    }

    fn add(&mut self, line: &str) -> anyhow::Result<()> {
        #[derive(Deserialize)]
        struct Message {
            result: Chunk,
        }
        #[derive(Deserialize)]
        struct Chunk {
            #[serde(default)]
            blob: ByteString,
        }
        // The parser's message could quote a Secret.
        let Message { result } = serde_json::from_str(line).map_err(|_| anyhow!("etcd has ended it with an error"))?;
        self.digest.update(&std::mem::replace(&mut self.last_chunk, result.blob.0));
        Ok(self.file.write_all(&self.last_chunk)?)
    }

    fn verify(self) -> anyhow::Result<()> {
        ensure!(self.digest.finish().as_ref() == self.last_chunk, "it is incomplete, or does not match its digest");
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn a_snapshot_counts_only_with_its_digest() {
        let sum = digest::digest(&digest::SHA256, b"database");
        let receive = |chunks: &[&[u8]]| {
            let mut file = Vec::new();
            let mut snapshot = Snapshot::new(&mut file);
            for chunk in chunks {
                snapshot.add(&json!({"result": {"blob": ByteString(chunk.to_vec())}}).to_string())?;
            }
            snapshot.verify().map(|()| file)
        };
        assert_eq!(receive(&[b"data", b"base", sum.as_ref()]).unwrap(), [b"database", sum.as_ref()].concat());
        for damaged in [&[][..], &[&b"data"[..], b"base"], &[b"data", sum.as_ref()]] {
            assert!(receive(damaged).is_err());
        }
        assert!(Snapshot::new(&mut Vec::new()).add(r#"{"error": {"code": 14}}"#).is_err());
    }
}
