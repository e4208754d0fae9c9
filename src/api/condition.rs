//! Conditions, in one shape that both Cluster API contracts and v0.5.0's clients can read.

use jiff::Timestamp;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::{Object, reason::Reason, text::printable, unset};

pub const READY: &str = "Ready";
pub const PAUSED: &str = "Paused";
pub const ONLINE: &str = "Online";
pub const CORDONED: &str = "Cordoned";
pub const PREFLIGHT_PASSED: &str = "PreflightPassed";
pub const HOST_READY: &str = "BYOHostReady";
pub const MATCHES_TEMPLATE: &str = "MatchesTemplate";
pub const OPERATION_SUCCEEDED: &str = "OperationSucceeded";
pub const ETCD_SNAPSHOT_SUCCEEDED: &str = "EtcdSnapshotSucceeded";
pub const NODE_UP_TO_DATE: &str = "NodeUpToDate";
pub const NODE_BOOTSTRAPPED: &str = "K8sNodeBootstrapSucceeded";
pub const COMPONENTS_INSTALLED: &str = "K8sComponentsInstallationSucceeded";

/// One aspect of an object's state.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct Condition {
    /// The type of the condition, such as Ready.
    pub r#type: String,
    /// True, False or Unknown.
    #[schemars(with = "String")]
    pub status: ConditionStatus,
    /// When the status last changed.
    #[schemars(with = "String", extend("format" = "date-time"))]
    pub last_transition_time: Time,
    /// How much a False status matters: Info, Warning or Error.
    #[serde(default, skip_serializing_if = "unset")]
    pub severity: String,
    /// The cause, as one CamelCase word.
    #[serde(default, skip_serializing_if = "unset")]
    pub reason: String,
    /// The cause and what to do about it.
    #[serde(default, skip_serializing_if = "unset")]
    pub message: String,
    /// The metadata.generation of the object from which this condition was derived.
    #[serde(default, skip_serializing_if = "unset")]
    pub observed_generation: Option<i64>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub enum ConditionStatus {
    True,
    False,
    /// Also any other text: the CRDs take any string, as v0.5.0's did.
    #[default]
    #[serde(other)]
    Unknown,
}

impl Condition {
    pub fn is_true(&self) -> bool {
        self.status == ConditionStatus::True
    }

    pub fn is_false(&self) -> bool {
        self.status == ConditionStatus::False
    }
}

/// The new status, reason and message of a condition.
#[derive(Clone, Debug, PartialEq)]
pub struct ConditionUpdate {
    pub status: ConditionStatus,
    pub reason: Reason,
    pub message: String,
}

impl ConditionUpdate {
    pub fn mark_true(reason: Reason) -> Self {
        Self { status: ConditionStatus::True, reason, message: String::new() }
    }

    pub fn mark_false(reason: Reason, message: impl AsRef<str>) -> Self {
        Self { status: ConditionStatus::False, reason, message: printable(message.as_ref()) }
    }

    pub fn mark_unknown(reason: Reason) -> Self {
        Self { status: ConditionStatus::Unknown, reason, message: String::new() }
    }

    pub fn paused(paused: bool) -> Self {
        if paused { Self::mark_true(Reason::Paused) } else { Self::mark_false(Reason::NotPaused, "") }
    }

    pub fn is_true(&self) -> bool {
        self.status == ConditionStatus::True
    }
}

/// A kind that has `status.conditions`.
pub trait Conditions: Object {
    fn conditions(&self) -> &[Condition];

    fn conditions_mut(&mut self) -> &mut Vec<Condition>;

    fn condition(&self, r#type: &str) -> Option<&Condition> {
        self.conditions().iter().find(|condition| condition.r#type == r#type)
    }

    fn condition_reason(&self, r#type: &str) -> Option<Reason> {
        self.condition(r#type).map(|condition| Reason::reported(&condition.reason))
    }

    /// Sets one condition and leaves the others. `lastTransitionTime` moves only when the status changes.
    fn set_condition(&mut self, r#type: &str, update: &ConditionUpdate, now: Timestamp) {
        let unchanged = self.condition(r#type).filter(|old| old.status == update.status);
        let condition = Condition {
            r#type: r#type.into(),
            status: update.status,
            last_transition_time: unchanged.map_or(Time(now), |old| old.last_transition_time.clone()),
            severity: if update.status == ConditionStatus::False { update.reason.severity() } else { "" }.into(),
            reason: update.reason.as_str().into(),
            message: update.message.clone(),
            observed_generation: self.meta().generation,
        };
        let conditions = self.conditions_mut();
        match conditions.iter_mut().find(|old| old.r#type == r#type) {
            Some(old) => *old = condition,
            None => conditions.push(condition),
        }
    }
}

macro_rules! impl_conditions {
    ($kind:ty) => {
        impl $crate::api::condition::Conditions for $kind {
            fn conditions(&self) -> &[Condition] {
                &self.status.conditions
            }

            fn conditions_mut(&mut self) -> &mut Vec<Condition> {
                &mut self.status.conditions
            }
        }
    };
}
pub(super) use impl_conditions;

#[cfg(test)]
mod tests {
    use serde_json::{from_value, json};

    use super::*;
    use crate::api::machine::ByoMachine;

    #[test]
    fn the_transition_time_follows_the_status_and_the_observed_generation_follows_the_object() {
        let at = |second| Timestamp::from_second(second).unwrap();
        let mut machine = ByoMachine::default();
        for (generation, update, since) in [
            (1, ConditionUpdate::mark_false(Reason::Installing, "a"), 1),
            (2, ConditionUpdate::mark_false(Reason::Bootstrapping, "b"), 1),
            (3, ConditionUpdate::mark_true(Reason::Provisioned), 3),
        ] {
            machine.metadata.generation = Some(generation);
            machine.set_condition(READY, &update, at(generation));
            let [ready] = machine.conditions() else { panic!("{machine:?}") };
            assert_eq!((ready.last_transition_time.0, ready.observed_generation), (at(since), Some(generation)));
            assert_eq!(ready.message, update.message);
        }
    }

    #[test]
    fn a_status_that_is_neither_true_nor_false_is_unknown() {
        assert_eq!(from_value::<ConditionStatus>(json!("")).unwrap(), ConditionStatus::Unknown);
        assert_eq!(json!(ConditionStatus::False), "False");
    }
}
