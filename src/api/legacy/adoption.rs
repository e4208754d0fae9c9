//! Derives `spec.claim` and `spec.pick` from what v0.5.0 stored. The manager writes them, and `byohctl doctor` shows
//! them in a dry run.

use jiff::Timestamp;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;

use super::{CLAIM_LABELS, installs, says};
use crate::api::{
    Object,
    condition::NODE_BOOTSTRAPPED,
    host::{ByoHost, Claim, Holder, Identity, Release},
    machine::ByoMachine,
    names,
};

/// The placeholder in `spec.claim` for a name that v0.5.0's labels no longer have.
const UNKNOWN: &str = "unknown";

/// The namespace and name of the ByoMachine that v0.5.0's record names. Its manager went by the label alone.
pub fn named_machine(host: &ByoHost) -> Option<(&str, &str)> {
    let by_label = host.label(names::BYOMACHINE_NAME).and_then(|label| label.split_once('.'));
    let by_reference = host.status.machine_ref.as_ref().map(|it| (it.namespace_or(host.ns()), it.name.as_str()));
    let is_legal = |(namespace, name): &(&str, &str)| names::is_dns_label(namespace) && names::is_object_name(name);
    by_label.filter(is_legal).or(by_reference.filter(is_legal))
}

/// The host once it is adopted. `node_of` names a ByoMachine beside it whose providerID is of this host.
///
/// A host that may be a node gets a claim, so that it is never scheduled and only a release resets it.
pub fn adopted(host: &ByoHost, node_of: Option<&str>, claim_id: String, now: Timestamp) -> ByoHost {
    let mut new = host.clone();
    new.spec.identity = Some(Identity { legacy: true, legacy_installs: installs(host), ..Identity::default() });
    // v0.5.0 copied its cluster's pause here, with no value. Nothing would take it away again.
    if host.annotation(names::PAUSED) == Some("") {
        new.metadata.annotations.iter_mut().for_each(|annotations| drop(annotations.remove(names::PAUSED)));
    }

    let is_ordered_clean = host.annotation(names::UNREGISTERING).is_some();
    let is_labelled = CLAIM_LABELS.iter().any(|label| host.label(label).is_some());
    let has_started = host.status.machine_ref.is_some() && host.spec.bootstrap_secret.is_some();
    let bootstrapped = says(host, NODE_BOOTSTRAPPED);
    let (namespace, machine) = match node_of {
        _ if is_ordered_clean || is_labelled || has_started => {
            named_machine(host).unwrap_or((host.ns(), node_of.unwrap_or(UNKNOWN)))
        }
        Some(machine) => (host.ns(), machine),
        None if bootstrapped => named_machine(host).unwrap_or((host.ns(), UNKNOWN)),
        // At most a `machineRef` that a finished cleanup failed to drop.
        None => return new,
    };
    let cluster = host.label(names::CLUSTER_NAME).filter(|name| names::is_object_name(name)).unwrap_or(UNKNOWN);
    let annotation = |key| host.annotation(key).unwrap_or_default().to_owned();
    new.spec.claim = Some(Claim {
        holder: Holder { id: claim_id, byo_machine: machine.into(), machine: machine.into(), cluster: cluster.into() },
        machine_namespace: if namespace == host.ns() { "" } else { namespace }.into(),
        kubernetes_version: annotation(names::KUBERNETES_VERSION),
        endpoint: annotation(names::ENDPOINT_IP),
        bundle_registry: annotation(names::BUNDLE_REGISTRY),
        bootstrapped,
        release: is_ordered_clean.then_some(Release { requested_at: Time(now), skip_uninstall: false }),
        ..Claim::default()
    });
    new
}

/// Whether an adopted host's claim was made for this very machine, which has no `spec.pick` yet.
pub fn was_claimed_for(byo_machine: &ByoMachine, host: &ByoHost) -> bool {
    let names_it =
        |claim: &&Claim| claim.holder.byo_machine == byo_machine.name() && host.machine_namespace() == byo_machine.ns();
    let Some(claim) = host.spec.claim.as_ref().filter(names_it).filter(|_| byo_machine.spec.pick.is_none()) else {
        return false;
    };
    match (byo_machine.provider_id(), refers_to(host, byo_machine)) {
        (Some(provider_id), _) => names::host_of_provider_id(provider_id) == Some(host.name()),
        (None, Some(is_same_object)) => is_same_object,
        // v0.5.0 stopped between its two writes. Unlike ours, its machines have the finalizer before they have a host.
        (None, None) => {
            byo_machine.has_finalizer(names::MACHINE_FINALIZER)
                && host.ns() == byo_machine.ns()
                && !claim.bootstrapped
                && claim.release.is_none()
        }
    }
}

/// If `machineRef` has this machine's name: whether it has its UID too.
fn refers_to(host: &ByoHost, byo_machine: &ByoMachine) -> Option<bool> {
    let reference = host.status.machine_ref.as_ref().filter(|reference| reference.name == byo_machine.name())?;
    Some(byo_machine.metadata.uid.as_ref() == Some(&reference.uid))
}

/// The one adopted host that a machine keeps, where v0.5.0 may have given it several.
pub fn host_to_keep<'a>(byo_machine: &ByoMachine, hosts: impl IntoIterator<Item = &'a ByoHost>) -> Option<&'a ByoHost> {
    hosts.into_iter().filter(|host| was_claimed_for(byo_machine, host)).min_by_key(|host| {
        let (released, bootstrapped) =
            host.spec.claim.as_ref().map(|it| (it.release.is_some(), it.bootstrapped)).unzip();
        let referred_to = refers_to(host, byo_machine) == Some(true);
        (released, bootstrapped != Some(true), !referred_to, host.ns() != byo_machine.ns(), host.ns(), host.name())
    })
}
