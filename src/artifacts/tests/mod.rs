//! Fetching from servers on loopback that misbehave on request.

mod bundles;
mod downloads;
mod plans;
mod properties;
mod server;

use std::{collections::HashMap, io::Write};

use crate::client::proxy::Proxies;
use flate2::{Compression, write::GzEncoder};
use serde_json::{Value, json};
use tempfile::TempDir;

use super::*;
use crate::api::names::sha256_hex;

pub fn plan_of(spec: Value, kubernetes_version: &str, architecture: &str) -> Result<Plan, String> {
    resolve(&serde_json::from_value(spec).unwrap(), &Facts { kubernetes_version, architecture, ..Facts::default() })
}

fn plan_from(mirror: &str) -> Plan {
    plan_of(json!({"mirror": mirror}), "v1.34.3", "amd64").unwrap()
}

/// Writes the name as it is: the tar crate would refuse a bad one.
fn append(tar: &mut tar::Builder<Vec<u8>>, name: &str, kind: tar::EntryType, link: &str, content: &[u8]) {
    let mut header = tar::Header::new_gnu();
    header.as_old_mut().name[..name.len()].copy_from_slice(name.as_bytes());
    header.set_link_name_literal(link).unwrap();
    header.set_entry_type(kind);
    header.set_mode(if name.ends_with("LICENSE") { 0o644 } else { 0o4777 });
    header.set_size(content.len() as u64);
    header.set_cksum();
    tar.append(&header, content).unwrap();
}

fn tar_of(files: &[(&str, &[u8])]) -> Vec<u8> {
    let mut tar = tar::Builder::new(Vec::new());
    files.iter().for_each(|(name, content)| append(&mut tar, name, tar::EntryType::Regular, "", content));
    tar.into_inner().unwrap()
}

/// An archive of files that hold their own paths.
fn binaries(paths: &[&str]) -> Vec<u8> {
    tar_of(&paths.iter().map(|path| (*path, path.as_bytes())).collect::<Vec<_>>())
}

fn gzip(bytes: &[u8]) -> Vec<u8> {
    let mut encoder = GzEncoder::new(Vec::new(), Compression::fast());
    encoder.write_all(bytes).unwrap();
    encoder.finish().unwrap()
}

/// A mirror's files, by the paths of their URLs.
#[derive(Clone, Default)]
struct Files(HashMap<String, Vec<u8>>);

impl Files {
    fn with(mut self, component: Component, content: &[u8]) -> Self {
        let file = ReleaseFile::of(&plan_from("/mirror"), component).unwrap();
        let checksums = format!("{}  {}\n", sha256_hex(content), file.name);
        self.0.insert(format!("/{}", file.checksums_path()), checksums.into());
        self.0.insert(format!("/{}", file.path()), content.into());
        self
    }

    fn complete() -> Self {
        let containerd =
            binaries(&["bin/containerd", "bin/containerd-shim-runc-v2", "bin/containerd-stress", "bin/ctr"]);
        let plain = [Component::Kubeadm, Component::Kubelet, Component::Kubectl, Component::Runc];
        (plain.into_iter().fold(Self::default(), |files, one| files.with(one, one.as_str().as_bytes())))
            .with(Component::Crictl, &gzip(&binaries(&["crictl"])))
            .with(Component::Containerd, &gzip(&containerd))
            .with(Component::CniPlugins, &gzip(&binaries(&["./bridge", "./LICENSE", "./loopback"])))
    }
}

struct Host {
    directory: TempDir,
    bound: u64,
    proxy: String,
    no_proxy: &'static str,
}

impl Host {
    fn new() -> Self {
        Self { directory: TempDir::new().unwrap(), bound: cache::BOUND, proxy: String::new(), no_proxy: "" }
    }

    async fn fetch(&self, plan: &Plan, wanted: &[Component]) -> Result<Vec<Binary>, Error> {
        let proxies = Proxies { https: self.proxy.clone(), http: self.proxy.clone(), no_proxy: self.no_proxy.into() };
        let cache = Cache::open(self.directory.path(), self.bound)?;
        let builder = reqwest::ClientBuilder::new().resolve(server::NAME, ([127, 0, 0, 1], 0).into());
        fetch_with(Client::new(builder, proxies, plan.access.ca.clone()), plan, wanted, &cache).await
    }

    /// The content of a component's first binary.
    async fn content(&self, plan: &Plan, component: Component) -> Vec<u8> {
        std::fs::read(&self.fetch(plan, &[component]).await.unwrap()[0].path).unwrap()
    }

    async fn fails(&self, plan: &Plan, component: Component, parts: &[&str]) -> String {
        let message = self.fetch(plan, &[component]).await.unwrap_err().to_string();
        assert!(parts.iter().all(|part| message.contains(part)), "{parts:?} not all in: {message}");
        message
    }

    fn cached(&self) -> Vec<String> {
        let entries = std::fs::read_dir(self.directory.path().join("releases")).unwrap();
        let mut names: Vec<_> = entries.map(|entry| entry.unwrap().file_name().into_string().unwrap()).collect();
        names.retain(|name| !name.starts_with(cache::VERSION_PREFIX));
        names.sort();
        names
    }
}

/// Each binary as `name=content`.
fn listing(binaries: &[Binary]) -> Vec<String> {
    binaries.iter().map(|one| format!("{}={}", one.name, std::fs::read_to_string(&one.path).unwrap())).collect()
}
