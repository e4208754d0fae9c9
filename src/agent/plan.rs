//! The agent's next step, as a pure function of the ByoHost's spec, the journal and the state of the host.

use super::journal::{Entries, Record};
use crate::api::{
    host::{Claim, HostSpec, Problem, Stage},
    reason::Reason,
};

/// Whether the host is a node, whatever the journal says.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum NodeState {
    NoNode,
    /// A node that the claim in the spec has made.
    NodeOfClaim,
    OtherNode,
}

#[derive(Clone, Debug, PartialEq)]
pub enum Step {
    Wait,
    Refuse(Problem),
    /// Record the claim in the journal, at this stage.
    Accept(Stage),
    /// Report the release of a claim of which nothing is on the host.
    ConfirmRelease,
    Install,
    Bootstrap,
    /// A bootstrap ended early: keep the node if kubeadm has succeeded, else reset for another try.
    Recover,
    /// Run the commands that follow kubeadm.
    Finish,
    Undo,
}

pub fn foreign_node() -> Problem {
    let message = "This host is already a Kubernetes node of something else, so it is not claimed and never reset. \
                   To use it, remove it from that cluster and reset it yourself";
    Problem::new(Reason::ForeignNode, message)
}

pub fn node_lost() -> Problem {
    let message = "The host lacks this claim's node. Check that its disks are mounted. If it was re-imaged or reset by \
                   hand, it must be replaced. Delete its Machine then, or run `byohctl host drain` on it";
    Problem::new(Reason::NodeLost, message)
}

/// `spec` is `None` while the ByoHost cannot be read, which is never a reason to touch the host.
pub fn next(journal: &Entries, spec: Option<&HostSpec>, node_state: NodeState, skip_installation: bool) -> Step {
    let asked = spec.and_then(|spec| Some((spec, spec.claim.as_ref()?)));
    let unconfirmed = |claim: &Claim| claim.release.is_some() && journal.released != claim.holder.id;
    match (&journal.claim, asked) {
        // A release that has begun is finished whatever becomes of the ByoHost.
        (Some(record), _) if record.stage == Stage::Releasing => Step::Undo,
        (Some(record), Some((spec, claim))) if record.holder.id == claim.holder.id => {
            advance(record, spec, claim, skip_installation || claim.skip_installation)
        }
        (Some(_), Some((_, claim))) if unconfirmed(claim) => Step::ConfirmRelease,
        (Some(_), _) => Step::Wait,

        (None, Some((_, claim))) if node_state == NodeState::NodeOfClaim && journal.released != claim.holder.id => {
            Step::Accept(Stage::Finishing)
        }
        // v0.5.0's agent has installed, and has no node to show for it.
        (None, Some((spec, claim)))
            if unconfirmed(claim) && node_state == NodeState::NoNode && spec.uninstallation_script.is_some() =>
        {
            Step::Accept(Stage::Accepted)
        }
        (None, Some((_, claim))) if unconfirmed(claim) => Step::ConfirmRelease,
        (None, Some((_, claim))) if claim.release.is_some() => Step::Wait,
        (None, Some((_, claim))) if claim.bootstrapped || journal.released == claim.holder.id => {
            Step::Refuse(node_lost())
        }
        (None, _) if node_state != NodeState::NoNode => Step::Refuse(foreign_node()),
        (None, Some(_)) => Step::Accept(Stage::Accepted),
        (None, None) => Step::Wait,
    }
}

fn advance(record: &Record, spec: &HostSpec, claim: &Claim, skip_installation: bool) -> Step {
    let once = |given: bool, step| if given { step } else { Step::Wait };
    match record.stage {
        _ if claim.release.is_some() => Step::Undo,
        Stage::Releasing => Step::Undo,
        Stage::Provisioned => Step::Wait,
        Stage::Finishing => Step::Finish,
        // The journal is behind the manager, so it is an old copy. There may be a node, and it must not be reset.
        _ if claim.bootstrapped => Step::Accept(Stage::Finishing),
        Stage::Bootstrapping => Step::Recover,
        Stage::Accepted | Stage::Installing if !skip_installation => {
            once(spec.installation_secret.is_some(), Step::Install)
        }
        // The manager is removing the Node that the last attempt may have left, on which kubeadm would fail.
        Stage::Installed if claim.has_unobserved_reset(record.resets) => Step::Wait,
        Stage::Accepted | Stage::Installing | Stage::Installed => {
            once(spec.bootstrap_secret.is_some(), Step::Bootstrap)
        }
    }
}

impl Step {
    /// Whether the step must wait until no other host is known to be this ByoHost. Both would take it.
    pub fn needs_sole_agent(&self) -> bool {
        match self {
            Self::Accept(_) | Self::ConfirmRelease | Self::Install | Self::Bootstrap | Self::Recover => true,
            Self::Wait | Self::Refuse(_) | Self::Finish | Self::Undo => false,
        }
    }
}

/// The value for `status.agent.carries.oldNode`. The manager deletes a Node on it, so `node_state` must have been read
/// after `claim`.
pub fn confirmed_old_node<'a>(journal: &Entries, claim: &'a Claim, node_state: NodeState, step: &Step) -> &'a str {
    let awaits_bootstrap = |record: &Record| record.holder.id == claim.holder.id && record.stage.precedes_bootstrap();
    let stays_no_node = node_state == NodeState::NoNode && matches!(step, Step::Wait | Step::Install);
    if stays_no_node && journal.claim.as_ref().is_some_and(awaits_bootstrap) { &claim.old_node } else { "" }
}

#[cfg(test)]
mod tests {
    use jiff::Timestamp;
    use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;

    use super::*;
    use crate::api::{
        Reference,
        host::{Holder, Release},
    };

    const STAGES: [Stage; 6] = [
        Stage::Accepted,
        Stage::Installing,
        Stage::Installed,
        Stage::Bootstrapping,
        Stage::Finishing,
        Stage::Provisioned,
    ];

    fn claim(id: &str, bootstrapped: bool, release: bool) -> Claim {
        let release = release.then_some(Release { requested_at: Time(Timestamp::UNIX_EPOCH), skip_uninstall: false });
        Claim { holder: Holder { id: id.into(), ..Holder::default() }, bootstrapped, release, ..Claim::default() }
    }

    fn spec(claim: Option<Claim>) -> HostSpec {
        let secret = Some(Reference::secret("n", "s"));
        HostSpec { claim, bootstrap_secret: secret.clone(), installation_secret: secret, ..HostSpec::default() }
    }

    fn journal_at(stage: Option<Stage>) -> Entries {
        Entries { claim: stage.map(|stage| Record::new(&claim("ours", false, false), stage)), released: "old".into() }
    }

    #[test]
    fn a_node_is_touched_only_on_the_release_of_the_claim_in_its_journal() {
        let mut specs = vec![None, Some(spec(None))];
        for id in ["ours", "other", "old"] {
            for flags in 0..4 {
                specs.push(Some(spec(Some(claim(id, flags & 1 == 1, flags & 2 == 2)))));
            }
        }
        for stage in STAGES.map(Some).into_iter().chain([None]) {
            for (spec, node_state) in specs.iter().flat_map(|spec| {
                [NodeState::NoNode, NodeState::NodeOfClaim, NodeState::OtherNode].map(|node_state| (spec, node_state))
            }) {
                let step = next(&journal_at(stage), spec.as_ref(), node_state, false);
                let ours = spec
                    .as_ref()
                    .and_then(|spec| spec.claim.as_ref())
                    .filter(|claim| claim.holder.id == "ours" && stage.is_some());
                assert_eq!(step == Step::Undo, ours.is_some_and(|claim| claim.release.is_some()), "{stage:?} {spec:?}");
                if matches!(step, Step::Install | Step::Bootstrap | Step::Recover) {
                    assert!(
                        ours.is_some_and(|claim| !claim.bootstrapped) && !stage.is_some_and(Stage::kubeadm_succeeded)
                    );
                }
            }
        }
    }

    #[test]
    fn with_no_journal_a_node_is_adopted_or_reported() {
        let cases = [
            (claim("a", false, false), NodeState::NoNode, Step::Accept(Stage::Accepted)),
            (claim("a", false, false), NodeState::OtherNode, Step::Refuse(foreign_node())),
            (claim("a", true, false), NodeState::NodeOfClaim, Step::Accept(Stage::Finishing)),
            (claim("a", true, false), NodeState::NoNode, Step::Refuse(node_lost())),
            (claim("a", true, false), NodeState::OtherNode, Step::Refuse(node_lost())),
            (claim("a", true, true), NodeState::NodeOfClaim, Step::Accept(Stage::Finishing)),
            (claim("a", true, true), NodeState::OtherNode, Step::ConfirmRelease),
            (claim("old", false, false), NodeState::NoNode, Step::Refuse(node_lost())),
            (claim("old", true, true), NodeState::NoNode, Step::Wait),
        ];
        for (claim, node_state, step) in cases {
            assert_eq!(
                next(&journal_at(None), Some(&spec(Some(claim.clone()))), node_state, false),
                step,
                "{claim:?} {node_state:?}"
            );
        }
    }

    #[test]
    fn what_v0_5_0_installed_is_undone_even_with_no_node() {
        let spec = HostSpec { uninstallation_script: Some("true".into()), ..spec(Some(claim("a", false, true))) };
        let step = |node_state| next(&journal_at(None), Some(&spec), node_state, false);
        assert_eq!(
            (step(NodeState::NoNode), step(NodeState::OtherNode)),
            (Step::Accept(Stage::Accepted), Step::ConfirmRelease)
        );
    }

    #[test]
    fn a_retry_waits_until_the_manager_has_seen_the_reset() {
        let mut journal = journal_at(Some(Stage::Installed));
        journal.claim.as_mut().unwrap().resets = 2;
        for (observed_resets, step) in [(Some(1), Step::Wait), (Some(2), Step::Bootstrap), (None, Step::Bootstrap)] {
            let spec = spec(Some(Claim { observed_resets, ..claim("ours", false, false) }));
            assert_eq!(next(&journal, Some(&spec), NodeState::NoNode, false), step);
        }
    }

    #[test]
    fn an_old_node_is_confirmed_only_on_a_host_that_is_no_node_and_has_the_claim() {
        for (stage, id, node_state, step, expected) in [
            (Some(Stage::Accepted), "ours", NodeState::NoNode, Step::Wait, "n/1"),
            (Some(Stage::Installed), "ours", NodeState::NoNode, Step::Bootstrap, ""),
            (Some(Stage::Accepted), "ours", NodeState::OtherNode, Step::Wait, ""),
            (Some(Stage::Provisioned), "ours", NodeState::NoNode, Step::Wait, ""),
            (Some(Stage::Accepted), "other", NodeState::NoNode, Step::Wait, ""),
            (None, "ours", NodeState::NoNode, Step::Wait, ""),
        ] {
            let claim = Claim { old_node: "n/1".into(), ..claim(id, false, false) };
            assert_eq!(confirmed_old_node(&journal_at(stage), &claim, node_state, &step), expected, "{stage:?} {id}");
        }
    }

    #[test]
    fn skipping_installation_waits_for_no_installer() {
        let spec = HostSpec { installation_secret: None, ..spec(Some(claim("ours", false, false))) };
        let step = |skip| next(&journal_at(Some(Stage::Accepted)), Some(&spec), NodeState::NoNode, skip);
        assert_eq!((step(false), step(true)), (Step::Wait, Step::Bootstrap));
    }
}
