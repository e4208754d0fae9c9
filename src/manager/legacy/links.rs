//! Which hosts name which machine, where the machine's own pick and namespace cannot say so.

use std::collections::{BTreeSet, HashMap};

use parking_lot::Mutex;

use crate::{
    api::{Object, host::ByoHost, legacy::adoption, machine::ByoMachine, names},
    manager::{cache::Index, context::Context, queue::Key},
};

#[derive(Default)]
pub struct Links {
    hosts_by_machine: Mutex<HashMap<Key, BTreeSet<Key>>>,
    /// Machines that have a providerID and no pick, under the host that it names.
    pickless_nodes: Index,
}

impl Links {
    pub fn hosts_of(&self, machine: &Key) -> BTreeSet<Key> {
        self.hosts_by_machine.lock().get(machine).cloned().unwrap_or_default()
    }

    pub fn pickless_node_of(&self, host: &Key) -> Option<Box<str>> {
        self.pickless_nodes.under(host).into_iter().min()
    }
}

fn machine_of(host: &ByoHost) -> Option<Key> {
    match &host.spec.claim {
        Some(claim) if host.is_legacy() || host.machine_namespace() != host.ns() => {
            Some(Key::new(host.machine_namespace(), &claim.holder.byo_machine))
        }
        None if host.awaits_adoption() => adoption::named_machine(host).map(|(ns, name)| Key::new(ns, name)),
        _ => None,
    }
}

/// The host beside a machine that its providerID names, while it has no pick.
pub fn host_of_pickless_node(byo: &ByoMachine) -> Option<Key> {
    let host = names::host_of_provider_id(byo.provider_id().filter(|_| byo.spec.pick.is_none())?)?;
    Some(Key::new(byo.ns(), host))
}

pub fn host_changed(ctx: &Context, key: &Key, old: Option<&ByoHost>, new: Option<&ByoHost>) {
    let [from, to] = [old, new].map(|host| machine_of(host?));
    if from != to {
        let mut links = ctx.legacy.hosts_by_machine.lock();
        if let Some(from) = &from
            && links.get_mut(from).is_some_and(|hosts| hosts.remove(key) && hosts.is_empty())
        {
            links.remove(from);
        }
        if let Some(to) = &to {
            links.entry(to.clone()).or_default().insert(key.clone());
        }
    }
    let nodes = ctx.legacy.pickless_nodes.under(key).into_iter().map(|name| key.beside(&name));
    from.into_iter().chain(to).chain(nodes).for_each(|machine| ctx.queues.machines.add(machine));
}

pub fn machine_changed(ctx: &Context, key: &Key, old: Option<&ByoMachine>, new: Option<&ByoMachine>) {
    let [from, to] = [old, new].map(|byo| host_of_pickless_node(byo?));
    ctx.legacy.pickless_nodes.relocate(&key.name, from.as_ref(), to.as_ref());
    wake_hosts_of(ctx, key);
}

pub fn wake_hosts_of(ctx: &Context, machine: &Key) {
    ctx.legacy.hosts_of(machine).into_iter().for_each(|host| ctx.queues.hosts.add(host));
}
