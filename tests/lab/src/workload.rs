//! A cluster made from our template, on real hosts.

use std::fs;
use std::net::{Ipv4Addr, SocketAddr};
use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Result, ensure};
use kube::api::{DynamicObject, ListParams};
use kube::{Client, ResourceExt};
use serde_json::{Value, json};
use tokio::sync::OnceCell;

use crate::kubernetes::{self, api, is, text};
use crate::network::{self, POD_CIDR, http_get};
use crate::wait::IS_EMULATED;
use crate::{Guest, Management, Mirror, NEWEST_KUBERNETES, REGISTRY, Run, eventually_within, paths};

/// Several runs of kubeadm may follow one another.
const TIMEOUT: Duration = Duration::from_secs(600);
const TIMEOUT_WITH_A_GUEST: Duration = Duration::from_secs(1800);
/// As in `workload.yaml`.
const HELLO_PORT: u16 = 30080;

/// What `clusterctl generate cluster` has no flag for.
#[derive(Default)]
pub struct Shape<'a> {
    /// By default a new virtual IP.
    pub endpoint: Option<Ipv4Addr>,
    pub upgrade_strategy: &'a str,
    pub is_emulated: bool,
}

/// A workload cluster.
pub struct Workload<'a> {
    management: &'a Management,
    namespace: String,
    name: String,
    endpoint: Ipv4Addr,
    kubeconfig: PathBuf,
    client: OnceCell<Client>,
    timeout: Duration,
}

impl<'a> Workload<'a> {
    /// A cluster of the default flavor, with one control-plane machine. It does not wait.
    pub async fn create(
        management: &'a Management,
        namespace: &str,
        name: &str,
        kubernetes: &str,
        workers: usize,
    ) -> Result<Self> {
        let flags = [&*format!("--worker-machine-count={workers}")];
        Self::generate(management, namespace, name, kubernetes, &flags, Shape::default()).await
    }

    /// A cluster of the air-gap flavor, with three control-plane machines and no worker.
    pub async fn create_highly_available(
        management: &'a Management,
        namespace: &str,
        name: &str,
        kubernetes: &str,
    ) -> Result<Self> {
        let flags = ["--flavor=air-gap", "--control-plane-machine-count=3"];
        Self::generate(management, namespace, name, kubernetes, &flags, Shape::default()).await
    }

    /// A cluster of the single-node flavor, named after the guest.
    pub async fn create_on(
        guest: &Guest,
        management: &'a Management,
        namespace: &str,
        kubernetes: &str,
    ) -> Result<Self> {
        let shape = Shape { endpoint: Some(guest.address()), is_emulated: true, ..Shape::default() };
        Self::generate(management, namespace, guest.name(), kubernetes, &["--flavor=single-node"], shape).await
    }

    /// Applies what `clusterctl generate cluster` makes with these flags. See [`adapt`] for what it changes.
    pub async fn generate(
        management: &'a Management,
        namespace: &str,
        name: &str,
        kubernetes: &str,
        flags: &[&str],
        shape: Shape<'_>,
    ) -> Result<Self> {
        let endpoint = shape.endpoint.map_or_else(network::new_endpoint, Ok)?;
        // One for all clusters, since hosts cache files by their address.
        static MIRROR: OnceCell<Mirror> = OnceCell::const_new();
        let mirror = MIRROR.get_or_try_init(Mirror::start).await?;
        let manifests = management
            .clusterctl(&["generate", "cluster", name, "--target-namespace", namespace])
            .args([format!("--kubernetes-version=v{kubernetes}")])
            .args(flags)
            .env("CONTROL_PLANE_ENDPOINT_IP", endpoint.to_string())
            .env("INSTALLER_MIRROR", mirror.url())
            .env("UPGRADE_STRATEGY", shape.upgrade_strategy)
            .env("POD_CIDR", POD_CIDR)
            .env("IMAGE_REPOSITORY", REGISTRY)
            .env("REGISTRY_URL", format!("http://{REGISTRY}"))
            .env("KUBE_VIP_IMAGE", format!("{REGISTRY}/kube-vip:stand-in"))
            .ok()
            .await?;
        let mut objects: Vec<Value> = serde_saphyr::from_multiple(&manifests)?;
        for object in &mut objects {
            adapt(object, mirror, kubernetes, shape.is_emulated || *IS_EMULATED)?;
        }
        management.apply(namespace, &json!({"apiVersion": "v1", "kind": "List", "items": objects}).to_string()).await?;
        Ok(Self {
            management,
            namespace: namespace.to_owned(),
            name: name.to_owned(),
            endpoint,
            kubeconfig: paths::scratch(name)?.join("kubeconfig"),
            client: OnceCell::new(),
            timeout: if shape.is_emulated { TIMEOUT_WITH_A_GUEST } else { TIMEOUT },
        })
    }

    /// Its API server.
    pub fn address(&self) -> SocketAddr {
        (self.endpoint, 6443).into()
    }

    /// An administrator's client. The first call waits for `kubeadm init`, and installs the pod network and `hello`.
    pub async fn client(&self) -> Result<Client> {
        self.client.get_or_try_init(|| self.connect()).await.cloned()
    }

    /// An administrator's kubeconfig, which exists once [`Self::client`] has returned.
    pub fn kubeconfig(&self) -> &std::path::Path {
        &self.kubeconfig
    }

    pub fn kubectl(&self, args: &[&str]) -> Run {
        self.management.kubectl(args).env("KUBECONFIG", &self.kubeconfig)
    }

    /// Waits until it has just `count` Nodes, all Ready and known to their Machines, and returns them.
    pub async fn wait_for_nodes(&self, count: usize) -> Result<Vec<DynamicObject>> {
        let nodes = api(&self.client().await?, "v1", "Node", None);
        let machines = api(&self.management.client(), "cluster.x-k8s.io/v1beta1", "Machine", Some(&self.namespace));
        let ours = ListParams::default().labels(&format!("cluster.x-k8s.io/cluster-name={}", self.name));
        self.until(&format!("{count} Nodes are Ready"), async || {
            let nodes = nodes.list(&ListParams::default()).await?.items;
            let seen: Vec<_> = nodes.iter().map(|node| (node.name_any(), is(node, "Ready"))).collect();
            ensure!(seen.len() == count && seen.iter().all(|(_, ready)| *ready), "Nodes, and whether Ready: {seen:?}");
            let machines = machines.list(&ours).await?.items;
            let phases: Vec<_> = machines.iter().map(|machine| text(&machine.data["status"]["phase"])).collect();
            ensure!(phases == vec!["Running"; count], "the Machines are {phases:?}");
            Ok(nodes)
        })
        .await
    }

    /// Waits until the namespace's hosts are in just these phases, in any order, and returns their names in this order.
    pub async fn wait_for_hosts(&self, phases: &[&str]) -> Result<Vec<String>> {
        let what = format!("the hosts are {phases:?}");
        self.until(&what, async || hosts_in(self.management, &self.namespace, phases).await).await
    }

    /// The answer of a pod on a worker, asked through the control plane's host and so across the pod network.
    pub async fn ask_a_pod(&self) -> Result<String> {
        self.until("a pod answers", async || http_get((self.endpoint, HELLO_PORT).into(), "/").await).await
    }

    /// The same pod's answer to itself, asked by its Service's name and so through CoreDNS and kube-proxy.
    pub async fn ask_a_service_by_name(&self) -> Result<String> {
        let ask = ["exec", "deployment/hello", "--", "timeout", "20", "wget", "-qO-", "http://hello.default.svc"];
        self.until("a Service answers by its name", async || self.kubectl(&ask).ok().await).await
    }

    async fn connect(&self) -> Result<Client> {
        let kubeconfig = self.management.workload_kubeconfig(&self.namespace, &self.name).await?;
        fs::write(&self.kubeconfig, &kubeconfig)?;
        let client = kubernetes::impatient_client(&kubeconfig).await?;
        let daemon_sets = api(&client, "apps/v1", "DaemonSet", Some("kube-system"));
        // kubeadm adds kube-proxy last.
        self.until("kubeadm init has ended", async || Ok(daemon_sets.get("kube-proxy").await?)).await?;
        let apply = || self.kubectl(&["apply", "--validate=false", "-f", "-"]).stdin(include_str!("workload.yaml"));
        self.until("the pod network is applied", async || apply().ok().await).await?;
        Ok(client)
    }

    /// Waits, and on failure adds what Cluster API and the hosts say.
    async fn until<T>(&self, what: &str, check: impl AsyncFnMut() -> Result<T>) -> Result<T> {
        match eventually_within(self.timeout, what, check).await {
            Ok(value) => Ok(value),
            Err(error) => {
                let cluster = self.management.clusterctl(&["describe", "cluster", &self.name, "-n", &self.namespace]);
                let hosts = self.management.kubectl(&["get", "byohosts,byomachines", "-o=wide", "-n", &self.namespace]);
                anyhow::bail!("{error:#}\n{}\n{}", cluster.await?.stdout, hosts.await?.stdout)
            }
        }
    }
}

/// Tells a flavor with no variable for it that the lab's registry speaks plain HTTP. The installer's versions stay its
/// defaults, but for the newest Kubernetes. An emulated control plane gets more time, and no leases to lose.
fn adapt(object: &mut Value, mirror: &Mirror, kubernetes: &str, is_emulated: bool) -> Result<()> {
    if object["kind"] == "K8sInstallerConfigTemplate" {
        let spec = &mut object["spec"]["template"]["spec"];
        if spec.get("registries").is_none() {
            spec["registries"] = mirror.installer_spec()["registries"].take();
        }
        if kubernetes == NEWEST_KUBERNETES {
            spec["pins"] = Mirror::newest_pins()?;
        }
    }
    if object["kind"] == "KubeadmControlPlane" && is_emulated {
        let spec = &mut object["spec"]["kubeadmConfigSpec"];
        for configuration in ["initConfiguration", "joinConfiguration"] {
            spec[configuration]["timeouts"] = json!({"controlPlaneComponentHealthCheckSeconds": 1200});
        }
        for component in ["controllerManager", "scheduler"] {
            let arguments = &mut spec["clusterConfiguration"][component]["extraArgs"];
            let no_lease = json!({"name": "leader-elect", "value": "false"});
            *arguments = kubernetes::each(arguments).cloned().chain([no_lease]).collect();
        }
    }
    Ok(())
}

/// The names of a namespace's hosts, if they are in just these phases, in this order.
pub(crate) async fn hosts_in(management: &Management, namespace: &str, phases: &[&str]) -> Result<Vec<String>> {
    let hosts = api(&management.client(), "infrastructure.cluster.x-k8s.io/v1beta1", "ByoHost", Some(namespace));
    let hosts = hosts.list(&ListParams::default()).await?.items;
    let seen: Vec<_> = hosts.iter().map(|host| (host.name_any(), text(&host.data["status"]["phase"]))).collect();
    let mut left = seen.clone();
    let mut take = |phase| Some(left.remove(left.iter().position(|host| host.1 == phase)?).0);
    let names: Vec<_> = phases.iter().filter_map(|phase| take(*phase)).collect();
    ensure!(names.len() == phases.len() && left.is_empty(), "they are {seen:?}");
    Ok(names)
}
