//! Filling a mirror: a directory that has each release file and its checksums under the path of its official URL.

use std::path::{Path, PathBuf};

use tokio::fs;

use super::{
    Component, Error, Plan,
    download::{self, OnProgress, has_digest},
    error::writing,
    http::Client,
    release::ReleaseFile,
};

/// One file of a mirror, and where it comes from.
pub struct Item<'a> {
    plan: &'a Plan,
    file: ReleaseFile,
}

impl<'a> Item<'a> {
    pub fn new(plan: &'a Plan, component: Component) -> Result<Self, Error> {
        Ok(Self { plan, file: ReleaseFile::of(plan, component)? })
    }

    /// Its place in a mirror.
    pub fn path(&self) -> String {
        self.file.path()
    }

    /// Puts the file into `mirror` unless it is there intact, and returns its digest. It has its name only once it is
    /// verified, so the directory can be served meanwhile.
    pub async fn copy_to(&self, mirror: &Path, progress: OnProgress<'_>) -> Result<String, Error> {
        let Self { plan, file } = self;
        let client = Client::of(plan).logged_in_to_mirror(plan);
        let (digest, checksums) = file.published_digest(&client, &plan.source).await?;
        let path = mirror.join(file.path());
        let partial = PathBuf::from(format!("{}.partial", path.display()));
        fs::create_dir_all(path.parent().unwrap_or(mirror)).await.map_err(writing(&path))?;
        if !has_digest(&path, &digest).await {
            download::file(&client, &file.address(&plan.source), &digest, &partial, progress).await?;
            fs::rename(&partial, &path).await.map_err(writing(&path))?;
        }
        let checksums_path = mirror.join(file.checksums_path());
        fs::write(&partial, checksums).await.map_err(writing(&checksums_path))?;
        fs::rename(&partial, &checksums_path).await.map_err(writing(&checksums_path))?;
        Ok(digest)
    }
}
