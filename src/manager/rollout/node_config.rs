//! A node's version and settings, in a form in which two can be compared.

use std::collections::{BTreeMap, BTreeSet};

use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use crate::api::{
    core::{Machine, MachineSpec},
    machine::HostRequirements,
    names,
    operation::{Arg, UpgradeNode},
};

/// These mean nothing to a node that runs, or are not the node's, or are compared on their own.
const IGNORED: [&str; 20] = [
    "/initConfiguration",
    "/format",
    "/verbosity",
    "/clusterConfiguration/controlPlaneEndpoint",
    "/clusterConfiguration/dns",
    // KubeadmControlPlane adds it up to Kubernetes 1.35.
    "/clusterConfiguration/featureGates/ControlPlaneKubeletLocalMode",
    "/joinConfiguration/caCertPath",
    "/joinConfiguration/discovery",
    "/joinConfiguration/skipPhases",
    "/joinConfiguration/timeouts",
    "/joinConfiguration/nodeRegistration/ignorePreflightErrors",
    "/joinConfiguration/nodeRegistration/imagePullPolicy",
    "/joinConfiguration/nodeRegistration/imagePullSerial",
    "/joinConfiguration/nodeRegistration/kubeletExtraArgs",
    "/infrastructure/commandFailurePolicy",
    "/infrastructure/hostReuse",
    "/infrastructure/hostReuseTimeoutSeconds",
    "/infrastructure/nodeLabelsFromHost",
    "/infrastructure/providerID",
    "/infrastructure/resetCommands",
];
/// A difference is named by the field below these.
const SECTIONS: [&str; 4] = ["clusterConfiguration", "joinConfiguration", "nodeRegistration", "infrastructure"];
/// The kubelet heeds these only when it registers, or they make it another node.
const FIXED_KUBELET_ARGS: [&str; 10] = [
    "cert-dir",
    "cgroup-driver",
    "cloud-provider",
    "container-runtime-endpoint",
    "hostname-override",
    "node-ip",
    "node-labels",
    "provider-id",
    "register-with-taints",
    "root-dir",
];

/// It is stored in an annotation, so it has only digests of what may be secret.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct NodeConfig {
    pub version: String,
    kubelet_args: Vec<Arg>,
    /// A digest of each field that cannot be changed in place.
    fixed: BTreeMap<String, String>,
    /// What `kubeadm upgrade` must be told again.
    #[serde(skip)]
    kubeadm_flags: UpgradeNode,
}

impl NodeConfig {
    /// `bootstrap` is the spec of a KubeadmConfig, of which the `joinConfiguration` counts.
    pub fn new(machine: &MachineSpec, bootstrap: &Value, infrastructure: &HostRequirements) -> Self {
        let (join, mut fixed) = (&bootstrap["joinConfiguration"], BTreeMap::new());
        let mut all = Value::Object(bootstrap.as_object().cloned().unwrap_or_default());
        all["infrastructure"] = json!(infrastructure);
        for (parent, field) in IGNORED.iter().filter_map(|pointer| pointer.rsplit_once('/')) {
            all.pointer_mut(parent).and_then(Value::as_object_mut).and_then(|parent| parent.remove(field));
        }
        add_digests("", &without_empty_fields(&all), &mut fixed);
        let registration = &join["nodeRegistration"];
        Self {
            version: machine.version.split('+').next().unwrap_or_default().into(),
            kubelet_args: Deserialize::deserialize(&registration["kubeletExtraArgs"]).unwrap_or_default(),
            fixed,
            kubeadm_flags: UpgradeNode {
                patches_directory: join["patches"]["directory"].as_str().unwrap_or_default().into(),
                ignore_preflight_errors: Deserialize::deserialize(&registration["ignorePreflightErrors"])
                    .unwrap_or_default(),
                ..UpgradeNode::default()
            },
        }
    }

    /// The same for a cluster's first node, of which the `initConfiguration` counts.
    pub fn of_init(machine: &MachineSpec, bootstrap: &Value, infrastructure: &HostRequirements) -> Self {
        let (mut as_join, init) =
            (Value::Object(bootstrap.as_object().cloned().unwrap_or_default()), &bootstrap["initConfiguration"]);
        as_join["joinConfiguration"] = json!({
            "nodeRegistration": init["nodeRegistration"],
            "patches": init["patches"],
            "controlPlane": {"localAPIEndpoint": init["localAPIEndpoint"]},
        });
        Self::new(machine, &as_join, infrastructure)
    }

    /// From a Machine's own objects.
    pub fn of_machine(machine: &Machine, bootstrap: &Value, infrastructure: &HostRequirements) -> Self {
        match machine.is_control_plane() {
            true if Self::is_for_init(bootstrap) => Self::of_init(&machine.spec, bootstrap, infrastructure),
            true => Self::new(&machine.spec, bootstrap, infrastructure),
            false => {
                Self::new(&machine.spec, bootstrap, infrastructure).in_failure_domain(&machine.spec.failure_domain)
            }
        }
    }

    /// Whether this spec of a control-plane Machine's KubeadmConfig is the first node's, and was never updated.
    pub fn is_for_init(bootstrap: &Value) -> bool {
        bootstrap["joinConfiguration"]["controlPlane"].is_null()
    }

    /// A control-plane Machine's failure domain is chosen for it, so only a worker's is a setting.
    pub fn in_failure_domain(mut self, domain: &str) -> Self {
        add_digests("failureDomain", &without_empty_fields(&json!(domain)), &mut self.fixed);
        self
    }

    pub fn at_version(&self, version: &str) -> Self {
        Self { version: version.split('+').next().unwrap_or_default().into(), ..self.clone() }
    }

    /// For a node of which only the version is known. Every flag is then set, and none removed.
    pub fn at_unknown_flags(&self, version: &str) -> Self {
        let kubelet_args = self.kubelet_args.iter().filter(|arg| !can_change(arg)).cloned().collect();
        Self { version: version.into(), kubelet_args, ..self.clone() }
    }

    pub fn revision(&self) -> String {
        digest(&json!(self))
    }

    /// The fields in which the two differ, but for the version.
    pub fn differences(&self, other: &Self) -> Vec<String> {
        let args = self.changed_args(other).into_iter().map(|name| format!("kubeletExtraArgs {name}"));
        self.changed_fields(other).chain(args).collect()
    }

    /// Those of the differences that cannot be made in place.
    pub fn fixed_differences(&self, other: &Self) -> Vec<String> {
        let is_fixed = |name: &&str| {
            self.kubelet_args.iter().chain(&other.kubelet_args).any(|it| it.name == *name && !can_change(it))
        };
        let args = self.changed_args(other).into_iter().filter(is_fixed).map(|name| format!("kubeletExtraArgs {name}"));
        self.changed_fields(other).chain(args).collect()
    }

    /// What the agent must do to make this node into `target`, if anything.
    pub fn upgrade_to(&self, target: &Self) -> Option<UpgradeNode> {
        let changed = self.changed_args(target);
        let is_removed = |name: &&&str| target.kubelet_args.iter().all(|arg| arg.name != **name);
        (self.version != target.version || !changed.is_empty()).then(|| UpgradeNode {
            kubernetes_version: if self.version == target.version { String::new() } else { target.version.clone() },
            kubelet_args: target.kubelet_args.iter().filter(|arg| changed.contains(&*arg.name)).cloned().collect(),
            removed_kubelet_args: changed.iter().filter(is_removed).map(ToString::to_string).collect(),
            ..target.kubeadm_flags.clone()
        })
    }

    fn changed_fields<'a>(&'a self, other: &'a Self) -> impl Iterator<Item = String> + 'a {
        let fields: BTreeSet<_> = self.fixed.keys().chain(other.fixed.keys()).collect();
        fields.into_iter().filter(|field| self.fixed.get(*field) != other.fixed.get(*field)).cloned()
    }

    fn changed_args<'a>(&'a self, other: &'a Self) -> BTreeSet<&'a str> {
        let values = |config: &'a Self, name: &'a str| config.kubelet_args.iter().filter(move |arg| arg.name == name);
        let names = self.kubelet_args.iter().chain(&other.kubelet_args).map(|arg| arg.name.as_str());
        names.filter(|name| !values(self, name).eq(values(other, name))).collect()
    }
}

/// A template in a value is rendered only with the bootstrap data.
fn can_change(arg: &Arg) -> bool {
    arg.is_plain() && !arg.value.contains('{') && !FIXED_KUBELET_ARGS.contains(&arg.name.as_str())
}

fn digest(value: &Value) -> String {
    let mut sorted = value.clone();
    sorted.sort_all_objects();
    names::sha256_hex(sorted.to_string().as_bytes())[..12].into()
}

fn add_digests(path: &str, value: &Value, digests: &mut BTreeMap<String, String>) {
    match value {
        Value::Null => {}
        Value::Object(fields) if path.is_empty() || SECTIONS.iter().any(|section| path.ends_with(section)) => {
            for (name, value) in fields {
                add_digests(format!("{path}.{name}").trim_start_matches('.'), value, digests);
            }
        }
        _ => drop(digests.insert(path.replace("infrastructure.", "the ByoMachineTemplate's "), digest(value))),
    }
}

/// An empty list of taints stays: without it a control plane gets kubeadm's taint.
fn without_empty_fields(value: &Value) -> Value {
    match value {
        Value::Object(fields) => {
            let keep =
                |name: &str, value: &Value| if name == "taints" { value.clone() } else { without_empty_fields(value) };
            let mut fields: serde_json::Map<_, _> =
                fields.iter().map(|(name, it)| (name.clone(), keep(name, it))).collect();
            fields.retain(|_, value| !value.is_null());
            if fields.is_empty() { Value::Null } else { fields.into() }
        }
        Value::Array(items) if !items.is_empty() => items.iter().map(without_empty_fields).collect(),
        Value::Array(_) => Value::Null,
        Value::String(text) if text.is_empty() => Value::Null,
        _ => value.clone(),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn config(bootstrap: &Value) -> NodeConfig {
        NodeConfig::new(&MachineSpec::default(), bootstrap, &HostRequirements::default())
    }

    fn registration(fields: Value) -> Value {
        json!({"joinConfiguration": {"nodeRegistration": fields}})
    }

    fn args(pairs: &[(&str, &str)]) -> Value {
        let args: Vec<_> = pairs.iter().map(|(name, value)| json!({"name": name, "value": value})).collect();
        registration(json!({"kubeletExtraArgs": args}))
    }

    #[test]
    fn only_what_a_running_node_would_lack_needs_a_replacement() {
        for (changed, expected) in [
            (json!({"clusterConfiguration": {"featureGates": {"ControlPlaneKubeletLocalMode": true}}}), ""),
            (json!({"format": "cloud-config", "files": [], "joinConfiguration": {"controlPlane": {}}}), ""),
            (registration(json!({"ignorePreflightErrors": ["x"], "imagePullPolicy": "IfNotPresent"})), ""),
            (args(&[("max-pods", "50")]), ""),
            (args(&[("node-labels", "a=b")]), "kubeletExtraArgs node-labels"),
            (args(&[("v", "{{x}}")]), "kubeletExtraArgs v"),
            (args(&[("v", "1 --x")]), "kubeletExtraArgs v"),
            (registration(json!({"taints": []})), "joinConfiguration.nodeRegistration.taints"),
            (json!({"files": [{"path": "/a", "content": "secret"}]}), "files"),
            (json!({"clusterConfiguration": {"featureGates": {"Other": false}}}), "clusterConfiguration.featureGates"),
            (json!({"newInALaterRelease": 1}), "newInALaterRelease"),
        ] {
            let (old, new) = (config(&Value::Null), config(&changed));
            assert_eq!(old.fixed_differences(&new).join(","), expected, "{changed}");
            assert_eq!(new.fixed_differences(&old).join(","), expected, "{changed}");
            assert!(!json!(new).to_string().contains("secret"));
        }
    }

    #[test]
    fn the_agent_is_given_only_the_flags_that_change() {
        let old = config(&args(&[("node-ip", "{{ x }}"), ("v", "2"), ("max-pods", "9")]));
        let new = config(&args(&[("v", "4"), ("node-ip", "{{ x }}")]));
        assert_eq!(
            json!(old.upgrade_to(&new)),
            json!({"kubeletArgs": [{"name": "v", "value": "4"}], "removedKubeletArgs": ["max-pods"]})
        );
        assert!(old.fixed_differences(&new).is_empty() && new.upgrade_to(&new).is_none());
    }

    #[test]
    fn the_first_node_equals_a_joined_one_with_the_same_settings() {
        let settings = json!({"taints": [], "kubeletExtraArgs": [{"name": "v", "value": "2"}]});
        let init = json!({"initConfiguration": {"nodeRegistration": settings}});
        let first = NodeConfig::of_init(&MachineSpec::default(), &init, &HostRequirements::default());
        let stored: NodeConfig = serde_json::from_value(json!(first)).unwrap();
        assert_eq!(stored.revision(), config(&registration(settings)).revision());
    }
}
