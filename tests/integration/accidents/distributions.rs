//! Nodes that kubeadm did not make. Scripts stand in for k3s, RKE2 and k0s: they have those programs' paths and refusals.

use anyhow::Result;
use serde_json::json;

use crate::cleanup::run;
use crate::shared_files::shared;
use crate::support::{Member, SKIP, Site, cloud_config};

tests![
    each_distribution_is_removed_by_its_own_commands,
    another_distribution_is_not_called_clean_until_its_commands_are_given,
    shared_files_k0s_is_not_installed_twice_and_rke2_is_released,
];

const SUCCEED: &str = "touch /run/cluster-api/bootstrap-success.complete";

/// Makes the credentials, and a program that removes them with all else in these paths.
fn install(credentials: &str, program: &str, removes: &str) -> String {
    format!(
        "install -D /dev/null {credentials}; printf '#!/bin/sh\\necho $0 $* >>/lab/removals; rm -rf {removes}' >{program}; \
         chmod +x {program}"
    )
}

async fn bootstrap(site: &Site<'_>, host: &Member, machine: &str, data: &str) -> Result<()> {
    site.machine(machine, json!({"skipInstallation": true}), data).await?;
    site.until_phase(&host.name, "Provisioned").await.map(drop)
}

async fn each_distribution_is_removed_by_its_own_commands() -> Result<()> {
    let site = Site::new("distributions").await?;
    // This host would install Kubernetes for any other machine.
    let host = site.host(&[]).await?;
    host.write("/etc/rancher/k3s/registries.yaml", "the operator's").await?;
    for (machine, credentials, program, removes) in [
        (
            "k3s",
            "/var/lib/rancher/k3s/agent/kubelet.kubeconfig",
            "k3s-agent-uninstall.sh",
            "/var/lib/rancher/k3s /etc/rancher/k3s $0",
        ),
        ("rke2", "/var/lib/rancher/rke2/agent/kubelet.kubeconfig", "rke2-uninstall.sh", "/var/lib/rancher/rke2 $0"),
        ("k0s", "/var/lib/k0s/kubelet.conf", "k0s", "/var/lib/k0s"),
    ] {
        let program = format!("/usr/local/bin/{program}");
        bootstrap(&site, &host, machine, &cloud_config(&[&install(credentials, &program, removes), SUCCEED])).await?;
        site.release(machine, &host).await?;
        site.until_reason("ByoHost", &host.name, "Available", "").await?;
        assert!(!host.exists(credentials).await? && !host.exists(&program).await?, "{machine}");
    }
    let removals = host.read("/lab/removals").await?.replace("/usr/local/bin/", "");
    assert_eq!(removals, "k3s-agent-uninstall.sh\nrke2-uninstall.sh\nk0s reset\n");
    assert_eq!(host.read("/etc/rancher/k3s/registries.yaml").await?, "the operator's");
    Ok(())
}

async fn another_distribution_is_not_called_clean_until_its_commands_are_given() -> Result<()> {
    const CREDENTIALS: &str = "/var/snap/microk8s/current/credentials/kubelet.config";
    // Its releases never time out.
    let site = Site::on(crate::second().await?, "other").await?;
    let host = site.host(&[SKIP]).await?;
    let data = cloud_config(&[&install(CREDENTIALS, "/usr/local/bin/remove", "/var/snap/microk8s $0"), SUCCEED]);
    bootstrap(&site, &host, "m", &data).await?;
    site.delete("Machine", "m").await?;
    site.until_reason("ByoHost", &host.name, "ResetFailed", &format!("still a node, since it has {CREDENTIALS}"))
        .await?;

    site.patch("ByoMachine", "m", json!({"spec": {"resetCommands": ["/usr/local/bin/remove --purge"]}})).await?;
    site.until_reason("ByoHost", &host.name, "Available", "").await?;
    assert_eq!(host.read("/lab/removals").await?, "/usr/local/bin/remove --purge\n");
    Ok(())
}

/// `systemctl start` makes a node, and `k0s install` refuses to run twice.
const PROGRAMS: &str = r#"
cat >/usr/local/bin/systemctl <<'END'
#!/bin/bash
case $* in
"start k0sworker") install -D /dev/null /var/lib/k0s/kubelet.conf ;;
"start rke2-agent.service") install -D /dev/null /var/lib/rancher/rke2/agent/kubelet.kubeconfig ;;
esac
exec /usr/bin/systemctl "$@"
END
cat >/usr/local/bin/k0s <<'END'
#!/bin/bash
echo "$1" >>/lab/k0s-calls
case $1 in
install) set -C; : >/etc/systemd/system/k0sworker.service ;;
reset) rm -rf /var/lib/k0s /etc/systemd/system/k0sworker.service ;;
esac
END
printf '#!/bin/sh\nrm -rf /var/lib/rancher/rke2' >/usr/local/bin/rke2-uninstall.sh
chmod +x /usr/local/bin/{systemctl,k0s,rke2-uninstall.sh}"#;

async fn shared_files_k0s_is_not_installed_twice_and_rke2_is_released() -> Result<()> {
    let site = Site::new("inputs").await?;
    let host = site.host(&[SKIP]).await?;
    run(&host, PROGRAMS).await?;
    for (input, unit) in [("k0s-retry", "k0sworker"), ("rke2-release", "rke2-agent")] {
        let data = std::fs::read_to_string(shared(&format!("failing-inputs/{input}.cloud-config"))?)?;
        bootstrap(&site, &host, input, &data).await?;
        site.release(input, &host).await?;
        site.until_reason("ByoHost", &host.name, "Available", "").await?;
        assert!(host.systemctl_calls().contains(&format!("stop {unit}")), "{:?}", host.systemctl_calls());
    }
    assert_eq!(host.read("/lab/k0s-calls").await?, "install\nreset\n");
    Ok(())
}
