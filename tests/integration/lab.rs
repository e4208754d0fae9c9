//! The stand-ins behave like the real things, and the shipped template suits both generations of Cluster API.

use anyhow::{Result, ensure};
use byoh_lab::{Hook, Management, RealHost, StandInHost, api, eventually, unique};
use kube::api::{DeleteParams, ListParams};

use crate::shared;

tests![
    stand_in_kubeadm_refuses_what_the_real_one_does,
    a_reboot_keeps_the_disk_and_a_new_image_does_not,
    a_real_host_comes_back_from_its_own_reboot,
    the_template_makes_machines,
    the_template_makes_machines_with_the_old_core,
];

async fn stand_in_kubeadm_refuses_what_the_real_one_does() -> Result<()> {
    let management = shared().await?;
    let nodes = api(&management.client(), "v1", "Node", None);
    let host = StandInHost::boot(&unique("Stand.In")).await?;
    let name = host.name().to_lowercase();
    host.set_workload_cluster(management.kubeconfig())?;

    host.run("kubeadm join").ok().await?;
    let status = &nodes.get(&name).await?.data["status"];
    assert_eq!(status["nodeInfo"]["machineID"], host.read("/etc/machine-id").await?.trim());
    assert_eq!(status["addresses"][0]["address"], host.address().to_string());
    assert!(host.run("kubeadm join").await?.stderr.contains("kubelet.conf already exists"));

    host.run("kubeadm reset -f").ok().await?;
    assert!(host.run("kubeadm join").await?.stderr.contains("already exists in the cluster"));
    nodes.delete(&name, &DeleteParams::default()).await?;
    assert!(host.run("kubeadm join").await?.stderr.contains("bootstrap-kubelet.conf already exists"));

    let config = format!("nodeRegistration:\n  kubeletExtraArgs:\n  - name: v\n    value: '1'\n  name: '{name}-b'\n");
    host.write("/run/join.yaml", &config).await?;
    host.set_hook(Hook::After, "join", "exit 7")?;
    assert_eq!(host.run("kubeadm reset -f; kubeadm join --config /run/join.yaml").await?.status.code(), Some(7));
    nodes.get(&format!("{name}-b")).await?;
    assert_eq!(host.kubeadm_calls().len(), 7);
    let writes = management.writes()?;
    assert!(writes.iter().any(|write| write.verb == "delete" && write.resource == "nodes" && write.name == name));
    Ok(())
}

async fn a_reboot_keeps_the_disk_and_a_new_image_does_not() -> Result<()> {
    let host = StandInHost::boot("Rebooted.Example").await?;
    let ids =
        async || anyhow::Ok((host.read("/etc/machine-id").await?, host.read("/proc/sys/kernel/random/boot_id").await?));
    host.run("touch /etc/mark /run/mark").ok().await?;
    let first = ids().await?;

    host.reboot().await?;
    let second = ids().await?;
    assert!(host.exists("/etc/mark").await? && !host.exists("/run/mark").await?);
    assert!(second.0 == first.0 && second.1 != first.1);

    host.reimage().await?;
    assert!(!host.exists("/etc/mark").await?);
    assert_ne!(ids().await?.0, first.0);
    assert_eq!(host.run("hostname").ok().await?, "Rebooted.Example\n");
    Ok(())
}

async fn a_real_host_comes_back_from_its_own_reboot() -> Result<()> {
    let host = RealHost::boot_bare(&unique("reboots")).await?;
    // A shutdown stops and continues every process, also the systemd-run by which `run` enters. That must not hang it.
    host.run("pkill -STOP -x systemd-run; pkill -CONT -x systemd-run").ok().await?;
    // The host may go down before the command has answered.
    host.run("touch /etc/mark /run/mark; reboot").await?;
    eventually("it is back", async || host.run("[ -e /etc/mark ] && [ ! -e /run/mark ]").ok().await.map(drop)).await
}

async fn the_template_makes_machines() -> Result<()> {
    apply_template(shared().await?).await
}

async fn the_template_makes_machines_with_the_old_core() -> Result<()> {
    apply_template(crate::shared_with_old_core().await?).await
}

async fn apply_template(management: &Management) -> Result<()> {
    let namespace = management.namespace("template").await?;
    let generate =
        management.clusterctl(&["generate", "cluster", "one", "-n", &namespace, "--kubernetes-version=v1.34.3"]);
    let manifests = generate.env("CONTROL_PLANE_ENDPOINT_IP", byoh_lab::new_endpoint()?.to_string()).ok().await?;
    management.apply(&namespace, &manifests).await?;
    let machines = api(&management.client(), "infrastructure.cluster.x-k8s.io/v1beta1", "ByoMachine", Some(&namespace));
    eventually("the control plane has a ByoMachine", async || {
        ensure!(!machines.list(&ListParams::default()).await?.items.is_empty(), "there is none");
        Ok(())
    })
    .await
}
