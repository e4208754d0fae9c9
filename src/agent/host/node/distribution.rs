//! All that differs between the Kubernetes distributions that the agent can reset.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};

use crate::agent::host::disk;

pub struct Distribution {
    pub name: &'static str,
    /// Any of these files makes the host a node.
    pub(super) credentials: &'static [&'static str],
    /// Any of these shows that a bootstrap has begun to set the distribution up, unless it was there before the claim.
    traces: &'static [&'static str],
    /// A regular expression for the command whose success makes the node, where bootstrap data has the sentinel file
    /// written only later.
    pub join_command: Option<&'static str>,
    /// The systemd units that run the kubelet.
    pub(super) units: &'static [&'static str],
    /// The directories that its reset empties.
    pub(super) data_directories: &'static [&'static str],
    /// Its own reset or uninstall commands, as a bash script.
    pub(super) reset_script: &'static str,
    /// The beginnings of paths that its reset deletes, though they may be the operator's.
    shared_paths: &'static [&'static str],
    /// What a bootstrap installs and its reset leaves.
    pub(super) leftovers: &'static [&'static str],
}

pub const KUBEADM: Distribution = Distribution {
    name: "kubeadm",
    credentials: &[super::KUBELET_CONF, "/etc/kubernetes/admin.conf"],
    traces: &[],
    // The two groups are the subcommand and the rest of that command.
    join_command: Some(r#"kubeadm["']?\s+(?:'?-\S+\s+(?:'?\d+'?\s+)?)*["']?(init|join)\b([^;&|\n]*)"#),
    units: &["kubelet"],
    // The last three only in old versions.
    data_directories: &[
        super::KUBELET_DIR,
        super::ETCD_DIR,
        super::PKI_DIR,
        super::STATIC_PODS,
        "/var/lib/cni",
        "/var/lib/dockershim",
        "/var/run/kubernetes",
    ],
    reset_script: include_str!("kubeadm-reset.sh"),
    shared_paths: &[],
    leftovers: &[],
};

const K3S: Distribution = Distribution {
    name: "k3s",
    credentials: &[
        "/var/lib/rancher/k3s/agent/kubelet.kubeconfig",
        "/var/lib/rancher/k3s/server/cred/admin.kubeconfig",
    ],
    traces: &["/usr/local/bin/k3s-uninstall.sh", "/usr/local/bin/k3s-agent-uninstall.sh", "/var/lib/rancher/k3s/data"],
    join_command: None,
    units: &["k3s", "k3s-agent"],
    data_directories: &["/var/lib/rancher/k3s"],
    reset_script: r#"
        for script in {/usr/local/bin,/opt/bin}/k3s{,-agent}-uninstall.sh; do
            [[ ! -x $script ]] || "$script" || exit
        done"#,
    shared_paths: &["/usr/local/bin/k3s", "/opt/bin/k3s", "/etc/rancher/k3s/", "/var/lib/rancher/k3s/agent/images/"],
    leftovers: &[],
};

const RKE2: Distribution = Distribution {
    name: "RKE2",
    credentials: &[
        "/var/lib/rancher/rke2/agent/kubelet.kubeconfig",
        "/var/lib/rancher/rke2/server/cred/admin.kubeconfig",
    ],
    traces: &[
        "/usr/local/bin/rke2-uninstall.sh",
        "/usr/bin/rke2-uninstall.sh",
        "/opt/rke2/bin/rke2-uninstall.sh",
        "/var/lib/rancher/rke2/data",
    ],
    join_command: None,
    units: &["rke2-server", "rke2-agent"],
    data_directories: &["/var/lib/rancher/rke2"],
    // Its bootstrap data masks the unit of the other role, which the next claim may have.
    reset_script: r#"
        systemctl unmask rke2-server rke2-agent
        for script in {/usr/local/bin,/usr/bin,/opt/rke2/bin}/rke2-uninstall.sh; do
            [[ ! -x $script ]] || "$script" || exit
        done"#,
    shared_paths: &[
        "/usr/local/bin/rke2",
        "/usr/local/lib/systemd/system/rke2",
        "/usr/local/share/rke2",
        "/opt/rke2/bin/",
        "/opt/rke2/lib/systemd/system/",
        "/etc/rancher/rke2/",
        "/var/lib/rancher/rke2/agent/images/",
        "/opt/cni/bin/",
        "/etc/cni/",
    ],
    leftovers: &[],
};

const K0S: Distribution = Distribution {
    name: "k0s",
    credentials: &["/var/lib/k0s/kubelet.conf", "/var/lib/k0s/pki/admin.conf"],
    traces: &["/etc/systemd/system/k0sworker.service", "/etc/systemd/system/k0scontroller.service"],
    join_command: Some(r"(?:k0s\s+start|systemctl\s+start\s+k0s(?:worker|controller))\b"),
    units: &["k0scontroller", "k0sworker"],
    data_directories: &["/var/lib/k0s"],
    reset_script: "PATH=$PATH:/usr/local/bin; ! command -v k0s >/dev/null || k0s reset",
    shared_paths: &["/usr/local/bin/k0s", "/var/lib/k0s/images/"],
    leftovers: &["/usr/local/bin/k0s"],
};

/// Those that bring their own binaries, and remove them again.
pub const SELF_INSTALLING: [&Distribution; 3] = [&K3S, &RKE2, &K0S];

/// The kubelet's credentials under kOps, OpenShift, EKS, RKE and MicroK8s. Such a node takes `resetCommands`.
const OTHER_CREDENTIALS: [&str; 4] = [
    "/var/lib/kubelet/kubeconfig",
    "/var/lib/kubelet/pki/kubelet-client-current.pem",
    "/etc/kubernetes/ssl/kubecfg-kube-node.yaml",
    "/var/snap/microk8s/current/credentials/kubelet.config",
];

/// Every file that makes a host a node.
pub(super) fn credentials() -> impl Iterator<Item = &'static str> {
    SELF_INSTALLING.into_iter().chain([&KUBEADM]).flat_map(|it| it.credentials).copied().chain(OTHER_CREDENTIALS)
}

/// What the host has now of the traces and the shared paths of all distributions.
pub(super) fn snapshot() -> BTreeSet<PathBuf> {
    let starting_with = |start: &'static &str| {
        let (directory, _) = start.rsplit_once('/').unwrap_or_default();
        let entries = disk::list(Path::new(directory)).unwrap_or_default().into_iter();
        entries.filter(|path| path.to_str().is_some_and(|path| path.starts_with(*start)))
    };
    let traces = SELF_INSTALLING.iter().flat_map(|it| it.traces).map(PathBuf::from).filter(|path| path.exists());
    SELF_INSTALLING.iter().flat_map(|it| it.shared_paths).flat_map(starting_with).chain(traces).collect()
}

impl Distribution {
    pub fn has_made_a_node(&self) -> bool {
        self.credentials.iter().any(|file| Path::new(file).exists())
    }

    /// `earlier` is the [`snapshot`] from before the claim. Without it, only a node is known to be the claim's.
    pub(super) fn came_with_the_claim(&self, earlier: Option<&BTreeSet<PathBuf>>) -> bool {
        let is_new = |trace: &Path| trace.exists() && earlier.is_some_and(|earlier| !earlier.contains(trace));
        self.has_made_a_node() || self.traces.iter().map(Path::new).any(is_new)
    }
}
