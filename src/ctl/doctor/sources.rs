//! Does each source of releases have a given Kubernetes version?

use std::collections::{BTreeMap, BTreeSet};

use futures::future::join_all;
use k8s_openapi::api::core::v1::Secret;
use kube::api::ListParams;

use super::{Finding, Level};
use crate::{
    api::{
        Object,
        agent_protocol::InstallMode,
        cluster::ByoCluster,
        host::ByoHost,
        installer::{InstallerSpec, K8sInstallerConfigTemplate},
        version::KubernetesVersion,
    },
    artifacts::{self, Availability, Facts, Plan},
    ctl::session::{self, Session},
};

/// It asks from where `byohctl` runs, which need not reach what the hosts reach.
pub async fn check(session: &Session, hosts: &[ByoHost], version: &str) -> Vec<Finding> {
    let mut architectures = BTreeMap::<_, BTreeSet<_>>::new();
    for host in hosts.iter().filter(|host| host.agent_features().installation == InstallMode::Required) {
        architectures.entry(host.ns()).or_default().insert(host.status.report.hostinfo.architecture.as_str());
    }
    if !architectures.is_empty() && version.parse::<KubernetesVersion>().is_err() {
        return vec![Finding::of(
            "Sources",
            Ok(Level::NotChecked.says("give a whole version, such as v1.35.0, to check them")),
        )];
    }
    let (mut findings, mut plans) = (Vec::new(), Vec::<(String, Plan)>::new());
    for (namespace, architectures) in architectures {
        match plans_in(session, namespace, &architectures, version).await {
            Err(error) => findings.push(Finding::of(format!("Sources in namespace {namespace}"), Err(error))),
            Ok(found) => {
                for (subject, plan) in found {
                    match plan {
                        Ok(plan) if plans.iter().any(|(_, known)| *known == plan) => {}
                        Ok(plan) => plans.push((subject, plan)),
                        Err(fault) => findings.push(Finding::of(subject, Ok(Level::Problem.says(fault)))),
                    }
                }
            }
        }
    }
    let answers = join_all(plans.iter().map(|(_, plan)| artifacts::availability(plan))).await;
    for ((subject, plan), answer) in plans.into_iter().zip(answers) {
        let finding = match answer {
            Availability::Available => Level::Ok.says(format!("its source has {version} for {}", plan.architecture)),
            Availability::Missing(error) => Level::Problem.says(error.to_string()),
            Availability::Unknown(why) => {
                Level::NotChecked.says(why).next(format!("byohctl host prepare --kubernetes-version {version} HOST"))
            }
        };
        findings.push(Finding::of(subject, Ok(finding)));
    }
    findings
}

/// The plan of each installer template, with each mirror that a ByoCluster may give it.
async fn plans_in(
    session: &Session,
    namespace: &str,
    architectures: &BTreeSet<&str>,
    kubernetes_version: &str,
) -> kube::Result<Vec<(String, Result<Plan, String>)>> {
    let templates = session::list(&session.api::<K8sInstallerConfigTemplate>(namespace), ListParams::default()).await?;
    let clusters = session::list(&session.api::<ByoCluster>(namespace), ListParams::default()).await?;
    let mut mirrors: BTreeSet<_> = clusters.into_iter().map(|cluster| cluster.spec.installer_mirror).collect();
    mirrors.extend(mirrors.is_empty().then(String::new));
    let named = |it: K8sInstallerConfigTemplate| {
        (format!("K8sInstallerConfigTemplate {namespace}/{}", it.name()), it.spec.template.spec)
    };
    let mut specs: Vec<_> = templates.into_iter().map(named).collect();
    specs.extend(specs.is_empty().then(|| ("The default installer".into(), InstallerSpec::default())));
    let mut plans = Vec::new();
    for (subject, spec) in specs {
        // The registries' logins are not needed for this.
        let spec = InstallerSpec { registries: Vec::new(), ..spec };
        let mut facts = Facts { kubernetes_version, ..Facts::default() };
        for name in spec.secrets() {
            if let Some(secret) = session.api::<Secret>(namespace).get_opt(name).await? {
                facts.secrets.insert(
                    name.into(),
                    secret.data.into_iter().flatten().map(|(key, value)| (key, value.0)).collect(),
                );
            }
        }
        for (architecture, mirror) in architectures.iter().flat_map(|it| mirrors.iter().map(move |mirror| (it, mirror)))
        {
            (facts.architecture, facts.cluster_mirror) = (architecture, mirror.clone());
            plans.push((subject.clone(), artifacts::resolve(&spec, &facts)));
        }
    }
    plans.dedup();
    Ok(plans)
}
