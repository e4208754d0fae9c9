//! How a reconcile of a ByoMachine ends.

use std::time::Duration;

use crate::{
    api::{condition::ConditionUpdate, reason::Reason},
    manager::runtime::Action,
};

#[derive(Clone, Debug, PartialEq)]
pub enum Outcome {
    Provisioned,
    /// A watch will enqueue the machine when what it waits for changes.
    Waiting(ConditionUpdate),
    /// No watch shows the end of this wait.
    RequeueAfter(ConditionUpdate, Duration),
    /// The conditions stay as they are, and a watch will enqueue the machine again.
    Unchanged,
    /// A cache was outdated. The conditions stay as they are.
    RequeueNow,
}

impl Outcome {
    pub fn waiting(reason: Reason, message: impl AsRef<str>) -> Self {
        Self::Waiting(ConditionUpdate::mark_false(reason, message))
    }

    /// The new BYOHostReady condition.
    pub fn condition(&self) -> Option<ConditionUpdate> {
        match self {
            Self::Provisioned => Some(ConditionUpdate::mark_true(Reason::Provisioned)),
            Self::Waiting(condition) | Self::RequeueAfter(condition, _) => Some(condition.clone()),
            Self::Unchanged | Self::RequeueNow => None,
        }
    }

    pub fn action(&self) -> Action {
        match self {
            Self::Provisioned | Self::Waiting(_) | Self::Unchanged => Action::AwaitChange,
            Self::RequeueAfter(_, delay) => Action::RequeueAfter(*delay),
            Self::RequeueNow => Action::RequeueAfter(Duration::ZERO),
        }
    }
}

impl From<Option<ConditionUpdate>> for Outcome {
    fn from(condition: Option<ConditionUpdate>) -> Self {
        condition.map_or(Self::Unchanged, Self::Waiting)
    }
}
