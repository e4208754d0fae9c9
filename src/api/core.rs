//! The fields we read of Cluster API's Cluster and Machine, in either of their API versions.

use std::borrow::Cow;

use kube::core::{DynamicResourceScope, ObjectMeta};
use serde::{Deserialize, Serialize};

use super::{Object, cluster::Endpoint, cluster_network::ClusterNetwork, condition::ConditionStatus, names, unset};

pub const GROUP: &str = "cluster.x-k8s.io";
const PENDING_HOOKS: &str = "runtime.cluster.x-k8s.io/pending-hooks";
const PRE_DRAIN_HOOK: &str = "pre-drain.delete.hook.machine.cluster.x-k8s.io";
const PRE_TERMINATE_HOOK: &str = "pre-terminate.delete.hook.machine.cluster.x-k8s.io";

/// The API version that the installed Cluster API serves.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum CoreVersion {
    V1beta1,
    V1beta2,
}

impl CoreVersion {
    pub fn as_str(self) -> &'static str {
        match self {
            Self::V1beta1 => "v1beta1",
            Self::V1beta2 => "v1beta2",
        }
    }
}

/// The value of `--watch-filter`, which divides objects among managers by their watch-filter label.
#[derive(Clone, Debug, Default)]
pub struct WatchFilter(pub Option<String>);

impl WatchFilter {
    pub fn matches(&self, object: &impl Object) -> bool {
        self.0.as_deref().is_none_or(|value| object.label(names::WATCH_FILTER) == Some(value))
    }

    /// The label for objects that this manager creates.
    pub fn label(&self) -> Option<(String, String)> {
        self.0.clone().map(|value| (names::WATCH_FILTER.into(), value))
    }
}

macro_rules! core_kind {
    ($name:ident, $plural:literal, $spec:ty, $status:ty) => {
        #[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
        #[serde(default)]
        pub struct $name {
            pub metadata: ObjectMeta,
            pub spec: $spec,
            pub status: $status,
        }

        impl kube::Resource for $name {
            type DynamicType = CoreVersion;
            type Scope = DynamicResourceScope;

            fn kind(_: &CoreVersion) -> Cow<'_, str> {
                stringify!($name).into()
            }

            fn group(_: &CoreVersion) -> Cow<'_, str> {
                GROUP.into()
            }

            fn version(version: &CoreVersion) -> Cow<'_, str> {
                version.as_str().into()
            }

            fn plural(_: &CoreVersion) -> Cow<'_, str> {
                $plural.into()
            }

            fn meta(&self) -> &ObjectMeta {
                &self.metadata
            }

            fn meta_mut(&mut self) -> &mut ObjectMeta {
                &mut self.metadata
            }
        }
    };
}

core_kind!(Cluster, "clusters", ClusterSpec, ClusterStatus);
core_kind!(Machine, "machines", MachineSpec, MachineStatus);

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Named {
    #[serde(skip_serializing_if = "unset")]
    pub kind: String,
    pub name: String,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct CoreCondition {
    pub r#type: String,
    pub status: ConditionStatus,
    pub reason: String,
    #[serde(skip_serializing_if = "unset")]
    pub message: String,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct ClusterSpec {
    pub paused: bool,
    #[serde(skip_serializing_if = "unset")]
    pub cluster_network: ClusterNetwork,
    pub control_plane_endpoint: Endpoint,
    pub control_plane_ref: Named,
    pub infrastructure_ref: Named,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct ClusterStatus {
    pub infrastructure_ready: bool,
    pub initialization: ClusterInitialization,
    pub conditions: Vec<CoreCondition>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct ClusterInitialization {
    pub infrastructure_provisioned: bool,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct MachineSpec {
    pub cluster_name: String,
    pub version: String,
    #[serde(skip_serializing_if = "unset")]
    pub failure_domain: String,
    #[serde(rename = "providerID", skip_serializing_if = "unset")]
    pub provider_id: String,
    pub bootstrap: Bootstrap,
    pub infrastructure_ref: Named,
    /// Only in v1beta2.
    #[serde(skip_serializing_if = "unset")]
    pub deletion: MachineDeletion,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct MachineDeletion {
    pub node_drain_timeout_seconds: i64,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Bootstrap {
    pub data_secret_name: String,
    #[serde(skip_serializing_if = "unset")]
    pub config_ref: Named,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct MachineStatus {
    #[serde(skip_serializing_if = "unset")]
    pub node_ref: Named,
    #[serde(skip_serializing_if = "unset")]
    pub conditions: Vec<CoreCondition>,
}

impl CoreCondition {
    fn says_control_plane_initialized(&self) -> bool {
        self.r#type == "ControlPlaneInitialized" && self.status == ConditionStatus::True
    }

    fn says_outdated(&self) -> bool {
        self.r#type == "UpToDate" && self.status == ConditionStatus::False
    }

    fn says_hooks_are_past(&self) -> bool {
        (self.r#type == "Deleting" && self.reason == "WaitingForInfrastructureDeletion")
            || (self.r#type == "PreTerminateDeleteHookSucceeded" && self.status == ConditionStatus::True)
    }
}

impl Cluster {
    pub fn is_paused(&self) -> bool {
        self.spec.paused
    }

    pub fn infrastructure_provisioned(&self) -> bool {
        self.status.infrastructure_ready || self.status.initialization.infrastructure_provisioned
    }

    pub fn is_up(&self) -> bool {
        self.infrastructure_provisioned() && self.control_plane_initialized()
    }

    pub fn control_plane_initialized(&self) -> bool {
        self.status.conditions.iter().any(CoreCondition::says_control_plane_initialized)
    }

    /// Drops all that the methods above do not read.
    pub fn trimmed(mut self) -> Self {
        self.metadata = bare(&mut self.metadata);
        self.status.conditions.retain(CoreCondition::says_control_plane_initialized);
        self
    }
}

impl Machine {
    /// The version without its build suffix, as v0.5.0 gave it to installers.
    pub fn kubernetes_version(&self) -> &str {
        self.spec.version.split('+').next().unwrap_or_default()
    }

    pub fn is_control_plane(&self) -> bool {
        self.label(names::CONTROL_PLANE).is_some()
    }

    /// Whether its control plane or MachineDeployment wants it to be different.
    pub fn is_outdated(&self) -> bool {
        self.status.conditions.iter().any(CoreCondition::says_outdated)
    }

    /// Whether Cluster API has begun to update it in place.
    pub fn is_updating(&self) -> bool {
        self.annotation(names::UPDATE_IN_PROGRESS).is_some() || self.awaits_update_hook()
    }

    /// Whether Cluster API has written all its new specs, and waits for the hook UpdateMachine to be done.
    pub fn awaits_update_hook(&self) -> bool {
        self.annotation(PENDING_HOOKS).is_some_and(|hooks| hooks.split(',').any(|hook| hook == "UpdateMachine"))
    }

    /// The deletion hooks that Cluster API still waits for. It skips pre-drain hooks along with the drain, as when
    /// the whole cluster goes, and their annotations then stay for ever.
    pub fn pending_hooks(&self) -> Vec<&str> {
        let drain_is_past = self.status.conditions.iter().any(CoreCondition::says_hooks_are_past);
        let pending =
            |key: &&str| key.starts_with(PRE_TERMINATE_HOOK) || (key.starts_with(PRE_DRAIN_HOOK) && !drain_is_past);
        self.metadata.annotations.iter().flatten().map(|(key, _)| key.as_str()).filter(pending).collect()
    }

    /// Drops all that the manager does not read.
    pub fn trimmed(mut self) -> Self {
        let wanted = |key: &String, _: &mut String| {
            [names::PAUSED, names::DELETE_FOR_MOVE, names::CONTROL_PLANE, names::UPDATE_IN_PROGRESS, PENDING_HOOKS]
                .contains(&key.as_str())
                || key.starts_with(PRE_DRAIN_HOOK)
                || key.starts_with(PRE_TERMINATE_HOOK)
        };
        let [labels, annotations] = [self.metadata.labels.take(), self.metadata.annotations.take()].map(|map| {
            let mut map = map?;
            map.retain(wanted);
            (!map.is_empty()).then_some(map)
        });
        self.metadata = ObjectMeta { labels, annotations, ..bare(&mut self.metadata) };
        self.status.conditions.retain(|condition| condition.says_hooks_are_past() || condition.says_outdated());
        (self.spec.bootstrap.config_ref, self.spec.deletion, self.status.node_ref) = Default::default();
        self
    }
}

fn bare(metadata: &mut ObjectMeta) -> ObjectMeta {
    ObjectMeta {
        name: metadata.name.take(),
        namespace: metadata.namespace.take(),
        deletion_timestamp: metadata.deletion_timestamp.take(),
        ..ObjectMeta::default()
    }
}

#[cfg(test)]
mod tests {
    use serde_json::{from_value, json};

    use super::*;

    #[test]
    fn both_versions_of_a_cluster_are_read() {
        let v1beta1 = json!({"status": {"infrastructureReady": true}});
        let v1beta2 = json!({"status": {"initialization": {"infrastructureProvisioned": true}}});
        for cluster in [v1beta1, v1beta2] {
            assert!(from_value::<Cluster>(cluster).unwrap().infrastructure_provisioned());
        }
        assert!(!from_value::<Cluster>(json!({"status": {}})).unwrap().infrastructure_provisioned());
    }

    #[test]
    fn a_skipped_pre_drain_hook_holds_nothing_up() {
        let hook = format!("{PRE_DRAIN_HOOK}/backup");
        let machine = |reason: &str| {
            let status = json!({"conditions": [{"type": "Deleting", "status": "True", "reason": reason}]});
            let machine: Machine =
                from_value(json!({"metadata": {"annotations": {&hook: ""}}, "status": status})).unwrap();
            machine.trimmed()
        };
        assert_eq!(machine("WaitingForPreDrainHook").pending_hooks(), [&hook]);
        assert!(machine("WaitingForInfrastructureDeletion").pending_hooks().is_empty());
    }
}
