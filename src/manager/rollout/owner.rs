//! The KubeadmControlPlane or MachineDeployment of a Machine.

use jiff::Timestamp;
use kube::{Api, Client, api::ListParams, core::DynamicObject};
use serde::Deserialize;
use serde_json::Value;

use super::cluster_api;
use crate::{
    api::{
        Object,
        core::{Machine, MachineSpec},
        names,
    },
    manager::runtime::{ObjectKey, Result, WithStep},
};

const CONTROL_PLANE: &str = "KubeadmControlPlane";

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct OwnerRef {
    pub kind: &'static str,
    pub key: ObjectKey,
}

impl OwnerRef {
    pub fn of(machine: &Machine) -> Option<Self> {
        let control_plane = machine.metadata.owner_references.iter().flatten().find(|it| it.kind == CONTROL_PLANE);
        let (kind, name) = match control_plane {
            Some(reference) => (CONTROL_PLANE, reference.name.as_str()),
            None => ("MachineDeployment", machine.label(names::DEPLOYMENT_NAME)?),
        };
        Some(Self { kind, key: ObjectKey::new(machine.ns(), name) })
    }

    pub fn machine_deployment(key: ObjectKey) -> Self {
        Self { kind: "MachineDeployment", key }
    }

    pub fn api(&self, client: &Client) -> Api<DynamicObject> {
        cluster_api(
            client,
            &self.key.namespace,
            if self.kind == CONTROL_PLANE { "controlplane." } else { "" },
            self.kind,
        )
    }

    pub async fn get(self, client: &Client) -> Result<Option<Owner>> {
        let object = self.api(client).get_opt(&self.key.name).await.step("get", &self)?;
        Ok(object.map(|object| Owner { reference: self, object }))
    }

    pub async fn machines(&self, client: &Client, cluster: &str) -> Result<Vec<Machine>> {
        let role = match self.kind {
            CONTROL_PLANE => names::CONTROL_PLANE.into(),
            _ => format!("{}={}", names::DEPLOYMENT_NAME, self.key.name),
        };
        let selector = ListParams::default().labels(&format!("{}={cluster},{role}", names::CLUSTER_NAME));
        Ok(super::machines(client, &self.key.namespace).list(&selector).await.step("list the Machines of", self)?.items)
    }
}

impl std::fmt::Display for OwnerRef {
    fn fmt(&self, formatter: &mut std::fmt::Formatter) -> std::fmt::Result {
        write!(formatter, "{} {}", self.kind, self.key.name)
    }
}

#[derive(Clone, Debug)]
pub struct Owner {
    pub reference: OwnerRef,
    pub object: DynamicObject,
}

impl Owner {
    pub async fn of(client: &Client, machine: &Machine) -> Result<Option<Self>> {
        match OwnerRef::of(machine) {
            Some(reference) => reference.get(client).await,
            None => Ok(None),
        }
    }

    pub fn spec(&self) -> &Value {
        &self.object.data["spec"]
    }

    pub fn is_control_plane(&self) -> bool {
        self.reference.kind == CONTROL_PLANE
    }

    pub fn generation(&self) -> i64 {
        self.object.metadata.generation.unwrap_or_default()
    }

    pub fn replicas(&self) -> usize {
        self.spec()["replicas"].as_u64().unwrap_or(1) as usize
    }

    /// The spec that it wants its Machines to have. Its `infrastructureRef` and `configRef` name templates.
    pub fn machine_spec(&self) -> MachineSpec {
        let (spec, version) = match self.is_control_plane() {
            true => (&self.spec()["machineTemplate"]["spec"], &self.spec()["version"]),
            false => (&self.spec()["template"]["spec"], &self.spec()["template"]["spec"]["version"]),
        };
        MachineSpec {
            version: version.as_str().unwrap_or_default().into(),
            ..MachineSpec::deserialize(spec).unwrap_or_default()
        }
    }

    /// Under the strategy OnDelete, a person does.
    pub fn rolls_out(&self) -> bool {
        self.spec()["rollout"]["strategy"]["type"] != "OnDelete" && !self.object.is_deleting()
    }

    /// Whether Cluster API updates a MachineDeployment's Machines without making an extra one first.
    pub fn allows_unavailable(&self) -> bool {
        let limits = &self.spec()["rollout"]["strategy"]["rollingUpdate"];
        let percent = |limit: &Value| limit.as_str()?.strip_suffix('%')?.parse::<u64>().ok();
        let unavailable =
            percent(&limits["maxUnavailable"]).map(|percent| percent.saturating_mul(self.replicas() as u64) / 100);
        let never_surges = limits["maxSurge"] == 0 || percent(&limits["maxSurge"]) == Some(0);
        self.is_control_plane() || never_surges || unavailable.or(limits["maxUnavailable"].as_u64()) > Some(0)
    }

    /// The field by which it replaces this Machine even if nothing differs.
    pub fn forced_rollout(&self, machine: &Machine, now: Timestamp) -> Option<&'static str> {
        let after = self.spec()["rollout"]["after"].as_str().and_then(|time| time.parse::<Timestamp>().ok());
        let created = machine.metadata.creation_timestamp.as_ref().map(|time| time.0);
        let expires = |message: &str| message.contains("Certificates will expire soon");
        if after.is_some_and(|after| after <= now && created < Some(after)) {
            Some("rollout.after")
        } else {
            machine.status.conditions.iter().any(|it| expires(&it.message)).then_some("rollout.before")
        }
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn a_machine_deployment_needs_no_spare_if_one_machine_may_be_unavailable() {
        for (limits, expected) in [
            (json!({"maxSurge": 1, "maxUnavailable": 0}), false),
            (json!({"maxSurge": 1, "maxUnavailable": 1}), true),
            (json!({"maxSurge": 1, "maxUnavailable": "25%"}), false),
            (json!({"maxSurge": 1, "maxUnavailable": "50%"}), true),
            (json!({"maxSurge": "0%", "maxUnavailable": "25%"}), true),
            (Value::Null, false),
        ] {
            let object =
                json!({"spec": {"replicas": 3, "rollout": {"strategy": {"rollingUpdate": limits}}}, "metadata": {}});
            let reference = OwnerRef::machine_deployment(ObjectKey::new("n", "md"));
            let owner = Owner { reference, object: serde_json::from_value(object).unwrap() };
            assert_eq!(owner.allows_unavailable(), expected, "{limits}");
        }
    }
}
