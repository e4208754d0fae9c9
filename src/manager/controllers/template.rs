//! The ByoMachineTemplate controller. It publishes, for the cluster autoscaler, what a node from the template will have.

use std::sync::Arc;

use super::context::Context;
use crate::api::{
    Object,
    core::Machine,
    machine::{HostRequirements, MachineTemplateStatus, NodeCapacity, NodeInfo},
    quantity::{Quantity, Resources},
};
use crate::manager::{
    runtime::{Action, ObjectKey, Result},
    scheduler::{Candidate, HostRequest},
};

/// Those that Cluster API's contract names. An agent could report anything.
const ARCHITECTURES: [&str; 4] = ["amd64", "arm64", "ppc64le", "s390x"];

pub async fn reconcile(ctx: Arc<Context>, key: ObjectKey) -> Result<Action> {
    let Some(template) = ctx.templates.get(&key).filter(|it| ctx.manages(it)) else { return Ok(Action::AwaitChange) };
    let cluster = template.cluster_api_owner("Cluster").and_then(|name| ctx.clusters.get(&key.sibling(name)));
    if template.has_paused_annotation() || template.is_moving_out() || cluster.is_some_and(|it| it.is_paused()) {
        return Ok(Action::AwaitChange);
    }
    let mut new = template.clone();
    new.status = ctx.scheduler.with_hosts(&key.namespace, |hosts| status(&template.spec.template.spec, hosts.iter()));
    ctx.templates.update_status(&template, &new).await.map(|()| Action::AwaitChange)
}

/// What every host that suits the template has. Claimed hosts count too, so the answer stands while machines come and go.
fn status<'a>(requirements: &HostRequirements, hosts: impl Iterator<Item = &'a Candidate>) -> MachineTemplateStatus {
    let request = HostRequest::new(requirements, &Machine::default());
    let reported: Vec<_> = hosts.filter(|host| host.capacity != [0; 3] && host.suits(&request)).collect();
    let [nvidia_gpus, amd_gpus] = [0, 1].map(|vendor| {
        let least = reported.iter().map(|host| host.gpus[vendor]).min();
        least.filter(|count| *count > 0).map(|count| count.to_string()).unwrap_or_default()
    });
    let common =
        reported.iter().map(|host| (host.capacity, host.architecture())).reduce(|(least, shared), (own, other)| {
            (std::array::from_fn(|index| least[index].min(own[index])), if shared == other { shared } else { "" })
        });
    let ([cpu, memory, storage], architecture) =
        common.unwrap_or((requirements.min_resources.amounts(), &requirements.architecture));
    let bytes = |amount| (amount > 0).then(|| Quantity::bytes(amount));
    // The autoscaler reads strings only.
    let resources = Resources {
        cpu: (cpu > 0).then(|| Quantity::Text(cpu.to_string())),
        memory: bytes(memory),
        ephemeral_storage: bytes(storage),
    };
    MachineTemplateStatus {
        capacity: NodeCapacity { resources, nvidia_gpus, amd_gpus },
        node_info: NodeInfo {
            architecture: if ARCHITECTURES.contains(&architecture) { architecture.into() } else { String::new() },
            operating_system: "linux".into(),
        },
    }
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, from_value, json};

    use super::*;

    #[test]
    fn a_template_promises_no_more_than_any_of_its_hosts_has() {
        let hosts = [(8, "8Gi", "amd64"), (4, "16Gi", "amd64"), (2, "64Gi", "arm64"), (0, "0", "")];
        let hosts = hosts.map(|(cpu, memory, architecture)| {
            let (capacity, info) = (json!({"cpu": cpu, "memory": memory}), json!({"architecture": architecture}));
            let mut status = json!({"agent": {"skipInstallation": true}, "capacity": capacity, "hostinfo": info});
            status["hardware"] = json!({"gpus": vec![json!({"vendor": "NVIDIA"}); cpu / 4]});
            Candidate::of(&from_value(json!({"status": status})).unwrap(), true)
        });
        let published = |requirements: Value| {
            let status = status(&from_value(requirements).unwrap(), hosts.iter());
            json!([status.capacity, status.node_info.architecture])
        };
        assert_eq!(published(json!({})), json!([{"cpu": "2", "memory": "8388608Ki"}, ""]));
        assert_eq!(
            published(json!({"minResources": {"cpu": 3}})),
            json!([{"cpu": "4", "memory": "8388608Ki", "nvidia.com/gpu": "1"}, "amd64"])
        );
        let unmet = json!({"minResources": {"cpu": 64}, "architecture": "s390x"});
        assert_eq!(published(unmet), json!([{"cpu": "64"}, "s390x"]));
    }
}
