//! Finding the hosts that a command names, cordoning them, and reporting on them.

use std::pin::pin;

use anyhow::{Context, Result, bail};
use futures::{Stream, StreamExt};
use kube::{
    Api,
    api::{ApiResource, DynamicObject, ListParams, Patch, PatchParams},
};
use serde::Deserialize;
use serde_json::{Value, json};

use super::{
    args::{Format, Hosts},
    failure::{self, Request, is_unknown_kind},
    output,
    session::{self, Session},
    wait,
};
use crate::{
    api::{
        Object,
        condition::{Condition, Conditions, ONLINE, READY},
        host::{ByoHost, Phase},
        names,
        reason::Reason,
    },
    client::Diagnose,
};

/// A host as we understand it, and whole: a newer manager may have stored fields that this release does not know.
#[derive(Clone, Debug)]
pub struct Found {
    pub host: ByoHost,
    pub whole: Value,
    /// A watch has shown that it was deleted, or no longer matches the selector.
    pub is_gone: bool,
}

impl Found {
    pub fn new(object: DynamicObject) -> Result<Self> {
        let whole = serde_json::to_value(&object)?;
        let host = ByoHost::deserialize(&whole).with_context(|| format!("cannot read host {}", object.name()))?;
        Ok(Self { host, whole, is_gone: false })
    }

    /// One host that cannot be read must not hide the others.
    pub fn or_warn(object: DynamicObject) -> Option<Self> {
        Self::new(object).inspect_err(|error| output::warn(format!("{error:#}; correct or delete it"))).ok()
    }
}

pub fn api(session: &Session, scope: Option<&str>) -> Api<DynamicObject> {
    session.dynamic_api(scope, &ApiResource::erase::<ByoHost>(&()))
}

/// Visits the hosts one by one, and keeps none.
pub async fn for_each(session: &Session, params: ListParams, mut visit: impl FnMut(Found) -> Result<()>) -> Result<()> {
    let api = api(session, session.scope());
    let mut pages = pin!(session::pages(&api, params));
    while let Some(page) = pages.next().await {
        page.to("list hosts")?.into_iter().filter_map(Found::or_warn).try_for_each(&mut visit)?;
    }
    Ok(())
}

pub async fn list(session: &Session, params: ListParams) -> Result<Vec<Found>> {
    let objects = session::list(&api(session, session.scope()), params).await.to("list hosts")?;
    Ok(objects.into_iter().filter_map(Found::or_warn).collect())
}

/// Every host that was asked for, or an error: a command with a misspelt name does nothing at all.
pub async fn find(session: &Session, wanted: &Hosts) -> Result<Vec<Found>> {
    if let Some(selector) = &wanted.selector {
        let found = list(session, ListParams::default().labels(selector)).await?;
        if found.is_empty() {
            let matching = if selector.is_empty() { "exists".into() } else { format!("matches {selector}") };
            bail!("no host {} {matching}", session.place());
        }
        return Ok(found);
    }
    let mut found: Vec<Found> = Vec::new();
    for name in &wanted.names {
        if !found.iter().any(|earlier| earlier.host.name() == name) {
            found.push(named(session, name).await?);
        }
    }
    Ok(found)
}

async fn named(session: &Session, name: &str) -> Result<Found> {
    let mut matches = match session.scope() {
        None => list(session, ListParams::default().fields(&format!("metadata.name={name}"))).await?,
        scope => match api(session, scope).get(name).await {
            Err(error) if error.is_not_found() && !is_unknown_kind(&error) => Vec::new(),
            answer => vec![Found::new(answer.to(format!("read host {name}"))?)?],
        },
    };
    if matches.len() > 1 {
        let namespaces: Vec<_> = matches.iter().map(|found| found.host.ns()).collect();
        bail!("there is a host {name} in each of the namespaces {}; choose one with -n", namespaces.join(", "));
    }
    matches.pop().with_context(|| format!("there is no host {name} {}; see `byohctl host list -A`", session.place()))
}

pub async fn reread(session: &Session, host: &ByoHost) -> Result<Found> {
    Found::new(api(session, Some(host.ns())).get(host.name()).await.to(format!("read host {}", host.name()))?)
}

pub fn follow(session: &Session, host: &ByoHost) -> impl Stream<Item = Result<Option<Found>>> + Unpin + use<> {
    wait::follow(api(session, Some(host.ns())), host.name()).map(|state| state?.map(Found::new).transpose())
}

pub async fn patch(session: &Session, host: &ByoHost, change: Value) -> kube::Result<DynamicObject> {
    let params = PatchParams { field_manager: Some("byohctl".into()), ..PatchParams::default() };
    api(session, Some(host.ns())).patch(host.name(), &params, &Patch::Merge(change)).await
}

pub async fn set_cordon(session: &Session, host: &ByoHost, cordoned: bool, reason: Option<&str>) -> Result<Found> {
    // A cordon that stays keeps its reason, unless there is a new one.
    let reason = reason.or(Some(host.cordon_reason())).filter(|reason| cordoned && !reason.is_empty());
    let change = json!({"metadata": {"annotations": {names::CORDON_REASON: reason}}, "spec": {"unschedulable": cordoned.then_some(true)}});
    let verb = if cordoned { "cordon" } else { "uncordon" };
    Found::new(patch(session, host, change).await.to(format!("{verb} {}", host.name()))?)
}

pub async fn cordon(session: &Session, wanted: &Hosts, cordoned: bool, reason: Option<&str>) -> Result<()> {
    let state = if cordoned { "cordoned" } else { "uncordoned" };
    let mut outcomes = Vec::new();
    for found in find(session, wanted).await? {
        outcomes.push(
            if found.host.spec.unschedulable == cordoned && reason.is_none_or(|it| it == found.host.cordon_reason()) {
                Ok((found, format!("already {state}")))
            } else {
                set_cordon(session, &found.host, cordoned, reason).await.map(|found| (found, state.to_owned()))
            },
        );
    }
    report(session, wanted, outcomes)
}

/// Prints what became of each host, and fails if any did.
pub fn report(session: &Session, wanted: &Hosts, outcomes: Vec<Result<(Found, String)>>) -> Result<()> {
    let (mut objects, mut failures) = (Vec::new(), Vec::new());
    for outcome in outcomes {
        match outcome {
            Ok((found, result)) if session.format == Format::Table => {
                output::print(format!("{} {result}", title(session, &found.host)))?;
            }
            Ok((found, _)) => objects.push(found.whole),
            Err(error) => failures.push(error),
        }
    }
    if !objects.is_empty() {
        session.print_objects(&objects, wanted.names.len() == 1)?;
    }
    failure::all(failures)
}

/// The host's name, with its namespace under `--all-namespaces`.
pub fn title(session: &Session, host: &ByoHost) -> String {
    if session.all_namespaces { format!("{}/{}", host.ns(), host.name()) } else { host.name().to_owned() }
}

pub fn is_in(host: &ByoHost, phase: Phase) -> bool {
    host.status.phase == Some(phase)
}

pub fn is_offline(host: &ByoHost) -> bool {
    host.condition(ONLINE).is_some_and(Condition::is_false)
}

/// The Ready condition, while it is not true.
pub fn unready(conditions: &[Condition]) -> Option<&Condition> {
    conditions.iter().find(|condition| condition.r#type == READY).filter(|ready| !ready.is_true())
}

pub fn is_fault(condition: &Condition) -> bool {
    // A newer manager may give a reason that we do not know, but says how much it matters.
    condition.severity != "Info" && Reason::reported(&condition.reason).needs_attention()
}

/// The host's phase, with the reason and message of its Ready condition.
pub fn state(host: &ByoHost) -> String {
    match unready(&host.status.conditions) {
        Some(ready) => format!("{} ({}): {}", host.phase_name(), ready.reason, ready.message),
        None => "Waiting for the manager".into(),
    }
}

/// The command that takes a stuck host further, and wipes nothing that may be a running node. It is never
/// taken from a message, which the host may have written.
pub fn next_command(host: &ByoHost) -> Option<String> {
    let ready = unready(&host.status.conditions).filter(|ready| is_fault(ready))?;
    let verb = match Reason::reported(&ready.reason) {
        Reason::MachineMissing | Reason::ClaimMissing => {
            return Some(format!("kubectl get clusters,machines -n {}", host.ns()));
        }
        Reason::ResetFailed if is_in(host, Phase::Quarantined) => "release",
        Reason::UninstallFailed => "release --skip-uninstall",
        _ => "describe",
    };
    Some(format!("byohctl host {verb} {} -n {}", host.name(), host.ns()))
}
