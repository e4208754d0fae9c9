//! Does each template that something names exist? A missing one shows nowhere until the next machine is needed.

use kube::api::{ApiResource, DynamicObject, GroupVersionKind, ListParams};

use super::{Finding, Level};
use crate::{
    api::{
        Object,
        core::{self, CoreVersion},
        installer::K8sInstallerConfigTemplate,
        machine::ByoMachineTemplate,
    },
    artifacts::check_mirror,
    ctl::{
        cluster_class,
        session::{self, Session},
    },
};

/// The kinds that make machines, and where they name a template in either version of Cluster API.
const MAKERS: [(&str, &str); 2] =
    [(core::GROUP, "MachineDeployment"), ("controlplane.cluster.x-k8s.io", "KubeadmControlPlane")];
const REFERENCES: [&str; 3] = [
    "/spec/template/spec/infrastructureRef",
    "/spec/machineTemplate/infrastructureRef",
    "/spec/machineTemplate/spec/infrastructureRef",
];

/// A kind that is not installed, or that the user may not list, is passed over.
pub async fn check(session: &Session, scope: Option<&str>, version: CoreVersion) -> Vec<Finding> {
    let all = ListParams::default;
    let Ok(templates) = session::list(&session.api_in::<ByoMachineTemplate>(scope), all()).await else {
        return Vec::new();
    };
    let mut findings = Vec::new();
    let mut report = |kind: &str, namespace: &str, name: &str, finding: Finding| {
        findings.push(finding.about(kind, &format!("{namespace}/{name}")));
    };
    for (group, kind) in MAKERS {
        let resource = ApiResource::from_gvk(&GroupVersionKind::gvk(group, version.as_str(), kind));
        let makers = session::list(&session.dynamic_api::<DynamicObject>(scope, &resource), all()).await;
        for maker in makers.unwrap_or_default().iter().filter(|maker| !maker.is_deleting()) {
            let mut references = REFERENCES.iter().filter_map(|pointer| maker.data.pointer(pointer));
            let name = references.find(|it| it["kind"] == "ByoMachineTemplate").and_then(|it| it["name"].as_str());
            if let Some(name) =
                name.filter(|name| !templates.iter().any(|it| (it.ns(), it.name()) == (maker.ns(), name)))
            {
                let message =
                    format!("its ByoMachineTemplate {name} is missing, so it can make no machine. Apply that again");
                report(kind, maker.ns(), maker.name(), Level::Problem.says(message));
            }
        }
    }

    let classes = session::list(&cluster_class::api(session, scope), all()).await.unwrap_or_default();
    let ours = classes
        .iter()
        .filter(|class| class.data["spec"]["infrastructure"]["templateRef"]["kind"] == "ByoClusterTemplate");
    for class in ours.filter(|class| cluster_class::is_outdated(&class.data["spec"])) {
        let finding = Level::Note.says("it names kubeadm's templates by v1beta1, which Cluster API v1.16 is to drop");
        let command = format!("byohctl clusterclass upgrade {} -n {}", class.name(), class.ns());
        report("ClusterClass", class.ns(), class.name(), finding.next(command));
    }

    let Ok(installers) = session::list(&session.api_in::<K8sInstallerConfigTemplate>(scope), all()).await else {
        return findings;
    };
    for template in &templates {
        let requirements = &template.spec.template.spec;
        let installer = requirements
            .installer()
            .filter(|it| !requirements.has_script_installer() && it.namespace_or(template.ns()) == template.ns());
        if let Some(missing) = installer
            .filter(|it| !installers.iter().any(|found| (found.ns(), found.name()) == (template.ns(), &it.name)))
        {
            let message = format!(
                "its K8sInstallerConfigTemplate {} is missing, so only hosts with --skip-installation fit",
                missing.name
            );
            report("ByoMachineTemplate", template.ns(), template.name(), Level::Problem.says(message));
        }
    }
    for installer in &installers {
        if let Err(fault) = check_mirror(&installer.spec.template.spec.mirror) {
            let finding = Level::Problem.says(format!("correct its mirror: {fault}"));
            report("K8sInstallerConfigTemplate", installer.ns(), installer.name(), finding);
        }
    }
    findings
}
