//! From Kubernetes 1.33 with etcd 3.5 to 1.34, on real hosts with real kubeadm, with every host in use.

use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};
use byoh_lab::{KUBERNETES, OLD_KUBERNETES, RealHost, checkout, eventually, eventually_within, http_get};
use serde_json::{Value, json};

use super::site::{NAME, RealSite, UPGRADE, management};
use crate::support::{condition, text};

tests![
    one_node_of_v0_6_0_keeps_its_pod,
    one_node_is_not_disturbed_by_what_cannot_work,
    one_node_outlives_faults_at_each_step,
    three_control_planes_and_two_workers,
    a_cluster_class,
    three_servers_that_take_pods_outlast_one_that_is_off,
    a_workers_flags_change,
];

const SINGLE_NODE: &[&str] = &["--flavor=single-node"];
const CONTAINERS: &str = "ctr --namespace k8s.io tasks list | sort";

async fn says(host: &RealHost, script: &str) -> Result<String> {
    Ok(host.run(script).ok().await?.trim().to_owned())
}

/// Runs `work`, and fails as soon as a `probe` does. Returns how often it was made.
async fn while_probing(
    work: impl Future<Output = Result<()>>,
    mut probe: impl AsyncFnMut() -> Result<()>,
) -> Result<u32> {
    let (mut count, mut ticks) = (0, tokio::time::interval(Duration::from_millis(250)));
    ticks.set_missed_tick_behavior(tokio::time::MissedTickBehavior::Delay);
    let probing = async {
        loop {
            ticks.tick().await;
            probe().await?;
            count += 1;
        }
    };
    tokio::select! { result = work => result, result = probing => result }.map(|()| count)
}

/// This also pins Cluster API's internal annotation, without which one control plane is never updated.
async fn one_node_of_v0_6_0_keeps_its_pod() -> Result<()> {
    let (management, template) = (management().await?, checkout("tests/integration/in_place/v0.6.0-single-node.yaml"));
    let site = RealSite::new(&management, 1, &[&format!("--from={}", template.display())]).await?;
    site.patch(&format!("byocluster/{NAME}"), json!({"spec": {"upgradeStrategy": "InPlace"}})).await?;
    let host = &site.hosts[0];
    host.write("/srv/data/file", "precious").await?;
    let etcd = "$(pgrep -x etcd | sed 's|.*|/proc/&/exe|') --version | head -1";
    assert!(says(host, etcd).await?.contains(" 3.5."));
    let elsewhere = crate::second().await?.kubeconfig().display().to_string();

    let started = Instant::now();
    site.set_version(KUBERNETES).await?;
    let ask_the_pod = async || http_get((host.address(), 30080).into(), "/").await.map(drop);
    let upgrade = async {
        site.until_phase("Upgrading", "kubeadm upgrade node").await?;
        assert!(management.byohctl(&["host", "list"]).ok().await?.contains("UpgradingNode"));
        let metrics = http_get(management.manager().address(8080), "/metrics").await?;
        assert!(metrics.contains("byoh_machines_upgrading{phase=\"Upgrading\"} 1"), "{metrics}");
        let moving = management.byohctl(&["move", "--clusters", NAME, "--dry-run", "--to-kubeconfig"]);
        let refused = [moving.args([&elsewhere]), management.byohctl(&["in-place", "disable"])];
        for command in refused {
            let output = command.await?;
            assert!(output.status.code() == Some(3) && output.stderr.contains("is being updated"), "{output:?}");
        }
        site.until_settled_at(KUBERNETES).await
    };
    let requests = while_probing(upgrade, ask_the_pod).await?;
    eprintln!("upgraded in {:.0?}, and the pod answered all {requests} requests", started.elapsed());

    assert_eq!(says(host, "cat /srv/data/file; rm -r /srv/data").await?, "precious");
    assert!(says(host, etcd).await?.contains(" 3.6."));
    assert_eq!(says(host, "journalctl -u byoh-hostagent | grep -c 'stopped the API server'").await?, "1");
    assert_eq!(says(host, "kubeadm version -o short; ls -A /etc/kubernetes/tmp").await?, format!("v{KUBERNETES}"));
    assert!(says(host, "containerd config dump").await?.contains("pause:3.10.1"));
    let snapshots =
        "cd /var/lib/byoh/claims/*/etcd-snapshots; stat -c '%a %n' *; grep -c /registry/secrets *.db >/dev/null";
    assert_eq!(says(host, snapshots).await?, format!("600 before-v{KUBERNETES}.db"));
    let events = management.kubectl(&["get", "events", "-o=jsonpath={.items[*].reason}"]).ok().await?;
    assert!(
        ["TaintsCopied", "PreparingVersion", "UpgradingNode", "Upgraded"].iter().all(|it| events.contains(it)),
        "{events}"
    );
    let proxy = ["get", "daemonset", "kube-proxy", "-n=kube-system", "-o=jsonpath={..image}"];
    eventually("kube-proxy follows", async || {
        ensure!(site.cluster.kubectl(&proxy).ok().await?.ends_with(KUBERNETES));
        Ok(())
    })
    .await?;
    site.delete_and_check_the_hosts().await
}

fn kubelet_args(args: Value) -> Value {
    let configuration = json!({"nodeRegistration": {"kubeletExtraArgs": args}});
    json!({"kubeadmConfigSpec": {"initConfiguration": configuration, "joinConfiguration": configuration}})
}

/// Waits until the Nodes have room for these numbers of pods.
async fn until_nodes_take(site: &RealSite<'_>, pods: &str) -> Result<()> {
    eventually_within(UPGRADE, &format!("the Nodes take {pods} pods"), async || {
        let found = site.cluster.kubectl(&["get", "nodes", "-o=jsonpath={..capacity.pods}"]).ok().await?;
        let mut found: Vec<_> = found.split(' ').collect();
        found.sort_unstable();
        ensure!(found.join(" ") == pods, "{found:?}");
        Ok(())
    })
    .await
}

async fn one_node_is_not_disturbed_by_what_cannot_work() -> Result<()> {
    let management = management().await?;
    let site = RealSite::new(&management, 1, SINGLE_NODE).await?;
    let host = &site.hosts[0];
    let before = says(host, CONTAINERS).await?;
    let is_blocked = async |version: &str, part: &str| {
        site.set_version(version).await?;
        site.until_phase("Blocked", part).await?;
        eventually("clusterctl says why", async || {
            let description = management.clusterctl(&["describe", "cluster", NAME]).ok().await?;
            ensure!(part.split(' ').all(|word| description.contains(word)), "{description}");
            Ok(())
        })
        .await
    };
    is_blocked("1.34.99", "404").await?;
    is_blocked("1.35.0", "one minor version at a time").await?;
    is_blocked("1.33.3", "downgrade").await?;
    says(host, "systemctl stop byoh-hostagent").await?;
    management.kubectl(&["wait", "byohosts", "--all", "--for=condition=Online=False", "--timeout=2m"]).ok().await?;
    is_blocked(KUBERNETES, "offline").await?;
    says(host, "mv $(command -v losetup) /root/losetup; systemctl start byoh-hostagent").await?;
    is_blocked(KUBERNETES, "losetup").await?;
    site.set_version(OLD_KUBERNETES).await?;
    site.until_settled_at(OLD_KUBERNETES).await?;
    says(host, "mv /root/losetup /usr/sbin").await?;
    let config = site.cluster.kubectl(&["get", "configmap", "kubeadm-config", "-n=kube-system", "-oyaml"]).ok().await?;
    assert!(config.contains(&format!("kubernetesVersion: v{OLD_KUBERNETES}")), "{config}");

    site.patch_control_plane(json!({"kubeadmConfigSpec": {"postKubeadmCommands": ["true"]}})).await?;
    site.until_phase("Blocked", "postKubeadmCommands cannot be made in place, and replacing this machine would lose")
        .await?;
    site.patch_control_plane(json!({"kubeadmConfigSpec": {"postKubeadmCommands": null}})).await?;
    site.until_settled_at(OLD_KUBERNETES).await?;

    let prepared =
        management.byohctl(&["host", "prepare", host.name(), "--kubernetes-version", KUBERNETES]).ok().await?;
    assert!(prepared.contains("pulled"), "{prepared}");
    assert!(
        says(host, "ctr --namespace k8s.io images list --quiet")
            .await?
            .contains(&format!("kube-apiserver:v{KUBERNETES}"))
    );

    // A flag that the kubelet refuses is taken back, and its correction is applied.
    site.patch_control_plane(kubelet_args(json!([{"name": "max-pod", "value": "50"}]))).await?;
    site.until_phase("Failed", "unknown flag: --max-pod").await?;
    site.patch_control_plane(kubelet_args(json!([{"name": "max-pods", "value": "50"}]))).await?;
    until_nodes_take(&site, "50").await?;
    site.until_settled_at(OLD_KUBERNETES).await?;
    assert_eq!(says(host, CONTAINERS).await?, before);
    Ok(())
}

async fn one_node_outlives_faults_at_each_step() -> Result<()> {
    let management = management().await?;
    let site = RealSite::new(&management, 1, SINGLE_NODE).await?;
    let host = &site.hosts[0];

    says(host, "mv /etc/kubernetes/admin.conf /root").await?;
    site.set_version(KUBERNETES).await?;
    site.until_phase("Failed", "kubeadm upgrade node failed").await?;
    site.set_version(OLD_KUBERNETES).await?;
    site.until_settled_at(OLD_KUBERNETES).await?;
    assert_eq!(
        says(host, "kubeadm version -o short; mv /root/admin.conf /etc/kubernetes").await?,
        format!("v{OLD_KUBERNETES}")
    );

    // Returns when the agent has begun that step, and has been killed. systemd starts it again.
    let kill_at = async |step: &str, delay: &str| {
        let follow = "journalctl --unit byoh-hostagent --follow --lines 0";
        let script =
            format!("grep -qm1 '{step}' <({follow}) && {delay} && systemctl kill --signal=KILL byoh-hostagent");
        tokio::time::timeout(UPGRADE, says(host, &script)).await?
    };
    let has_new = |name: &str, tag: &str| {
        format!("until grep -qs {tag} /etc/kubernetes/manifests/{name}.yaml; do sleep 0.1; done")
    };
    tokio::try_join!(kill_at("downloading", "true"), site.set_version(KUBERNETES))?;
    kill_at("pulling images", "true").await?;
    management.manager().start(&[]).await?;
    kill_at("taking a snapshot of etcd", "true").await?;
    kill_at("kubeadm upgrade node", &has_new("etcd", "etcd:3.6")).await?;
    management.manager().start(&[]).await?;
    // As if the power had failed between kubeadm's two renames.
    says(host, &format!("{}; rm /etc/kubernetes/manifests/kube-scheduler.yaml", has_new("kube-apiserver", KUBERNETES)))
        .await?;
    host.reboot().await?;
    kill_at("restarting the kubelet", "true").await?;
    kill_at("waiting for the node to be healthy", "true").await?;
    host.reboot().await?;
    site.until_settled_at(KUBERNETES).await?;
    site.cluster.ask_a_pod().await?;
    assert_eq!(says(host, &format!("grep -l {KUBERNETES} /etc/kubernetes/manifests/* | wc -l")).await?, "3");
    site.delete_and_check_the_hosts().await
}

async fn three_control_planes_and_two_workers() -> Result<()> {
    let management = management().await?;
    let site = RealSite::new(&management, 5, &["--control-plane-machine-count=3", "--worker-machine-count=2"]).await?;
    site.patch_control_plane(json!({"rollout": {"strategy": {"rollingUpdate": {"maxSurge": 0}}}})).await?;
    let unhealthy = ["False", "Unknown"].map(|status| json!({"type": "Ready", "status": status, "timeoutSeconds": 60}));
    let selector = json!({"matchLabels": {"cluster.x-k8s.io/cluster-name": NAME}});
    let spec = json!({"clusterName": NAME, "selector": selector, "checks": {"unhealthyNodeConditions": unhealthy}});
    let check = json!({"apiVersion": "cluster.x-k8s.io/v1beta2", "kind": "MachineHealthCheck", "metadata": {"name": "all"}, "spec": spec});
    management.apply("default", &check.to_string()).await?;
    site.cluster.kubectl(&["create", "pdb", "keep-hello", "--selector=app=hello", "--min-available=1"]).ok().await?;

    let version = json!({"spec": {"version": format!("v{KUBERNETES}")}});
    site.patch(&format!("md/{NAME}-md-0"), json!({"spec": {"template": version}})).await?;
    site.until_phase("Waiting", "Waiting for the control plane").await?;
    site.set_version(KUBERNETES).await?;
    let upgrade = async {
        site.until_phase("Draining", "keep-hello").await?;
        site.cluster.kubectl(&["scale", "deployment/hello", "--replicas=2"]).ok().await?;
        site.until_settled_at(KUBERNETES).await
    };
    let keeps_the_rules = async || {
        tokio::time::sleep(Duration::from_secs(2)).await;
        // Workers are read first, so a control plane that is found old was old then too.
        let (mut has_new_worker, mut has_old_control_plane, mut members) = (false, false, 0);
        for is_control_plane in [false, true] {
            for host in &site.hosts {
                if host.exists("/var/lib/etcd/member").await? == is_control_plane {
                    let is_new = host.read("/etc/containerd/config.toml").await?.contains("pause:3.10.1");
                    has_new_worker |= is_new && !is_control_plane;
                    has_old_control_plane |= !is_new && is_control_plane;
                    members += usize::from(is_control_plane && host.run("pgrep -x etcd").await?.status.success());
                }
            }
        }
        ensure!(!(has_new_worker && has_old_control_plane), "a worker has overtaken the control plane");
        ensure!(members >= 2, "only {members} of etcd's members run");
        Ok(())
    };
    while_probing(upgrade, keeps_the_rules).await?;
    for machine in site.list("machines").await? {
        if !condition(&machine, "OwnerRemediated").is_null() {
            bail!("{} is being remediated", text(&machine["metadata"]["name"]));
        }
    }
    site.cluster.ask_a_pod().await.map(drop)
}

async fn a_cluster_class() -> Result<()> {
    let management = management().await?;
    let site = RealSite::new(&management, 2, &["--flavor=topology", "--worker-machine-count=1"]).await?;
    site.patch(&format!("cluster/{NAME}"), json!({"spec": {"topology": {"version": format!("v{KUBERNETES}")}}}))
        .await?;
    site.until_settled_at(KUBERNETES).await?;
    site.cluster.ask_a_pod().await?;
    site.delete_and_check_the_hosts().await
}

async fn three_servers_that_take_pods_outlast_one_that_is_off() -> Result<()> {
    let management = management().await?;
    let site = RealSite::new(&management, 3, &["--flavor=compact"]).await?;

    // KubeadmControlPlane begins with the oldest Machine. If that alone is unhealthy, it deletes it and asks no hook.
    let query =
        ["get", "machines", "--sort-by=.metadata.creationTimestamp", "-o=jsonpath={.items[0].status.nodeRef.name}"];
    let name = management.kubectl(&query).ok().await?;
    let oldest = site.hosts.iter().find(|host| host.name() == name).context("no host is that Node")?;
    oldest.power_off().await?;
    let is_unhealthy = |machine: &Value| condition(machine, "EtcdPodHealthy")["status"] != "True";
    eventually_within(UPGRADE, "one Machine is unhealthy", async || {
        ensure!(site.list("machines").await?.iter().filter(|it| is_unhealthy(it)).count() == 1);
        Ok(())
    })
    .await?;
    site.patch_control_plane(kubelet_args(json!([{"name": "max-pods", "value": "50"}]))).await?;
    site.until_phase("Blocked", "is offline").await?;
    eventually_within(UPGRADE, "Cluster API's deletion is refused", async || {
        ensure!(
            management.writes()?.iter().any(|it| it.verb == "delete" && it.resource == "machines" && it.code == 403)
        );
        Ok(())
    })
    .await?;
    oldest.power_on().await?;
    until_nodes_take(&site, "50 50 50").await?;
    site.until_settled_at(OLD_KUBERNETES).await?;

    // With Cluster API's default, each update begins with a surge Machine.
    site.patch_control_plane(json!({"rollout": {"strategy": {"rollingUpdate": {"maxSurge": 1}}}})).await?;
    site.patch_control_plane(kubelet_args(Value::Null)).await?;
    until_nodes_take(&site, "110 110 110").await?;
    site.until_settled_at(OLD_KUBERNETES).await
}

async fn a_workers_flags_change() -> Result<()> {
    let management = management().await?;
    let site = RealSite::new(&management, 2, &["--worker-machine-count=1"]).await?;
    let templates = site.list("kubeadmconfigtemplates").await?;
    let mut template = json!({"apiVersion": templates[0]["apiVersion"], "kind": "KubeadmConfigTemplate", "metadata": {"name": "tuned"}, "spec": templates[0]["spec"]});
    template["spec"]["template"]["spec"]["joinConfiguration"]["nodeRegistration"]["kubeletExtraArgs"] =
        json!([{"name": "max-pods", "value": "50"}]);
    management.apply("default", &template.to_string()).await?;
    let spec = json!({"bootstrap": {"configRef": {"name": "tuned"}}});
    site.patch(&format!("md/{NAME}-md-0"), json!({"spec": {"template": {"spec": spec}}})).await?;
    until_nodes_take(&site, "110 50").await?;
    site.until_settled_at(OLD_KUBERNETES).await
}
