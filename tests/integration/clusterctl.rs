//! The life of an installation by clusterctl, from a copy of `dist/`.

use std::fs;
use std::path::Path;

use anyhow::{Result, ensure};
use byoh_lab::{Management, Options, checkout, eventually, scratch};
use serde_json::{Value, json};

use crate::support::{CLUSTER, Member, Site};

tests![the_namespace_admits_the_manager_and_no_privileged_pod, release_check_init_upgrade_delete_and_init_again];

const VERSION: &str = concat!("v", env!("CARGO_PKG_VERSION"));
const EARLIER: &str = concat!("v", env!("CARGO_PKG_VERSION"), "-rc.1");
const COMPONENTS: &str = "infrastructure-components.yaml";
/// How the ByoHost CRD of the earlier release that tests make up differs from today's.
pub const OLD_COLUMN: &str = "name: Stage";
pub const NEW_COLUMN: &str = "name: Phase";
pub const HOSTS_CRD: &[&str] = &["get", "crd", "byohosts.infrastructure.cluster.x-k8s.io", "-oyaml"];

async fn the_namespace_admits_the_manager_and_no_privileged_pod() -> Result<()> {
    let management = crate::shared().await?;
    let query = ["get", "deployment", "byoh-controller-manager", "-n=byoh-system", "-o=jsonpath={.spec.template.spec}"];
    let mut spec: Value = serde_json::from_str(&management.kubectl(&query).ok().await?)?;
    let create = |spec: &Value| {
        let pod = json!({"apiVersion": "v1", "kind": "Pod", "metadata": {"name": "trial"}, "spec": spec});
        management.kubectl(&["create", "--dry-run=server", "-n=byoh-system", "-f=-"]).stdin(pod.to_string())
    };
    create(&spec).ok().await?;
    spec["containers"][0]["securityContext"]["allowPrivilegeEscalation"] = json!(true);
    let refusal = create(&spec).await?.stderr;
    assert!(refusal.contains("violates PodSecurity \"restricted"), "{refusal}");
    Ok(())
}

/// Shows that the node of `first` was never disturbed, that the webhook guards it, and that a release works.
pub async fn check_manager_works(site: &Site<'_>, node: &Member) -> Result<()> {
    site.two_heartbeats(&node.name).await?;
    assert_eq!((node.ran("join"), node.ran("reset")), (1, 0));
    let delete = ["delete", "byohost", &node.name, "--dry-run=server", "-n", &site.namespace];
    eventually("the webhook refuses to delete the host", async || {
        let refusal = site.management.kubectl(&delete).await?.stderr;
        ensure!(refusal.contains("byohctl"), "{refusal}");
        Ok(())
    })
    .await?;
    site.release("first", node).await?;
    assert_eq!(node.ran("reset"), 1);
    Ok(())
}

fn publish(repository: &Path, version: &str, edit: impl Fn(String) -> String) -> Result<()> {
    fs::create_dir_all(repository.join(version))?;
    for file in fs::read_dir(checkout("dist/infrastructure-byoh").join(VERSION))? {
        let file = file?;
        fs::write(repository.join(version).join(file.file_name()), edit(fs::read_to_string(file.path())?))?;
    }
    Ok(())
}

async fn release_check_init_upgrade_delete_and_init_again() -> Result<()> {
    let repository = scratch("repository")?.join("infrastructure-byoh");
    publish(&repository, EARLIER, |text| text.replace(VERSION, EARLIER).replace(NEW_COLUMN, OLD_COLUMN))?;
    let components = Some(repository.join("latest").join(COMPONENTS));
    let management =
        Management::start(Options { components, target_namespace: Some("providers".into()), ..Options::default() })
            .await?;
    let site = Site::on(&management, "clusterctl").await?;
    let node = site.node("first").await?;
    let before = site.get("ByoHost", &node.name).await?;
    let tree = management.clusterctl(&["describe", "cluster", CLUSTER, "--echo", "-n", &site.namespace]).ok().await?;
    for kind in ["ByoCluster", "ByoMachine"] {
        assert!(tree.lines().any(|line| line.contains(kind) && line.contains("Provisioned")), "{tree}");
    }
    assert!(management.kubectl(HOSTS_CRD).ok().await?.contains(OLD_COLUMN));

    publish(&repository, VERSION, |text| text)?;
    let plan = management.clusterctl(&["upgrade", "plan"]).ok().await?;
    assert!(plan.lines().any(|line| line.contains(EARLIER) && line.trim_end().ends_with(VERSION)), "{plan}");
    let upgrade = management.clusterctl(&["upgrade", "apply", &format!("--infrastructure=byoh:{VERSION}")]);
    upgrade.args(["--wait-providers=false"]).env("BYOH_IMAGE", "registry.invalid/byoh:new").ok().await?;
    let image = ["get", "deployment", "byoh-controller-manager", "-n=providers", "-o=jsonpath={..image}"];
    assert_eq!(management.kubectl(&image).ok().await?, "registry.invalid/byoh:new");
    assert!(!management.kubectl(HOSTS_CRD).ok().await?.contains(OLD_COLUMN));
    management.manager().remove().await?;
    let manager = management.add_manager(&[]).await?;
    let spare = site.host(&[]).await?;

    management.clusterctl(&["delete", "--infrastructure=byoh"]).ok().await?;
    manager.remove().await?;
    let kinds = "deployments,services,validatingwebhookconfigurations,providers,clusterroles";
    let left = ["get", kinds, "-A", "-oname", "-l=cluster.x-k8s.io/provider=infrastructure-byoh"];
    // clusterctl deletes only the roles whose names start with the namespace's.
    let roles =
        ["manager-role", "system-enrolment"].map(|it| format!("clusterrole.rbac.authorization.k8s.io/byoh-{it}\n"));
    assert_eq!(management.kubectl(&left).ok().await?, roles.concat());
    assert_eq!(site.get("ByoHost", &node.name).await?["spec"], before["spec"]);

    let init = management.clusterctl(&["init", "--infrastructure=byoh", "--target-namespace=providers"]);
    init.env("BYOH_POD_SECURITY", "baseline").ok().await?;
    let labels = &site.get("Namespace", "providers").await?["metadata"]["labels"];
    assert_eq!(labels["pod-security.kubernetes.io/enforce"], "baseline");
    let _manager = management.add_manager(&["--host-offline-after=15s"]).await?;
    site.until_phase(&spare.name, "Available").await?;
    check_manager_works(&site, &node).await
}
