use std::rc::Rc;

use kube::{api::ApiResource, core::GroupVersionKind};
use serde_json::{Value, from_value, json};

use super::*;
use crate::ctl::moving::item::{Kind, waves};

/// `name` is `Kind/name`, which is also the object's UID.
fn item(name: &str, owners: &[&str], spec: Value) -> Item {
    let (kind, short) = name.split_once('/').unwrap();
    let group = match kind {
        "Secret" | "ConfigMap" => "",
        "Cluster" | "ClusterClass" | "Machine" => "cluster.x-k8s.io",
        "ClusterResourceSet" | "ClusterResourceSetBinding" => "addons.cluster.x-k8s.io",
        _ => names::GROUP,
    };
    let resource = ApiResource::from_gvk(&GroupVersionKind::gvk(group, "v1", kind));
    let owners: Vec<_> =
        owners.iter().map(|uid| json!({"apiVersion": "", "kind": "", "name": "", "uid": uid})).collect();
    let metadata = json!({"name": short, "namespace": "n", "uid": name, "ownerReferences": owners});
    let kind = Rc::new(Kind {
        resource,
        provider: None,
        served: Vec::new(),
        has_status: true,
        is_namespaced: true,
        has_move_label: kind == "HelmChartProxy",
    });
    Item::new(&kind, from_value(json!({"metadata": metadata, "spec": spec})).unwrap())
}

fn cluster(name: &str) -> Vec<Item> {
    let claim = json!({"id": "claim1", "byoMachine": name, "machine": name, "cluster": name});
    let [cluster, plane, machine] = ["Cluster", "OtherControlPlane", "Machine"].map(|kind| format!("{kind}/{name}"));
    let files = json!([{"contentFrom": {"secret": {"name": "login"}}}, {"contentFrom": {"secret": {"name": name}}}]);
    let requirements = json!({"installerRef": {"kind": "K8sInstallerConfigTemplate", "name": name}});
    vec![
        item(&cluster, &[], json!({"topology": {"classRef": {"name": "class"}}})),
        item(&plane, &[&cluster], json!({"files": files})),
        item(&machine, &[&plane], json!({})),
        item(&format!("ByoMachine/{name}"), &[&machine], json!({"pick": {"host": name, "claimID": "claim1"}})),
        item(&format!("ByoHost/{name}"), &[], json!({"claim": claim})),
        item(&format!("ByoMachineTemplate/{name}"), &[&cluster], json!({"template": {"spec": requirements}})),
        item(&format!("K8sInstallerConfigTemplate/{name}"), &[], json!({"secretRef": {"name": "mirror"}})),
        item(&format!("Secret/{name}"), &[], Value::Null),
        item(&format!("Secret/{name}-ca"), &[], Value::Null),
        item(&format!("ClusterResourceSetBinding/{name}"), &["ClusterResourceSet/cni"], json!({"clusterName": name})),
    ]
}

fn namespace() -> Vec<Item> {
    let orphaned = json!({"claim": {"id": "older1", "byoMachine": "a", "machine": "a", "cluster": "a"}});
    let common = vec![
        item("ClusterClass/class", &[], json!({})),
        item("ByoClusterTemplate/class", &["ClusterClass/class"], json!({})),
        item("ClusterResourceSet/cni", &[], json!({"resources": [{"kind": "ConfigMap", "name": "cni"}]})),
        item("ConfigMap/cni", &["ClusterResourceSet/cni"], Value::Null),
        item("OtherTemplate/both", &["Cluster/a", "Cluster/a-b"], json!({})),
        item("Secret/login", &["OtherControlPlane/a"], Value::Null),
        item("Secret/mirror", &[], Value::Null),
        item("Secret/unrelated", &[], Value::Null),
        item("ByoHost/free", &[], json!({})),
        item("ByoHost/orphaned", &[], orphaned),
    ];
    [cluster("a"), cluster("a-b"), common].concat()
}

fn with_fate(plan: &Plan, wanted: MoveAction) -> BTreeSet<&str> {
    plan.iter().filter(|(_, action)| *action == wanted).map(|(item, _)| item.uid()).collect()
}

const LIBRARY: [&str; 4] =
    ["ClusterClass/class", "ByoClusterTemplate/class", "ClusterResourceSet/cni", "ConfigMap/cni"];
const SHARED: [&str; 3] = ["OtherTemplate/both", "Secret/login", "Secret/mirror"];

#[test]
fn a_cluster_takes_its_own_and_copies_what_is_shared() {
    let items = namespace();
    for name in ["a", "a-b"] {
        let (plan, own) = (Graph::new(&items).plan("n", &[name]), cluster(name));
        assert_eq!(with_fate(&plan, MoveAction::Move), own.iter().map(Item::uid).collect());
        assert_eq!(with_fate(&plan, MoveAction::Copy), LIBRARY.into_iter().chain(SHARED).collect());
    }
}

#[test]
fn what_only_moving_clusters_share_moves_with_them() {
    let items = namespace();
    let plan = Graph::new(&items).plan("n", &["a", "a-b"]);
    assert_eq!(with_fate(&plan, MoveAction::Copy), LIBRARY.into());
    assert!(with_fate(&plan, MoveAction::Move).is_superset(&SHARED.into()));
    assert_eq!(plan.len(), items.len() - ["Secret/unrelated", "ByoHost/free", "ByoHost/orphaned"].len());
}

#[test]
fn a_reference_from_outside_keeps_a_secret_but_never_a_cluster() {
    let spec = json!({"clusterRef": {"kind": "Cluster", "name": "a"}, "caSecretName": "a-ca"});
    let items = [namespace(), vec![item("Addon/watcher", &[], spec)]].concat();
    let plan = Graph::new(&items).plan("n", &["a"]);
    assert!(with_fate(&plan, MoveAction::Copy).contains("Secret/a-ca"));
    assert!(with_fate(&plan, MoveAction::Move).contains("Cluster/a"));
}

#[test]
fn what_is_labelled_for_clusterctl_is_copied_and_each_cluster_takes_its_own_part_of_it() {
    let labelled = |name: &str, owners: &[&str], key: &str, value: &str| {
        let mut item = item(name, owners, json!({}));
        item.object.metadata.labels = Some([(key.into(), value.into())].into());
        item
    };
    let more = vec![
        item("HelmChartProxy/cni", &[], json!({})),
        labelled("HelmReleaseProxy/a", &["HelmChartProxy/cni"], names::CLUSTER_NAME, "a"),
        labelled("HelmReleaseProxy/a-b", &["HelmChartProxy/cni"], names::CLUSTER_NAME, "a-b"),
        labelled("ConfigMap/labelled", &[], crate::ctl::moving::item::MOVE, ""),
    ];
    let plan = Graph::new(&[namespace(), more].concat()).plan("n", &["a"]);
    assert!(with_fate(&plan, MoveAction::Copy).is_superset(&["HelmChartProxy/cni", "ConfigMap/labelled"].into()));
    assert!(with_fate(&plan, MoveAction::Move).contains("HelmReleaseProxy/a"));
    assert!(plan.iter().all(|(item, _)| item.uid() != "HelmReleaseProxy/a-b"));
}

#[test]
fn a_hosted_control_plane_is_known_by_its_status_or_by_having_no_machine() {
    let is_refused = |has_machine: bool, status: Value| {
        let mut items = cluster("a");
        items[0].object.data["spec"]["controlPlaneRef"] = json!({"kind": "OtherControlPlane", "name": "a"});
        items[1].object.data["status"] = status;
        items[2].object.metadata.labels = has_machine.then(|| [(names::CONTROL_PLANE.into(), String::new())].into());
        !crate::ctl::moving::checks::hosted_control_planes(&Graph::new(&items).plan("n", &["a"])).is_empty()
    };
    assert!(!is_refused(true, json!({})) && is_refused(false, json!({})));
    assert!(is_refused(true, json!({"externalManagedControlPlane": true})));
}

#[test]
fn owners_come_first_and_hosts_last_and_a_cycle_ends() {
    let cycle = vec![item("Thing/x", &["Thing/y"], json!({})), item("Thing/y", &["Thing/x"], json!({}))];
    let items = [cycle, namespace()].concat();
    let waves = waves(&items);
    let wave_of = |uid: &str| waves.iter().position(|wave| wave.iter().any(|item| item.uid() == uid)).unwrap();
    for item in &items[2..] {
        assert!(item.owners().iter().all(|owner| wave_of(&owner.uid) < wave_of(item.uid())), "{item}");
        assert_eq!(item.is_host(), wave_of(item.uid()) == waves.len() - 1, "{item}");
    }
    assert!(wave_of("ClusterClass/class") < wave_of("Cluster/a") && wave_of("Cluster/a") < wave_of("Secret/a-ca"));
    assert_eq!(waves.concat().len(), items.len());
}
