//! Every reason that a condition can give. `docs/how-to/troubleshooting.md` or `migration.md` explains each, and a
//! test checks that.

macro_rules! reasons {
    ($($severity:literal: [$($name:ident),* $(,)?]),* $(,)?) => {
        #[derive(Clone, Copy, Debug, PartialEq, Eq)]
        #[allow(clippy::upper_case_acronyms)]
        pub enum Reason {
            $($($name),*),*
        }

        impl Reason {
            const ALL: &[Self] = &[$($(Self::$name),*),*];

            pub fn as_str(self) -> &'static str {
                match self {
                    $($(Self::$name => stringify!($name)),*),*
                }
            }

            pub fn severity(self) -> &'static str {
                match self {
                    $($(Self::$name)|* => $severity),*
                }
            }
        }
    };
}

reasons! {
    "": [
        Available, Provisioned, TokenIssued, Paused, NotPaused, Cordoned, NotCordoned, HeartbeatReceived,
        PreflightPassed, PreflightWarnings, NoHeartbeatExpected,
        OperationSucceeded,
        Upgraded, MaintenanceDone, SnapshotSaved,
    ],
    "Info": [
        WaitingForAgent,
        WaitingForHeartbeat,
        WaitingForAdoption,
        WaitingForMachineRefToBeAssigned,
        BootstrapDataSecretUnavailable,
        K8sInstallationSecretUnavailable,
        K8sNodeAbsent,
        Installing,
        Bootstrapping,
        Releasing,
        WaitingForMachineDeletion,
        WaitingForDeletionHooks,
        WaitingForOwner,
        WaitingForClusterInfrastructure,
        WaitingForBootstrapDataSecret,
        BYOHostsUnavailable,
        WaitingForReturningHost,
        InstallationSecretNotAvailable,
        RemovingOldNode,
        WaitingForNode,
        WaitingForMachines,
        TokenExpired,
        TokenUsedUp,
        TemplateMissing,
        PreparingVersion,
        WaitingToUpgrade,
        DrainingNode,
        UpgradingNode,
        UpgradeAbandoned,
        SurgeMachineHeld,
        OperationRunning,
        MaintenanceRunning,
        MaintenanceWaiting,
        WaitingForSnapshot,
    ],
    "Warning": [
        AgentOffline,
        LegacyAgent,
        ClaimAcrossNamespaces,
        ForeignNode,
        PreflightFailed,
        MachineMissing,
        ClaimMissing,
        HostMissing,
        HostReleased,
        ReleaseUnanswered,
        MachineNotDeleted,
        WorkloadClusterUnreachable,
        EndpointMissing,
        ClusterMoved,
        ProviderIDWithoutHost,
        RequestFailed,
        DuplicateHost,
        EndpointInUse,
        EndpointChanged,
        WouldReplaceEndpointHost,
        TemplateChanged,
        OperationUnsupported,
        UpgradeBlocked,
        ReplacementAnnounced,
    ],
    "Error": [
        K8sComponentsInstallationFailed,
        CloudInitExecutionFailed,
        BootstrapDataInvalid,
        SecretUnreadable,
        ResetFailed,
        UninstallFailed,
        NodeLost,
        JournalUnusable,
        AgentFailed,
        InvalidSpec,
        InstallerUnusable,
        NodeHasOtherProviderID,
        OperationFailed,
        UpgradeFailed,
        MaintenanceFailed,
        SnapshotFailed,
    ],
}

impl Reason {
    /// A reason that an agent reported. A newer agent may give one that this release does not know.
    pub fn reported(name: &str) -> Self {
        Self::ALL.iter().copied().find(|reason| reason.as_str() == name).unwrap_or(Self::AgentFailed)
    }

    pub fn needs_attention(self) -> bool {
        matches!(self.severity(), "Warning" | "Error")
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_manual_explains_every_reason() {
        let pages = ["docs/how-to/troubleshooting.md", "docs/how-to/migration.md"];
        let manual = pages.map(|page| std::fs::read_to_string(page).unwrap()).concat();
        let missing: Vec<_> =
            Reason::ALL.iter().filter(|reason| !manual.contains(&format!("`{}`", reason.as_str()))).collect();
        assert!(missing.is_empty(), "docs/how-to/troubleshooting.md lacks {missing:?}");
    }
}
