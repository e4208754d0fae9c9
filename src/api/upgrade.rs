//! A ByoMachine's `status.upgrade`. The upgrade controller writes it, and Cluster API's hooks are answered from it.

use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::{
    condition::{Conditions, NODE_UP_TO_DATE},
    machine::ByoMachine,
    reason::Reason,
    unset,
};

/// The progress of a change to the machine under the upgradeStrategy InPlace. The condition NodeUpToDate explains it.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct UpgradeStatus {
    /// Preparing, Waiting, Prepared, Draining, Upgrading, Verifying or Completed. Otherwise Blocked, Failed or
    /// Abandoned; or, for a change that cannot be made in place, ReplacementAnnounced and then Replacing.
    #[schemars(with = "String")]
    pub phase: UpgradePhase,
    /// When this phase began.
    #[schemars(with = "String", extend("format" = "date-time"))]
    pub since: Time,
    /// The version that the node is to have.
    pub kubernetes_version: String,
    /// A digest of the version and the settings that the node is to have.
    pub revision: String,
    /// The metadata.generation of the KubeadmControlPlane or MachineDeployment that was judged.
    #[serde(default, skip_serializing_if = "unset")]
    pub owner_generation: i64,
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
    strum::VariantArray,
    strum::IntoStaticStr,
)]
pub enum UpgradePhase {
    Preparing,
    /// Cluster API may begin.
    Prepared,
    Draining,
    Upgrading,
    Verifying,
    Completed,
    /// It cannot work as things are. The node is not disturbed.
    Blocked,
    /// The agent has tried, and will again.
    Failed,
    /// Cluster API had begun, but the change was taken back before the node had it.
    Abandoned,
    ReplacementAnnounced,
    /// Cluster API may replace the machine.
    Replacing,
    /// For other machines. Also any phase that a later release has added.
    #[serde(other)]
    Waiting,
}

impl UpgradePhase {
    pub fn reason(self) -> Reason {
        match self {
            Self::Preparing => Reason::PreparingVersion,
            Self::Waiting | Self::Prepared => Reason::WaitingToUpgrade,
            Self::Draining => Reason::DrainingNode,
            Self::Upgrading | Self::Verifying => Reason::UpgradingNode,
            Self::Completed => Reason::Upgraded,
            Self::Blocked => Reason::UpgradeBlocked,
            Self::Failed => Reason::UpgradeFailed,
            Self::Abandoned => Reason::UpgradeAbandoned,
            Self::ReplacementAnnounced | Self::Replacing => Reason::ReplacementAnnounced,
        }
    }
}

impl ByoMachine {
    pub fn upgrade_phase(&self) -> Option<UpgradePhase> {
        self.status.upgrade.as_ref().map(|upgrade| upgrade.phase)
    }

    /// What its upgrade is doing or waiting for. Empty if there is none.
    pub fn upgrade_message(&self) -> &str {
        self.condition(NODE_UP_TO_DATE).map_or("", |condition| &condition.message)
    }
}
