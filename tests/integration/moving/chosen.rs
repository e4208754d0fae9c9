//! `byohctl move`.

use anyhow::{Result, ensure};
use serde_json::{Value, json};

use super::{Pair, add_machine, contents, ensure_untouched, share_a_template, until_agent, until_settled};
use crate::ctl::ends;
use crate::support::{JOIN, OURS, SKIP, Site, cloud_config, text};

tests![one_cluster_moves_and_its_neighbour_is_untouched, what_stops_a_move_changes_nothing];

fn names(plan: &Value, action: &str) -> Vec<String> {
    let entries = plan[action].as_array().into_iter().flatten();
    entries.map(|entry| format!("{}/{}", text(&entry["kind"]), text(&entry["name"]))).collect()
}

async fn one_cluster_moves_and_its_neighbour_is_untouched() -> Result<()> {
    let pair = Pair::new("chosen").await?;
    let Pair { source, target } = &pair;
    let (a, b) = (pair.cluster("a").await?, pair.cluster("b").await?);
    let (spare, left) = futures::try_join!(source.host(&[SKIP, "--label=site=north"]), source.host(&[SKIP]))?;
    share_a_template(source, &["a", "b"]).await?;
    source.patch("Cluster", "a", json!({"metadata": {"labels": {"site": "north"}}})).await?;
    let before = contents(source).await?;

    let plan = pair.byohctl(&["move", "--clusters", "a", "--dry-run", "-ojson"]).ok().await?;
    let plan: Value = serde_json::from_str(&plan)?;
    let host = format!("ByoHost/{}", a.name);
    let own = ["Cluster/a", "ByoCluster/a", &host, "ByoMachine/a", "Machine/a", "Secret/a", "Secret/a-kubeconfig"];
    let shared = ["K8sInstallerConfigTemplate/shared", "Secret/login"];
    ensure!(names(&plan, "move") == own && names(&plan, "copy") == shared, "{plan}");
    let staying = [&b, &spare, &left].map(|host| format!("ByoHost/{}", host.name));
    ensure!(staying.iter().chain([&"Cluster/b".into()]).all(|name| names(&plan, "stay").contains(name)), "{plan}");
    ensure!(contents(source).await? == before && contents(target).await?.is_empty());

    let history = async |site: &Site<'_>| {
        site.management.byohctl(&["host", "history", &a.name, "-n", &site.namespace, "-ojson"]).ok().await
    };
    let recorded = history(source).await?;
    ensure!(recorded.contains("Claim"), "{recorded}");

    let writes_before = source.management.writes()?.len();
    let command = ["move", "-l", "site=north", "--free-hosts=site=north"];
    let result = ends(pair.byohctl(&command).await?, 0, "cluster a: copying 9 objects")?;
    ensure!(result == "cluster a moved\nfree hosts moved\n", "{result}");
    ensure!(pair.byohctl(&command).ok().await? == "cluster a already moved\n");
    until_settled(target, "a").await?;
    until_agent(target, &a, "Provisioned").await?;
    until_agent(target, &spare, "Available").await?;
    assert_eq!(history(target).await?, recorded);
    let (stayed, arrived) = (contents(source).await?, contents(target).await?);
    ensure!(
        own.iter().all(|name| arrived.get(*name) == before.get(*name) && !stayed.contains_key(*name)),
        "{arrived:?}"
    );
    ensure!(shared.iter().all(|name| arrived.contains_key(*name) && stayed.contains_key(*name)), "{stayed:?}");
    let neighbours = ["b", "b-kubeconfig", "login", &b.name, &left.name];
    let writes = source.management.writes()?.split_off(writes_before);
    let mut ours =
        writes.iter().filter(|write| write.user == "admin" && write.namespace == source.namespace).peekable();
    ensure!(ours.peek().is_some() && ours.all(|write| !neighbours.contains(&write.name.as_str())));
    add_machine(target, "a", "second").await?;

    // As Flux would: the same manifests once more, beside a free host.
    let endpoint = json!({"controlPlaneEndpoint": {"host": "10.77.0.250", "port": 6443}});
    source.apply("ByoCluster", "a", json!({"spec": endpoint})).await?;
    let reference = json!({"apiVersion": OURS, "kind": "ByoCluster", "name": "a"});
    source.apply("Cluster", "a", json!({"spec": {"infrastructureRef": reference}})).await?;
    source.machine_without_data("a", "ghost", json!({})).await?;
    source.give_data("ghost", &cloud_config(&[JOIN])).await?;
    source.until_reason("ByoCluster", "a", "ClusterMoved", target.management.server()).await?;
    source.until_reason("ByoMachine", "ghost", "ClusterMoved", "kubectl delete lease byoh-move-a").await?;
    ensure!(source.get("ByoHost", &left.name).await?["spec"]["claim"].is_null());
    source.delete("Cluster", "a").await?;
    source.until_gone("Cluster", "a").await?;

    // Stock clusterctl brings it back, and the record stands in its way no longer.
    let back = pair.reversed();
    back.clusterctl_move().await?;
    until_settled(&back.target, "a").await?;
    back.target.until_gone("Lease", "byoh-move-a").await?;
    add_machine(&back.target, "a", "third").await?;
    ensure_untouched(&a).and(ensure_untouched(&b))
}

async fn what_stops_a_move_changes_nothing() -> Result<()> {
    let pair = Pair::new("stopped").await?;
    let Pair { source, target } = &pair;
    let node = pair.cluster("a").await?;
    share_a_template(source, &["a"]).await?;
    let move_a = |more: &[&str]| pair.byohctl(&["move", "--clusters", "a"]).args(more);

    ends(pair.byohctl(&["move"]).await?, 2, "--clusters, --selector or --free-hosts")?;
    ends(pair.byohctl(&["move", "--clusters", "a,typo"]).await?, 1, "there is no cluster typo")?;
    ends(pair.byohctl(&["move", "-l", "no=match"]).await?, 1, "matches no=match")?;

    let flux = json!({"kustomize.toolkit.fluxcd.io/name": "fleet", "kustomize.toolkit.fluxcd.io/namespace": "flux"});
    source.patch("Cluster", "a", json!({"metadata": {"labels": flux}})).await?;
    let argo = json!({"argocd.argoproj.io/tracking-id": "fleet:infrastructure/ByoCluster:n/a"});
    source.patch("ByoCluster", "a", json!({"metadata": {"annotations": argo}})).await?;
    target.apply("Secret", "login", json!({"stringData": {"username": "u", "password": "other-secret"}})).await?;
    source.machine_without_data("a", "waiting", json!({})).await?;
    let refusal = move_a(&[]).await?;
    for objection in [
        "flux suspend kustomization fleet -n flux",
        "argocd app set fleet --sync-policy none",
        "Secret login exists in the target with other content",
        "Machine waiting has no Node yet",
    ] {
        ensure!(refusal.stderr.contains(objection) && !refusal.stderr.contains("other-secret"), "{}", refusal.stderr);
    }
    ends(refusal, 3, "nothing was moved")?;
    ensure!(source.api("Lease").get_opt("byoh-move-a").await?.is_none() && contents(target).await?.len() == 1);
    target.apply("Secret", "login", json!({"stringData": {"username": "u", "password": "p"}})).await?;
    source.delete("Machine", "waiting").await?;
    source.until_gone("Machine", "waiting").await?;

    // These two show only on the way, and are rolled back.
    let before = (contents(source).await?, contents(target).await?);
    let closed = format!("https://{}:1", target.management.address().ip());
    ends(move_a(&["--gitops-suspended", "--server", &closed]).await?, 3, "these agents would be left behind")?;
    let block = |value: Value| json!({"metadata": {"annotations": {"clusterctl.cluster.x-k8s.io/block-move": value}}});
    source.patch("ByoCluster", "a", block(json!(""))).await?;
    ends(move_a(&["--gitops-suspended", "--no-handover", "--timeout=1s"]).await?, 4, "stays in the source")?;
    source.patch("ByoCluster", "a", block(Value::Null)).await?;
    ensure!((contents(source).await?, contents(target).await?) == before);

    move_a(&["--gitops-suspended"]).ok().await?;
    until_agent(target, &node, "Provisioned").await?;
    ensure!(contents(source).await?.is_empty());
    ensure_untouched(&node)
}
