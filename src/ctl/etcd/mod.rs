//! `etcd snapshot` and `etcd list`, and the control plane that they and `etcd restore` work on.

pub mod args;
mod restore;

use anyhow::{Context, Result, bail};
use futures::future::join_all;
use kube::api::ListParams;
use serde::Serialize;
use serde_json::json;

use self::args::{EtcdCommand, Place};
use super::{
    args::{Format, Hosts, WaitArgs},
    failure::{self, Exit, Request},
    holding::Core,
    hosts, operation,
    output::{self, Columns, remark, warn},
    query,
    session::{self, Session},
    wait::{self, StatusLine},
};
use crate::api::{
    Object,
    core::Cluster,
    etcd::{SnapshotEtcd, SnapshotFile},
    host::ByoHost,
    names,
    operation::{Operation, OperationType},
    query::{ListSnapshots, Question},
};

struct ControlPlane {
    cluster: Cluster,
    /// By name. There is at least one.
    hosts: Vec<ByoHost>,
}

/// A snapshot, and a host that can read it.
#[derive(Serialize)]
struct Listed {
    host: String,
    #[serde(flatten)]
    file: SnapshotFile,
}

pub async fn run(session: &Session, command: EtcdCommand) -> Result<()> {
    session.require_one_namespace("a cluster")?;
    match command {
        EtcdCommand::Snapshot { place, wait_args } => snapshot(session, &place, &wait_args).await,
        EtcdCommand::List(place) => list(session, &place).await,
        EtcdCommand::Restore(args) => restore::run(session, &args).await,
    }
}

impl ControlPlane {
    async fn find(session: &Session, name: &str) -> Result<Self> {
        let core = Core::discover(session).await?;
        let cluster = core.clusters(&session.namespace).get_opt(name).await.to(format!("read Cluster {name}"))?;
        let cluster = cluster.with_context(|| {
            format!("there is no cluster {name} {}; see `kubectl get clusters -A`", session.place())
        })?;
        let of_cluster = format!("{}={}", names::CLUSTER_NAME, names::label_value(name));
        let members = ListParams::default().labels(&format!("{of_cluster},{}", names::CONTROL_PLANE));
        let machines = session::list(&core.machines(&session.namespace), members).await.to("list Machines")?;
        let is_member = |host: &ByoHost| {
            let claim = host.spec.claim.as_ref().filter(|claim| claim.bootstrapped && claim.release.is_none());
            claim.is_some_and(|claim| machines.iter().any(|machine| machine.name() == claim.holder.machine))
        };
        let found = hosts::list(session, ListParams::default().labels(&of_cluster)).await?;
        let hosts: Vec<_> = found.into_iter().map(|found| found.host).filter(is_member).collect();
        if hosts.is_empty() {
            bail!("no host {} is a control-plane node of cluster {name}", session.place());
        }
        Ok(Self { cluster, hosts })
    }

    /// The one in `--host`, or all.
    fn chosen(&self, place: &Place) -> Result<Vec<&ByoHost>> {
        let chosen: Vec<_> =
            self.hosts.iter().filter(|it| place.host.as_ref().is_none_or(|name| name == it.name())).collect();
        if chosen.is_empty() {
            let names = Vec::from_iter(self.hosts.iter().map(Object::name)).join(", ");
            return Err(
                Exit::Usage.because(format!("--host must be in the control plane of {}: {names}", place.cluster))
            );
        }
        Ok(chosen)
    }

    /// Oldest first. It fails only if no host answers.
    async fn snapshots(&self, session: &Session, place: &Place) -> Result<Vec<Listed>> {
        let ask = async |host: &ByoHost| {
            let question = Question {
                etcd_snapshots: Some(ListSnapshots { directory: directory(place, host) }),
                ..Question::default()
            };
            let files: Vec<SnapshotFile> = serde_json::from_str(&query::ask(session, host, question).await?)?;
            anyhow::Ok(Vec::from_iter(files.into_iter().map(|file| Listed { host: host.name().into(), file })))
        };
        let (answers, failures): (Vec<_>, Vec<_>) =
            join_all(self.chosen(place)?.into_iter().map(ask)).await.into_iter().partition(Result::is_ok);
        let failures = failures.into_iter().filter_map(Result::err);
        match answers.is_empty() {
            true => failure::all(failures)?,
            false => failures.for_each(|error| warn(format!("{error:#}"))),
        }
        let mut listed: Vec<_> = answers.into_iter().flatten().flatten().collect();
        listed.sort_by(|one, other| (one.file.time, &one.file.name).cmp(&(other.file.time, &other.file.name)));
        Ok(listed)
    }
}

fn directory(place: &Place, host: &ByoHost) -> String {
    place.directory.clone().or(host.spec.etcd_snapshots.as_ref().map(|it| it.directory.clone())).unwrap_or_default()
}

async fn snapshot(session: &Session, place: &Place, wait_args: &WaitArgs) -> Result<()> {
    let control_plane = ControlPlane::find(session, &place.cluster).await?;
    let (chosen, check) = (control_plane.chosen(place)?, |host| operation::check(host, OperationType::SnapshotEtcd));
    let Some(&host) = chosen.iter().find(|host| check(host).is_ok()) else {
        let refusal = |host: &&ByoHost| {
            Some(Exit::Refused.because(format!(
                "{} takes no snapshot: {}",
                host.name(),
                operation::check(host, OperationType::SnapshotEtcd).err()?
            )))
        };
        return failure::all(chosen.iter().filter_map(refusal));
    };
    let snapshot_etcd = Some(SnapshotEtcd { directory: directory(place, host) });
    let request = Operation { snapshot_etcd, ..operation::for_host(host, OperationType::SnapshotEtcd) };
    let take = async |request, status_line: &mut StatusLine| {
        operation::run(session, host, request, "has no new snapshot", status_line).await
    };
    let outcomes = wait::each([(host.name().to_owned(), request)], wait_args.timeout, take).await;
    hosts::report(session, &Hosts { names: vec![host.name().into()], selector: None }, outcomes)
}

async fn list(session: &Session, place: &Place) -> Result<()> {
    let listed = ControlPlane::find(session, &place.cluster).await?.snapshots(session, place).await?;
    if session.format != Format::Table {
        return output::print(output::serialize(&json!({"items": listed}), session.format)?);
    } else if listed.is_empty() {
        remark(format!("There are no snapshots of cluster {}.", place.cluster));
        return Ok(());
    }
    // Each host lists what is on a share.
    let row = |same: &[Listed]| {
        let (file, hosts) = (&same[0].file, Vec::from_iter(same.iter().map(|it| it.host.as_str())));
        let size = format!("{:.1}Mi", file.size_bytes as f64 / f64::from(1 << 20));
        vec![file.name.clone(), format!("{:.0}", file.time), size, hosts.join(","), file.path.clone()]
    };
    let headings = ["NAME", "TIME", "SIZE", "HOSTS", "PATH"].map(String::from).to_vec();
    let rows = listed.chunk_by(|one, other| one.file.path == other.file.path).map(row);
    output::print(Columns::default().render([headings].into_iter().chain(rows)))
}
