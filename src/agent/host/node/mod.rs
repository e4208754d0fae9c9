//! The host as a Kubernetes node: whether it is one, and making it a plain host again.

mod cni;
pub mod control_plane;
mod data;
pub mod distribution;
mod joined;
mod kernel;
mod kubeadm;
mod links;
mod marker;
mod nftables;
mod packet_rules;
mod pods;
mod pre_claim;
mod reboot;
mod sandboxes;
mod uninstall;
mod volumes;

use std::path::{Path, PathBuf};
use std::time::Duration;

pub use data::{ETCD_POD, data_in, data_names, etcd_data_dir};
pub use joined::{API_SERVER_POD, has_joined, kubelets_client, node_name};
pub use kubeadm::{cri_socket_flag, prune_backups};
pub use links::resolve as resolve_endpoint;
pub use marker::Marker;
pub use pods::stop_static_pod;
pub use pre_claim::PreClaimState;
pub use reboot::RebootRequired;

use self::data::{DataDirectory, NodeRecord};
use self::distribution::KUBEADM;
use super::{Runner, Step, StepFailure, disk};

/// Cluster API's bootstrap data writes this once kubeadm has succeeded.
pub const SENTINEL: &str = "/run/cluster-api/bootstrap-success.complete";

pub const KUBELET_CONF: &str = "/etc/kubernetes/kubelet.conf";

const KUBELET_DIR: &str = "/var/lib/kubelet";
const ETCD_DIR: &str = "/var/lib/etcd";
pub const KUBELET_FLAGS: &str = "/var/lib/kubelet/kubeadm-flags.env";
pub const STATIC_PODS: &str = "/etc/kubernetes/manifests";
pub const PKI_DIR: &str = "/etc/kubernetes/pki";
/// For each command of a reset but kubeadm.
const COMMAND_TIMEOUT: Duration = Duration::from_secs(120);

const STOP_UNITS: &str = r#"
[[ -d /run/systemd/system ]] && command -v systemctl >/dev/null || exit 0
for unit; do systemctl stop "$unit" || ! systemctl is-active --quiet "$unit" || exit; done"#;

/// Whether this host is a node of some cluster.
pub fn is_node() -> bool {
    is_node_at(Path::new("/"))
}

fn is_node_at(root: &Path) -> bool {
    let below_root = |path: &str| root.join(path.trim_start_matches('/'));
    // The kubelet ignores hidden files, and its package ships one.
    let is_pod = |path: &PathBuf| path.file_name().is_some_and(|name| !name.as_encoded_bytes().starts_with(b"."));
    distribution::credentials().any(|file| below_root(file).exists())
        || disk::list(&below_root(STATIC_PODS)).is_ok_and(|paths| paths.iter().any(is_pod))
}

/// The node's credentials, of any distribution.
pub fn credentials() -> impl Iterator<Item = &'static Path> {
    distribution::credentials().map(Path::new).filter(|file| file.exists())
}

/// What a reset needs to know of its claim.
#[derive(Default)]
pub struct Reset<'a> {
    /// The control plane's host name or address.
    pub endpoint: Option<&'a str>,
    /// The bootstrap ran kubeadm, so any other distribution on the host is someone else's.
    pub by_kubeadm: bool,
    /// The machine's `resetCommands`.
    pub commands: &'a [String],
    /// The files that the bootstrap data has written, which are undone afterwards.
    pub written_files: &'a [PathBuf],
}

/// Undoes what the bootstrap and the cluster did to this host. Safe to repeat, and needs no API server. It succeeds
/// only if the host is no longer a node.
///
/// `dir` is where [`PreClaimState::record`] wrote, if it did. `reboot` is told of what cannot be undone while the host runs.
pub async fn reset(runner: &Runner, dir: &Path, claim: Reset<'_>, reboot: &RebootRequired) -> Result<(), StepFailure> {
    let pre_claim = PreClaimState::load(dir)?;
    let pre_claim = pre_claim.as_ref();
    // etcd's manifest says where its data is.
    control_plane::Parking::new(dir).unpark(&["etcd"])?;
    // While the cluster's own virtual IP or DNS may still be what answers for the name.
    let endpoint = links::resolve(claim.endpoint).await;
    let record = NodeRecord::update(dir)?;
    let was_node = record.is_some();
    remove_node(runner, dir, &claim, record.unwrap_or_default(), pre_claim, reboot).await?;

    sandboxes::end_idle_shims().await;
    kernel::remove_pod_cgroups(runner).await?;
    let earlier_objects = pre_claim.and_then(|pre_claim| pre_claim.kernel_objects.as_ref());
    reboot::KernelObjects::observe().added_since(earlier_objects).iter().try_for_each(|kind| reboot.add(kind))?;

    // The plugins' files tell which links and routes are theirs, so they go last.
    let plugins = cni::Plugins::read(pre_claim);
    sandboxes::unmount(pre_claim, &plugins);
    kernel::restore_route_localnet(pre_claim)?;
    packet_rules::clean(runner, pre_claim, &plugins, Some(reboot).filter(|_| was_node)).await?;
    links::clean(pre_claim, &plugins, &endpoint)
        .await
        .map_err(|error| StepFailure::new("cleaning the network", error))?;
    cni::remove_files(pre_claim).map_err(|error| StepFailure::new("removing CNI files", error))?;
    if let Some(pre_claim) = pre_claim {
        kernel::restore_sysctls(pre_claim);
        kernel::unload_apparmor_profile(pre_claim);
        pre_claim.restore_files()?;
    }
    uninstall::forget_commands(dir).map_err(|error| StepFailure::new("recording the reset's progress", error))?;
    confirm_no_node(claim.written_files)
}

/// Ends the kubelet and the pods, and deletes the node's credentials and data.
async fn remove_node(
    runner: &Runner,
    dir: &Path,
    claim: &Reset<'_>,
    NodeRecord { etcd_dir }: NodeRecord,
    pre_claim: Option<&PreClaimState>,
    reboot: &RebootRequired,
) -> Result<(), StepFailure> {
    uninstall::run_commands(runner, dir, claim.commands).await?;
    let others = if claim.by_kubeadm { Vec::new() } else { uninstall::of_claim(pre_claim) };
    let distributions = || others.iter().copied().chain([&KUBEADM]);

    let arguments = distributions().flat_map(|it| it.units).map(Into::into).collect();
    let timeout = Some(COMMAND_TIMEOUT);
    runner
        .run(Step { name: "stopping the kubelet", script: STOP_UNITS, arguments, timeout, ..Step::default() })
        .await?;
    // Static pods run on until kubeadm has taken this member out of etcd, which may need its vote.
    let (static_pods, other_pods): (Vec<_>, _) = pods::known().into_iter().partition(|uid| pods::is_static(uid));
    pods::stop(&other_pods).await?;
    let emptied = distributions().flat_map(|it| it.data_directories).map(PathBuf::from).chain(etcd_dir.clone());
    volumes::unmount(runner, pre_claim, &emptied.collect::<Vec<_>>(), reboot).await?;

    let directories = DataDirectory::all(etcd_dir.as_deref(), pre_claim);
    uninstall::run(runner, dir, &others, pre_claim, &directories).await?;
    kubeadm::reset(runner, dir, &directories).await?;
    // kubeadm only warns of the pods that it could not stop.
    pods::stop(&static_pods).await?;
    let remove_data = || {
        kubeadm::remove_new_backups(pre_claim)?;
        directories.iter().try_for_each(DataDirectory::remove_own)?;
        disk::remove_file(Path::new(SENTINEL)).map_err(disk::at(Path::new(SENTINEL)))
    };
    remove_data().map_err(|error| StepFailure::new("removing the node's data", error))
}

fn confirm_no_node(written_files: &[PathBuf]) -> Result<(), StepFailure> {
    let Some(left) = credentials().find(|file| !written_files.iter().any(|written| written == file)) else {
        return Ok(());
    };
    let cause = format!(
        "the host is still a node, since it has {}. Give the ByoMachine the commands that remove its distribution in \
         spec.resetCommands, or run them on the host",
        left.display()
    );
    Err(StepFailure::new("checking the reset", cause))
}

/// The last step of a release, once an installer has turned forwarding off again.
pub fn restore_network_sysctls(dir: &Path) -> Result<(), StepFailure> {
    PreClaimState::load(dir)?.iter().for_each(kernel::restore_what_forwarding_overwrote);
    Ok(())
}

/// Removes the CNI configuration that has appeared since the claim. Installers unpack containerd's sample network,
/// which would win over the cluster's own, and rely on this as v0.5.0 did it.
pub fn remove_new_cni_config(dir: &Path) -> Result<(), StepFailure> {
    let Some(pre_claim) = PreClaimState::load(dir)? else { return Ok(()) };
    cni::remove_new_in(&[cni::CONFIG_DIR], Some(&pre_claim))
        .map_err(|error| StepFailure::new("removing CNI files", error))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_node_is_known_by_its_credentials_or_static_pods() {
        for (file, is_node) in [
            ("etc/kubernetes/kubelet.conf", true),
            ("etc/kubernetes/manifests/etcd.yaml", true),
            ("var/lib/rancher/k3s/agent/kubelet.kubeconfig", true),
            ("etc/kubernetes/manifests/.kubelet-keep", false),
            ("etc/kubernetes/pki/ca.crt", false),
        ] {
            let root = tempfile::tempdir().unwrap();
            disk::write_private(&root.path().join(file), b"").unwrap();
            assert_eq!(is_node_at(root.path()), is_node, "{file}");
        }
    }
}
