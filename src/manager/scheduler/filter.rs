//! Whether a host fits a machine, and if not, why.

use std::sync::Arc;

use ipnet::IpNet;

use super::request::HostRequest;
use crate::api::{
    Object,
    agent_protocol::InstallMode,
    cluster_network::{Overlap, overlap},
    hardware::{AMD, NVIDIA},
    host::{ByoHost, Feature},
    names,
    operation::{OperationPhase, OperationType},
    preflight::{self, Check, Scope},
    reason::Reason,
};

/// A host's architecture and machine group are indexed like its labels, under keys that no label can have.
pub(super) const ARCHITECTURE: &str = ":architecture";
pub(super) const GROUP: &str = ":group";
/// Followed by a Kubernetes version that the host has in its cache. Its value is empty.
const PREPARED: &str = ":prepared:";

pub(super) fn prepared_key(version: &str) -> String {
    [PREPARED, version.trim_start_matches('v')].concat()
}

/// `key=value`. Hosts that have the same one share it.
pub(super) type Label = Arc<str>;

pub(super) fn label(key: &str, value: &str) -> Label {
    [key, "=", value].concat().into()
}

pub(super) fn value_of<'a>(label: &'a str, key: &str) -> Option<&'a str> {
    label.strip_prefix(key)?.strip_prefix('=')
}

/// What the scheduler needs to know of a host.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Candidate {
    pub(super) name: Arc<str>,
    pub(super) labels: Box<[Label]>,
    /// CPUs, bytes of memory and bytes of storage.
    pub capacity: [u64; 3],
    /// GPUs of NVIDIA, and of AMD.
    pub gpus: [u16; 2],
    pub(super) addresses: Box<[IpNet]>,
    pub(super) installation: InstallMode,
    pub(super) runs_reset_commands: bool,
    pub(super) can_skip_installation: bool,
    /// The agent renews no Lease. Its host counts as online, and is chosen last.
    pub(super) no_heartbeats: bool,
    /// Why the host fits no machine at all.
    pub(super) excluded: Option<FilterReason>,
    /// The failed preflight checks that rule it out for some machines, or for all.
    pub(super) failed_checks: Box<[(Check, Scope)]>,
    pub(super) cordoned: bool,
    /// Its machine has `hostReuse: Wait`, so after the release it is kept for a machine of the same group.
    pub(super) to_be_kept: bool,
    pub(super) online: bool,
    /// It has just been released, and for now only a machine of the same group may have it.
    pub(super) kept: bool,
    /// Its Machine is being deleted.
    pub(super) leaving: bool,
    /// It is reserved for a machine in the queue.
    pub(super) reserved: bool,
}

/// How soon a host can be had.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Availability {
    Free,
    /// By some machines only, or after a wait.
    Soon,
    Unavailable,
}

/// Why a host does not fit, in the order in which a diagnosis lists them.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum FilterReason {
    Claimed,
    Releasing,
    Orphaned,
    Pending,
    Offline,
    Cordoned,
    Kept,
    Paused,
    Maintenance,
    ForeignNode,
    Duplicate,
    Obstacle,
    Selector,
    Address,
    FailureDomain,
    Architecture,
    Cpu,
    Memory,
    Storage,
    NoInstaller,
    NeedsScripts,
    OldAgent,
    Preflight(Check),
    NetworkOverlap,
}

fn exclusion(host: &ByoHost) -> Option<FilterReason> {
    if let Some(claim) = &host.spec.claim {
        return Some(if claim.release.is_some() { FilterReason::Releasing } else { FilterReason::Claimed });
    }
    let is_purged = host.spec.operation.as_ref().is_some_and(|it| it.r#type == OperationType::Purge)
        && host.operation_answer().is_none_or(|answer| answer.phase == OperationPhase::Running);
    let is_paused = host.has_paused_annotation() || host.is_moving_out() || host.is_deleting();
    match host.agent().and_then(|agent| agent.obstacle.as_ref()).map(|obstacle| Reason::reported(&obstacle.reason)) {
        _ if !host.protocol().is_registered(host) => Some(FilterReason::Pending),
        _ if host.claim_status().is_some() => Some(FilterReason::Orphaned),
        _ if host.spec.unschedulable => Some(FilterReason::Cordoned),
        _ if is_paused => Some(FilterReason::Paused),
        _ if host.annotation(names::MAINTENANCE).is_some() || is_purged => Some(FilterReason::Maintenance),
        Some(Reason::ForeignNode) => Some(FilterReason::ForeignNode),
        Some(Reason::DuplicateHost) => Some(FilterReason::Duplicate),
        Some(_) => Some(FilterReason::Obstacle),
        None => None,
    }
}

impl Candidate {
    pub fn of(host: &ByoHost, online: bool) -> Self {
        let labels = host.metadata.labels.iter().flatten().map(|(key, value)| (key.as_str(), value.as_str()));
        let labels = labels.filter(|(key, _)| ![names::CLUSTER_NAME, names::BYOMACHINE_NAME].contains(key));
        let architecture = (ARCHITECTURE, host.status.report.hostinfo.architecture.as_str());
        let group = host.annotation(names::MACHINE_GROUP).map(|group| (GROUP, group));
        let findings = preflight::findings(&host.status.report).into_iter().flatten();
        let features = host.agent_features();
        let labels = labels.chain([architecture]).chain(group).map(|(key, value)| label(key, value));
        let prepared = host.agent().into_iter().flat_map(|agent| &agent.prepared_versions);
        Self {
            name: host.name().into(),
            labels: labels.chain(prepared.map(|version| label(&prepared_key(version), ""))).collect(),
            capacity: host.status.report.capacity.amounts(),
            gpus: [NVIDIA, AMD].map(|vendor| host.status.report.hardware.count_gpus(vendor).try_into().unwrap_or(0)),
            addresses: host.interface_addresses().collect(),
            installation: features.installation,
            runs_reset_commands: host.declares(Feature::ResetCommands),
            can_skip_installation: host.declares(Feature::SkipInstallation),
            no_heartbeats: !features.heartbeats,
            excluded: exclusion(host),
            failed_checks: findings.filter_map(|finding| Some((finding.check, finding.scope?))).collect(),
            cordoned: host.spec.unschedulable,
            to_be_kept: host.annotation(names::KEEP_FOR_GROUP).is_some(),
            online: online || !features.heartbeats,
            ..Self::default()
        }
    }

    /// Whether the machine can have the host now.
    pub fn fits(&self, request: &HostRequest) -> bool {
        self.filter_reason(request).is_none()
    }

    /// Whether the machine could have the host, were it free.
    pub fn suits(&self, request: &HostRequest) -> bool {
        self.is_selected(request) && self.unmet_requirement(request).is_none()
    }

    /// Whether the host has the machine's Kubernetes version in its cache.
    pub fn is_prepared_for(&self, request: &HostRequest) -> bool {
        self.label(&request.prepared_key).is_some()
    }

    /// Two servers of one model differ a little in the memory and the storage that they report.
    pub(super) fn is_as_small_as(&self, other: &Self) -> bool {
        let is_near = |(own, theirs): (&u64, u64)| *own <= theirs.saturating_add(theirs / 50);
        self.no_heartbeats == other.no_heartbeats && self.capacity.iter().zip(other.capacity).all(is_near)
    }

    pub fn name(&self) -> &str {
        &self.name
    }

    pub fn architecture(&self) -> &str {
        self.label(ARCHITECTURE).unwrap_or_default()
    }

    pub(super) fn filter_reason(&self, request: &HostRequest) -> Option<FilterReason> {
        (!self.is_selected(request))
            .then_some(FilterReason::Selector)
            .or(self.excluded)
            .or(self.reserved.then_some(FilterReason::Claimed))
            .or((!self.online).then_some(FilterReason::Offline))
            .or_else(|| self.unmet_requirement(request))
            .or((self.kept && !self.is_reusable_by(request)).then_some(FilterReason::Kept))
    }

    fn is_selected(&self, request: &HostRequest) -> bool {
        request.requirements.selector.matches(|key| self.label(key))
    }

    fn unmet_requirement(&self, request: &HostRequest) -> Option<FilterReason> {
        let HostRequest { requirements, min_capacity, .. } = request;
        let machine_kind = request.machine_kind();
        let too_small = [FilterReason::Cpu, FilterReason::Memory, FilterReason::Storage].into_iter().zip(0..);
        let too_small = too_small
            .filter(|(_, index)| self.capacity[*index] < min_capacity[*index])
            .map(|(filter_reason, _)| filter_reason);
        let other_architecture =
            !requirements.architecture.is_empty() && requirements.architecture != self.architecture();
        let lacks_address = request.address.is_some_and(|ip| self.addresses.iter().all(|own| own.addr() != ip));
        let (needs_installer, needs_scripts) = match self.installation {
            _ if requirements.skip_installation && self.can_skip_installation => (false, false),
            InstallMode::Skip | InstallMode::ScriptsOnly { known_to_install: false } => (false, false),
            InstallMode::Required | InstallMode::Unknown => (true, false),
            InstallMode::ScriptsOnly { known_to_install: true } => (true, true),
        };
        let has_installer = requirements.installer_ref.is_some() && !request.installer_is_unusable;
        let is_too_old = (needs_installer && requirements.skip_installation)
            || !(self.runs_reset_commands || requirements.reset_commands.is_empty());
        (request.failure_domain.required().is_some_and(|(key, failure_domain)| self.label(key) != Some(failure_domain)))
            .then_some(FilterReason::FailureDomain)
            .or(other_architecture.then_some(FilterReason::Architecture))
            .or(too_small.min())
            .or(lacks_address.then_some(FilterReason::Address))
            .or(is_too_old.then_some(FilterReason::OldAgent))
            .or((needs_installer && !has_installer).then_some(FilterReason::NoInstaller))
            .or((needs_scripts && !requirements.has_script_installer()).then_some(FilterReason::NeedsScripts))
            .or_else(|| {
                self.failed_checks
                    .iter()
                    .find(|(_, scope)| scope.covers(machine_kind))
                    .map(|it| FilterReason::Preflight(it.0))
            })
            .or_else(|| self.overlap(request).filter(|_| request.refuses_overlap).map(|_| FilterReason::NetworkOverlap))
    }

    pub(super) fn overlap(&self, request: &HostRequest) -> Option<Overlap> {
        overlap(&request.cluster_ranges, &self.addresses)
    }

    /// Whether the machine sets `hostReuse`, and a machine of its group had this host last.
    pub(super) fn is_reusable_by(&self, request: &HostRequest) -> bool {
        request.requirements.host_reuse.is_some() && self.label(GROUP) == Some(&request.group)
    }

    pub(super) fn label(&self, key: &str) -> Option<&str> {
        self.labels.iter().find_map(|label| value_of(label, key))
    }

    /// Of two hosts that fit, the one with the lower cost is chosen.
    pub(super) fn cost(&self) -> (bool, &[u64; 3], &str) {
        (self.no_heartbeats, &self.capacity, &self.name)
    }

    pub(super) fn availability(&self) -> Availability {
        match self.excluded {
            _ if self.reserved || self.cordoned => Availability::Unavailable,
            None if self.online && !self.kept => Availability::Free,
            None | Some(FilterReason::Releasing) => Availability::Soon,
            Some(_) if self.leaving => Availability::Soon,
            Some(_) => Availability::Unavailable,
        }
    }

    /// Whether the two have the same labels, capacity and abilities, whatever their claims.
    pub(super) fn has_same_inventory(&self, other: &Self) -> bool {
        let is_own = |label: &&Label| value_of(label, GROUP).is_none() && !label.starts_with(PREPARED);
        (self.capacity, self.gpus, self.installation, &self.failed_checks)
            == (other.capacity, other.gpus, other.installation, &other.failed_checks)
            && self.labels.iter().filter(is_own).eq(other.labels.iter().filter(is_own))
    }
}
