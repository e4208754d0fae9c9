//! Labels, annotations, finalizers and generated names. Stored objects carry them, so they never change.

use std::fmt::Write;

use ring::digest::{SHA256, digest};

pub const GROUP: &str = "infrastructure.cluster.x-k8s.io";
pub const API_VERSION: &str = "infrastructure.cluster.x-k8s.io/v1beta1";

pub const CLUSTER_NAME: &str = "cluster.x-k8s.io/cluster-name";
pub const CONTROL_PLANE: &str = "cluster.x-k8s.io/control-plane";
pub const DEPLOYMENT_NAME: &str = "cluster.x-k8s.io/deployment-name";
pub const SET_NAME: &str = "cluster.x-k8s.io/set-name";
pub const PAUSED: &str = "cluster.x-k8s.io/paused";
pub const MANAGED_BY: &str = "cluster.x-k8s.io/managed-by";
pub const WATCH_FILTER: &str = "cluster.x-k8s.io/watch-filter";
pub const CLONED_FROM_NAME: &str = "cluster.x-k8s.io/cloned-from-name";
pub const CLONED_FROM_GROUP_KIND: &str = "cluster.x-k8s.io/cloned-from-groupkind";
pub const DELETE_FOR_MOVE: &str = "clusterctl.cluster.x-k8s.io/delete-for-move";
/// Cluster API's own, on a Machine and its objects for as long as it is being updated in place.
pub const UPDATE_IN_PROGRESS: &str = "in-place-updates.internal.cluster.x-k8s.io/update-in-progress";
pub const SKIP_REMEDIATION: &str = "cluster.x-k8s.io/skip-remediation";
pub const EXCLUDE_NODE_DRAINING: &str = "machine.cluster.x-k8s.io/exclude-node-draining";
pub const ZONE: &str = "topology.kubernetes.io/zone";

pub const BYOMACHINE_NAME: &str = "byoh.infrastructure.cluster.x-k8s.io/byomachine-name";
pub const UNREGISTERING: &str = "byoh.infrastructure.cluster.x-k8s.io/unregistering";
pub const ENDPOINT_IP: &str = "byoh.infrastructure.cluster.x-k8s.io/endpointip";
pub const KUBERNETES_VERSION: &str = "byoh.infrastructure.cluster.x-k8s.io/k8sversion";
pub const BUNDLE_REGISTRY: &str = "byoh.infrastructure.cluster.x-k8s.io/bundle-registry";
/// Rewritten to change a ByoHost's resourceVersion, so that a claim that is still in flight fails with a conflict.
pub const FENCE: &str = "byoh.infrastructure.cluster.x-k8s.io/fence";
/// The labels that were copied from the agent, as JSON. Every other label is an operator's.
pub const AGENT_LABELS: &str = "byoh.infrastructure.cluster.x-k8s.io/agent-labels";
/// On a ByoHost whose agent is v0.5.0's. Derived from `spec.identity`.
pub const LEGACY_AGENT: &str = "byoh.infrastructure.cluster.x-k8s.io/legacy-agent";
/// On a ByoHost: the group of the machine that holds it, or held it last.
pub const MACHINE_GROUP: &str = "byoh.infrastructure.cluster.x-k8s.io/machine-group";
/// On a ByoHost: that machine asked for the host to be kept for its successor.
pub const KEEP_FOR_GROUP: &str = "byoh.infrastructure.cluster.x-k8s.io/keep-for-group";
/// On a Node: the labels that were copied from its host, as JSON.
pub const HOST_LABELS: &str = "byoh.infrastructure.cluster.x-k8s.io/host-labels";
/// On a ByoMachine during an upgrade in place: the version and settings that its node has, as JSON.
pub const NODE_CONFIG: &str = "byoh.infrastructure.cluster.x-k8s.io/node-config";
/// On a Machine whose node the manager is disrupting, and on the Node if the manager has cordoned it. Also the value
/// of a skip-remediation annotation that the manager has set. On a Machine it is empty for an upgrade, and otherwise
/// names the ByoMaintenance.
pub const DISRUPTED: &str = "byoh.infrastructure.cluster.x-k8s.io/disrupted";
/// On a disrupted Machine: when the manager last changed it to have KubeadmControlPlane inspect its node again.
pub const INSPECTION_REQUESTED_AT: &str = "byoh.infrastructure.cluster.x-k8s.io/inspection-requested-at";
/// On a ByoHost: the lock of the ByoMaintenance that is at work on it, as JSON.
pub const MAINTENANCE: &str = "byoh.infrastructure.cluster.x-k8s.io/maintenance";
/// On a ByoMaintenance: which hosts are done, as JSON.
pub const PROGRESS: &str = "byoh.infrastructure.cluster.x-k8s.io/progress";
/// On a ByoHost: what its history has recorded so far, as JSON.
pub const HISTORY: &str = "byoh.infrastructure.cluster.x-k8s.io/history";
/// On a ByoHost: why it is cordoned.
pub const CORDON_REASON: &str = "byoh.infrastructure.cluster.x-k8s.io/cordon-reason";
/// On a Cluster that `byohctl etcd restore` has paused.
pub const RESTORING_ETCD: &str = "byoh.infrastructure.cluster.x-k8s.io/restoring-etcd";
/// The ExtensionConfig that registers the hooks for upgrades in place.
pub const EXTENSION_CONFIG: &str = "byoh";
/// Marks the Role, RoleBinding and Lease that are derived from a host.
pub const HOST_ACCESS: &str = "byoh.infrastructure.cluster.x-k8s.io/host-access";
/// On a host's ServiceAccount: the namespace, name and key of the host, as in a certificate's subject.
pub const HOST_USER: &str = "byoh.infrastructure.cluster.x-k8s.io/host";
/// On a host's ServiceAccount: the names of its token Secrets, oldest first.
pub const TOKEN_SECRETS: &str = "byoh.infrastructure.cluster.x-k8s.io/token-secrets";
/// On a token's Secret or ServiceAccount: the BootstrapKubeconfig that it was made for.
pub const TOKEN_OWNER: &str = "byoh.infrastructure.cluster.x-k8s.io/bootstrap-kubeconfig";
/// On a BootstrapKubeconfig with `maxUses`: a short digest of each host and key that it has admitted.
pub const USED_BY: &str = "byoh.infrastructure.cluster.x-k8s.io/used-by";
/// On a BootstrapKubeconfig: when its token ends. A restore from a backup changes creationTimestamp, and not this.
pub const EXPIRES_AT: &str = "byoh.infrastructure.cluster.x-k8s.io/expires-at";
/// Labels under this prefix come from a BootstrapKubeconfig or an operator, and never from a host.
pub const TRUSTED_PREFIX: &str = "trusted.byoh.infrastructure.cluster.x-k8s.io/";
/// On a ByoHost: the Secret with the bootstrap kubeconfig of a move's target. As a label: that Secret and its RBAC.
pub const HANDOVER: &str = "byoh.infrastructure.cluster.x-k8s.io/handover";
/// On an object that an unfinished `byohctl move` has touched: that move's id.
pub const MOVE: &str = "byoh.infrastructure.cluster.x-k8s.io/move";
/// The label and the annotation of the Lease that records a move.
pub const MOVE_RECORD: &str = "byoh.infrastructure.cluster.x-k8s.io/move-record";

pub const CLUSTER_FINALIZER: &str = "byocluster.infrastructure.cluster.x-k8s.io";
pub const MACHINE_FINALIZER: &str = "byomachine.infrastructure.cluster.x-k8s.io";
pub const TOKEN_FINALIZER: &str = "bootstrapkubeconfig.infrastructure.cluster.x-k8s.io";
/// v0.5.0 put it on its configs. It is only ever removed.
pub const OLD_INSTALLER_FINALIZER: &str = "k8sinstallerconfig.infrastructure.cluster.x-k8s.io";

const MAX_NAME: usize = 253;
const MAX_LABEL: usize = 63;

pub fn sha256_hex(bytes: &[u8]) -> String {
    digest(&SHA256, bytes).as_ref().iter().fold(String::with_capacity(64), |mut hex, byte| {
        let _ = write!(hex, "{byte:02x}");
        hex
    })
}

/// `text`, or if that is too long its start and a hash of all of it.
fn shortened(text: &str, limit: usize) -> String {
    const HASH: usize = 16;
    if text.len() <= limit {
        return text.to_owned();
    }
    let start: String = text.chars().take(limit - HASH - 1).collect();
    format!("{}-{}", start.trim_end_matches(['.', '-']), &sha256_hex(text.as_bytes())[..HASH])
}

/// An object's name, made to fit a label's value.
pub fn label_value(name: &str) -> String {
    shortened(name, MAX_LABEL)
}

/// A name that is made from another, made to fit.
pub fn object_name(text: &str) -> String {
    shortened(text, MAX_NAME)
}

/// The name of a host's Role, RoleBinding and Lease.
pub fn access_name(host: &str) -> String {
    object_name(&format!("byoh-host-{host}"))
}

/// The name of the built-in installer's Secret. The config's own name is that of the bootstrap Secret.
pub fn plan_secret(config: &str) -> String {
    object_name(&format!("{config}-install-plan"))
}

/// The name of the Secret with the plan of a host's operation.
pub fn operation_secret(host: &str) -> String {
    object_name(&format!("byoh-host-{host}-operation-plan"))
}

/// A claim's id gives the suffix, so every manager and the agent arrive at the same ID.
pub fn provider_id(host: &str, claim_id: &str) -> String {
    format!("byoh://{host}/{}", claim_id.chars().take(6).collect::<String>())
}

pub fn host_of_provider_id(provider_id: &str) -> Option<&str> {
    let (host, suffix) = provider_id.strip_prefix("byoh://")?.split_once('/')?;
    (!suffix.is_empty()).then_some(host)
}

pub fn is_dns_label(text: &str) -> bool {
    text.len() <= MAX_LABEL && is_dns_part(text)
}

pub fn is_object_name(text: &str) -> bool {
    text.len() <= MAX_NAME && text.split('.').all(is_dns_part)
}

fn is_dns_part(text: &str) -> bool {
    !text.is_empty()
        && !text.starts_with('-')
        && !text.ends_with('-')
        && text.bytes().all(|byte| byte.is_ascii_lowercase() || byte.is_ascii_digit() || byte == b'-')
}

fn is_label_word(text: &str) -> bool {
    let alphanumeric = |c: char| c.is_ascii_alphanumeric();
    text.len() <= MAX_LABEL
        && text.starts_with(alphanumeric)
        && text.ends_with(alphanumeric)
        && text.chars().all(|c| alphanumeric(c) || "-_.".contains(c))
}

/// Why a token may not put this label on hosts, if it may not.
pub fn check_token_label(key: &str, value: &str) -> Result<(), &'static str> {
    let name = key.strip_prefix(TRUSTED_PREFIX).filter(|name| !name.contains('/'));
    check_agent_label(name.unwrap_or(key), value)
}

/// Why an agent may not ask for this label, if it may not.
pub fn check_agent_label(key: &str, value: &str) -> Result<(), &'static str> {
    let (prefix, name) = key.split_once('/').map_or((None, key), |(prefix, name)| (Some(prefix), name));
    if !is_label_word(name) || prefix.is_some_and(|prefix| !is_object_name(prefix)) {
        return Err("a key is an optional DNS name and '/', then up to 63 letters, digits, '-', '_' or '.'");
    }
    if !value.is_empty() && !is_label_word(value) {
        return Err("a value is up to 63 letters, digits, '-', '_' or '.', and starts and ends with a letter or digit");
    }
    if key.starts_with(TRUSTED_PREFIX) {
        return Err("an agent cannot set a trusted label; give this label to `byohctl token create --label`");
    }
    if prefix.is_some_and(|prefix| prefix == super::core::GROUP || prefix.ends_with(".cluster.x-k8s.io")) {
        return Err("labels under cluster.x-k8s.io belong to Cluster API and this provider");
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn long_names_stay_legal_and_distinct() {
        for cut in 30..70 {
            let long = |end: &str| format!("{}.{}{end}", "a".repeat(cut), "b".repeat(250 - cut));
            assert!(is_label_word(&label_value(&long("x"))));
            assert_ne!(label_value(&long("x")), label_value(&long("y")));
            assert!(is_object_name(&access_name(&long("x"))));
            assert_ne!(access_name(&long("x")), access_name(&long("y")));
        }
        assert_eq!(label_value("default.worker-1"), "default.worker-1");
    }

    #[test]
    fn provider_ids_name_their_host() {
        assert_eq!(provider_id("a.example", "k3j9x2mmmm"), "byoh://a.example/k3j9x2");
        assert_eq!(host_of_provider_id("byoh://a.example/k3j9x2"), Some("a.example"));
        assert_eq!(host_of_provider_id("byoh://a.example/"), None);
        assert_eq!(host_of_provider_id("aws://a/b"), None);
    }

    #[test]
    fn agents_get_no_reserved_or_malformed_labels() {
        for (key, value) in [("site", "a"), (ZONE, "rack-1"), ("empty", ""), ("notcluster.x-k8s.io/a", "b")] {
            assert_eq!(check_agent_label(key, value), Ok(()));
        }
        for (key, value) in [(CLUSTER_NAME, "a"), (BYOMACHINE_NAME, "a"), ("a b", "c"), ("a", "b c"), ("/a", "b")] {
            assert!(check_agent_label(key, value).is_err(), "{key}={value}");
        }
    }
}
