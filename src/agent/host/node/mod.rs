//! The host as a Kubernetes node: whether it is one, and making it a plain host again.

mod cni;
mod joined;
mod kernel;
mod links;
mod nftables;
mod packet_rules;
mod pods;
mod pre_claim;
mod reboot;
mod sandboxes;
mod volumes;

use std::fs;
use std::path::{Path, PathBuf};
use std::time::Duration;

pub use joined::has_joined;
pub use links::resolve as resolve_endpoint;
pub use pre_claim::PreClaimState;
pub use reboot::RebootRequired;
pub use volumes::{NODE_DATA, node_data_in};

use super::{Runner, Step, StepFailure, disk};

/// Cluster API's bootstrap data writes this once kubeadm has succeeded.
pub const SENTINEL: &str = "/run/cluster-api/bootstrap-success.complete";

pub const KUBELET_CONF: &str = "/etc/kubernetes/kubelet.conf";

const KUBELET_DIR: &str = "/var/lib/kubelet";
const ETCD_DIR: &str = "/var/lib/etcd";
const ETCD_POD: &str = "/etc/kubernetes/manifests/etcd.yaml";
const PKI_DIR: &str = "/etc/kubernetes/pki";
/// For each command of a reset but kubeadm.
const COMMAND_TIMEOUT: Duration = Duration::from_secs(120);

const STOP_KUBELET: &str = "\
[[ -d /run/systemd/system ]] && command -v systemctl >/dev/null || exit 0
systemctl stop kubelet || ! systemctl is-active --quiet kubelet";

/// It talks to nothing but the cluster, so it needs no proxy.
const KUBEADM_RESET: &str = r#"
unset {HTTP,HTTPS}_PROXY {http,https}_proxy
command -v kubeadm >/dev/null && exec kubeadm reset --force "$@"
[[ -e /etc/kubernetes/kubelet.conf ]] || exit 0
echo "this host is a node, but kubeadm is not on the agent's PATH ($PATH); install it there"
exit 127"#;

const STATIC_PODS: &str = "etc/kubernetes/manifests";

/// The kubelet's credentials under kubeadm, kOps, OpenShift, EKS, k3s, RKE, RKE2, k0s and MicroK8s.
const NODE_FILES: [&str; 9] = [
    "etc/kubernetes/kubelet.conf",
    "etc/kubernetes/admin.conf",
    "var/lib/kubelet/kubeconfig",
    "var/lib/kubelet/pki/kubelet-client-current.pem",
    "var/lib/rancher/k3s/agent/kubelet.kubeconfig",
    "etc/kubernetes/ssl/kubecfg-kube-node.yaml",
    "var/lib/rancher/rke2/agent/kubelet.kubeconfig",
    "var/lib/k0s/kubelet.conf",
    "var/snap/microk8s/current/credentials/kubelet.config",
];

/// Whether this host is a node of some cluster.
pub fn is_node() -> bool {
    is_node_at(Path::new("/"))
}

fn is_node_at(root: &Path) -> bool {
    // The kubelet ignores hidden files, and its package ships one.
    let is_pod = |path: &PathBuf| path.file_name().is_some_and(|name| !name.as_encoded_bytes().starts_with(b"."));
    NODE_FILES.iter().any(|file| root.join(file).exists())
        || disk::list(&root.join(STATIC_PODS)).is_ok_and(|paths| paths.iter().any(is_pod))
}

/// Undoes what kubeadm and the cluster did to this host. Safe to repeat, and needs no API server.
///
/// `dir` is where [`PreClaimState::record`] wrote, if it did. `endpoint` is the control plane's host name or address.
/// `reboot` is told of what cannot be undone while the host runs.
pub async fn reset(
    runner: &Runner,
    dir: &Path,
    endpoint: Option<&str>,
    reboot: &RebootRequired,
) -> Result<(), StepFailure> {
    let pre_claim = PreClaimState::load(dir)?;
    let pre_claim = pre_claim.as_ref();
    // While the cluster's own virtual IP or DNS may still be what answers for the name.
    let endpoint = links::resolve(endpoint).await;
    let etcd_pod = fs::read_to_string(ETCD_POD).ok();
    let was_node = volumes::note_node(dir, etcd_pod.as_deref())?;

    runner.run_script("stopping the kubelet", STOP_KUBELET, COMMAND_TIMEOUT).await?;
    // Static pods run on until kubeadm has taken this member out of etcd, which may need its vote.
    let (static_pods, other_pods): (Vec<_>, _) = pods::known().into_iter().partition(|uid| pods::is_static(uid));
    pods::stop(&other_pods).await?;
    volumes::unmount(runner, pre_claim, etcd_pod.as_deref(), reboot).await?;

    let mut arguments = Vec::new();
    if etcd_pod.is_none() && pre_claim.is_some_and(|pre_claim| pre_claim.had_etcd_data) {
        // That phase empties etcd's default directory even on a host where kubeadm never ran etcd.
        arguments.push("--skip-phases=remove-etcd-member".into());
    }
    // kubeadm refuses to guess between two container runtimes.
    let read = |name| fs::read_to_string(Path::new(KUBELET_DIR).join(name)).unwrap_or_default();
    if let Some(socket) = cri_socket(&["kubeadm-flags.env", "instance-config.yaml"].map(read).join("\n")) {
        arguments.push(format!("--cri-socket={socket}").into());
    }
    let timeout = Some(runner.reset_timeout());
    runner.run(Step { name: "kubeadm reset", script: KUBEADM_RESET, arguments, timeout, ..Step::default() }).await?;
    // kubeadm only warns of the pods that it could not stop.
    pods::stop(&static_pods).await?;
    disk::remove_file(Path::new(SENTINEL)).map_err(|error| StepFailure::new(format!("removing {SENTINEL}"), error))?;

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
    let Some(pre_claim) = pre_claim else { return Ok(()) };
    kernel::restore_sysctls(pre_claim);
    kernel::unload_apparmor_profile(pre_claim);
    pre_claim.restore_files()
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

/// The container runtime's socket, from the kubelet's flags or, since Kubernetes 1.34, its instance configuration.
fn cri_socket(kubelet_settings: &str) -> Option<&str> {
    let keys = ["--container-runtime-endpoint=", "containerRuntimeEndpoint:"];
    let (_, rest) = keys.iter().find_map(|key| kubelet_settings.split_once(key))?;
    rest.trim_start_matches([' ', '"']).split([' ', '"', '\n']).next().filter(|socket| !socket.is_empty())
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

    #[test]
    fn the_runtime_is_the_kubelets() {
        assert_eq!(cri_socket("ARGS=\"--v=2 --container-runtime-endpoint=unix:///a.sock\"\n"), Some("unix:///a.sock"));
        assert_eq!(cri_socket("ARGS=\"\"\ncontainerRuntimeEndpoint: unix:///b.sock\nkind: X"), Some("unix:///b.sock"));
        assert_eq!(cri_socket("containerRuntimeEndpoint: \"\"\n"), None);
    }
}
