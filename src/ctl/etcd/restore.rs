//! `etcd restore`. It keeps no state: after a failure, running it again starts from the snapshot once more.

use anyhow::{Context, Result, bail};
use futures::future::try_join_all;
use kube::api::{Patch, PatchParams};
use serde_json::json;

use super::{ControlPlane, args::RestoreArgs};
use crate::{
    api::{
        Object,
        core::Cluster,
        etcd::{RestoreEtcd, RestoreStep},
        host::ByoHost,
        names,
        operation::{Operation, OperationType},
    },
    ctl::{
        failure::{self, Exit, Request},
        holding::Core,
        hosts, operation,
        output::{self, warn},
        session::Session,
        wait::{self, StatusLine},
    },
};

pub async fn run(session: &Session, args: &RestoreArgs) -> Result<()> {
    let control_plane = ControlPlane::find(session, &args.place.cluster).await?;
    let (cluster, name) = (&control_plane.cluster, &args.place.cluster);
    let (left_out, members): (Vec<_>, Vec<_>) =
        control_plane.hosts.iter().partition(|it| args.force && hosts::is_offline(it));
    check(cluster, &members)?;
    let (source, path, taken) = locate(session, &control_plane, args).await?;
    let source = *members.iter().find(|host| host.name() == source).with_context(|| format!("{source} is offline"))?;

    let machine_of = |host: &ByoHost| host.holder().map(|holder| holder.machine.clone()).unwrap_or_default();
    let to_delete = left_out.iter().map(|host| {
        format!(
            "{} is offline, and is left out with its old data. Keep it off, and delete Machine {}.",
            host.name(),
            machine_of(host)
        )
    });
    let to_delete: Vec<_> = to_delete.collect();
    let consequence = format!(
        "The etcd of cluster {name} will be put back to {path} on {}{taken}. Every change since is lost, and the cluster's \
         API is away for some minutes.",
        source.name()
    );
    session.confirm(&[vec![consequence], to_delete.clone()].concat())?;

    let of = |step| RestoreEtcd {
        step,
        snapshot: String::new(),
        etcdutl_image: String::new(),
        member_addresses: Vec::new(),
    };
    let restore = async {
        let etcdutl_image = args.etcdutl_image.clone().unwrap_or_default();
        ask(session, source, RestoreEtcd { snapshot: path, etcdutl_image, ..of(RestoreStep::Unpack) }).await?;
        set_paused(session, cluster, true).await?;
        let replace = async {
            try_join_all(members.iter().map(|host| ask(session, host, of(RestoreStep::Stop)))).await?;
            ask(session, source, of(RestoreStep::Start)).await?;
            let member_addresses: Vec<_> = source.addresses().iter().map(ToString::to_string).collect();
            for host in members.iter().filter(|host| host.name() != source.name()) {
                ask(session, host, RestoreEtcd { member_addresses: member_addresses.clone(), ..of(RestoreStep::Join) })
                    .await?;
            }
            set_paused(session, cluster, false).await
        };
        replace.await.with_context(|| format!("cluster {name} stays paused; fix the cause and run this command again"))
    };
    wait::within(args.wait_args.timeout, restore).await.unwrap_or_else(|| {
        Err(Exit::TimedOut
            .because(format!("--timeout has passed, and cluster {name} may be paused. Run this command again")))
    })?;
    to_delete.iter().for_each(warn);
    output::print(format!("{name} restored"))
}

fn check(cluster: &Cluster, members: &[&ByoHost]) -> Result<()> {
    if cluster.is_moving_out() || (cluster.is_paused() && cluster.annotation(names::RESTORING_ETCD).is_none()) {
        return Err(
            Exit::Refused.because(format!("cluster {} is paused, as during a move. Resume it first", cluster.name()))
        );
    }
    let refusal = |host: &&ByoHost| {
        let why = operation::check(host, OperationType::RestoreEtcd).err()?;
        let remedy = if hosts::is_offline(host) { ". If it is gone for good, give --force" } else { "" };
        Some(Exit::Refused.because(format!("{} cannot take part: {why}{remedy}", host.name())))
    };
    failure::all(members.iter().filter_map(refusal))
}

/// A host that has the snapshot, its path there, and a remark on when it was taken.
async fn locate(
    session: &Session,
    control_plane: &ControlPlane,
    args: &RestoreArgs,
) -> Result<(String, String, String)> {
    let RestoreArgs { place, snapshot, .. } = args;
    if let ([only], true) = (&control_plane.chosen(place)?[..], snapshot.starts_with('/')) {
        return Ok((only.name().into(), snapshot.clone(), String::new()));
    }
    let mut listed = control_plane.snapshots(session, place).await?;
    listed.retain(|it| [&it.file.name, &it.file.path].contains(&snapshot));
    match &listed[..] {
        [] => bail!(
            "no host lists the snapshot {snapshot}; see `byohctl etcd list {}`, or give a path and --host",
            place.cluster
        ),
        // Each node's snapshot from before an upgrade has the same name.
        [first, .., last] if first.file.time != last.file.time => Err(Exit::Usage.because(format!(
            "{} and {} have different snapshots of that name; choose with --host",
            first.host, last.host
        ))),
        [first, ..] => Ok((first.host.clone(), first.file.path.clone(), format!(", taken at {:.0}", first.file.time))),
    }
}

async fn ask(session: &Session, host: &ByoHost, parameters: RestoreEtcd) -> Result<()> {
    let request = Operation { restore_etcd: Some(parameters), ..operation::for_host(host, OperationType::RestoreEtcd) };
    let mut status_line = StatusLine::new(host.name());
    let (_, done) = operation::run(session, host, request, "has failed", &mut status_line).await?;
    status_line.say(done);
    Ok(())
}

/// So that no health check replaces a Machine whose node is only waiting for its API server.
async fn set_paused(session: &Session, cluster: &Cluster, paused: bool) -> Result<()> {
    let metadata = json!({"uid": cluster.metadata.uid, "annotations": {names::RESTORING_ETCD: paused.then_some("")}});
    let patch = Patch::Merge(json!({"metadata": metadata, "spec": {"paused": paused.then_some(true)}}));
    let params = PatchParams { field_manager: Some("byohctl".into()), ..PatchParams::default() };
    let patched = Core::discover(session).await?.clusters(cluster.ns()).patch(cluster.name(), &params, &patch).await;
    patched.map(drop).to(format!("{} Cluster {}", if paused { "pause" } else { "resume" }, cluster.name()))
}
