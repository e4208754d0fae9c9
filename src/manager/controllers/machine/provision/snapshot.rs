//! All that the decision is made from.

use jiff::Timestamp;

use crate::{
    api::{Reference, condition::ConditionUpdate, core::WatchFilter, host::ByoHost, machine::ByoMachine},
    manager::{
        controllers::{
            claim::ClaimState,
            machine::{installer::NoSecret, outcome::Outcome, placement::Owners},
        },
        scheduler::{Connectivity, HostRequest, ScheduleResult},
        workload::NodeLookup,
    },
};

/// A ByoMachine that is not being deleted, and what this reconcile has found out so far.
#[derive(Clone, Debug)]
pub struct Snapshot {
    pub byo_machine: ByoMachine,
    pub owners: Owners,
    pub watch_filter: WatchFilter,
    pub now: Timestamp,
    /// While the machine has no pick: the cached hosts with a live claim in its name.
    pub claimed_hosts: Vec<ByoHost>,
    /// While the machine has no pick: what outside its own objects keeps it from taking a host.
    pub held_back: Option<Outcome>,
    pub results: StepResults,
}

/// Each field is empty until the `Step` that it names has run. No step runs twice, so a reconcile always ends.
#[derive(Clone, Debug, Default)]
pub struct StepResults {
    /// `CheckForMove`: the condition to report, if the cluster has been moved away.
    pub moved: Option<Option<ConditionUpdate>>,
    /// `CreateInstallerConfig`.
    pub installer_config: Option<Result<(), NoSecret>>,
    /// `ListClaimedHosts`.
    pub claimed_hosts: Option<Vec<ByoHost>>,
    /// `Schedule`.
    pub scheduled: Option<(Box<HostRequest>, ScheduleResult)>,
    /// `Schedule`: the reserved host, as the cache has it.
    pub reserved_host: Option<ByoHost>,
    /// `Claim` or `VerifyClaim`.
    pub claim: Option<ClaimState>,
    /// `Claim` or `VerifyClaim`: whether the held host's agent sends heartbeats.
    pub connectivity: Connectivity,
    /// `FindNodes`.
    pub nodes: Option<NodeLookup>,
    /// `DeleteOldNode`.
    pub old_node: Option<NodeDeletion>,
    /// `GetInstallationSecret`.
    pub installation_secret: Option<Result<Reference, NoSecret>>,
    /// `UpdateHost`.
    pub host_updated: bool,
}

#[derive(Clone, Debug)]
pub enum NodeDeletion {
    Started,
    Failed(ConditionUpdate),
    /// The cached ByoHost was outdated, so the Node may be the new one.
    Skipped,
}

impl Snapshot {
    pub fn new(byo_machine: ByoMachine, owners: Owners, watch_filter: WatchFilter, now: Timestamp) -> Self {
        Self {
            byo_machine,
            owners,
            watch_filter,
            now,
            claimed_hosts: Vec::new(),
            held_back: None,
            results: StepResults::default(),
        }
    }

    /// The host, once it is known to have this machine's claim.
    pub fn held_host(&self) -> Option<&ByoHost> {
        match self.results.claim.as_ref()? {
            ClaimState::Held(host) | ClaimState::Written(host) => Some(host),
            ClaimState::Lost | ClaimState::Changed => None,
        }
    }
}
