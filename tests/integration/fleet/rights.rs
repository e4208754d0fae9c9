//! Who may ask for operations, queries and rolling jobs.

use anyhow::{Result, ensure};
use byoh_lab::{Management, client, eventually};
use kube::api::{Patch, PatchParams, PostParams};
use serde_json::{Value, from_value, json};

use crate::support::{OURS, SKIP, Site};

tests_for_both_credentials![neither_an_editor_nor_a_host_can_ask_a_host_for_anything];

const LOCK: &str = "byoh.infrastructure.cluster.x-k8s.io/maintenance";

fn is_refused<T>(answer: &kube::Result<T>, part: &str) -> bool {
    matches!(answer, Err(kube::Error::Api(status)) if status.code == 403 && status.message.contains(part))
}

/// Changes of a ByoHost that would each have its agent, or the manager, do something.
fn requests() -> Vec<Value> {
    let operation = |r#type: &str| json!({"id": "abcdef", "type": r#type, "requestedAt": "2026-01-01T00:00:00Z"});
    let types = ["Reboot", "UpgradeAgent", "RenewCertificates", "SnapshotEtcd", "RestoreEtcd", "Purge"];
    let mut requests = Vec::from(types.map(|r#type| json!({"spec": {"operation": operation(r#type)}})));
    requests.extend([
        json!({"spec": {"query": {"id": "abcdef", "publicKey": "AAAA", "logs": {"unit": "agent", "lines": 1}}}}),
        json!({"spec": {"etcdSnapshots": {"interval": "1m", "directory": "/var/www"}}}),
        json!({"metadata": {"annotations": {LOCK: "{}"}}}),
    ]);
    requests
}

async fn neither_an_editor_nor_a_host_can_ask_a_host_for_anything(management: &Management) -> Result<()> {
    let site = Site::empty(management, "rights").await?;
    let (host, params) = (site.host(&[SKIP]).await?, PatchParams::default());
    site.apply("ByoHost", "other", json!({})).await?;
    let spec = json!({"action": "Reboot", "hosts": ["other"]});
    site.apply("ByoMaintenance", "job", json!({"spec": spec})).await?;
    let rule = json!({"apiGroups": ["infrastructure.cluster.x-k8s.io"], "resources": ["byohosts", "byomaintenances"], "verbs": ["*"]});
    site.apply("Role", "editor", json!({"rules": [rule]})).await?;
    let binding =
        json!({"roleRef": {"kind": "Role", "name": "editor"}, "subjects": [{"kind": "User", "name": "editor"}]});
    site.apply("RoleBinding", "editor", binding).await?;
    let editor = client(&site.management.kubeconfig_for("editor", None)?).await?;
    let itself = client(&host.read("/root/.byoh/config").await?).await?;
    let [editors_hosts, editors_jobs] = ["ByoHost", "ByoMaintenance"].map(|kind| site.api_as(&editor, kind));
    let [own_hosts, own_jobs] = ["ByoHost", "ByoMaintenance"].map(|kind| site.api_as(&itself, kind));

    let pause = Patch::Merge(json!({"spec": {"paused": true}}));
    eventually("the editor may pause a job", async || Ok(editors_jobs.patch("job", &params, &pause).await?)).await?;
    for request in requests().iter().map(Patch::Merge) {
        let answer = editors_hosts.patch(&host.name, &params, &request).await;
        ensure!(is_refused(&answer, "right to get Secrets"), "{request:?}: {answer:?}");
        for name in [&host.name, "other"] {
            ensure!(is_refused(&own_hosts.patch(name, &params, &request).await, "cannot patch"), "{request:?}");
        }
        let stored = json!(own_hosts.patch_status(&host.name, &params, &request).await?);
        ensure!(
            stored["spec"].as_object().is_some_and(|it| it.len() == 1)
                && stored["metadata"]["annotations"][LOCK].is_null(),
            "{stored}"
        );
    }
    let answer = Patch::Merge(json!({"status": {"answer": {"id": "abcdef"}}}));
    ensure!(is_refused(&own_hosts.patch_status("other", &params, &answer).await, "cannot patch"));

    let job =
        from_value(json!({"apiVersion": OURS, "kind": "ByoMaintenance", "metadata": {"name": "new"}, "spec": spec}))?;
    ensure!(is_refused(&editors_jobs.create(&PostParams::default(), &job).await, "right to get Secrets"));
    ensure!(is_refused(&own_jobs.create(&PostParams::default(), &job).await, "cannot create"));
    let progress = json!({"metadata": {"annotations": {"byoh.infrastructure.cluster.x-k8s.io/progress": "{}"}}});
    for change in [json!({"spec": {"hosts": [host.name]}}), json!({"spec": {"retry": 1}}), progress] {
        ensure!(
            is_refused(&editors_jobs.patch("job", &params, &Patch::Merge(&change)).await, "right to get Secrets"),
            "{change}"
        );
    }
    let mistake =
        site.patch("ByoMaintenance", "job", json!({"spec": {"window": {"start": "2", "end": "03:00"}}})).await;
    ensure!(mistake.is_err_and(|error| error.to_string().contains("window.start must be")));
    Ok(())
}
