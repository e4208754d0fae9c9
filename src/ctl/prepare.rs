//! `host prepare`: has hosts download and verify a Kubernetes version before it is needed.

use anyhow::{Result, anyhow, bail};
use futures::TryStreamExt;
use jiff::Timestamp;
use kube::api::ListParams;
use serde_json::json;

use super::{
    args::PrepareArgs,
    failure::{Exit, Request},
    hosts::{self, Found},
    session::{self, Session},
    wait::{self, StatusLine},
};
use crate::{
    api::{
        Object,
        cluster::ByoCluster,
        host::ByoHost,
        installer::K8sInstallerConfigTemplate,
        operation::{Operation, OperationPhase, OperationType, Prepare},
    },
    client::{Backoff, Diagnose, merge_patch},
};

const TRIES: usize = 8;

pub async fn run(session: &Session, args: &PrepareArgs) -> Result<()> {
    let found = hosts::find(session, &args.hosts).await?;
    let (mut requested, mut outcomes) = (Vec::new(), Vec::new());
    for Found { host, .. } in found {
        match request(session, &host, args).await {
            Ok(id) => requested.push((hosts::title(session, &host), (host, id))),
            Err(error) => outcomes.push(Err(error)),
        }
    }
    let wait = async |(host, id): (ByoHost, String), status_line: &mut StatusLine| {
        follow(session, &host, &id, status_line).await
    };
    outcomes.extend(wait::each(requested, args.wait_args.timeout, wait).await);
    hosts::report(session, &args.hosts, outcomes)
}

/// Returns the operation's ID. One that is running for the same request is followed instead.
async fn request(session: &Session, host: &ByoHost, args: &PrepareArgs) -> Result<String> {
    let (prepare, mut backoff) = (parameters(session, host, args).await?, Backoff::for_requests());
    for _ in 0..TRIES {
        let host = hosts::reread(session, host).await?.host;
        check(&host).map_err(|why| Exit::Refused.because(format!("{} is not prepared: {why}", host.name())))?;
        let is_running = host.operation_status().is_some_and(|status| status.phase == OperationPhase::Running);
        if let Some(same) =
            host.spec.operation.as_ref().filter(|it| is_running && it.prepare.as_ref() == Some(&prepare))
        {
            return Ok(same.id.clone());
        }
        let operation = Operation::prepare(prepare.clone(), Timestamp::now());
        let change = merge_patch(&json!(host.spec.operation), &json!(operation));
        let patch =
            json!({"metadata": {"resourceVersion": host.metadata.resource_version}, "spec": {"operation": change}});
        match hosts::patch(session, &host, patch).await {
            Err(error) if error.is_conflict() => backoff.wait().await,
            written => return written.map(|_| operation.id).to(format!("ask {} to prepare", host.name())),
        }
    }
    bail!("{} keeps changing; try again", host.name())
}

fn check(host: &ByoHost) -> Result<(), String> {
    host.check_operation(OperationType::Prepare)?;
    match host.spec.operation.as_ref().filter(|operation| !operation.claim_id.is_empty()) {
        Some(_) => Err("the manager is upgrading its node, and prepares it by itself".into()),
        None => Ok(()),
    }
}

/// The manager knows the source of a claimed host. A free one gets that of its namespace, if there is just one.
async fn parameters(session: &Session, host: &ByoHost, args: &PrepareArgs) -> Result<Prepare> {
    let mut prepare = Prepare {
        kubernetes_version: args.kubernetes_version.clone(),
        installer_template: args.installer_template.clone().unwrap_or_default(),
        mirror: args.mirror.clone().unwrap_or_default(),
    };
    if host.spec.claim.is_some() {
        return Ok(prepare);
    }
    let choose = |flag: &str| {
        Exit::Usage.because(format!("{} is free, and its namespace has several sources; give {flag}", host.name()))
    };
    let all = ListParams::default;
    let mut templates = session::list(&session.api::<K8sInstallerConfigTemplate>(host.ns()), all())
        .await
        .to("list installer templates")?;
    templates.retain(|it| args.installer_template.as_ref().map_or(args.mirror.is_none(), |name| it.name() == name));
    templates.dedup_by(|one, other| one.spec == other.spec);
    let spec = match &templates[..] {
        [] => Default::default(),
        [only] => {
            prepare.installer_template = only.name().into();
            only.spec.template.spec.clone()
        }
        _ => return Err(choose("--installer-template")),
    };
    if args.mirror.is_none() && spec.mirror.is_empty() {
        let clusters = session::list(&session.api::<ByoCluster>(host.ns()), all()).await.to("list ByoClusters")?;
        let mut mirrors: Vec<_> = clusters.into_iter().map(|cluster| cluster.spec.installer_mirror).collect();
        mirrors.dedup();
        prepare.mirror = mirrors.pop().unwrap_or_default();
        if !mirrors.is_empty() {
            return Err(choose("--mirror"));
        }
    }
    Ok(prepare)
}

async fn follow(session: &Session, host: &ByoHost, id: &str, status_line: &mut StatusLine) -> Result<(Found, String)> {
    let (name, mut states) = (host.name(), hosts::follow(session, host));
    while let Some(Some(found)) = states.try_next().await? {
        let status = found.host.operation_status().filter(|status| status.id == id);
        let status = status.ok_or_else(|| anyhow!("{name} was given another operation meanwhile"))?;
        match status.phase {
            OperationPhase::Succeeded => return Ok((found, format!("prepared: {}", status.message))),
            OperationPhase::Failed => bail!("{name} is not prepared: {}", status.message),
            OperationPhase::Running if hosts::is_offline(&found.host) => {
                status_line.say("The agent is offline. The request stays".into())
            }
            OperationPhase::Running => status_line.say(status.message),
        }
    }
    bail!("{name} was deleted")
}
