//! Are the CRDs, Cluster API and the manager there?

use std::time::Duration;

use futures::TryStreamExt;
use jiff::Timestamp;
use k8s_openapi::api::{apps::v1::Deployment, coordination::v1::Lease};
use kube::{
    Api,
    api::{ApiResource, DynamicObject, GroupVersionKind, ListParams, PostParams},
    core::ObjectMeta,
};

use super::{CheckResult, Finding, Level};
use crate::{
    api::{
        Object,
        bootstrap_kubeconfig::{BootstrapKubeconfig, TokenSpec},
        names,
    },
    client::{self, Diagnose, describe},
    ctl::{
        failure::{INSTALL, is_webhook_down},
        session::Session,
        version::PROVIDER,
        wait,
    },
};

pub const KINDS: [&str; 9] = [
    "BootstrapKubeconfig",
    "ByoCluster",
    "ByoClusterTemplate",
    "ByoHost",
    "ByoMachine",
    "ByoMachineTemplate",
    "ByoMaintenance",
    "K8sInstallerConfig",
    "K8sInstallerConfigTemplate",
];
const LEADER_LEASE: &str = "controller-leader-election-caph";
const SEE_PODS: &str = "kubectl describe pods -A -l cluster.x-k8s.io/provider=infrastructure-byoh";

pub async fn check(session: &Session, wait_args: Duration) -> Vec<Finding> {
    let (crds, cluster_api, deployment, webhook, leader) = tokio::join!(
        crds(session),
        cluster_api(session),
        deployment(session),
        webhook(session),
        leader(session, wait_args)
    );
    let checks = [
        ("CRDs", crds),
        ("Cluster API", cluster_api),
        ("Deployment", deployment),
        ("Webhook", webhook),
        ("Leader", leader),
    ];
    checks.map(|(subject, result)| Finding::of(subject, result)).into()
}

async fn crds(session: &Session) -> CheckResult {
    let served = match session.client.list_api_group_resources(names::API_VERSION).await {
        Err(error) if error.is_not_found() => Vec::new(),
        answer => answer?.resources,
    };
    let missing: Vec<_> = KINDS.into_iter().filter(|kind| !served.iter().any(|served| served.kind == *kind)).collect();
    if !missing.is_empty() {
        return Ok(Level::Problem.says(format!("{} missing. Check --context, or {INSTALL}", missing.join(", "))));
    }
    // It is asked again here only so that a failure to find out is reported.
    has_old_crds(session).await.map(|_| Level::Ok.says("all are installed"))
}

pub async fn has_old_crds(session: &Session) -> kube::Result<bool> {
    let kind = GroupVersionKind::gvk("apiextensions.k8s.io", "v1", "CustomResourceDefinition");
    let crds = Api::<DynamicObject>::all_with(session.client.clone(), &ApiResource::from_gvk(&kind));
    let hosts = crds.get(&format!("byohosts.{}", names::GROUP)).await?;
    let mut versions = hosts.data["spec"]["versions"].as_array().into_iter().flatten();
    Ok(versions.all(|version| version.pointer("/schema/openAPIV3Schema/properties/spec/properties/claim").is_none()))
}

pub async fn cluster_api(session: &Session) -> CheckResult {
    Ok(match client::core_version(&session.client).await? {
        Some(version) => Level::Ok.says(format!("serves {}", version.as_str())),
        None => Level::Problem.says(format!("it is not installed. Check --context, or {INSTALL}")),
    })
}

/// Never a problem by itself, since the manager may run outside the cluster.
async fn deployment(session: &Session) -> CheckResult {
    let deployments =
        Api::<Deployment>::all(session.client.clone()).list(&ListParams::default().labels(PROVIDER)).await?;
    let Some(deployment) = deployments.items.first() else { return Ok(Level::Note.says("the manager has none")) };
    let ready = deployment.status.as_ref().and_then(|status| status.ready_replicas).unwrap_or(0);
    let wanted = deployment.spec.as_ref().and_then(|spec| spec.replicas).unwrap_or(1);
    let level = if ready >= wanted.max(1) { Level::Ok } else { Level::Note };
    Ok(level.says(format!("{}/{} has {ready} of {wanted} pods ready", deployment.ns(), deployment.name())))
}

/// Sends a dry run that only the webhook would deny: a request that is allowed does not show that the webhook ran.
async fn webhook(session: &Session) -> CheckResult {
    let invalid = BootstrapKubeconfig {
        metadata: ObjectMeta { generate_name: Some("doctor-".into()), ..ObjectMeta::default() },
        spec: TokenSpec {
            apiserver: "https://doctor.invalid".into(),
            certificate_authority_data: "AAAA".into(),
            ..TokenSpec::default()
        },
        ..BootstrapKubeconfig::default()
    };
    let dry_run = PostParams { dry_run: true, ..PostParams::default() };
    Ok(match session.api(&session.namespace).create(&dry_run, &invalid).await {
        Ok(_) => {
            Level::Problem.says("none is registered, so nothing guards hosts and tokens. Install the provider again")
        }
        Err(error) if is_webhook_down(&error) => {
            Level::Problem.says(format!("the manager does not answer: {}", describe(&error))).next(SEE_PODS)
        }
        Err(error) if describe(&error).contains("\"vbootstrapkubeconfig.kb.io\" denied") => {
            Level::Ok.says("the manager answers")
        }
        Err(error) => Level::NotChecked.says(describe(&error)),
    })
}

async fn leader(session: &Session, wait_args: Duration) -> CheckResult {
    let named = ListParams::default().fields(&format!("metadata.name={LEADER_LEASE}"));
    let leases = Api::<Lease>::all(session.client.clone()).list(&named).await?;
    let Some(lease) = leases.items.into_iter().max_by_key(renewed) else {
        return Ok(Level::Note.says("there is no Lease: the manager has never run, or runs without --leader-elect"));
    };
    let place = format!("Lease {}/{LEADER_LEASE}", lease.ns());
    // Our clock may be wrong, so a Lease that looks old is watched for a renewal.
    let renewal = async {
        let mut states = wait::follow(session.api::<Lease>(lease.ns()), LEADER_LEASE);
        while let Some(state) = states.try_next().await? {
            if state.is_some_and(|later| is_held(&later) && renewed(&later) != renewed(&lease)) {
                break;
            }
        }
        anyhow::Ok(())
    };
    let seconds = lease.spec.as_ref().and_then(|spec| spec.lease_duration_seconds).unwrap_or(0);
    let fresh = renewed(&lease).is_some_and(|at| Timestamp::now().duration_since(at).abs().as_secs() < seconds.into());
    let alive = if fresh && is_held(&lease) { Some(Ok(())) } else { wait::within(wait_args, renewal).await };
    Ok(match alive {
        Some(Ok(())) => Level::Ok.says(format!("a manager renews {place}")),
        Some(Err(error)) => Level::NotChecked.says(format!("{error:#}")),
        None => Level::Problem.says(format!("no manager renews {place}, so nothing is reconciled")).next(SEE_PODS),
    })
}

fn renewed(lease: &Lease) -> Option<Timestamp> {
    Some(lease.spec.as_ref()?.renew_time.as_ref()?.0)
}

fn is_held(lease: &Lease) -> bool {
    lease.spec.as_ref().and_then(|spec| spec.holder_identity.as_ref()).is_some_and(|holder| !holder.is_empty())
}
