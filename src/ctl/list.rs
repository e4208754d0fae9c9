//! `host list`.

use std::collections::BTreeMap;

use anyhow::Result;
use futures::TryStreamExt;
use jiff::Timestamp;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;
use kube::{
    api::ListParams,
    runtime::watcher::{self, Event},
};

use super::{
    approve,
    args::{Format, Hosts, ListArgs},
    hosts::{self, Found},
    output::{self, Columns, List, age, remark},
    session::Session,
    wait,
};
use crate::api::{
    Object,
    condition::{ConditionStatus, Conditions, ONLINE, OPERATION_SUCCEEDED},
    host::ByoHost,
    quantity::Quantity,
};

const HEADINGS: [&str; 14] = [
    "NAMESPACE",
    "NAME",
    "PHASE",
    "ONLINE",
    "CORDONED",
    "CLUSTER",
    "MACHINE",
    "OS",
    "CPU",
    "MEMORY",
    "ADDRESS",
    "AGE",
    "REASON",
    "NEXT",
];

const WIDE_HEADINGS: [&str; 7] = ["AGENT", "KUBERNETES", "ARCH", "KERNEL", "UPTIME", "REBOOT", "MODEL"];

pub async fn run(session: &Session, args: &ListArgs) -> Result<()> {
    let selector = args.selector.as_deref().unwrap_or_default();
    let mut printer = Printer::new(session, args);
    let (mut count, mut to_follow) = (0, Vec::new());
    let mut visit = |found: Found| {
        printer.push(&found)?;
        count += 1;
        to_follow.extend(args.watch.then_some(found));
        Ok(())
    };
    if args.names.is_empty() {
        hosts::for_each(session, ListParams::default().labels(selector), visit).await?;
    } else {
        let named = hosts::find(session, &Hosts { names: args.names.clone(), selector: None }).await?;
        named.into_iter().try_for_each(&mut visit)?;
    }
    if count == 0 && printer.list.is_none() {
        let matching = if selector.is_empty() { String::new() } else { format!(" that match {selector}") };
        remark(format!("There are no hosts {}{matching}.", session.place()));
    }
    if !printer.flush()? {
        return Ok(());
    }
    approve::remark_on_waiting(session, |_| true).await;
    if args.watch { follow(printer, selector, to_follow).await } else { Ok(()) }
}

async fn follow(mut printer: Printer<'_>, selector: &str, listed: Vec<Found>) -> Result<()> {
    let key = |found: &Found| (found.host.ns().to_owned(), found.host.name().to_owned());
    let mut shown: BTreeMap<_, _> = listed.into_iter().map(|found| (key(&found), found)).collect();
    // The hosts that a relist has not shown yet. Those that it never shows were deleted while no watch ran.
    let mut unconfirmed = BTreeMap::new();
    let api = hosts::api(printer.session, printer.session.scope());
    let mut events = wait::events(api, watcher::Config::default().labels(selector), "hosts".into());
    while let Some(event) = events.try_next().await? {
        let mut changed = Vec::new();
        match event {
            Event::Init => unconfirmed.append(&mut shown),
            Event::InitApply(object) | Event::Apply(object) => {
                let Some(found) = Found::or_warn(object) else { continue };
                let before = shown.insert(key(&found), found.clone()).or(unconfirmed.remove(&key(&found)));
                changed.extend(before.is_none_or(|before| printer.shows_change(&before, &found)).then_some(found));
            }
            Event::InitDone => changed.extend(std::mem::take(&mut unconfirmed).into_values().map(gone)),
            Event::Delete(object) => {
                let Some(found) = Found::or_warn(object) else { continue };
                shown.remove(&key(&found));
                changed.push(gone(found));
            }
        }
        changed.retain(|found| {
            printer.args.names.is_empty() || printer.args.names.iter().any(|it| it == found.host.name())
        });
        changed.iter().try_for_each(|found| printer.push(found))?;
        if !printer.flush()? {
            break;
        }
    }
    Ok(())
}

fn gone(mut found: Found) -> Found {
    found.is_gone = true;
    found.host.status.conditions.clear();
    found
}

struct Printer<'a> {
    session: &'a Session,
    args: &'a ListArgs,
    /// For JSON and YAML, unless each host is a document of its own.
    list: Option<List>,
    /// They wait for the last one, which may widen a column.
    rows: Vec<Vec<String>>,
    columns: Columns,
    headed: bool,
    stdout_is_open: bool,
}

impl<'a> Printer<'a> {
    fn new(session: &'a Session, args: &'a ListArgs) -> Self {
        let is_list = matches!(session.format, Format::Json | Format::Yaml) && !args.watch && args.names.len() != 1;
        let list = is_list.then(|| List::new(session.format));
        Self { session, args, list, rows: Vec::new(), columns: Columns::default(), headed: false, stdout_is_open: true }
    }

    fn shows_change(&self, before: &Found, after: &Found) -> bool {
        let now = Timestamp::now();
        match self.session.format {
            Format::Table | Format::Wide => self.cells(Some(before), now) != self.cells(Some(after), now),
            Format::Json | Format::Yaml | Format::Name => before.whole != after.whole,
        }
    }

    /// Those of a host, or the headings.
    fn cells(&self, found: Option<&Found>, now: Timestamp) -> Vec<String> {
        let cells = found.map_or(HEADINGS.map(String::from), |found| row(found, now));
        let mut cells = cells[usize::from(!self.session.all_namespaces)..].to_vec();
        if self.session.format == Format::Wide {
            // NEXT has spaces in it, so it stays behind them.
            let at = cells.len() - 2;
            cells.splice(at..at, found.map_or(WIDE_HEADINGS.map(String::from), |found| wide_row(&found.host, now)));
        }
        if self.args.show_labels {
            let labels = found
                .map(|found| found.host.metadata.labels.iter().flatten().map(|(key, value)| format!("{key}={value}")));
            cells.push(labels.map_or("LABELS".into(), |labels| Vec::from_iter(labels).join(",")));
        }
        cells
    }

    fn push(&mut self, found: &Found) -> Result<()> {
        let text = match (self.session.format, &mut self.list) {
            (Format::Table | Format::Wide, _) => {
                self.rows.push(self.cells(Some(found), Timestamp::now()));
                return Ok(());
            }
            (Format::Name, _) => output::kind_and_name(&found.host),
            (Format::Json | Format::Yaml, Some(list)) => list.push(&self.session.shown(&found.whole))?,
            (format @ (Format::Json | Format::Yaml), None) => {
                let separator = if format == Format::Yaml && self.args.watch { "---\n" } else { "" };
                format!("{separator}{}", output::serialize(&self.session.shown(&found.whole), format)?)
            }
        };
        self.offer(&text)
    }

    /// Prints the table, or the List's end. Returns false once standard output is closed.
    fn flush(&mut self) -> Result<bool> {
        if let Some(list) = self.list.take() {
            self.offer(list.end())?;
        } else if !self.rows.is_empty() {
            let headings = (!std::mem::replace(&mut self.headed, true)).then(|| self.cells(None, Timestamp::now()));
            let table = self.columns.render(headings.into_iter().chain(self.rows.drain(..)));
            self.offer(&table)?;
        }
        Ok(self.stdout_is_open)
    }

    fn offer(&mut self, text: &str) -> Result<()> {
        self.stdout_is_open = self.stdout_is_open && output::offer(text)?;
        Ok(())
    }
}

fn row(Found { host, is_gone, .. }: &Found, now: Timestamp) -> [String; HEADINGS.len()] {
    let report = &host.status.report;
    let holder = host
        .spec
        .claim
        .as_ref()
        .map(|claim| &claim.holder)
        .or(host.claim_status().map(|claim_status| &claim_status.holder));
    let online = match host.condition(ONLINE).map(|online| online.status) {
        Some(ConditionStatus::True) => "yes",
        Some(ConditionStatus::False) => "no",
        Some(ConditionStatus::Unknown) | None => "",
    };
    [
        host.ns().into(),
        host.name().into(),
        if *is_gone { "Gone" } else { host.phase_name() }.into(),
        online.into(),
        if host.spec.unschedulable { "yes" } else { "no" }.into(),
        holder.map(|holder| holder.cluster.clone()).unwrap_or_default(),
        holder.map(|holder| holder.machine.clone()).unwrap_or_default(),
        // One long `osimage` must not widen the column for all.
        report.hostinfo.osimage.chars().take(40).collect(),
        report.capacity.cpu.as_ref().map(|cpu| cpu.amount().to_string()).unwrap_or_default(),
        size(report.capacity.memory.as_ref()),
        host.addresses().first().map(ToString::to_string).unwrap_or_default(),
        age(host.metadata.creation_timestamp.as_ref(), now),
        hosts::unready(&host.status.conditions)
            .or(host.condition(OPERATION_SUCCEEDED).filter(|it| it.is_false()))
            .map(|ready| ready.reason.clone())
            .unwrap_or_default(),
        hosts::next_command(host).unwrap_or_default(),
    ]
}

fn wide_row(host: &ByoHost, now: Timestamp) -> [String; WIDE_HEADINGS.len()] {
    let report = &host.status.report;
    let needs_reboot = if report.boot.reboot_required.is_empty() { "no" } else { "required" };
    [
        host.protocol().version(host).into(),
        host.spec.claim.as_ref().map(|claim| claim.kubernetes_version.clone()).unwrap_or_default(),
        report.hostinfo.architecture.clone(),
        report.boot.kernel_version.clone(),
        report.boot.time.map(|time| age(Some(&Time(time)), now)).unwrap_or_default(),
        if report.boot.id.is_empty() { "" } else { needs_reboot }.into(),
        report.hardware.model.chars().take(40).collect(),
    ]
}

pub fn size(quantity: Option<&Quantity>) -> String {
    quantity.map(|bytes| format!("{:.1}Gi", bytes.amount() as f64 / f64::from(1 << 30))).unwrap_or_default()
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::{super::test_fixtures::*, *};

    fn found(host: ByoHost) -> Found {
        Found { whole: json!(host), host, is_gone: false }
    }

    #[test]
    fn a_row_has_the_facts() {
        let link =
            |address, default| json!({"macAddr": "", "connected": true, "isDefault": default, "ipAddrs": [address]});
        let host = host(json!({
            "metadata": {"creationTimestamp": "1970-01-01T00:00:00Z"},
            "spec": {"claim": claim("a"), "unschedulable": true},
            "status": {
                "phase": "Provisioned",
                "conditions": [condition("Online", "True", "HeartbeatReceived"), condition("Ready", "True", "Provisioned")],
                "hostinfo": {"osimage": "Debian 13"},
                "capacity": {"cpu": "8", "memory": "16303428Ki"},
                "network": [link("198.51.100.1/24", false), link("192.0.2.7/24", true)],
            },
        }));
        let row = row(&found(host), Timestamp::from_second(600).unwrap()).join("|");
        assert_eq!(row, "pool|node|Provisioned|yes|yes|blue|machine-a|Debian 13|8|15.5Gi|192.0.2.7|10m||");
    }

    #[test]
    fn only_a_stuck_host_has_a_next_command() {
        let cases = [
            ("Provisioning", "Bootstrapping", ""),
            ("Orphaned", "MachineMissing", "kubectl get clusters,machines -n pool"),
            ("Quarantined", "ResetFailed", "byohctl host release node -n pool"),
            ("Releasing", "ResetFailed", "byohctl host describe node -n pool"),
            ("Failed", "FromANewerAgent", "byohctl host describe node -n pool"),
        ];
        for (phase, reason, next) in cases {
            let host = host(json!({"status": {"phase": phase, "conditions": [condition("Ready", "False", reason)]}}));
            assert_eq!(row(&found(host), Timestamp::UNIX_EPOCH)[12..], [reason, next]);
        }
    }
}
