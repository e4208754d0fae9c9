//! All that the decisions about one cluster's upgrade are made from.

use std::collections::BTreeMap;

use jiff::Timestamp;
use kube::{
    Api,
    core::{ApiResource, DynamicObject, GroupVersionKind},
};
use serde_json::Value;

use crate::{
    api::{
        Object,
        cluster::ClusterSpec,
        core::{Cluster, Machine},
        host::ByoHost,
        machine::ByoMachine,
        names,
        operation::{Operation, OperationStatus},
    },
    manager::{
        controllers::{context::Context, disruption, endpoint},
        rollout::{self, NodeConfig, Owner, OwnerRef},
        runtime::{ObjectKey, Result, WithStep},
        scheduler::Connectivity,
    },
};

#[derive(Clone, Debug, Default)]
pub struct Snapshot {
    pub now: Timestamp,
    pub spec: ClusterSpec,
    /// The host in the control plane's endpoint.
    pub endpoint: String,
    /// Whether Cluster API has discovered our hooks.
    pub has_extension: bool,
    pub groups: Vec<Group>,
}

/// The Machines of one KubeadmControlPlane or MachineDeployment, or those that have neither.
#[derive(Clone, Debug, Default)]
pub struct Group {
    /// Only if a member is outdated or is being upgraded.
    pub rollout: Option<Rollout>,
    pub members: Vec<Member>,
    /// The Machines that have no host.
    pub hostless: Vec<Machine>,
    /// All its Machines, also those that are still being provisioned.
    pub size: usize,
}

#[derive(Clone, Debug)]
pub struct Rollout {
    pub owner: Owner,
    /// What the owner wants its nodes to be, or why that cannot be told.
    pub desired: Result<NodeConfig, String>,
    /// A control plane's, by its `initConfiguration`.
    pub desired_for_init: Option<NodeConfig>,
}

/// A machine that is a node.
#[derive(Clone, Debug, Default)]
pub struct Member {
    pub machine: Machine,
    pub byo_machine: ByoMachine,
    pub host: Option<ByoHost>,
    pub is_online: bool,
    /// What its own objects say. `None` if that is not needed, or while Cluster API is rewriting them.
    pub own: Option<NodeConfig>,
    pub is_made_by_init: bool,
}

impl Member {
    /// What the node has. It is recorded before Cluster API may overwrite the machine's objects.
    pub fn recorded(&self) -> Option<NodeConfig> {
        serde_json::from_str(self.byo_machine.annotation(names::NODE_CONFIG)?).ok()
    }

    pub fn node_version(&self) -> &str {
        let of_claim =
            self.host.as_ref().and_then(|host| host.spec.claim.as_ref()).map(|it| it.kubernetes_version.as_str());
        of_claim.filter(|version| !version.is_empty()).unwrap_or(self.machine.kubernetes_version())
    }

    /// The operation that we have requested for this node, and how far it has come.
    pub fn operation(&self) -> Option<(&Operation, OperationStatus)> {
        let host = self.host.as_ref()?;
        host.spec.operation.as_ref().filter(|it| it.is_of_upgrade()).zip(host.operation_status())
    }

    pub fn is_being_upgraded(&self) -> bool {
        self.machine.is_updating() || self.is_disrupted()
    }

    /// Whether an upgrade has taken the node out of service.
    pub fn is_disrupted(&self) -> bool {
        disruption::cause(&self.machine) == Some(disruption::Cause::Upgrade)
    }

    pub fn has_traces_of_an_upgrade(&self) -> bool {
        is_upgrading(&self.byo_machine) || self.operation().is_some()
    }
}

/// Whether the upgrade controller has anything to go on with, or to remove.
pub fn is_upgrading(byo_machine: &ByoMachine) -> bool {
    byo_machine.status.upgrade.is_some() || byo_machine.annotation(names::NODE_CONFIG).is_some()
}

pub async fn observe(ctx: &Context, cluster: &Cluster) -> Result<Snapshot> {
    let (key, byo_cluster) = (ObjectKey::of(cluster), ctx.byo_cluster_of(cluster));
    let mut by_owner = BTreeMap::<_, Vec<_>>::new();
    for machine in disruption::machines_of(ctx, &key).await? {
        by_owner.entry(OwnerRef::of(&machine)).or_default().push(machine);
    }
    let mut groups = Vec::new();
    for (owner, machines) in by_owner {
        groups.push(observe_group(ctx, owner, machines).await?);
    }
    Ok(Snapshot {
        now: Timestamp::now(),
        endpoint: endpoint::effective(cluster, byo_cluster.as_ref()).host.clone(),
        spec: byo_cluster.map(|it| it.spec).unwrap_or_default(),
        has_extension: has_extension(ctx).await?,
        groups,
    })
}

async fn has_extension(ctx: &Context) -> Result<bool> {
    let kind = GroupVersionKind::gvk("runtime.cluster.x-k8s.io", rollout::CORE_VERSION.as_str(), "ExtensionConfig");
    let api = Api::<DynamicObject>::all_with(ctx.client.clone(), &ApiResource::from_gvk(&kind));
    let found = api.get_opt(names::EXTENSION_CONFIG).await.step("get ExtensionConfig", names::EXTENSION_CONFIG)?;
    Ok(found.is_some_and(|it| it.data["status"]["handlers"].is_array()))
}

async fn observe_group(ctx: &Context, owner: Option<OwnerRef>, machines: Vec<Machine>) -> Result<Group> {
    let mut group = Group { size: machines.len(), ..Group::default() };
    for machine in machines.into_iter().filter(|it| it.spec.infrastructure_ref.kind == "ByoMachine") {
        let byo_machine = ctx.byo_machines.get(&ObjectKey::new(machine.ns(), &machine.spec.infrastructure_ref.name));
        match byo_machine.unwrap_or_default() {
            byo_machine if byo_machine.spec.pick.is_none() && machine.spec.provider_id.is_empty() => {
                group.hostless.push(machine)
            }
            byo_machine if byo_machine.provider_id().is_none() => {}
            byo_machine => {
                let host = ctx.host_held_by(&byo_machine);
                let connectivity = host.as_ref().map(|host| ctx.scheduler.liveness.of(&ObjectKey::of(host)));
                let is_online = connectivity == Some(Connectivity::Online);
                group.members.push(Member { machine, byo_machine, host, is_online, ..Member::default() });
            }
        }
    }
    let is_involved = |it: &Member| it.machine.is_outdated() || it.is_being_upgraded() || it.has_traces_of_an_upgrade();
    if let Some(reference) = owner.filter(|_| group.members.iter().any(is_involved))
        && let Some(owner) = reference.get(&ctx.client).await?
    {
        let wanted_version = owner.machine_spec().version;
        for member in group.members.iter_mut().filter(|member| is_involved(member)) {
            // This spares a request for each worker that only waits for its turn.
            let only_waits = member.recorded().is_some() && member.machine.spec.version != wanted_version;
            if owner.is_control_plane() || member.is_being_upgraded() || !only_waits {
                read_own_objects(ctx, member).await?;
            }
        }
        group.rollout = Some(observe_rollout(ctx, owner).await?);
    }
    Ok(group)
}

async fn bootstrap_object(ctx: &Context, key: &ObjectKey, kind: &'static str) -> Result<Option<DynamicObject>> {
    let api = rollout::cluster_api(&ctx.client, &key.namespace, "bootstrap.", kind);
    api.get_opt(&key.name).await.step("get", format_args!("{kind} {key}"))
}

async fn read_own_objects(ctx: &Context, member: &mut Member) -> Result<()> {
    let Member { machine, byo_machine, .. } = &*member;
    let config = match &machine.spec.bootstrap.config_ref {
        reference if reference.kind == "KubeadmConfig" => {
            bootstrap_object(ctx, &ObjectKey::new(machine.ns(), &reference.name), "KubeadmConfig").await?
        }
        _ => None,
    };
    let is_rewritten = config.as_ref().is_some_and(|it| it.annotation(names::UPDATE_IN_PROGRESS).is_some());
    if machine.awaits_update_hook() || !(is_rewritten || machine.is_updating()) {
        let spec = config.as_ref().map_or(&Value::Null, |config| &config.data["spec"]);
        member.own = Some(NodeConfig::of_machine(machine, spec, &byo_machine.spec.requirements));
        member.is_made_by_init = member.machine.is_control_plane() && NodeConfig::is_for_init(spec);
    }
    Ok(())
}

async fn observe_rollout(ctx: &Context, owner: Owner) -> Result<Rollout> {
    let (spec, key) = (owner.machine_spec(), &owner.reference.key);
    let reference = &spec.bootstrap.config_ref;
    let bootstrap = if owner.is_control_plane() {
        Ok(owner.spec()["kubeadmConfigSpec"].clone())
    } else if reference.kind == "KubeadmConfigTemplate" {
        let template = bootstrap_object(ctx, &key.sibling(&reference.name), "KubeadmConfigTemplate").await?;
        let missing = || format!("KubeadmConfigTemplate {} is missing. Apply it", reference.name);
        template.map(|it| it.data["spec"]["template"]["spec"].clone()).ok_or_else(missing)
    } else {
        Err("Only kubeadm's nodes are upgraded in place. Set upgradeStrategy to Replace".to_owned())
    };
    let template = ctx.templates.get(&key.sibling(&spec.infrastructure_ref.name)).map(|it| it.spec.template.spec);
    let template =
        template.ok_or_else(|| format!("ByoMachineTemplate {} is missing. Apply it", spec.infrastructure_ref.name));
    let parts = bootstrap.and_then(|bootstrap| Ok((bootstrap, template?)));
    let for_init = parts.as_ref().ok().filter(|_| owner.is_control_plane());
    Ok(Rollout {
        desired_for_init: for_init.map(|(bootstrap, template)| NodeConfig::of_init(&spec, bootstrap, template)),
        desired: parts.map(|(bootstrap, template)| {
            NodeConfig::new(&spec, &bootstrap, &template).in_failure_domain(&spec.failure_domain)
        }),
        owner,
    })
}
