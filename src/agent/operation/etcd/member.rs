//! What etcd's manifest says of the member, and a client for etcd's JSON gateway, since hosts have no etcdctl.

use std::{fs, path::Path};

use anyhow::Context;
use serde_json::json;

use crate::{
    agent::host::node::{self, PKI_DIR},
    client::{self, kubeconfig},
};

/// The text of the static pod, as kubeadm writes it: one flag on each line.
pub struct Manifest(pub String);

impl Manifest {
    pub fn read(path: &Path) -> anyhow::Result<Self> {
        let missing = || format!("this node has no etcd member of kubeadm's in {}", path.display());
        fs::read_to_string(path).map(Self).with_context(missing)
    }

    /// Of a flag that is a list, the first item.
    pub fn flag(&self, name: &str) -> anyhow::Result<&str> {
        let value =
            self.0.split_once(&format!("--{name}=")).and_then(|(_, rest)| rest.split([',', '\n', '"', '\'']).next());
        value.map(str::trim).with_context(|| format!("etcd's manifest has no --{name}"))
    }

    pub fn data_dir(&self) -> anyhow::Result<&Path> {
        node::etcd_data_dir(&self.0).map(Path::new).context("etcd's manifest has no --data-dir")
    }

    pub fn image(&self) -> anyhow::Result<&str> {
        let image = self.0.lines().find_map(|line| line.trim_start_matches([' ', '-']).strip_prefix("image: "));
        image.map(|image| image.trim_matches([' ', '"', '\''])).context("etcd's manifest has no image")
    }

    /// The same pod, as one that joins these members. They are `name=url`, with commas between.
    pub fn joining(&self, members: &str) -> String {
        let edit = |line: &str| match line.split_once("- --initial-cluster") {
            Some((indent, rest)) if rest.starts_with('=') => {
                format!("{indent}- --initial-cluster={members}\n{indent}- --initial-cluster-state=existing\n")
            }
            Some((_, rest)) if rest.starts_with("-state=") => String::new(),
            Some(_) | None => line.into(),
        };
        self.0.split_inclusive('\n').map(edit).collect()
    }
}

pub fn connect(url: &str) -> anyhow::Result<kube::Client> {
    let path = |name| format!("{PKI_DIR}/etcd/{name}");
    let cluster = json!({"server": url, "certificate-authority": path("ca.crt")});
    let user =
        json!({"client-certificate": path("healthcheck-client.crt"), "client-key": path("healthcheck-client.key")});
    let mut config = kubeconfig::config(&kubeconfig::parse(kubeconfig::render(&cluster, &user, None).as_bytes())?)?;
    config.proxy_url = None;
    Ok(client::connect(config)?)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_first_member_and_a_later_one_both_become_one_that_joins() {
        let pod = |more: &str| {
            format!("    - --initial-cluster=a=x\n{more}    - --initial-cluster-token=t\n    image: r/etcd:3\n")
        };
        let expected = pod("    - --initial-cluster-state=existing\n").replace("a=x", "b=y,a=x");
        for state in ["", "    - --initial-cluster-state=new\n"] {
            let manifest = Manifest(pod(state));
            assert_eq!(manifest.joining("b=y,a=x"), expected);
            assert_eq!((manifest.flag("initial-cluster").unwrap(), manifest.image().unwrap()), ("a=x", "r/etcd:3"));
        }
    }
}
