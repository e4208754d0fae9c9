//! `host prepare`: has hosts download and verify a Kubernetes version before it is needed.

use anyhow::Result;
use jiff::Timestamp;
use kube::api::ListParams;

use super::{
    args::PrepareArgs,
    failure::{Exit, Request},
    hosts::{self, Found},
    operation,
    session::{self, Session},
    wait::{self, StatusLine},
};
use crate::api::{
    Object,
    cluster::ByoCluster,
    host::ByoHost,
    installer::K8sInstallerConfigTemplate,
    operation::{Operation, Prepare},
};

pub async fn run(session: &Session, args: &PrepareArgs) -> Result<()> {
    let found = hosts::find(session, &args.hosts).await?;
    let (mut requested, mut outcomes) = (Vec::new(), Vec::new());
    for Found { host, .. } in found {
        let request = async {
            let prepare = Operation::prepare(parameters(session, &host, args).await?, Timestamp::now());
            operation::request(session, &host, Operation { requested_by: "byohctl".into(), ..prepare }).await
        };
        match request.await {
            Ok(id) => requested.push((hosts::title(session, &host), (host, id))),
            Err(error) => outcomes.push(Err(error)),
        }
    }
    let wait = async |(host, id): (ByoHost, String), status_line: &mut StatusLine| {
        let (found, done) = operation::follow(session, &host, &id, "is not prepared", status_line).await?;
        Ok((found, format!("prepared: {done}")))
    };
    outcomes.extend(wait::each(requested, args.wait_args.timeout, wait).await);
    hosts::report(session, &args.hosts, outcomes)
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
