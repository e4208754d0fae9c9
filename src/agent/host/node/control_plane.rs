//! The static pods and certificates of a control plane that kubeadm has made.

use std::{
    fs, io,
    path::{Path, PathBuf},
};

use jiff::Timestamp;
use x509_parser::pem::parse_x509_pem;

use super::{PKI_DIR, STATIC_PODS, pods};
use crate::agent::host::{StepFailure, disk};

/// In the order in which they start.
pub const COMPONENTS: [&str; 4] = ["etcd", "kube-apiserver", "kube-controller-manager", "kube-scheduler"];
/// Those in the components' kubeconfigs are issued together with these.
const CERTIFICATES: [&str; 7] = [
    "apiserver",
    "apiserver-etcd-client",
    "apiserver-kubelet-client",
    "front-proxy-client",
    "etcd/healthcheck-client",
    "etcd/peer",
    "etcd/server",
];

pub fn manifest(component: &str) -> PathBuf {
    Path::new(STATIC_PODS).join(component).with_extension("yaml")
}

/// When the first of the certificates expires, if there are any.
pub fn certificates_expiry() -> Option<Timestamp> {
    let expiry = |name: &&str| {
        let (_, pem) = parse_x509_pem(&fs::read(format!("{PKI_DIR}/{name}.crt")).ok()?).ok()?;
        Timestamp::from_second(pem.parse_x509().ok()?.validity().not_after.timestamp()).ok()
    };
    CERTIFICATES.iter().filter_map(expiry).min()
}

/// Ends their processes, the API server's before etcd's. The kubelet starts again those that have a manifest.
pub async fn stop(node: &str) -> Result<(), StepFailure> {
    for component in COMPONENTS.iter().rev() {
        pods::stop_static_pod("kube-system", &format!("{component}-{node}")).await?;
    }
    Ok(())
}

/// Where manifests are kept from the kubelet, so that the control plane stays down, also across a reboot.
pub struct Parking(PathBuf);

impl Parking {
    pub fn new(claim_directory: &Path) -> Self {
        Self(claim_directory.join("parked-manifests"))
    }

    pub fn manifest(&self, component: &str) -> PathBuf {
        self.0.join(component).with_extension("yaml")
    }

    pub fn is_in_use(&self) -> bool {
        COMPONENTS.iter().any(|component| self.manifest(component).exists())
    }

    pub fn park(&self) -> Result<(), StepFailure> {
        let parked = COMPONENTS.iter().try_for_each(|it| relocate(&manifest(it), &self.manifest(it)));
        parked.map_err(|error| StepFailure::new("moving the control plane's manifests away", error))
    }

    pub fn unpark(&self, components: &[&str]) -> Result<(), StepFailure> {
        let unparked = components.iter().try_for_each(|it| relocate(&self.manifest(it), &manifest(it)));
        unparked.map_err(|error| StepFailure::new("putting the control plane's manifests back", error))
    }
}

/// Between file systems too. It does nothing if `from` is missing.
fn relocate(from: &Path, to: &Path) -> io::Result<()> {
    let Some(content) = disk::if_present(fs::File::open(from))? else { return Ok(()) };
    disk::copy_private(to, content).map_err(disk::at(to))?;
    disk::remove_file(from).map_err(disk::at(from))
}
