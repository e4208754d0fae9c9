//! Has an Event name its cluster and its machine, since it is often read after both are gone.

use crate::{
    api::{Object, host::ByoHost, machine::ByoMachine, names},
    manager::runtime::Event,
};

pub fn of_host(host: &ByoHost, event: Event) -> Event {
    naming(host.holder().map(|holder| (holder.cluster.as_str(), holder.machine.as_str())), event)
}

pub fn of_machine(byo_machine: &ByoMachine, event: Event) -> Event {
    naming(byo_machine.label(names::CLUSTER_NAME).zip(byo_machine.cluster_api_owner("Machine")), event)
}

/// The names follow the first line, since a long note is cut short.
fn naming(names: Option<(&str, &str)>, mut event: Event) -> Event {
    if let Some((cluster, machine)) = names {
        let end_of_line = event.note.find('\n').unwrap_or(event.note.len());
        event.note.insert_str(end_of_line, &format!(" (Cluster {cluster}, Machine {machine})"));
    }
    event
}
