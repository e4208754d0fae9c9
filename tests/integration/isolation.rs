//! What a host, a token and the manager can reach, each with its real credentials and beside something that is allowed.

use anyhow::{Result, ensure};
use byoh_lab::{Management, StandInHost, client, eventually, unique};
use futures::future::try_join_all;
use kube::api::{DeleteParams, ListParams, Patch, PatchParams, PostParams};
use serde_json::{Value, from_value, json};

use crate::ctl::ends;
use crate::support::{JOIN, Member, OURS, SKIP, Site, cloud_config, condition, gate, given_labels};

tests_for_both_credentials![
    a_host_sees_only_itself,
    a_host_changes_nothing_but_its_report,
    a_token_stamps_what_no_host_can_claim,
    a_token_admits_so_many_hosts_whatever_becomes_of_its_status,
    the_manager_has_only_its_documented_rights,
];

const TRUSTED: &str = "trusted.byoh.infrastructure.cluster.x-k8s.io/role";

fn is_forbidden<T>(answer: kube::Result<T>) -> bool {
    matches!(answer, Err(kube::Error::Api(status)) if status.code == 403)
}

async fn as_host(host: &Member) -> Result<kube::Client> {
    client(&host.read("/root/.byoh/config").await?).await
}

/// The site, with a token that has these flags.
async fn with_token<'a>(site: &Site<'a>, flags: &[&str]) -> Result<Site<'a>> {
    let token = site.management.byohctl(&["token", "create", "-n", &site.namespace]).args(flags).ok().await?;
    Ok(Site { management: site.management, namespace: site.namespace.clone(), token })
}

async fn a_host_sees_only_itself(management: &Management) -> Result<()> {
    let (site, elsewhere) = futures::try_join!(Site::on(management, "isolated"), Site::empty(management, "twin"))?;
    let host = site.host(&[SKIP]).await?;
    let longer = format!("{}0", host.name);
    // The namesake even has the same key.
    let identity = json!({"spec": {"identity": site.get("ByoHost", &host.name).await?["spec"]["identity"]}});
    for (site, name) in [(&site, &longer), (&elsewhere, &host.name)] {
        site.apply("ByoHost", name, identity.clone()).await?;
        site.until("RoleBinding", &format!("byoh-host-{name}"), "exists", |_| true).await?;
    }
    elsewhere.apply("Secret", "m", json!({})).await?;
    host.set_hook(byoh_lab::Hook::Before, "join", &gate("join"))?;
    site.machine("m", json!({}), &cloud_config(&[JOIN])).await?;
    host.wait_for_file("/lab/join.reached").await?;

    let itself = as_host(&host).await?;
    let (params, nothing) = (PatchParams::default(), Patch::Merge(json!({})));
    for (site, name, is_own) in [(&site, &host.name, true), (&site, &longer, false), (&elsewhere, &host.name, false)] {
        let [hosts, leases] = ["ByoHost", "Lease"].map(|kind| site.api_as(&itself, kind));
        let (lease, named) =
            (format!("byoh-host-{name}"), ListParams::default().fields(&format!("metadata.name={name}")));
        let answers = [
            hosts.get(name).await.map(drop),
            hosts.list(&named).await.map(drop),
            hosts.patch_status(name, &params, &nothing).await.map(drop),
            leases.patch(&lease, &params, &nothing).await.map(drop),
        ];
        for (index, answer) in answers.into_iter().enumerate() {
            ensure!(if is_own { answer.is_ok() } else { is_forbidden(answer) }, "request {index} for {name}");
        }
        ensure!(
            is_forbidden(leases.get(&lease).await) && is_forbidden(hosts.delete(name, &DeleteParams::default()).await)
        );
    }
    for kind in ["ByoHost", "Lease", "Secret", "ByoMachine", "BootstrapKubeconfig", "Node"] {
        ensure!(is_forbidden(site.api_as(&itself, kind).list(&ListParams::default()).await), "it lists each {kind}");
    }
    let secrets = site.api_as(&itself, "Secret");
    secrets.get("m").await?;
    ensure!(
        is_forbidden(secrets.get("c-kubeconfig").await) && is_forbidden(secrets.patch("m", &params, &nothing).await)
    );
    ensure!(is_forbidden(elsewhere.api_as(&itself, "Secret").get("m").await));

    host.write("/lab/join.go", "").await?;
    eventually("the bootstrap Secret is withdrawn once it is used", async || {
        ensure!(is_forbidden(secrets.get("m").await), "it can be read");
        Ok(())
    })
    .await
}

async fn a_host_changes_nothing_but_its_report(management: &Management) -> Result<()> {
    let site = Site::on(management, "confined").await?;
    let host = site.node("m").await?;
    site.until("ByoHost", &host.name, "is settled", |it| it["spec"]["claim"]["bootstrapped"] == true).await?;
    site.until_reason("ByoHost", &host.name, "Provisioned", "").await?;
    let (hosts, params) = (site.api_as(&as_host(&host).await?, "ByoHost"), PatchParams::default());
    let guarded = |host: Value| {
        let fields = ["/spec", "/status/machineRef", "/status/phase"];
        let metadata =
            ["labels", "annotations", "finalizers", "ownerReferences"].map(|it| host["metadata"][it].clone());
        json!([fields.map(|field| host.pointer(field).cloned()), metadata])
    };
    let before = guarded(site.get("ByoHost", &host.name).await?);

    let owner = json!({"apiVersion": "v1", "kind": "Secret", "name": "m", "uid": "1"});
    for change in [
        json!({"spec": {"claim": null}}),
        json!({"spec": {"identity": {"keyFingerprint": "0".repeat(64)}}}),
        json!({"spec": {"unschedulable": true}}),
        json!({"spec": {"bootstrapSecret": {"name": "c-kubeconfig"}, "installationSecret": {"name": "c-kubeconfig"}}}),
        json!({"metadata": {"finalizers": ["example.org/stay"], "ownerReferences": [owner]}}),
        json!({"metadata": {"labels": {"cluster.x-k8s.io/cluster-name": "other", TRUSTED: "control-plane"}}}),
    ] {
        ensure!(is_forbidden(hosts.patch(&host.name, &params, &Patch::Merge(&change)).await), "{change}");
        // Through the status, the server takes the request and drops the change.
        let answer = hosts.patch_status(&host.name, &params, &Patch::Merge(&change)).await?;
        ensure!(guarded(json!(answer)) == before, "{change}");
    }
    for status in [
        json!({"machineRef": {"name": "other"}}),
        json!({"phase": "Available"}),
        json!({"conditions": []}),
        Value::Null,
    ] {
        let answer = hosts.patch_status(&host.name, &params, &Patch::Merge(json!({"status": status}))).await;
        ensure!(
            answer.as_ref().is_err_and(|error| error.to_string().contains("is the manager's")),
            "{status}: {answer:?}"
        );
    }
    let twin = from_value(json!({"apiVersion": OURS, "kind": "ByoHost", "metadata": {"name": "twin"}}))?;
    ensure!(is_forbidden(hosts.create(&PostParams::default(), &twin).await));

    host.agent().stop().await?;
    let labels = json!({"site": "north", TRUSTED: "control-plane", "cluster.x-k8s.io/cluster-name": "other"});
    hosts.patch_status(&host.name, &params, &Patch::Merge(json!({"status": {"agent": {"labels": labels}}}))).await?;
    let labelled = site.until("ByoHost", &host.name, "has its label", |it| it["metadata"]["labels"]["site"] == "north");
    let labels = &labelled.await?["metadata"]["labels"];
    ensure!(labels[TRUSTED].is_null() && labels["cluster.x-k8s.io/cluster-name"] == "c", "{labels}");
    Ok(())
}

async fn a_token_stamps_what_no_host_can_claim(management: &Management) -> Result<()> {
    let plain = Site::empty(management, "stamps").await?;
    let trusted = with_token(&plain, &["--label", &format!("{TRUSTED}=control-plane,site=north")]).await?;
    let stamped = trusted.host(&[SKIP, "--label=site=south"]).await?;
    let labels = &given_labels(&plain.get("ByoHost", &stamped.name).await?);
    ensure!(*labels == json!({TRUSTED: "control-plane", "site": "north"}), "{labels}");
    let reserved = plain.management.byohctl(&["token", "create", "--label", "cluster.x-k8s.io/cluster-name=c"]);
    ends(reserved.await?, 2, "belong to Cluster API")?;

    // Names from Git that have the label already.
    let names = [unique("git"), unique("git"), unique("git")];
    let mut hosts = Vec::new();
    for (name, site) in names.iter().zip([&trusted, &plain, &plain]) {
        plain.apply("ByoHost", name, json!({"metadata": {"labels": {TRUSTED: "control-plane"}}})).await?;
        hosts.push(site.enroll(StandInHost::boot(name).await?, &[SKIP]).await?);
    }
    plain.until_phase(&names[0], "Available").await?;
    try_join_all(hosts[1..].iter().map(|host| host.wait_for_log("a trusted label that this token does not give")))
        .await?;
    let host_command = |args: &[&str]| plain.management.byohctl(&["host", "-n", &plain.namespace]).args(args);
    ends(host_command(&["list"]).await?, 0, &format!("{} waits for approval", names[2]))?;
    ensure!(host_command(&["approve", "--all", "--yes"]).ok().await?.matches("approved").count() == 2);
    try_join_all(names.iter().map(|name| plain.until_phase(name, "Available"))).await.map(drop)
}

async fn a_token_admits_so_many_hosts_whatever_becomes_of_its_status(management: &Management) -> Result<()> {
    let site = Site::empty(management, "uses").await?;
    let site = with_token(&site, &["--name=two", "--max-uses=2"]).await?;
    let booted = try_join_all((0..4).map(|_| site.boot("host"))).await?;
    let hosts = try_join_all(booted.into_iter().map(|host| site.enroll(host, &[SKIP]))).await?;
    let is_refused = |host: &&Member| host.agent().log().contains("has admitted all the hosts that it may");
    eventually("two of four hosts are refused", async || {
        ensure!(hosts.iter().filter(is_refused).count() == 2);
        Ok(())
    })
    .await?;
    let (refused, admitted): (Vec<_>, Vec<_>) = hosts.iter().partition(is_refused);
    try_join_all(admitted.iter().map(|host| site.until_phase(&host.name, "Available"))).await?;

    let lose = Patch::Merge(json!({"status": null}));
    site.api("BootstrapKubeconfig").patch_status("two", &PatchParams::default(), &lose).await?;
    let used_up = |it: &Value| it["status"]["uses"] == 2 && condition(it, "Ready")["reason"] == "TokenUsedUp";
    site.until("BootstrapKubeconfig", "two", "is used up", used_up).await?;
    refused[0].agent().wait().await?;
    refused[0].start_again().await?;
    ensure!(!refused[0].agent().wait().await?.status.success());

    // A host that it has admitted may use it again.
    admitted[0].run("rm /root/.byoh/config").ok().await?;
    admitted[0].wait_for_file("/root/.byoh/config").await?;
    ensure!(site.api("ByoHost").list(&ListParams::default()).await?.items.len() == 2);
    Ok(())
}

async fn the_manager_has_only_its_documented_rights(management: &Management) -> Result<()> {
    let user = "system:serviceaccount:byoh-system:byoh-controller-manager";
    let reviews = byoh_lab::api(&management.client(), "authorization.k8s.io/v1", "SubjectAccessReview", None);
    let (ours, rbac) = ("infrastructure.cluster.x-k8s.io", "rbac.authorization.k8s.io");
    for (verb, group, resource, allowed) in [
        ("get", "", "secrets", true),
        ("patch", ours, "byohosts", true),
        ("list", "", "secrets", false),
        ("watch", "", "secrets", false),
        ("patch", "", "secrets", false),
        ("create", "", "pods", false),
        ("create", "", "serviceaccounts", true),
        ("delete", "", "namespaces", false),
        ("impersonate", "", "users", false),
        ("delete", ours, "byohosts", false),
        ("patch", "cluster.x-k8s.io", "machines", true),
        ("delete", "cluster.x-k8s.io", "machines", true),
        ("create", "cluster.x-k8s.io", "machines", false),
        ("deletecollection", "cluster.x-k8s.io", "machines", false),
        ("patch", "cluster.x-k8s.io", "machinedeployments", false),
        ("delete", "cluster.x-k8s.io", "clusters", false),
        ("delete", "controlplane.cluster.x-k8s.io", "kubeadmcontrolplanes", false),
        ("create", "runtime.cluster.x-k8s.io", "extensionconfigs", false),
        ("escalate", rbac, "roles", false),
        ("bind", rbac, "clusterroles", false),
        ("create", rbac, "clusterrolebindings", false),
        ("create", "certificates.k8s.io", "certificatesigningrequests", false),
    ] {
        let spec = json!({"user": user, "resourceAttributes": {"verb": verb, "group": group, "resource": resource}});
        let review = json!({"apiVersion": "authorization.k8s.io/v1", "kind": "SubjectAccessReview", "metadata": {}, "spec": spec});
        let answer = reviews.create(&PostParams::default(), &from_value(review)?).await?;
        ensure!(answer.data["status"]["allowed"] == allowed, "{verb} {resource}");
    }
    Ok(())
}
