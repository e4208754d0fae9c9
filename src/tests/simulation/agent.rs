//! A host: the agent's own decisions, with a stand-in for each step.

use super::{Omission, world::World};
use crate::{
    agent::{
        host::node::Marker,
        journal::{Entries, Record},
        plan::{self, NodeState, Step},
    },
    api::host::{AgentState, Claim, ClaimStatus, Feature, Stage},
    manager::workload::Node,
};

#[derive(Default)]
pub struct Agent {
    /// How far its watch has come.
    pub seen: usize,
    pub journal: Entries,
    backup: Option<Entries>,
    confirmed_old_node: String,
    /// The claim for which kubeadm has run, until a reset.
    pub node_of: Option<Marker>,
    /// The claims whose release it has been asked for.
    asked_to_release: Vec<String>,
}

impl Agent {
    fn node_state(&self, claim: Option<&Claim>) -> NodeState {
        match &self.node_of {
            None => NodeState::NoNode,
            Some(marker) if claim.is_some_and(|claim| claim.holder == marker.holder) => NodeState::NodeOfClaim,
            Some(_) => NodeState::OtherNode,
        }
    }
}

impl World {
    /// The agent acts on the next version that its watch shows, which may be long outdated.
    pub fn agent_acts(&mut self, name: &str) {
        let (version, is_consistent) = (self.next_version(), self.is_consistent());
        let (versions, agent) = (&self.etcd.hosts[name], self.agents.get_mut(name).unwrap());
        agent.seen = if self.calm { versions.len() - 1 } else { self.rng.usize(agent.seen..versions.len()) };
        let Some(spec) = versions[agent.seen].as_ref().map(|host| &host.spec) else { return };
        let claim = spec.claim.as_ref();
        agent.asked_to_release.extend(claim.filter(|it| it.release.is_some()).map(|it| it.holder.id.clone()));
        let node_state = agent.node_state(claim);
        let step = plan::next(&agent.journal, Some(spec), node_state, true);
        agent.confirmed_old_node =
            claim.map_or("", |claim| plan::confirmed_old_node(&agent.journal, claim, node_state, &step)).into();
        match (step, &mut agent.journal.claim, claim) {
            (Step::Wait, ..) => {}
            (Step::Refuse(_), ..) if !is_consistent => {}
            (Step::Accept(stage), record, Some(claim)) => *record = Some(Record::new(claim, stage)),
            (Step::ConfirmRelease, _, Some(claim)) => agent.journal.released = claim.holder.id.clone(),
            // One bootstrap in eight fails, after its kubelet has registered.
            (Step::Bootstrap, Some(record), _) => {
                let mut node = Node::default();
                (node.name, node.uid) = (name.into(), version);
                if self.nodes.insert(name.into(), node).is_some() && is_consistent {
                    self.violation = Some(format!("{name} ran kubeadm while its old Node existed"));
                }
                agent.node_of = Some(record.marker());
                record.reach(if self.calm || self.rng.u8(..8) > 0 { Stage::Provisioned } else { Stage::Bootstrapping });
            }
            (Step::Finish, Some(record), _) => record.reach(Stage::Provisioned),
            (Step::Recover, Some(record), _) => {
                (record.stage, record.resets, agent.node_of) = (Stage::Installed, record.resets + 1, None);
            }
            (Step::Undo, Some(record), _) if record.stage != Stage::Releasing => record.reach(Stage::Releasing),
            (Step::Undo, Some(record), _) => {
                agent.journal = Entries { released: record.holder.id.clone(), claim: None };
                if agent.node_of.take().is_some_and(|marker| !agent.asked_to_release.contains(&marker.holder.id)) {
                    self.violation = Some(format!("{name} reset a node that nobody had released"));
                }
            }
            (step, ..) => self.violation = Some(format!("the agent of {name} chose {step:?}")),
        }
    }

    pub fn agent_reports(&mut self, name: &str) {
        let (mut host, agent) = (self.host(name), &self.agents[name]);
        let carries = agent.journal.claim.clone().map(|Record { holder, stage, resets, .. }| ClaimStatus {
            holder,
            stage,
            resets,
            step: String::new(),
            failure: None,
            old_node: agent.confirmed_old_node.clone(),
        });
        let report = AgentState {
            carries,
            released: agent.journal.released.clone(),
            skip_installation: true,
            declared_features: if self.omission == Some(Omission::Confirmation) { Vec::new() } else { Feature::all() },
            ..AgentState::default()
        };
        if host.status.report.agent.replace(report) != host.status.report.agent {
            self.put_host(host);
        }
    }

    /// Copies the state directory during a release, or restores that copy once the release is over.
    pub fn back_up_or_restore_journal(&mut self, name: &str) {
        let agent = self.agents.get_mut(name).unwrap();
        if agent.journal.claim.as_ref().is_some_and(|record| record.stage == Stage::Releasing) {
            agent.backup = Some(agent.journal.clone());
        } else if let Some(marker) = agent.node_of.clone()
            && let Some(backup) = agent.backup.take()
        {
            agent.journal = backup;
            if self.omission != Some(Omission::Marker) {
                agent.journal.catch_up(marker);
            }
        }
    }
}
