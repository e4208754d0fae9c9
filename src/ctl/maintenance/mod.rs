//! `host reboot`, `host renew-certificates`, `agent upgrade` and `maintenance`. The manager does the work, by a
//! ByoMaintenance, so an interrupted command leaves it running.

mod agent;
pub mod args;
mod progress;

use anyhow::{Result, bail};
use jiff::Timestamp;
use kube::{
    api::{ListParams, Patch, PatchParams, PostParams},
    core::ObjectMeta,
};
use serde_json::json;

use self::args::{DisruptArgs, JobArgs, MaintenanceCommand, UpgradeArgs};
use super::{
    args::{Format, Hosts},
    failure::{Exit, Request, is_unknown_kind},
    hosts,
    output::{self, Columns, remark},
    session::{self, Session},
};
use crate::api::{
    Object,
    host::ByoHost,
    maintenance::{Action, ByoMaintenance, MaintenanceSpec, Window},
    names,
    quantity::Quantity,
};

pub async fn disrupt(session: &Session, action: Action, args: DisruptArgs) -> Result<()> {
    let hosts = find(session, &args.hosts).await?;
    start(session, MaintenanceSpec { action, if_required: args.if_required, ..Default::default() }, &hosts, args.job)
        .await
}

pub async fn upgrade_agents(session: &Session, args: UpgradeArgs) -> Result<()> {
    let selector = args.selector.clone().or(args.all.then(String::new));
    let hosts = find(session, &Hosts { names: args.names.clone(), selector }).await?;
    let agent = Some(agent::source(&args, &hosts).await?);
    start(session, MaintenanceSpec { action: Action::UpgradeAgent, agent, ..Default::default() }, &hosts, args.job)
        .await
}

async fn find(session: &Session, wanted: &Hosts) -> Result<Vec<ByoHost>> {
    session.require_one_namespace("a ByoMaintenance")?;
    Ok(hosts::find(session, wanted).await?.into_iter().map(|found| found.host).collect())
}

/// The job names its hosts, so that it acts on those that were confirmed and on no others.
async fn start(session: &Session, spec: MaintenanceSpec, hosts: &[ByoHost], args: JobArgs) -> Result<()> {
    let time_zone = args.time_zone.unwrap_or_default();
    let spec = MaintenanceSpec {
        hosts: hosts.iter().map(|host| host.name().into()).collect(),
        max_unavailable: args.max_unavailable.map(Quantity::Text),
        window: args.window.map(|(start, end)| Window { days: args.days, start, end, time_zone }),
        timeout_seconds: args.host_timeout,
        ..spec
    };
    spec.check().map_err(|fault| Exit::Usage.because(fault))?;
    let prefix = match spec.action {
        Action::Reboot => "reboot-",
        Action::UpgradeAgent => "upgrade-agent-",
        Action::RenewCertificates => "renew-certificates-",
    };
    let watch_filter = hosts.iter().find_map(|host| host.label(names::WATCH_FILTER));
    let metadata = ObjectMeta {
        namespace: Some(session.namespace.clone()),
        generate_name: args.name.is_none().then(|| prefix.into()),
        name: args.name,
        labels: watch_filter.map(|value| [(names::WATCH_FILTER.into(), value.into())].into()),
        ..ObjectMeta::default()
    };
    let wanted = ByoMaintenance { metadata, spec, ..ByoMaintenance::default() };
    let api = session.api::<ByoMaintenance>(&session.namespace);
    let existing = match session::list(&api, ListParams::default()).await {
        Err(error) if is_unknown_kind(&error) => {
            bail!("the cluster's provider is too old for a ByoMaintenance; upgrade it")
        }
        listed => listed.to("list ByoMaintenances")?,
    };
    if args.dry_run {
        api.create(&PostParams { dry_run: true, ..PostParams::default() }, &wanted)
            .await
            .to("create a ByoMaintenance")?;
        return match session.format {
            Format::Table => output::print(forecast(&wanted.spec, hosts)),
            _ => session.print_objects(&[wanted], true),
        };
    }
    let is_same = |job: &ByoMaintenance| {
        let has_name = wanted.metadata.name.as_ref().is_none_or(|name| name == job.name());
        has_name
            && !job.progress().completed
            && MaintenanceSpec { paused: false, retry: 0, ..job.spec.clone() } == wanted.spec
    };
    let job = match existing.into_iter().find(is_same) {
        Some(unfinished) => unfinished,
        None => {
            if wanted.spec.action.disrupts()
                && hosts.iter().any(|host| wanted.spec.skips(host, Timestamp::now()).is_none())
            {
                session.confirm(&[forecast(&wanted.spec, hosts)])?;
            }
            api.create(&PostParams::default(), &wanted).await.to("create a ByoMaintenance")?
        }
    };
    if args.no_wait {
        return print_job(session, &job, "created");
    }
    let (name, namespace) = (job.name(), job.ns());
    remark(format!(
        "Following ByoMaintenance {name}. Ctrl-C leaves it running; `byohctl maintenance pause {name} -n {namespace}` holds it."
    ));
    progress::follow(session, name, args.follow.timeout).await
}

fn forecast(spec: &MaintenanceSpec, hosts: &[ByoHost]) -> String {
    let row = |host: &ByoHost| {
        let work = match (spec.action, host.holder()) {
            (Action::Reboot, Some(_)) => "Drained, unless it is its cluster's only node, and rebooted",
            (Action::Reboot, None) => "Rebooted",
            (Action::UpgradeAgent, _) => "Its agent is upgraded",
            (Action::RenewCertificates, _) => "Its certificates are renewed, and its control plane is restarted",
        };
        let offline = hosts::is_offline(host).then_some("It is offline");
        let obstacle = host.maintenance_obstacle(spec.action).or(offline).map(String::from);
        let plan = match (
            spec.skips(host, Timestamp::now()),
            obstacle.or(host.busy_with().map(|it| format!("It is busy with {it}"))),
        ) {
            (Some((_, why)), _) => format!("Skipped. {why}"),
            (None, Some(obstacle)) => format!("{work}, after a wait. {obstacle}"),
            (None, None) => work.into(),
        };
        vec![host.name().into(), host.holder().map(|it| it.cluster.clone()).unwrap_or_default(), plan]
    };
    let headings = ["HOST", "CLUSTER", "PLAN"].map(String::from).to_vec();
    Columns::default().render([headings].into_iter().chain(hosts.iter().map(row)))
}

pub async fn run(session: &Session, command: MaintenanceCommand) -> Result<()> {
    session.require_one_namespace("a ByoMaintenance")?;
    let (name, paused) = match command {
        MaintenanceCommand::Watch { job, follow } => return progress::follow(session, &job.name, follow.timeout).await,
        MaintenanceCommand::Pause(job) => (job.name, true),
        MaintenanceCommand::Resume(job) => (job.name, false),
    };
    let api = session.api::<ByoMaintenance>(&session.namespace);
    let mut spec = json!({"paused": paused.then_some(true)});
    let job = api.get(&name).await.to(format!("read ByoMaintenance {name}"))?;
    if !paused && job.progress().failure.is_some() {
        spec["retry"] = job.spec.retry.wrapping_add(1).into();
    }
    let params = PatchParams { field_manager: Some("byohctl".into()), ..PatchParams::default() };
    let job = api
        .patch(&name, &params, &Patch::Merge(json!({"spec": spec})))
        .await
        .to(format!("change ByoMaintenance {name}"))?;
    print_job(session, &job, if paused { "paused" } else { "resumed" })
}

fn print_job(session: &Session, job: &ByoMaintenance, result: &str) -> Result<()> {
    match session.format {
        Format::Table => output::print(format!("{} {result}", job.name())),
        _ => session.print_objects(&[job], true),
    }
}
