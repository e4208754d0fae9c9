//! What will an upgrade do to an installation of v0.5.0, and what does it need? This only reads.

use std::collections::{BTreeMap, BTreeSet};

use jiff::Timestamp;
use kube::api::{ApiResource, DynamicObject, GroupVersionKind, ListParams};

use super::{CheckResult, Finding, Level, installation, legacy::namesakes};
use crate::{
    api::{
        Object,
        condition::COMPONENTS_INSTALLED,
        host::ByoHost,
        host_state::command,
        legacy::{self, adoption},
        machine::ByoMachine,
        names,
    },
    client::Diagnose,
    ctl::session::{self, Session},
};

pub async fn check(session: &Session) -> Vec<Finding> {
    let mut findings = vec![
        Finding::of("Cluster API", installation::cluster_api(session).await),
        Finding::of("Installation", installed_by(session).await),
    ];
    // v0.5.0 claims across namespaces, so no namespace can be judged alone.
    let (hosts, machines) = (session.api_in::<ByoHost>(None), session.api_in::<ByoMachine>(None));
    match tokio::try_join!(
        session::list(&hosts, ListParams::default()),
        session::list(&machines, ListParams::default())
    ) {
        Ok((hosts, machines)) => findings.extend(rehearse(&hosts, &machines)),
        Err(error) => findings.push(Finding::of("Hosts and machines", Err(error))),
    }
    findings
}

async fn installed_by(session: &Session) -> CheckResult {
    let kind = ApiResource::from_gvk(&GroupVersionKind::gvk("clusterctl.cluster.x-k8s.io", "v1alpha3", "Provider"));
    let inventory = kube::Api::<DynamicObject>::all_with(session.client.clone(), &kind);
    let recorded = match inventory.list(&ListParams::default().fields("metadata.name=infrastructure-byoh")).await {
        Err(error) if error.is_not_found() => false,
        listed => !listed?.items.is_empty(),
    };
    let found = "this is v0.5.0, so what follows is a rehearsal of its upgrade, and nothing was changed. Upgrade the \
                 manager, the agents, Cluster API and Kubernetes, in that order";
    Ok(if recorded {
        Level::Note.says(found).next(format!("clusterctl upgrade apply --infrastructure byoh:{}", crate::api::VERSION))
    } else {
        Level::Note.says(format!("{found}. clusterctl has no record of it, so take it over with the Helm chart"))
    })
}

type Name<'a> = (&'a str, &'a str);

fn name(object: &impl Object) -> Name<'_> {
    (object.ns(), object.name())
}

fn rehearse(stored: &[ByoHost], machines: &[ByoMachine]) -> Vec<Finding> {
    let nodes =
        machines.iter().filter_map(|it| Some(((it.ns(), names::host_of_provider_id(it.provider_id()?)?), it.name())));
    let nodes: BTreeMap<Name, _> = nodes.collect();
    let adopt = |host| adoption::adopted(host, nodes.get(&name(host)).copied(), String::new(), Timestamp::UNIX_EPOCH);
    let hosts: Vec<_> = stored.iter().map(adopt).collect();
    let mut claimed = BTreeMap::<Name, Vec<_>>::new();
    for (host, claim) in hosts.iter().filter_map(|host| Some((host, host.spec.claim.as_ref()?))) {
        claimed.entry((host.machine_namespace(), &claim.holder.byo_machine)).or_default().push(host);
    }
    let with_hosts: BTreeSet<_> = hosts.iter().map(Object::ns).collect();

    let (mut holders, mut findings) = (BTreeMap::new(), Vec::new());
    for byo_machine in machines {
        let host = adoption::host_to_keep(byo_machine, claimed.get(&name(byo_machine)).into_iter().flatten().copied());
        holders.extend(host.map(|host| (name(host), byo_machine)));
        let finding = of_machine(byo_machine, host, with_hosts.contains(byo_machine.ns()));
        findings.extend(
            finding.map(|it| Finding::of(format!("ByoMachine {}/{}", byo_machine.ns(), byo_machine.name()), Ok(it))),
        );
    }
    for (stored, host) in stored.iter().zip(&hosts) {
        let about = |finding| Finding::of(format!("ByoHost {}/{}", host.ns(), host.name()), Ok(finding));
        findings.extend(of_host(stored, host, holders.get(&name(host)).copied()).into_iter().map(about));
    }
    let free = hosts.iter().filter(|host| host.spec.claim.is_none()).count();
    let summary = format!(
        "{} are adopted: {} stay with their machines, {free} are free, {} have no machine. No node is reset, unless \
         its release was ordered already. v0.5.0's agents keep working, each confined to its own host, but cannot \
         run the built-in installer",
        hosts.len(),
        holders.len(),
        hosts.len() - free - holders.len()
    );
    [vec![Finding::of("ByoHosts", Ok(Level::Ok.says(summary)))], namesakes(stored), findings].concat()
}

fn of_machine(byo_machine: &ByoMachine, host: Option<&ByoHost>, has_hosts_beside_it: bool) -> Option<Finding> {
    match (host, byo_machine.provider_id()) {
        (Some(_), _) => None,
        (None, _) if byo_machine.is_deleting() => Some(Level::Note.says("it is being deleted and has no host, so it will go")),
        (None, Some(id)) => Some(Level::Problem.says(format!(
            "it is node {id}, but no ByoHost is recorded as that. The node runs on, and is not reset when the machine goes"
        ))),
        (None, None) if has_hosts_beside_it => None,
        (None, None) => Some(Level::Problem.says(
            "it waits for a host, and its namespace has none. Machines will claim only hosts of their own namespace",
        )),
    }
}

fn of_host(stored: &ByoHost, host: &ByoHost, holder: Option<&ByoMachine>) -> Vec<Finding> {
    let mut findings = Vec::new();
    if stored.has_paused_annotation() && !host.has_paused_annotation() {
        findings.push(Level::Note.says("the paused annotation that v0.5.0 put on it is removed"));
    }
    let Some(claim) = &host.spec.claim else {
        let stale = host.status.machine_ref.is_some();
        findings.extend(stale.then(|| Level::Note.says("its cleanup left a machineRef, which is removed")));
        return findings;
    };
    let machine = format!("ByoMachine {}/{}", host.machine_namespace(), claim.holder.byo_machine);
    findings.extend(match holder {
        _ if claim.release.is_some() => Some(Level::Note.says(
            if legacy::says(host, COMPONENTS_INSTALLED) && host.spec.uninstallation_script.is_none() {
                "it is stuck in its release for want of an uninstall script. It gets an empty one, and finishes"
            } else {
                "it is stuck in its release, or in the middle of it. It finishes if its agent runs, and is otherwise \
                 Quarantined until one does"
            },
        )),
        None => Some(
            Level::Note
                .says(format!(
                    "it is stuck: it is marked for {machine}, which is gone or has another host. It becomes Orphaned, \
                     and is left as it is until you release it"
                ))
                .next(format!("after the upgrade, {}", command("release", host))),
        ),
        Some(byo_machine) if byo_machine.provider_id().is_none() && !claim.bootstrapped => {
            Some(Level::Problem.says(format!(
                "{machine} is still being provisioned on it. Wait for that, or delete the Machine, before you upgrade"
            )))
        }
        Some(_) => None,
    });
    if holder.is_some_and(|byo_machine| byo_machine.ns() != host.ns()) {
        findings.push(Level::Problem.says(format!(
            "it is claimed across namespaces, by {machine}. That claim is kept, but cannot be moved, and the machine's \
             successor will need a host in its own namespace"
        )));
    }
    findings
}
