//! The API server's objects with their history, Cluster API, the workload cluster, and what must hold of them.

use std::collections::BTreeMap;

use jiff::Timestamp;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;

use super::{Accident, Omission, agent::Agent};
use crate::{
    api::{
        Object,
        core::{Cluster, Machine},
        host::ByoHost,
        machine::ByoMachine,
    },
    manager::workload::Node,
};

pub const HOSTS: [&str; 3] = ["h1", "h2", "h3"];
pub const MACHINES: [&str; 3] = ["m1", "m2", "m3"];
const DELETED: Option<Time> = Some(Time(Timestamp::UNIX_EPOCH));

/// Every version that an object has had; `None` while it does not exist.
pub type History<K> = BTreeMap<&'static str, Vec<Option<K>>>;

/// The management cluster's objects.
#[derive(Clone, Default)]
pub struct Etcd {
    pub hosts: History<ByoHost>,
    pub byo_machines: History<ByoMachine>,
    pub machines: BTreeMap<&'static str, Machine>,
}

#[derive(Default)]
pub struct World {
    pub rng: fastrand::Rng,
    pub calm: bool,
    pub accident: Option<Accident>,
    pub omission: Option<Omission>,
    pub version: u64,
    pub etcd: Etcd,
    pub etcd_backup: Option<Etcd>,
    pub agents: BTreeMap<&'static str, Agent>,
    pub cluster: Cluster,
    pub nodes: BTreeMap<String, Node>,
    pub violation: Option<String>,
}

pub fn latest<K: Clone>(history: &History<K>, name: &str) -> Option<K> {
    history.get(name)?.last()?.clone()
}

impl World {
    pub fn stale<K: Clone>(&mut self, history: impl Fn(&Etcd) -> &History<K>, name: &str) -> Option<K> {
        let lag = if self.calm || self.rng.bool() { 0 } else { self.rng.usize(..8) };
        let versions = history(&self.etcd).get(name)?;
        versions[(versions.len() - 1).saturating_sub(lag)].clone()
    }

    pub fn next_version(&mut self) -> Option<String> {
        self.version += 1;
        Some(self.version.to_string())
    }

    pub fn host(&self, name: &str) -> ByoHost {
        latest(&self.etcd.hosts, name).unwrap()
    }

    pub fn put_host(&mut self, mut host: ByoHost) -> ByoHost {
        host.metadata.resource_version = self.next_version();
        self.etcd.hosts.get_mut(host.name()).unwrap().push(Some(host.clone()));
        host
    }

    pub fn put_byo_machine(&mut self, mut new: ByoMachine) -> ByoMachine {
        new.metadata.resource_version = self.next_version();
        new.metadata.generation = match latest(&self.etcd.byo_machines, new.name()) {
            Some(old) => old.metadata.generation.map(|generation| generation + i64::from(old.spec != new.spec)),
            None => Some(1),
        };
        let gone = new.is_deleting() && new.metadata.finalizers.iter().flatten().count() == 0;
        self.etcd.byo_machines.get_mut(new.name()).unwrap().push((!gone).then(|| new.clone()));
        new
    }

    pub fn cordon(&mut self, name: &str, cordoned: bool) {
        let mut host = self.host(name);
        host.spec.unschedulable = cordoned;
        self.put_host(host);
    }

    /// What Cluster API does next for a machine: makes it, copies its providerID, deletes it, or finishes deleting it.
    pub fn cluster_api_acts(&mut self, name: &'static str, may_delete: bool) {
        match (self.etcd.machines.get(name).map(Object::is_deleting), latest(&self.etcd.byo_machines, name)) {
            (None, _) => {
                let mut machine = Machine::default();
                machine.metadata.name = Some(name.into());
                machine.spec.infrastructure_ref.name = name.into();
                machine.spec.bootstrap.data_secret_name = name.into();
                self.etcd.machines.insert(name, machine);
                let mut byo_machine = ByoMachine::default();
                (byo_machine.metadata.name, byo_machine.metadata.uid) = (Some(name.into()), self.next_version());
                self.put_byo_machine(byo_machine);
            }
            // Without its finalizer the ByoMachine would go at once, and leave an Orphaned host for a person to release.
            (Some(false), Some(mut byo_machine)) if may_delete && !self.has_lost_its_pick(&byo_machine) => {
                self.etcd.machines.get_mut(name).unwrap().metadata.deletion_timestamp = DELETED;
                byo_machine.metadata.deletion_timestamp = DELETED;
                self.put_byo_machine(byo_machine);
            }
            (Some(false), Some(byo_machine)) => {
                if let Some(provider_id) = byo_machine.provider_id() {
                    self.etcd.machines.get_mut(name).unwrap().spec.provider_id = provider_id.into();
                }
            }
            (Some(true), None) => drop(self.etcd.machines.remove(name)),
            _ => {}
        }
    }

    fn has_lost_its_pick(&self, byo_machine: &ByoMachine) -> bool {
        byo_machine.spec.pick.is_none() && !self.hosts_claimed_by(byo_machine).is_empty()
    }

    fn hosts_claimed_by(&self, byo_machine: &ByoMachine) -> Vec<ByoHost> {
        let hosts = HOSTS.into_iter().map(|name| self.host(name));
        hosts.filter(|host| host.spec.claim.as_ref().is_some_and(|it| byo_machine.has_made(&it.holder.id))).collect()
    }

    /// `kubectl replace`, with the manifest from which the ByoMachine was made.
    pub fn replace_byo_machine(&mut self, name: &str) {
        let Some(mut byo_machine) = latest(&self.etcd.byo_machines, name) else { return };
        if !byo_machine.is_deleting() && !self.hosts_claimed_by(&byo_machine).is_empty() {
            (byo_machine.spec, byo_machine.metadata.finalizers) = Default::default();
            self.put_byo_machine(byo_machine);
        }
    }

    /// Takes a backup, or restores the one that was taken. Nobody notices, so every status counts as current.
    pub fn back_up_or_restore_etcd(&mut self) {
        match self.etcd_backup.take() {
            None => self.etcd_backup = Some(self.etcd.clone()),
            Some(backup) => {
                self.etcd = backup;
                self.etcd.hosts.values_mut().for_each(|versions| drop(versions.drain(..versions.len() - 1)));
                self.agents.values_mut().for_each(|agent| agent.seen = 0);
            }
        }
    }

    /// Whether the objects and the journals still agree. After a restore of either they need not.
    pub fn is_consistent(&self) -> bool {
        matches!(self.accident, None | Some(Accident::ReplacedByoMachine))
    }

    /// A machine has one pick, so if each live claim is its machine's pick, no machine has two hosts.
    pub fn check_claims(&mut self) {
        for host in HOSTS.map(|name| self.host(name)) {
            let in_journal = self.agents[host.name()].journal.claim.as_ref().map(|record| &record.holder);
            if in_journal.is_some() && in_journal != host.spec.claim.as_ref().map(|claim| &claim.holder) {
                self.violation = Some(format!("{} has lost the claim that its journal has", host.name()));
            }
            let Some(claim) = &host.spec.claim else { continue };
            let holder = latest(&self.etcd.byo_machines, &claim.holder.byo_machine).filter(|byo_machine| {
                let was_replaced = self.accident.is_some() && byo_machine.spec.pick.is_none();
                byo_machine.claim_on(&host).is_some() || (was_replaced && byo_machine.has_made(&claim.holder.id))
            });
            match (holder, &claim.release) {
                (None, None) => self.violation = Some(format!("{} has a claim that no machine picks", host.name())),
                (Some(byo_machine), Some(_)) if !byo_machine.is_deleting() => {
                    self.violation = Some(format!("{} is released under a live machine", host.name()))
                }
                _ => {}
            }
        }
    }
}
