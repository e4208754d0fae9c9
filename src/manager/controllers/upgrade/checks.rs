//! Why a node cannot be upgraded, or not yet. Each returns a message with the remedy.

use super::snapshot::{Group, Member, Snapshot};
use crate::api::{
    Object,
    agent_protocol::InstallMode,
    host::ByoHost,
    operation::{OperationType, UpgradeNode},
    preflight::{self, MachineKind},
    quorum,
    version::{KubernetesVersion, check_upgrade},
};
use crate::manager::controllers::disruption;

/// How many minor versions a kubelet may be behind the API server.
const MAX_SKEW: u32 = 3;

/// Whether the node's versions allow it. `from` is the one that it has.
pub fn versions(snapshot: &Snapshot, member: &Member, from: &str, to: &str) -> Result<(), String> {
    let partly_upgraded =
        member.operation().filter(|(_, status)| status.partial).and_then(|(it, _)| it.kubernetes_version());
    if let Some(version) = partly_upgraded.filter(|version| *version != to) {
        return Err(format!("A part of this control plane has {version} already. Set the version to that, to finish"));
    }
    if from == to {
        return Ok(());
    }
    check_upgrade(from, to)?;
    let is_too_old = |worker: &&Member| minor(worker.node_version()) + MAX_SKEW < minor(to);
    match members(snapshot, false).find(is_too_old).filter(|_| member.machine.is_control_plane()) {
        Some(worker) => Err(format!(
            "Machine {} has {}, which is too old for a control plane of {to}. Upgrade the workers first",
            worker.machine.name(),
            worker.node_version()
        )),
        None => Ok(()),
    }
}

/// Whether nothing else has the host's one operation.
pub fn is_idle(member: &Member) -> Result<(), String> {
    let is_ours = |host: &&ByoHost| member.operation().is_some() && host.maintenance_lock().is_none();
    let busy =
        member.host.as_ref().filter(|host| !is_ours(host)).and_then(|host| Some((host.name(), host.busy_with()?)));
    busy.map_or(Ok(()), |(name, what)| Err(format!("Waiting for host {name}, which is busy with {what}")))
}

/// Whether the host can do this work now.
pub fn host(member: &Member, work: &UpgradeNode) -> Result<(), String> {
    let host = member.host.as_ref().ok_or("Its ByoHost is missing. Enroll the host again")?;
    let (name, version) = (host.name(), &work.kubernetes_version);
    host.check_operation(OperationType::UpgradeNode).map_err(|why| format!("Host {name} cannot do it: {why}"))?;
    if !member.is_online {
        return Err(format!(
            "Host {name} is offline. Check that it is up, then `systemctl status byoh-hostagent` there"
        ));
    }
    if version.is_empty() {
        return Ok(());
    }
    if host.agent_features().installation != InstallMode::Required
        || member.byo_machine.spec.requirements.has_script_installer()
    {
        return Err(format!("The built-in installer did not set up host {name}. Set upgradeStrategy to Replace"));
    }
    let findings = preflight::findings(&host.status.report).unwrap_or_default();
    let blockers = preflight::blockers(&findings, MachineKind { version: version.parse().ok(), control_plane: false });
    blockers.map_or(Ok(()), |blockers| Err(format!("Host {name} cannot run {version}: {blockers}")))
}

/// Whether it is this node's turn. A worker waits for the control plane, and a control plane for its other members.
pub fn turn(snapshot: &Snapshot, group: &Group, member: &Member, version: &str) -> Result<(), String> {
    let is_other = |other: &&Member| other.machine.name() != member.machine.name();
    if let Some(busy) = members(snapshot, true).filter(is_other).find(|other| other.is_being_upgraded()) {
        return Err(format!("Waiting for the upgrade of control-plane Machine {}", busy.machine.name()));
    }
    if member.machine.is_control_plane() {
        if let Some(busy) = group.members.iter().filter(is_other).find(|it| disruption::cause(&it.machine).is_some()) {
            return Err(format!("Waiting for the maintenance of control-plane Machine {}", busy.machine.name()));
        }
        let mut unhealthy = unhealthy(group);
        unhealthy.retain(|name| !member.machine.is_updating() || *name != member.machine.name());
        return unhealthy
            .first()
            .map_or(Ok(()), |name| Err(format!("Waiting for control-plane Machine {name} to be healthy")));
    }
    let parse = |version: &str| version.parse::<KubernetesVersion>().ok();
    match members(snapshot, true).find(|it| parse(it.node_version()) < parse(version)) {
        Some(older) => Err(format!(
            "Waiting for the control plane to have {version}; Machine {} has {}. Upgrade that first",
            older.machine.name(),
            older.node_version()
        )),
        None => Ok(()),
    }
}

/// The members whose conditions are not healthy, or whose hosts are offline.
pub fn unhealthy(group: &Group) -> Vec<&str> {
    let silent: Vec<_> = group.members.iter().filter(|it| !it.is_online).map(|it| it.machine.name()).collect();
    quorum::unhealthy_members(&Vec::from_iter(group.members.iter().map(|it| &it.machine)), &silent)
}

/// Whether the cluster would be unreachable once this machine's host is wiped.
pub fn holds_the_endpoint(snapshot: &Snapshot, group: &Group, member: &Member) -> bool {
    let has_address = member.byo_machine.status.addresses.iter().any(|it| it.address == snapshot.endpoint);
    let is_only_holder = has_address || (snapshot.spec.endpoint_on_host && group.members.len() == 1);
    member.machine.is_control_plane() && is_only_holder && !snapshot.spec.allow_endpoint_host_replacement
}

fn members(snapshot: &Snapshot, control_plane: bool) -> impl Iterator<Item = &Member> {
    snapshot
        .groups
        .iter()
        .flat_map(|group| &group.members)
        .filter(move |it| it.machine.is_control_plane() == control_plane)
}

fn minor(version: &str) -> u32 {
    version.parse::<KubernetesVersion>().map_or(u32::from(u16::MAX), |version| version.minor)
}
