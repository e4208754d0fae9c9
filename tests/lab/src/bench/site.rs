//! One namespace of hosts and machines, for which the benchmark plays the agents and Cluster API.

use std::ops::Range;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use byoh_lab::{Management, Options, Write, api, apply, eventually, http_get};
use futures::{StreamExt, TryStreamExt, stream};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::MicroTime;
use k8s_openapi::jiff::Timestamp;
use kube::Client;
use kube::api::{DeleteParams, ListParams, Patch, PatchParams};
use serde_json::{Value, json};

pub const NAMESPACE: &str = "default";
pub const OURS: &str = "infrastructure.cluster.x-k8s.io/v1beta1";
pub const CORE: &str = "cluster.x-k8s.io/v1beta2";
pub const MANAGER: &str = "system:serviceaccount:byoh-system:byoh-controller-manager";
pub const CLIENTS: usize = 8;
const GROUP: &str = "infrastructure.cluster.x-k8s.io";
const LEASES: &str = "coordination.k8s.io/v1";
const CLUSTER: &str = "bench";
/// Hosts send heartbeats only when those are being measured.
const OFFLINE_AFTER_SECONDS: u32 = 3600;
/// A manager that has ended no pass for this long may be done.
const QUIET: Duration = Duration::from_secs(1);
const LONGEST_WORK: Duration = Duration::from_secs(3600);

pub struct Site {
    pub management: Management,
    pub admin: Client,
}

pub fn host_name(number: u32) -> String {
    format!("host-{number:05}.dc1.example.org")
}

pub fn machine_name(number: u32) -> String {
    format!("{CLUSTER}-md-0-7xk2p-{number:05}")
}

/// The URL of a kind's objects, or with `/name` appended of one.
pub fn path(api_version: &str, rest: &str) -> String {
    format!("/apis/{api_version}/namespaces/{NAMESPACE}/{rest}")
}

/// Does the work for each number, [`CLIENTS`] at a time.
pub async fn each(numbers: Range<u32>, work: impl AsyncFn(u32) -> Result<()>) -> Result<()> {
    stream::iter(numbers).map(|number| work(number)).buffer_unordered(CLIENTS).try_collect().await
}

/// Leaves the answer undecoded, so that the benchmark takes little from the processors that it shares.
pub async fn send(client: &Client, method: &str, path: &str, media_type: &str, body: String) -> Result<String> {
    let request = http::Request::builder().method(method).uri(path).header("Content-Type", media_type);
    client.request_text(request.body(body.into_bytes())?).await.with_context(|| format!("{method} {path}"))
}

pub async fn patch(client: &Client, path: &str, patch: Value) -> Result<()> {
    send(client, "PATCH", path, "application/merge-patch+json", patch.to_string()).await.map(drop)
}

pub async fn heartbeat(client: &Client, host: u32) -> Result<()> {
    let spec = json!({"holderIdentity": host_name(host), "renewTime": MicroTime(Timestamp::now())});
    patch(client, &path(LEASES, &format!("leases/byoh-host-{}", host_name(host))), json!({"spec": spec})).await
}

impl Site {
    /// A management cluster with one workload cluster, and no controllers of Cluster API's to compete with ours.
    pub async fn start() -> Result<Self> {
        let manager_args = vec![format!("--host-offline-after={OFFLINE_AFTER_SECONDS}s")];
        Self::start_with(Options { manager_args, ..Options::default() }).await
    }

    pub async fn start_with(options: Options) -> Result<Self> {
        let management = Management::start(options).await?;
        let site = Self { admin: management.client(), management };
        site.stop_cluster_api().await?;
        site.add_cluster().await?;
        Ok(site)
    }

    async fn stop_cluster_api(&self) -> Result<()> {
        let theirs = ListParams::default().labels("cluster.x-k8s.io/provider!=infrastructure-byoh");
        for kind in ["ValidatingWebhookConfiguration", "MutatingWebhookConfiguration"] {
            let webhooks = api(&self.admin, "admissionregistration.k8s.io/v1", kind, None);
            webhooks.delete_collection(&DeleteParams::default(), &theirs).await?;
        }
        // The API server caches every version, and the others would need Cluster API to convert to them.
        let definitions = api(&self.admin, "apiextensions.k8s.io/v1", "CustomResourceDefinition", None);
        for name in ["clusters.cluster.x-k8s.io", "machines.cluster.x-k8s.io"] {
            let definition = definitions.get(name).await?.data;
            let stored =
                definition["spec"]["versions"].as_array().into_iter().flatten().find(|it| it["storage"] == true);
            let alone = Patch::Merge(json!({"spec": {"versions": [stored], "conversion": null}}));
            definitions.patch(name, &PatchParams::default(), &alone).await?;
        }
        for controller in self.management.cluster_api() {
            controller.kill().await?;
        }
        Ok(())
    }

    async fn add_cluster(&self) -> Result<()> {
        let labels = json!({"cluster.x-k8s.io/cluster-name": CLUSTER});
        let kubeconfig = self.management.kubeconfig_for("workload", Some("system:masters"))?;
        let secret = json!({
            "apiVersion": "v1", "kind": "Secret", "type": "cluster.x-k8s.io/secret", "stringData": {"value": kubeconfig},
            "metadata": {"name": format!("{CLUSTER}-kubeconfig"), "namespace": NAMESPACE, "labels": labels},
        });
        apply(&self.admin, secret).await?;

        let endpoint = json!({"host": self.management.address().ip(), "port": 6443});
        let reference = json!({"apiGroup": GROUP, "kind": "ByoCluster", "name": CLUSTER});
        let spec = json!({"controlPlaneEndpoint": endpoint, "infrastructureRef": reference});
        let create = async || self.create(CORE, "Cluster", json!({"name": CLUSTER}), &spec).await;
        let owner = eventually("Cluster API's webhooks are out of the way", create).await?;
        let metadata = json!({"name": CLUSTER, "ownerReferences": [owner]});
        self.create(OURS, "ByoCluster", metadata, &json!({"controlPlaneEndpoint": endpoint})).await?;
        let initialized = json!({
            "type": "ControlPlaneInitialized", "status": "True", "reason": "Initialized", "message": "",
            "lastTransitionTime": "2026-01-01T00:00:00Z",
        });
        let status = json!({"initialization": {"infrastructureProvisioned": true}, "conditions": [initialized]});
        patch(&self.admin, &path(CORE, &format!("clusters/{CLUSTER}/status")), json!({"status": status})).await
    }

    /// Returns an owner reference to the new object.
    async fn create(&self, api_version: &str, kind: &str, metadata: Value, spec: &Value) -> Result<Value> {
        let object = json!({"apiVersion": api_version, "kind": kind, "metadata": metadata, "spec": spec});
        let objects = path(api_version, &format!("{}s", kind.to_lowercase()));
        let created = send(&self.admin, "POST", &objects, "application/json", object.to_string()).await?;
        let uid = &serde_json::from_str::<Value>(&created)?["metadata"]["uid"];
        Ok(json!({"apiVersion": api_version, "kind": kind, "name": metadata["name"], "uid": uid}))
    }

    /// Adds hosts that have enrolled, reported and sent a heartbeat, and has a new manager take them up all at once.
    pub async fn add_hosts(&self, numbers: Range<u32>) -> Result<()> {
        // Meanwhile it serves only the webhooks, which saves a status for each step of each host.
        self.restart_manager(&["--namespace=byoh-system"]).await?;
        let report: Value = serde_json::from_str(include_str!("report.json"))?;
        each(numbers.clone(), async |number| self.add_host(number, report.clone()).await).await?;
        self.restart_manager(&[]).await?;
        self.until_done(("byohosts", r#""reason":"HeartbeatReceived""#), numbers.end).await
    }

    async fn add_host(&self, number: u32, mut report: Value) -> Result<()> {
        let name = host_name(number);
        let labels =
            json!({"topology.kubernetes.io/zone": format!("rack-{}", number % 40), "slot": number.to_string()});
        let spec = json!({"identity": {"keyFingerprint": fingerprint(number)}});
        let owner = self.create(OURS, "ByoHost", json!({"name": name, "labels": labels}), &spec).await?;

        report["agent"]["machineID"] = format!("{number:032x}").into();
        let status = path(OURS, &format!("byohosts/{name}/status?fieldManager=byoh-hostagent"));
        let object = json!({"apiVersion": OURS, "kind": "ByoHost", "status": report});
        send(&self.admin, "PATCH", &status, "application/apply-patch+yaml", object.to_string()).await?;

        let labels = json!({"byoh.infrastructure.cluster.x-k8s.io/host-access": ""});
        let metadata = json!({"name": format!("byoh-host-{name}"), "labels": labels, "ownerReferences": [owner]});
        let spec = json!({"leaseDurationSeconds": OFFLINE_AFTER_SECONDS, "renewTime": MicroTime(Timestamp::now())});
        self.create(LEASES, "Lease", metadata, &spec).await.map(drop)
    }

    /// A client with a certificate of this host's own, which RBAC treats as it does an agent's.
    pub async fn as_host(&self, number: u32) -> Result<Client> {
        let user = format!("byoh:agent:{NAMESPACE}:{}:{}", host_name(number), fingerprint(number));
        byoh_lab::client(&self.management.kubeconfig_for(&user, Some("byoh:agents"))?).await
    }

    /// Adds a Machine that has its bootstrap data, then its ByoMachine with this spec.
    pub async fn add_machine(&self, name: &str, spec: &Value) -> Result<()> {
        let labels = json!({
            "cluster.x-k8s.io/cluster-name": CLUSTER,
            "cluster.x-k8s.io/deployment-name": format!("{CLUSTER}-md-0"),
            "cluster.x-k8s.io/set-name": format!("{CLUSTER}-md-0-7xk2p"),
            "machine-template-hash": "2817429841-7xk2p",
        });
        let core = json!({
            "clusterName": CLUSTER,
            "version": format!("v{}", byoh_lab::KUBERNETES),
            "bootstrap": {"dataSecretName": name},
            "infrastructureRef": {"apiGroup": GROUP, "kind": "ByoMachine", "name": name},
        });
        let owner = self.create(CORE, "Machine", json!({"name": name, "labels": labels}), &core).await?;
        let annotations = json!({
            "cluster.x-k8s.io/cloned-from-name": format!("{CLUSTER}-md-0"),
            "cluster.x-k8s.io/cloned-from-groupkind": format!("ByoMachineTemplate.{GROUP}"),
        });
        let metadata = json!({"name": name, "labels": labels, "annotations": annotations, "ownerReferences": [owner]});
        self.create(OURS, "ByoMachine", metadata, spec).await.map(drop)
    }

    pub async fn add_machines(&self, numbers: Range<u32>) -> Result<()> {
        each(numbers, async |number| self.add_machine(&machine_name(number), &json!({})).await).await
    }

    pub async fn get(&self, rest: &str) -> Result<String> {
        send(&self.admin, "GET", &path(OURS, rest), "application/json", String::new()).await
    }

    pub async fn restart_manager(&self, args: &[&str]) -> Result<()> {
        self.management.manager().stop().await?;
        self.management.manager().start(args).await
    }

    /// The passes that the manager has ended since it started.
    pub async fn passes(&self) -> Result<u32> {
        let metrics = http_get(self.management.manager().address(8080), "/metrics").await?;
        let counters = metrics.lines().filter(|line| line.starts_with("byoh_reconciles_total{"));
        Ok(counters.filter_map(|line| line.rsplit(' ').next()).map(str::parse::<u32>).sum::<Result<u32, _>>()?)
    }

    /// Waits until the manager has worked and then been quiet. Returns when its last pass ended.
    pub async fn until_quiet(&self) -> Result<Instant> {
        self.until_quiet_for(QUIET).await
    }

    pub async fn until_quiet_for(&self, quiet: Duration) -> Result<Instant> {
        let (start, mut looks) = (Instant::now(), tokio::time::interval(QUIET / 20));
        let (mut passes, mut changed) = (0, start);
        while passes == 0 || changed.elapsed() < quiet {
            ensure!(start.elapsed() < LONGEST_WORK, "the manager does not settle");
            looks.tick().await;
            let now = self.passes().await?;
            if now != passes {
                (passes, changed) = (now, Instant::now());
            }
        }
        Ok(changed)
    }

    /// Waits until the manager is quiet, with `text` in as many objects of a kind as are wanted.
    pub async fn until_done(&self, (plural, text): (&str, &str), wanted: u32) -> Result<()> {
        // A list would take from the time of a manager that is still at work.
        self.until_quiet().await?;
        let done = async || {
            let found = self.get(plural).await?.matches(text).count();
            ensure!(found == usize::try_from(wanted)?, "{found} do");
            Ok(())
        };
        eventually(&format!("{wanted} {plural} have {text}"), done).await?;
        self.until_quiet().await.map(drop)
    }

    pub async fn until_claimed(&self, claims: u32) -> Result<()> {
        self.until_done(("byohosts", r#""phase":"Provisioning""#), claims).await?;
        self.until_done(("byomachines", r#""type":"Hostname""#), claims).await
    }

    /// The time for so many changes of one field in the hosts' status. It stops the manager.
    pub async fn plain_patches(&self, patches: u32, hosts: u32) -> Result<Duration> {
        self.management.manager().stop().await?;
        let start = Instant::now();
        let change = async |number: u32| {
            let status = path(OURS, &format!("byohosts/{}/status", host_name(number % hosts)));
            patch(&self.admin, &status, json!({"status": {"agentVersion": format!("v0.7.{number}-bench")}})).await
        };
        each(0..patches, change).await?;
        Ok(start.elapsed())
    }

    /// How many writes of anyone's the API server has accepted in that time. Reviews store nothing, and do not count.
    pub fn stored_writes(&self, start: Timestamp, end: Timestamp) -> Result<u32> {
        let counts =
            |it: &&Write| (start..end).contains(&it.received) && it.code < 300 && !it.resource.ends_with("reviews");
        Ok(self.management.writes()?.iter().filter(counts).count().try_into()?)
    }

    /// What the manager has written since then, or tried to, apart from its own Lease.
    pub fn writes_since(&self, start: Timestamp) -> Result<Vec<Write>> {
        let mut writes = self.management.writes()?;
        let renews_lead = |write: &Write| write.resource == "leases" && write.namespace != NAMESPACE;
        writes.retain(|write| write.user == MANAGER && write.received >= start && !renews_lead(write));
        Ok(writes)
    }
}

/// Only the approver compares it with a key.
fn fingerprint(host: u32) -> String {
    format!("{host:064x}")
}
