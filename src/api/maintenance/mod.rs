//! ByoMaintenance: one action, rolled out over hosts.

mod progress;
mod window;

use std::time::Duration;

use jiff::{SignedDuration, Timestamp};
use schemars::{JsonSchema, Schema, SchemaGenerator, json_schema};
use serde::{Deserialize, Serialize};

pub use self::{
    progress::{Failure, Lock, LockStage, Progress},
    window::{DAYS, Window, WindowState},
};
use super::{
    Object,
    condition::{Condition, impl_conditions},
    host::{ByoHost, Stage},
    kind::kind,
    operation::{OperationType, UpgradeAgent},
    quantity::Quantity,
    reason::Reason,
    selector::Selector,
    unset,
};

const DEFAULT_TIMEOUT: Duration = Duration::from_secs(60 * 60);
/// Certificates with less time left than this count as due for renewal.
pub const RENEWAL_DAYS: i64 = 60;
/// Of `status.hosts`.
pub const MAX_LISTED_HOSTS: usize = 500;

kind! {
    /// A rolling job on the hosts of its namespace, free or claimed. It takes one control-plane node of a cluster at a
    /// time, and stops at the first failure. Deleting it puts its nodes back in service.
    ByoMaintenance, "byomaintenances", MaintenanceSpec, MaintenanceStatus
}
impl_conditions!(ByoMaintenance);

/// What is done, on which hosts, and when.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct MaintenanceSpec {
    /// Reboot drains a node first, unless it is its cluster's only one. UpgradeAgent disturbs no node.
    /// RenewCertificates restarts a control plane's static pods.
    pub action: Action,
    /// Selects the hosts by their labels; {} selects all. Give this or hosts.
    #[serde(default, skip_serializing_if = "unset")]
    pub selector: Option<Selector>,
    /// The names of the hosts.
    #[serde(default, skip_serializing_if = "unset")]
    pub hosts: Vec<String>,
    /// Skips a host that reports no need for a reboot, or whose certificates last for over 60 days.
    #[serde(default, skip_serializing_if = "unset")]
    pub if_required: bool,
    /// The job never ends, and acts on a host whenever that is required. For UpgradeAgent it is required while the
    /// host has another version than agent.version.
    #[serde(default, skip_serializing_if = "unset")]
    pub standing: bool,
    #[serde(default, skip_serializing_if = "unset")]
    pub agent: Option<UpgradeAgent>,
    /// How many of the hosts may be worked on at once: a number, or a percentage that is rounded down but gives at
    /// least 1. By default 1. For Reboot, nodes among them that are offline count too.
    #[serde(default, skip_serializing_if = "unset")]
    #[schemars(schema_with = "count_or_percentage")]
    pub max_unavailable: Option<Quantity>,
    #[serde(default, skip_serializing_if = "unset")]
    pub window: Option<Window>,
    /// How long a host may take, from the end of its drain until its node is healthy. By default 3600.
    #[serde(default, skip_serializing_if = "unset")]
    #[schemars(range(min = 1))]
    pub timeout_seconds: Option<i32>,
    /// No further host is started, and a drain is given up.
    #[serde(default, skip_serializing_if = "unset")]
    pub paused: bool,
    /// Raise this number to go on after a failure. The host that failed is tried again.
    #[serde(default, skip_serializing_if = "unset")]
    pub retry: i32,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
pub enum Action {
    #[default]
    Reboot,
    UpgradeAgent,
    RenewCertificates,
}

fn count_or_percentage(_: &mut SchemaGenerator) -> Schema {
    json_schema!({"x-kubernetes-int-or-string": true})
}

/// The observed state of the ByoMaintenance.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, rename_all = "camelCase")]
pub struct MaintenanceStatus {
    /// Running, Waiting, Paused, Failed, Succeeded, or for a standing job Idle.
    #[serde(skip_serializing_if = "unset")]
    #[schemars(with = "String")]
    pub phase: Option<MaintenancePhase>,
    /// How many hosts are done. For a standing job, how many need nothing.
    pub done: i32,
    /// How many are being worked on.
    pub running: i32,
    /// How many wait for their turn.
    pub waiting: i32,
    /// How many do not need the action, or cannot carry it out.
    pub skipped: i32,
    /// Up to 500 of the hosts, those that need attention first.
    #[serde(skip_serializing_if = "unset")]
    pub hosts: Vec<HostProgress>,
    /// Ready is True once nothing is left to do. Otherwise it says what the job is doing or waiting for.
    #[serde(skip_serializing_if = "unset")]
    pub conditions: Vec<Condition>,
}

#[derive(
    Clone,
    Copy,
    Debug,
    PartialEq,
    Eq,
    PartialOrd,
    Ord,
    Serialize,
    Deserialize,
    strum::IntoStaticStr,
    strum::VariantArray,
)]
pub enum MaintenancePhase {
    Running,
    Paused,
    Failed,
    Succeeded,
    Idle,
    /// Also any phase that a later release has added.
    #[serde(other)]
    Waiting,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct HostProgress {
    /// The name of the ByoHost.
    pub name: String,
    /// Failed, Running, Unable, Waiting, Done or NotRequired.
    #[schemars(with = "String")]
    pub state: HostState,
    /// What it is doing, or why it waits, was skipped or failed.
    #[serde(default, skip_serializing_if = "unset")]
    pub message: String,
}

/// In the order of `status.hosts`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum HostState {
    Failed,
    Running,
    Unable,
    Waiting,
    Done,
    /// Also any state that a later release has added.
    #[serde(other)]
    NotRequired,
}

impl Action {
    pub fn operation_type(self) -> OperationType {
        match self {
            Self::Reboot => OperationType::Reboot,
            Self::UpgradeAgent => OperationType::UpgradeAgent,
            Self::RenewCertificates => OperationType::RenewCertificates,
        }
    }

    /// Whether a node is out of service meanwhile.
    pub fn disrupts(self) -> bool {
        self != Self::UpgradeAgent
    }
}

impl MaintenanceSpec {
    pub fn check(&self) -> Result<(), String> {
        match &self.selector {
            Some(selector) if self.hosts.is_empty() => {
                selector.check().map_err(|fault| format!("selector: {fault}"))?
            }
            None if !self.hosts.is_empty() => {}
            _ => return Err("give either selector or hosts; `selector: {}` selects all hosts".into()),
        }
        match (self.action, &self.agent) {
            (Action::UpgradeAgent, None) => return Err("the action UpgradeAgent needs agent".into()),
            (Action::UpgradeAgent, Some(agent)) if self.standing && agent.version.is_empty() => {
                return Err("a standing UpgradeAgent needs agent.version".into());
            }
            (Action::UpgradeAgent, Some(agent)) => agent.check().map_err(|fault| format!("agent.{fault}"))?,
            (Action::Reboot | Action::RenewCertificates, Some(_)) => {
                return Err("agent is only for the action UpgradeAgent".into());
            }
            (Action::Reboot | Action::RenewCertificates, None) => {}
        }
        self.budget(1).ok_or("maxUnavailable must be a number from 1 on, or a percentage such as 10%")?;
        self.window.iter().try_for_each(|window| window.state(Timestamp::UNIX_EPOCH).map(drop))
    }

    /// `maxUnavailable` among this many hosts, unless it is malformed.
    pub fn budget(&self, hosts: usize) -> Option<usize> {
        let text = self.max_unavailable.as_ref().map_or("1".into(), Quantity::to_string);
        match text.trim().strip_suffix('%') {
            Some(percent) => {
                percent.parse().ok().filter(|it| (1..=100).contains(it)).map(|it: usize| (hosts * it / 100).max(1))
            }
            None => text.trim().parse().ok().filter(|count| *count > 0),
        }
    }

    pub fn timeout(&self) -> Duration {
        self.timeout_seconds.map_or(DEFAULT_TIMEOUT, |seconds| Duration::from_secs(seconds.unsigned_abs().into()))
    }

    pub fn selects(&self, host: &ByoHost) -> bool {
        match &self.selector {
            Some(selector) => selector.matches(|key| host.label(key)),
            None => self.hosts.iter().any(|name| name == host.name()),
        }
    }

    /// Why this host is left out, if it is. One whose agent has not reported cannot be judged yet.
    pub fn skips(&self, host: &ByoHost, now: Timestamp) -> Option<(HostState, String)> {
        let (report, only_if_required) = (&host.status.report, self.if_required || self.standing);
        let not_required = |why: &str| Some((HostState::NotRequired, why.into()));
        let lasts = |expiry: Timestamp| expiry.duration_since(now) > SignedDuration::from_hours(24 * RENEWAL_DAYS);
        match (self.action, &self.agent, report.node_certificates_expire_at) {
            _ if !host.has_reported() && host.key_fingerprint().is_none() => not_required("It has not enrolled"),
            _ if !host.has_reported() => None,
            (Action::UpgradeAgent, Some(agent), _) if agent.is_version(host.protocol().version(host)) => {
                not_required("It has this version")
            }
            _ if let Err(why) = host.check_operation(self.action.operation_type()) => {
                Some((HostState::Unable, format!("It is not asked: {why}")))
            }
            (Action::UpgradeAgent, Some(agent), _) if !agent.sha256.contains_key(&report.hostinfo.architecture) => {
                Some((HostState::Unable, "agent.sha256 has no digest for its architecture".into()))
            }
            (Action::Reboot, ..) if only_if_required && report.boot.reboot_required.is_empty() => {
                not_required("It needs no reboot")
            }
            (Action::RenewCertificates, _, None) => not_required("It has no control plane of kubeadm's"),
            (Action::RenewCertificates, _, Some(expiry)) if only_if_required && lasts(expiry) => {
                not_required(&format!("Its certificates are good until {expiry}"))
            }
            _ => None,
        }
    }
}

impl ByoHost {
    /// Why a job must not start on this host now, by the ByoHost alone.
    pub fn maintenance_obstacle(&self, action: Action) -> Option<&'static str> {
        let is_node = self.claim_status().is_some_and(|status| status.stage == Stage::Provisioned);
        let obstacle = self.agent().and_then(|agent| agent.obstacle.as_ref()).map(|it| Reason::reported(&it.reason));
        Some(match &self.spec.claim {
            _ if !self.has_reported() => "Its agent has not reported yet",
            _ if obstacle == Some(Reason::DuplicateHost) => "Two hosts share this ByoHost",
            Some(claim) if claim.release.is_some() => "It is being released",
            Some(claim) if !(claim.bootstrapped && is_node) => "It is being provisioned",
            None if action.disrupts() && (self.claim_status().is_some() || obstacle == Some(Reason::ForeignNode)) => {
                "It is a node that no Machine has, so it cannot be drained"
            }
            Some(_) | None => return None,
        })
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn a_mistake_in_the_spec_is_named() {
        let agent = |url: &str, digest: String| json!({"url": url, "sha256": {"amd64": digest}});
        let good = || agent("https://example.org/agent-{arch}", "a".repeat(64));
        for (fields, fault) in [
            (json!({}), ""),
            (json!({"selector": null}), "either selector or hosts"),
            (json!({"hosts": ["a"]}), "either selector or hosts"),
            (json!({"maxUnavailable": "25%"}), ""),
            (json!({"maxUnavailable": "2"}), ""),
            (json!({"maxUnavailable": 0}), "maxUnavailable"),
            (json!({"maxUnavailable": "101%"}), "maxUnavailable"),
            (json!({"window": {"start": "25:00", "end": "01:00"}}), "window.start"),
            (json!({"agent": good()}), "only for"),
            (json!({"action": "UpgradeAgent"}), "needs agent"),
            (json!({"action": "UpgradeAgent", "agent": good()}), ""),
            (json!({"action": "UpgradeAgent", "agent": good(), "standing": true}), "needs agent.version"),
            (json!({"action": "UpgradeAgent", "agent": agent("/srv/agent", "a".into())}), "agent.sha256"),
            (
                json!({"action": "UpgradeAgent", "agent": agent("https://a:b@example.org/a", "a".repeat(64))}),
                "agent.url",
            ),
        ] {
            let mut spec = json!({"action": "Reboot", "selector": {}});
            spec.as_object_mut().unwrap().extend(fields.as_object().unwrap().clone());
            let found = serde_json::from_value::<MaintenanceSpec>(spec).unwrap().check().err().unwrap_or_default();
            assert!(found.contains(fault) && found.is_empty() == fault.is_empty(), "{found:?} for {fields}");
        }
    }
}
