//! Which release files a Kubernetes version needs, and fetching them.
//!
//! The manager [`resolve`]s a [`Plan`] without any request, and the agent [`fetch`]es its binaries. Nothing is unpacked
//! or handed out before its digest has been checked.

mod access;
mod address;
mod bundle;
mod cache;
mod download;
mod error;
mod http;
pub mod mirror;
mod plan;
mod release;
mod resolve;
#[cfg(test)]
mod tests;
mod unpack;

use std::path::{Path, PathBuf};

pub use access::SecretData;
pub use error::Error;
use futures::future::try_join_all;
pub use plan::{Access, Component, Containerd, Endpoint, FORMAT, Login, Plan, Registry, Release, Source, Unreadable};
pub use resolve::{Facts, check_mirror, resolve};

use self::{cache::Cache, error::Fault, http::Client, release::ReleaseFile};

/// A verified executable in the cache. Copy it: the cache may drop it at the next fetch.
#[derive(Clone, Debug, PartialEq)]
pub struct Binary {
    pub component: Component,
    /// Its file name once installed.
    pub name: String,
    pub path: PathBuf,
}

/// The binaries of the `wanted` components, downloaded unless the cache has them. Dropping the future loses nothing:
/// the next call resumes.
pub async fn fetch(plan: &Plan, wanted: &[Component], cache: &Path) -> Result<Vec<Binary>, Error> {
    fetch_with(Client::of(plan), plan, wanted, &Cache::open(cache, cache::BOUND)?).await
}

/// All that [`fetch`] keeps below `cache`.
pub fn cache_directory(cache: &Path) -> PathBuf {
    cache.join("releases")
}

/// The Kubernetes versions for which a [`fetch`] has succeeded, and whose files are still there.
pub fn prepared_versions(cache: &Path) -> Vec<String> {
    cache::versions(&cache_directory(cache))
}

/// Gets one file from a URL or an absolute path. On success the file at `path` has this digest.
pub async fn download_file(address: &str, sha256: &str, path: &Path) -> Result<(), Error> {
    download::file(&Client::trusting(None), address, sha256, path, &|_, _| {}).await
}

/// A small file from a URL or an absolute path, unverified.
pub async fn download_text(address: &str) -> Result<Vec<u8>, Error> {
    download::text(&Client::trusting(None), address).await
}

/// Its SHA-256.
pub fn file_digest(path: &Path) -> std::io::Result<String> {
    download::copy_and_digest(&mut std::fs::File::open(path)?, &mut std::io::sink())
}

pub enum Availability {
    Available,
    Missing(Error),
    /// Why the source cannot be asked from here.
    Unknown(String),
}

/// Whether the source publishes a digest for each file of the plan. No release is downloaded.
pub async fn availability(plan: &Plan) -> Availability {
    match &plan.source {
        Source::Bundle(_) => return Availability::Unknown("only hosts look into bundles".into()),
        Source::Mirror(path) if path.starts_with('/') => {
            return Availability::Unknown(format!("{path} is on the hosts"));
        }
        Source::Official | Source::Mirror(_) => {}
    }
    let client = Client::of(plan).logged_in_to_mirror(plan);
    let ask = async |component| ReleaseFile::of(plan, component)?.published_digest(&client, &plan.source).await;
    match try_join_all(Component::ALL.map(ask)).await {
        Ok(_) => Availability::Available,
        Err(error) if matches!(error.fault, Fault::Status(status) if matches!(status.as_u16(), 404 | 410)) => {
            Availability::Missing(error)
        }
        Err(error) => Availability::Unknown(error.to_string()),
    }
}

async fn fetch_with(client: Client, plan: &Plan, wanted: &[Component], cache: &Cache) -> Result<Vec<Binary>, Error> {
    let fetched = match &plan.source {
        _ if wanted.is_empty() => Ok(Vec::new()),
        Source::Bundle(repository) => bundle::fetch(client, plan, repository, wanted, cache).await,
        Source::Official | Source::Mirror(_) => {
            let client = client.logged_in_to_mirror(plan);
            let each = wanted.iter().map(|component| fetch_release(&client, plan, *component, cache));
            try_join_all(each).await.map(|binaries| binaries.concat())
        }
    };
    if fetched.is_ok() && wanted.contains(&Component::Kubelet) {
        cache.note_version(&plan.kubernetes_version);
    }
    match &fetched {
        Err(Error { fault: Fault::DiskFull, .. }) => cache.make_room().await,
        _ => cache.keep_within_bound().await,
    }
    fetched
}

async fn fetch_release(
    client: &Client,
    plan: &Plan,
    component: Component,
    cache: &Cache,
) -> Result<Vec<Binary>, Error> {
    let file = ReleaseFile::of(plan, component)?;
    let address = file.address(&plan.source);
    let entry = cache.entry(component.as_str(), &format!("{address} {:?}", file.pinned));
    if let Some(binaries) = entry.binaries().await {
        return Ok(binaries);
    }
    let digest = match &file.pinned {
        Some(digest) => digest.clone(),
        None => file.published_digest(client, &plan.source).await?.0,
    };
    let download = entry.download(0);
    download::file(client, &address, &digest, &download, &|_, _| {}).await?;
    entry
        .fill(&address, vec![download], move |file, target| unpack::release(component, file, target), vec![component])
        .await
}

/// Runs work that reads or writes whole files off the runtime's threads.
async fn blocking<T: Send + 'static>(work: impl FnOnce() -> std::io::Result<T> + Send + 'static) -> std::io::Result<T> {
    tokio::task::spawn_blocking(work).await?
}
