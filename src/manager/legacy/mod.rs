//! Taking over from v0.5.0: adopting its hosts and machines, driving its agents, and closing what it left open.

pub mod enrolment;
pub mod grants;
mod inherit;
pub mod links;
pub mod orders;

pub use inherit::{Inheritance, inherit};
use jiff::Timestamp;

use super::{context::Context, host::metadata, machine::new_claim_id, queue::Key};
use crate::api::{
    Object,
    host::{ByoHost, Claim},
    legacy::adoption,
};

/// Turns v0.5.0's record on a host into an identity and a claim. The claim's machine picks it afterwards.
pub async fn adopt(ctx: &Context, host: &mut ByoHost) -> kube::Result<()> {
    if !host.awaits_adoption() {
        return Ok(());
    }
    let node_of = ctx.legacy.pickless_node_of(&Key::of(host));
    let mut adopted = adoption::adopted(host, node_of.as_deref(), new_claim_id(), Timestamp::now());
    // A return to v0.5.0 drops our fields only from the objects that it writes, so the machine may still have its pick.
    let namespace = adopted.machine_namespace().to_owned();
    if let Some(Claim { holder, .. }) = &mut adopted.spec.claim
        && let Some(byo) = ctx.caches.byo_machines.get(&Key::new(&namespace, &holder.byo_machine))
        && let Some(pick) =
            byo.spec.pick.as_ref().filter(|it| it.host == host.name() && byo.host_namespace() == host.ns())
    {
        holder.id = pick.claim_id.clone();
        holder.machine = byo.core_owner("Machine").unwrap_or(byo.name()).into();
    }
    *host = ctx.update(host, &metadata::derived(&adopted)).await?;
    ctx.events.normal(host, "HostAdopted", "Taken over from v0.5.0");
    Ok(())
}
