//! `host describe`.

use anyhow::Result;
use jiff::Timestamp;
use k8s_openapi::{api::core::v1::Event, apimachinery::pkg::apis::meta::v1::Time};
use kube::api::ListParams;

use super::{
    approve,
    args::{Format, Hosts},
    hosts,
    list::size,
    output::{self, age, indented},
    session::Session,
};
use crate::api::{
    Object,
    hardware::Hardware,
    host::{ByoHost, Holder},
};

const HEADING_WIDTH: usize = 14;
const LAST_EVENTS: usize = 10;

pub async fn run(session: &Session, wanted: &Hosts) -> Result<()> {
    let found = hosts::find(session, wanted).await?;
    if session.format == Format::Table {
        let mut pages = Vec::new();
        for found in &found {
            pages.push(page(&found.host, &events(session, &found.host).await, Timestamp::now()));
        }
        output::print(pages.join("\n"))?;
    } else {
        let objects: Vec<_> = found.iter().map(|found| &found.whole).collect();
        session.print_objects(&objects, wanted.names.len() == 1)?;
    }
    approve::remark_on_waiting(session, |user| {
        found.iter().any(|found| found.host.ns() == user.namespace && found.host.name() == user.host)
    })
    .await;
    Ok(())
}

/// Oldest first. Someone who may not read events still gets the rest.
async fn events(session: &Session, host: &ByoHost) -> Vec<Event> {
    let about = format!("involvedObject.kind=ByoHost,involvedObject.name={}", host.name());
    let listed = session.api::<Event>(host.ns()).list(&ListParams::default().fields(&about)).await;
    let mut events = listed.map(|list| list.items).unwrap_or_default();
    events.sort_by_key(|event| event.metadata.creation_timestamp.clone());
    events.split_off(events.len().saturating_sub(LAST_EVENTS))
}

fn page(host: &ByoHost, events: &[Event], now: Timestamp) -> String {
    let mut page = String::new();
    let mut add = |heading: &str, text: &str| {
        if !text.is_empty() {
            page += &format!("{:HEADING_WIDTH$}{}\n", format!("{heading}:"), indented(text, HEADING_WIDTH));
        }
    };
    let report = &host.status.report;
    add("Name", host.name());
    add("Namespace", host.ns());
    add("Labels", &lines(host.metadata.labels.iter().flatten().map(|(key, value)| format!("{key}={value}"))));
    add("Age", &age(host.metadata.creation_timestamp.as_ref(), now));
    add("Phase", host.phase_name());
    add("Cordoned", if host.spec.unschedulable { "yes" } else { "no" });
    add("Reason", host.cordon_reason());
    add("Busy with", &host.busy_with().unwrap_or_default());
    if let Some(claim) = &host.spec.claim {
        add("Claim", &holder(&claim.holder));
        add("Kubernetes", &claim.kubernetes_version);
        if let Some(release) = &claim.release {
            let skipping = if release.skip_uninstall { ", without the uninstall script" } else { "" };
            add("Release", &format!("requested {} ago{skipping}", age(Some(&release.requested_at), now)));
        }
    }
    if let Some(claim_status) = host.claim_status() {
        add("Carries", &holder(&claim_status.holder));
        add("Stage", &format!("{:?}", claim_status.stage));
        add("Step", &claim_status.step);
    }
    add("OS", &report.hostinfo.osimage);
    add("Architecture", &report.hostinfo.architecture);
    add("CPU", &report.capacity.cpu.as_ref().map(ToString::to_string).unwrap_or_default());
    add("Memory", &size(report.capacity.memory.as_ref()));
    add("Disk", &size(report.capacity.ephemeral_storage.as_ref()));
    hardware(&report.hardware).iter().for_each(|(heading, text)| add(heading, text));
    add("Kernel", &report.boot.kernel_version);
    add(
        "Booted",
        &report.boot.time.map(|time| format!("{time}, {} ago", age(Some(&Time(time)), now))).unwrap_or_default(),
    );
    add("Needs reboot", &report.boot.reboot_required);
    add(
        "Certificates",
        &report.node_certificates_expire_at.map(|time| format!("good until {time}")).unwrap_or_default(),
    );
    let last_snapshot = host.agent().and_then(|agent| agent.etcd_snapshots.as_ref()?.last_success);
    add("Snapshot", &last_snapshot.map(|time| format!("of etcd at {time}")).unwrap_or_default());
    let links = report.network.iter().filter(|link| !link.ip_addrs.is_empty()).map(|link| {
        let role = if link.is_default { " (default route)" } else { "" };
        format!("{} {}{role}", link.network_interface_name, link.ip_addrs.join(" "))
    });
    add("Addresses", &lines(links));
    add("Agent", host.protocol().version(host));
    add("Key", host.key_fingerprint().unwrap_or_default());
    let conditions = host.status.conditions.iter().map(|condition| {
        let since = age(Some(&condition.last_transition_time), now);
        let heading = format!("{}={:?} for {since} ({})", condition.r#type, condition.status, condition.reason);
        indented(&format!("{heading}\n{}", condition.message), 2)
    });
    add("Conditions", &lines(conditions));
    let events = events.iter().map(|event| {
        let [reason, message] = [&event.reason, &event.message].map(|text| text.as_deref().unwrap_or_default());
        indented(&format!("{} ago, {reason}: {message}", age(event.metadata.creation_timestamp.as_ref(), now)), 2)
    });
    add("Events", &lines(events));
    add(
        "Next",
        &hosts::next_command(host).filter(|next| !next.starts_with("byohctl host describe")).unwrap_or_default(),
    );
    page
}

fn hardware(hardware: &Hardware) -> [(&'static str, String); 7] {
    let words = |words: &[&str]| Vec::from_iter(words.iter().copied().filter(|word| !word.is_empty())).join(" ");
    let disks = hardware.disks.iter().map(|disk| {
        let serial =
            if disk.serial_number.is_empty() { String::new() } else { format!("(serial {})", disk.serial_number) };
        words(&[&disk.name, &disk.kind, &format!("{:.0} GB", disk.size_bytes as f64 / 1e9), &disk.model, &serial])
    });
    let nics = hardware.nics.iter().map(|nic| match nic.speed_mbps {
        0 => nic.name.clone(),
        speed => format!("{} {speed} Mbit/s", nic.name),
    });
    [
        ("Vendor", hardware.vendor.clone()),
        ("Model", hardware.model.clone()),
        ("Serial", hardware.serial_number.clone()),
        ("CPU model", hardware.cpu_model.clone()),
        ("Disks", lines(disks)),
        ("NICs", lines(nics)),
        ("GPUs", lines(hardware.gpus.iter().map(|gpu| words(&[&gpu.vendor, &gpu.pci_id, "at", &gpu.address])))),
    ]
}

fn holder(holder: &Holder) -> String {
    format!(
        "Machine {} (ByoMachine {}) of cluster {}, id {}",
        holder.machine, holder.byo_machine, holder.cluster, holder.id
    )
}

fn lines(each: impl Iterator<Item = String>) -> String {
    each.collect::<Vec<_>>().join("\n")
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::{super::test_fixtures::*, *};

    #[test]
    fn a_message_cannot_pass_for_a_heading() {
        let mut ready = condition("Ready", "False", "MachineMissing");
        ready["message"] = "gone\nNext:         reboot".into();
        let host = host(json!({"spec": {"claim": claim("a")}, "status": {"phase": "Orphaned", "conditions": [ready]}}));
        let expected = "\
Name:         node
Namespace:    pool
Age:          0s
Phase:        Orphaned
Cordoned:     no
Claim:        Machine machine-a (ByoMachine byo-a) of cluster blue, id a
Conditions:   Ready=False for 0s (MachineMissing)
                gone
                Next:         reboot
Next:         kubectl get clusters,machines -n pool
";
        assert_eq!(page(&host, &[], Timestamp::UNIX_EPOCH), expected);
    }
}
