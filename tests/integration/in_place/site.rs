//! A cluster on real hosts, with upgrades in place enabled and no spare.

use std::time::Duration;

use anyhow::{Context, Result, ensure};
use byoh_lab::{
    Management, OLD_KUBERNETES, Options, RealHost, Shape, Snapshot, Workload, eventually, eventually_within, unique,
};
use futures::future::try_join_all;
use serde_json::{Value, json};

use crate::support::{condition, text};

pub const NAME: &str = "site";
/// kubeadm alone may take five minutes for each component.
pub const UPGRADE: Duration = Duration::from_secs(1200);

pub async fn management() -> Result<Management> {
    let manager_args = vec!["--host-offline-after=20s".into()];
    let management = Management::start(Options { in_place_gates: true, manager_args, ..Options::default() }).await?;
    management.byohctl(&["in-place", "enable"]).ok().await?;
    Ok(management)
}

pub struct RealSite<'a> {
    pub management: &'a Management,
    pub hosts: Vec<RealHost>,
    pub cluster: Workload<'a>,
    before_the_claims: Vec<Snapshot>,
    identities: String,
}

impl<'a> RealSite<'a> {
    /// A cluster of the old Kubernetes on this many hosts. One host alone is its own endpoint.
    pub async fn new(management: &'a Management, size: usize, flags: &[&str]) -> Result<Self> {
        Self::at(OLD_KUBERNETES, management, size, flags).await
    }

    pub async fn at(version: &str, management: &'a Management, size: usize, flags: &[&str]) -> Result<Self> {
        let names: Vec<_> = (0..size).map(|_| unique("host")).collect();
        let hosts = try_join_all(names.iter().map(|name| RealHost::boot_bare(name))).await?;
        let token = management.bootstrap_kubeconfig("default").await?;
        try_join_all(hosts.iter().map(|host| host.enroll(&token, "default", &[]))).await?;
        for name in &names {
            let wait = ["wait", "byohost", name, "--for=jsonpath={.status.phase}=Available", "--timeout=10s"];
            eventually("the host is Available", async || management.kubectl(&wait).ok().await).await?;
        }
        let before_the_claims = try_join_all(hosts.iter().map(RealHost::snapshot)).await?;
        let shape = Shape {
            endpoint: (size == 1).then(|| hosts[0].address()),
            upgrade_strategy: "InPlace",
            is_emulated: false,
        };
        let cluster = Workload::generate(management, "default", NAME, version, flags, shape).await?;
        cluster.wait_for_nodes(size).await?;
        cluster.ask_a_pod().await?;
        let mut site = Self { management, hosts, cluster, before_the_claims, identities: String::new() };
        site.identities = site.identities().await?;
        site.until_settled_at(version).await?;
        Ok(site)
    }

    pub async fn list(&self, kind: &str) -> Result<Vec<Value>> {
        let list: Value = serde_json::from_str(&self.management.kubectl(&["get", kind, "-ojson"]).ok().await?)?;
        list["items"].as_array().cloned().context("it is no list")
    }

    pub async fn patch(&self, object: &str, patch: Value) -> Result<()> {
        self.management.kubectl(&["patch", object, "--type=merge", "--patch", &patch.to_string()]).ok().await.map(drop)
    }

    pub async fn patch_control_plane(&self, spec: Value) -> Result<()> {
        self.patch(&format!("kcp/{NAME}-control-plane"), json!({"spec": spec})).await
    }

    pub async fn set_version(&self, version: &str) -> Result<()> {
        self.patch_control_plane(json!({"version": format!("v{version}")})).await
    }

    /// Waits until a ByoMachine's upgrade is in this phase, with `part` in its message.
    pub async fn until_phase(&self, phase: &str, part: &str) -> Result<()> {
        let says = |it: &Value| {
            it["status"]["upgrade"]["phase"] == phase && text(&condition(it, "NodeUpToDate")["message"]).contains(part)
        };
        eventually_within(UPGRADE, &format!("an upgrade is {phase} and says {part:?}"), async || {
            ensure!(self.list("byomachines").await?.iter().any(says), "{}", self.state().await?);
            Ok(())
        })
        .await
    }

    /// Waits until every Machine is Ready at this version with nothing left to do, and checks that none was replaced.
    pub async fn until_settled_at(&self, version: &str) -> Result<()> {
        let is_settled = |machine: &Value| {
            let versions = [&machine["spec"]["version"], &machine["status"]["nodeInfo"]["kubeletVersion"]];
            let conditions = ["Ready", "UpToDate"].map(|r#type| &condition(machine, r#type)["status"]);
            let annotations = machine["metadata"]["annotations"].to_string();
            versions == [&format!("v{version}"); 2]
                && conditions == ["True"; 2]
                && !annotations.contains("skip-remediation")
        };
        eventually_within(UPGRADE, &format!("the cluster has settled at {version}"), async || {
            let machines = self.list("machines").await?;
            let is_done = machines.len() == self.hosts.len() && machines.iter().all(is_settled);
            ensure!(
                is_done && self.list("byomachines").await?.iter().all(|it| it["status"]["upgrade"].is_null()),
                "{}",
                self.state().await?
            );
            Ok(())
        })
        .await?;
        assert_eq!(self.identities().await?, self.identities);
        Ok(())
    }

    /// Each Machine, claim and Node, and whether that is cordoned.
    async fn identities(&self) -> Result<String> {
        let machines = ["get", "machines,byohosts", "-o=jsonpath={.items[*].metadata.uid} {.items[*].spec.claim.id}"];
        let nodes = ["get", "nodes", "-o=jsonpath={.items[*].metadata.uid} {.items[*].spec.unschedulable}"];
        let nodes = eventually("the Nodes are listed", async || self.cluster.kubectl(&nodes).ok().await).await?;
        Ok(self.management.kubectl(&machines).ok().await? + &nodes)
    }

    async fn state(&self) -> Result<String> {
        self.management.kubectl(&["get", "machines,byomachines"]).ok().await
    }

    pub async fn delete_and_check_the_hosts(&self) -> Result<()> {
        self.management.kubectl(&["delete", "cluster", NAME, "--timeout=8m"]).ok().await?;
        self.cluster.wait_for_hosts(&vec!["Available"; self.hosts.len()]).await?;
        for (host, before) in self.hosts.iter().zip(&self.before_the_claims) {
            before.is_kept_by(host).await?;
            assert_eq!(host.run("find / -xdev -name 'before-v*.db' -o -name 'kubeadm-backup-*'").ok().await?, "");
        }
        Ok(())
    }
}
