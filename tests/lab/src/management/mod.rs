//! A management cluster with Cluster API and this provider, installed by the real clusterctl.

mod audit;
mod control_plane;
mod controller;
mod hosted;
mod pki;
mod services;

use std::fs;
use std::net::SocketAddr;
use std::path::{Path, PathBuf};

use anyhow::{Result, ensure};
use futures::future::try_join_all;
use kube::Client;
use serde_json::json;

pub use self::audit::Write;
use self::control_plane::ControlPlane;
pub use self::controller::Controller;
pub use self::hosted::HostedControlPlane;
pub use self::pki::Credentials;
use self::services::ServiceProxy;
use crate::kubernetes::{api, apply, each};
use crate::process::{self, Daemon, Run};
use crate::{eventually, paths};

/// Cluster API's providers: the name of the binary and of the repository's directory, clusterctl's name, type and file.
const CLUSTER_API: [(&str, &str, &str, &str); 3] = [
    ("cluster-api", "cluster-api", "CoreProvider", "core"),
    ("bootstrap-kubeadm", "kubeadm", "BootstrapProvider", "bootstrap"),
    ("control-plane-kubeadm", "kubeadm", "ControlPlaneProvider", "control-plane"),
];

/// How a [`Management`] differs from the usual one. Write flags as `--flag=value`; each replaces one of its name.
#[derive(Clone, Default)]
pub struct Options {
    pub manager_args: Vec<String>,
    /// Cluster API v1.8, which serves only v1beta1, with its own clusterctl.
    pub old_core: bool,
    /// Cluster API v1.4 on Kubernetes 1.25, from `hack/tools.sh oldest`.
    pub oldest: bool,
    /// Turns on the feature gates for updates in place, and lets Cluster API call runtime extensions.
    pub in_place_gates: bool,
    /// Like EKS: no bootstrap tokens, no signer, and TokenRequests of a day at most. Hosts get ServiceAccounts.
    pub managed: bool,
    /// Leaves the manager stopped, for components that are another release's.
    pub manager_stopped: bool,
    /// Where clusterctl installs this provider, and with it Cluster API's.
    pub target_namespace: Option<String>,
    /// The components in a clusterctl repository other than `dist/`.
    pub components: Option<PathBuf>,
    /// With any, `helm install` with these arguments installs this provider, and clusterctl only Cluster API.
    pub helm_install: Vec<String>,
    pub kube_apiserver_args: Vec<String>,
    pub kube_controller_manager_args: Vec<String>,
}

/// A management cluster. Its processes end when it is dropped.
pub struct Management {
    manager: Controller,
    cluster_api: Vec<Controller>,
    controller_manager: tokio::sync::Mutex<Daemon>,
    clusterctl: Clusterctl,
    cluster: ControlPlane,
    options: Options,
    _services: ServiceProxy,
}

impl Management {
    pub async fn start(mut options: Options) -> Result<Self> {
        if options.managed {
            options.kube_apiserver_args.extend(control_plane::MANAGED_API_SERVER.map(String::from));
            options.kube_controller_manager_args.extend(control_plane::MANAGED_CONTROLLER_MANAGER.map(String::from));
        }
        let (tools, kubernetes, no_metrics) = match options {
            Options { oldest: true, .. } => ("oldest-cluster-api", paths::OLDEST_KUBERNETES, "--metrics-bind-addr=0"),
            Options { old_core: true, .. } => ("old-cluster-api", paths::KUBERNETES, "--diagnostics-address=0"),
            _ => ("cluster-api", paths::KUBERNETES, "--diagnostics-address=0"),
        };
        let tools = paths::tool(tools);
        ensure!(tools.exists(), "{} is missing; run the tests through `make`", tools.display());
        let cluster = ControlPlane::start(kubernetes, &options.kube_apiserver_args).await?;
        controller::stand_in_for_cert_manager(&cluster).await?;
        let clusterctl =
            Clusterctl::configure(&tools, &cluster, &options.components.clone().unwrap_or_else(paths::components))?;
        let target = options.target_namespace.iter().map(|namespace| format!("--target-namespace={namespace}"));
        let ours = options.helm_install.is_empty().then_some("--infrastructure=byoh");
        let gates = options.in_place_gates.to_string();
        clusterctl
            .run(&["init"])
            .args(ours)
            .args(target)
            .env("EXP_IN_PLACE_UPDATES", &gates)
            .env("EXP_RUNTIME_SDK", &gates)
            .env("BYOH_HOST_CREDENTIALS", if options.managed { "service-account" } else { "" })
            .ok()
            .await?;
        let services = ServiceProxy::start(cluster.client.clone()).await?;
        if cluster.is_oldest() {
            controller::inject_authority(&cluster).await?;
        }
        if ours.is_none() {
            crate::helm(&["install"]).args(&options.helm_install).env("KUBECONFIG", &cluster.kubeconfig).ok().await?;
        }

        // Started any earlier, its garbage collector would take half a minute to notice the new kinds.
        let controller_manager = cluster.start_controller_manager(&options.kube_controller_manager_args)?;
        let roles = api(&cluster.client, "rbac.authorization.k8s.io/v1", "ClusterRole", None);
        let aggregated = async || {
            for role in ["capi-aggregated-manager-role", "capi-kubeadm-control-plane-aggregated-manager-role"] {
                let filled = roles.get_opt(role).await?.is_none_or(|it| each(&it.data["rules"]).next().is_some());
                ensure!(filled, "{role} has no rules");
            }
            Ok(())
        };
        controller_manager.until("Cluster API's roles are aggregated", aggregated).await?;

        let cluster_api = try_join_all(CLUSTER_API.map(async |(provider, ..)| {
            // Outside a pod they cannot tell in which namespace to elect a leader.
            let args = ["--leader-elect=false", no_metrics].map(String::from);
            let controller = Controller::prepare(&cluster, provider, tools.join(provider)).await?.customise(&args);
            let controller = controller.with_env(services.variables());
            controller.start(&[]).await?;
            anyhow::Ok(controller)
        }));
        let manager = async {
            if options.in_place_gates {
                controller::publish_authority(&cluster).await?;
            }
            let manager = prepare_manager(&cluster, &options).await?;
            if !options.manager_stopped {
                manager.start(&[]).await?;
            }
            Ok(manager)
        };
        let (cluster_api, manager) = futures::try_join!(cluster_api, manager)?;
        Ok(Self {
            manager,
            cluster_api,
            controller_manager: controller_manager.into(),
            clusterctl,
            cluster,
            options,
            _services: services,
        })
    }

    /// This provider's manager.
    pub fn manager(&self) -> &Controller {
        &self.manager
    }

    /// Cluster API's three managers.
    pub fn cluster_api(&self) -> &[Controller] {
        &self.cluster_api
    }

    /// Starts one more replica of the manager. It stays an endpoint of the webhooks' Service even when it is stopped.
    pub async fn add_manager(&self, args: &[&str]) -> Result<Controller> {
        let manager = prepare_manager(&self.cluster, &self.options).await?;
        manager.start(args).await?;
        Ok(manager)
    }

    /// [`Self::add_manager`] with another release's binary.
    pub async fn add_manager_from(&self, program: PathBuf, args: &[&str]) -> Result<Controller> {
        let manager = Controller::prepare(&self.cluster, "infrastructure-byoh", program).await?;
        manager.start(args).await?;
        Ok(manager)
    }

    /// Kills the API server, and starts it again once `meanwhile` has ended.
    pub async fn restart_api_server(&self, meanwhile: impl Future<Output = ()>) -> Result<()> {
        self.cluster.restart_api_server(meanwhile).await
    }

    pub async fn back_up_etcd(&self) -> Result<()> {
        self.cluster.back_up_etcd().await
    }

    /// Restores the last backup. It restarts Kubernetes' and Cluster API's controllers, as Kubernetes' manual says, and
    /// leaves our manager and the agents to find out for themselves.
    pub async fn restore_etcd(&self) -> Result<()> {
        let (mut controller_manager, mut restored) = (self.controller_manager.lock().await, Ok(()));
        controller_manager.signal(nix::sys::signal::Signal::SIGKILL);
        try_join_all(self.cluster_api.iter().map(Controller::kill)).await?;
        self.cluster.restart_api_server(async { restored = self.cluster.restore_etcd().await }).await?;
        *controller_manager = self.cluster.start_controller_manager(&self.options.kube_controller_manager_args)?;
        try_join_all(self.cluster_api.iter().map(|controller| controller.start(&[]))).await?;
        restored
    }

    /// An administrator's client.
    pub fn client(&self) -> Client {
        self.cluster.client.clone()
    }

    /// An administrator's kubeconfig, which works from hosts and controllers too.
    pub fn kubeconfig(&self) -> &Path {
        &self.cluster.kubeconfig
    }

    /// The text of a kubeconfig with a client certificate for any user.
    pub fn kubeconfig_for(&self, user: &str, group: Option<&str>) -> Result<String> {
        self.cluster.authority.kubeconfig_for_user(self.server(), user, group)
    }

    /// The API server's URL.
    pub fn server(&self) -> &str {
        &self.cluster.server
    }

    pub fn address(&self) -> SocketAddr {
        (self.cluster.port.address, 6443).into()
    }

    /// The PEM of the authority behind the API server, its clients and the webhooks.
    pub fn ca(&self) -> String {
        self.cluster.authority.credentials().certificate
    }

    /// A server's certificate from that authority.
    pub fn issue_certificate(&self, names: &[&str]) -> Result<Credentials> {
        self.cluster.authority.issue("server", None, names.iter().map(ToString::to_string).collect())
    }

    /// Every write request so far, oldest first.
    pub fn writes(&self) -> Result<Vec<Write>> {
        let mut requests = self.cluster.requests()?;
        requests.retain(|request| !["get", "list", "watch"].contains(&request.verb.as_str()));
        Ok(requests)
    }

    /// Their reads too. A watch that is refused is missing.
    pub fn requests_of_agents(&self) -> Result<Vec<Write>> {
        let mut requests = self.cluster.requests()?;
        requests.retain(|request| request.user.starts_with("byoh:agent:"));
        Ok(requests)
    }

    /// Creates a namespace whose name starts with `prefix`, and returns the name.
    pub async fn namespace(&self, prefix: &str) -> Result<String> {
        let name = paths::unique(prefix);
        apply(&self.cluster.client, json!({"apiVersion": "v1", "kind": "Namespace", "metadata": {"name": name}}))
            .await?;
        Ok(name)
    }

    pub fn kubectl(&self, args: &[&str]) -> Run {
        self.clusterctl.as_admin(&paths::kubernetes_tool("kubectl")).args(args)
    }

    pub fn clusterctl(&self, args: &[&str]) -> Run {
        self.clusterctl.run(args)
    }

    /// With a configuration that names only Cluster API's own repositories.
    pub fn clusterctl_without_our_entry(&self, args: &[&str]) -> Result<Run> {
        let mut config = self.clusterctl.config.clone();
        config["providers"] = json!(config["providers"].as_array().map(|providers| &providers[1..]));
        let file = paths::scratch("clusterctl")?.join("clusterctl.yaml");
        fs::write(&file, config.to_string())?;
        Ok(self.clusterctl.run(args).args(["--config".as_ref(), file.as_os_str()]))
    }

    pub fn helm(&self, args: &[&str]) -> Run {
        crate::helm(args).env("KUBECONFIG", self.kubeconfig())
    }

    pub fn byohctl(&self, args: &[&str]) -> Run {
        // If it is not built, running it says so.
        self.clusterctl.as_admin(&paths::binary("byohctl").unwrap_or_else(|_| "./byohctl".into())).args(args)
    }

    /// A bash script, run as an operator would run it: with kubectl, clusterctl and byohctl on its PATH.
    pub fn shell(&self, script: &str) -> Result<Run> {
        let binaries = [paths::kubernetes_tool("kubectl"), self.clusterctl.program.clone(), paths::binary("byohctl")?];
        let directories = binaries.iter().filter_map(|binary| binary.parent()).map(Path::to_owned);
        let path = std::env::join_paths(directories.chain(std::env::split_paths(paths::SYSTEM_PATH)))?;
        Ok(self.clusterctl.as_admin("bash".as_ref()).env("PATH", path).args(["-euo", "pipefail", "-c", script]))
    }

    /// `kubectl apply` of these manifests.
    pub async fn apply(&self, namespace: &str, manifests: &str) -> Result<()> {
        self.kubectl(&["apply", "-n", namespace, "-f", "-"]).stdin(manifests).ok().await.map(drop)
    }

    /// A bootstrap kubeconfig for hosts of this namespace, from `byohctl token create`.
    pub async fn bootstrap_kubeconfig(&self, namespace: &str) -> Result<String> {
        self.byohctl(&["token", "create", "-n", namespace, "--server", self.server()]).ok().await
    }

    /// The text of a workload cluster's kubeconfig, once Cluster API has written it.
    pub async fn workload_kubeconfig(&self, namespace: &str, cluster: &str) -> Result<String> {
        let secrets = kube::Api::<k8s_openapi::api::core::v1::Secret>::namespaced(self.client(), namespace);
        let name = format!("{cluster}-kubeconfig");
        let secret = eventually(&format!("the Secret {name} exists"), async || Ok(secrets.get(&name).await?)).await?;
        Ok(String::from_utf8(secret.data.unwrap_or_default().remove("value").unwrap_or_default().0)?)
    }
}

async fn prepare_manager(cluster: &ControlPlane, options: &Options) -> Result<Controller> {
    let manager =
        Controller::prepare(cluster, "infrastructure-byoh", paths::binary("byoh-controller-manager")?).await?;
    Ok(manager.customise(&options.manager_args))
}

/// clusterctl, with a home directory whose configuration names only local repositories.
struct Clusterctl {
    program: PathBuf,
    config: serde_json::Value,
    home: PathBuf,
    kubeconfig: PathBuf,
}

impl Clusterctl {
    fn configure(tools: &Path, cluster: &ControlPlane, components: &Path) -> Result<Self> {
        let mut providers = vec![json!({"name": "byoh", "type": "InfrastructureProvider", "url": components})];
        providers.extend(CLUSTER_API.map(|(directory, name, kind, file)| {
            let url = tools.join(format!("repository/{directory}/latest/{file}-components.yaml"));
            json!({"name": name, "type": kind, "url": url})
        }));
        let config =
            json!({"providers": providers, "CLUSTER_TOPOLOGY": "true", "CLUSTERCTL_DISABLE_VERSIONCHECK": "true"});
        let home = cluster.directory.join("home");
        let directory = home.join(if cluster.is_oldest() { ".cluster-api" } else { ".config/cluster-api" });
        fs::create_dir_all(&directory)?;
        fs::write(directory.join("clusterctl.yaml"), config.to_string())?;
        Ok(Self { program: tools.join("clusterctl"), config, home, kubeconfig: cluster.kubeconfig.clone() })
    }

    fn run(&self, args: &[&str]) -> Run {
        self.as_admin(&self.program).args(args).env("GOGC", "400")
    }

    fn as_admin(&self, program: &Path) -> Run {
        Run::new(process::command(program)).env("HOME", &self.home).env("KUBECONFIG", &self.kubeconfig)
    }
}

/// `args`, less the flags that `overrides` names again, followed by those.
fn with_overrides(args: &[String], overrides: &[String]) -> Vec<String> {
    let kept = |arg: &&String| !overrides.iter().any(|other| other.split('=').next() == arg.split('=').next());
    args.iter().filter(kept).chain(overrides).cloned().collect()
}
