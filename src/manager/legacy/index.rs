//! Which ByoHosts belong to which ByoMachine, where the machine's `spec.pick` and namespace do not say so.

use std::collections::{BTreeSet, HashMap};

use parking_lot::Mutex;

use crate::{
    api::{
        Object,
        host::ByoHost,
        legacy::{self, adoption},
        machine::ByoMachine,
        names,
    },
    manager::runtime::{Index, ObjectKey},
};

#[derive(Default)]
pub struct LegacyIndex {
    hosts_by_machine: Mutex<HashMap<ObjectKey, BTreeSet<ObjectKey>>>,
    /// The ByoMachines that have a providerID and no `spec.pick`, by the host in the providerID.
    machines_by_provider_id: Index,
}

impl LegacyIndex {
    pub fn hosts_of(&self, byo_machine: &ObjectKey) -> Vec<ObjectKey> {
        self.hosts_by_machine.lock().get(byo_machine).into_iter().flatten().cloned().collect()
    }

    /// The name of a ByoMachine without `spec.pick` whose providerID names this host.
    pub fn machine_with_provider_id_of(&self, host: &ObjectKey) -> Option<Box<str>> {
        self.machines_by_provider_id.names(host).into_iter().min()
    }

    pub fn host_changed(&self, key: &ObjectKey, old: Option<&ByoHost>, new: Option<&ByoHost>) -> Vec<ObjectKey> {
        let [from, to] = [old, new].map(|host| machine_of(host?));
        if from != to {
            let mut index = self.hosts_by_machine.lock();
            if let Some(from) = &from
                && index.get_mut(from).is_some_and(|hosts| hosts.remove(key) && hosts.is_empty())
            {
                index.remove(from);
            }
            if let Some(to) = &to {
                index.entry(to.clone()).or_default().insert(key.clone());
            }
        }
        let by_provider_id = self.machines_by_provider_id.names(key).into_iter().map(|name| key.sibling(&name));
        from.into_iter().chain(to).chain(by_provider_id).collect()
    }

    pub fn machine_changed(&self, key: &ObjectKey, old: Option<&ByoMachine>, new: Option<&ByoMachine>) {
        let [from, to] = [old, new].map(|byo_machine| host_in_provider_id(byo_machine?));
        self.machines_by_provider_id.update(&key.name, from.as_ref(), to.as_ref());
    }
}

fn machine_of(host: &ByoHost) -> Option<ObjectKey> {
    match &host.spec.claim {
        Some(claim) if legacy::is_legacy(host) || host.machine_namespace() != host.ns() => {
            Some(ObjectKey::new(host.machine_namespace(), &claim.holder.byo_machine))
        }
        None if legacy::awaits_adoption(host) => {
            adoption::named_machine(host).map(|(namespace, name)| ObjectKey::new(namespace, name))
        }
        _ => None,
    }
}

/// The host that a ByoMachine's providerID names, in its own namespace, while it has no `spec.pick`.
pub fn host_in_provider_id(byo_machine: &ByoMachine) -> Option<ObjectKey> {
    let provider_id = byo_machine.provider_id().filter(|_| byo_machine.spec.pick.is_none())?;
    Some(ObjectKey::new(byo_machine.ns(), names::host_of_provider_id(provider_id)?))
}
