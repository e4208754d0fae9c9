//! Real management clusters and hosts, in private namespaces on one machine.
//!
//! A program calls [`enter`] first; the integration tests' `main` has done so. Everything below ends when it is dropped,
//! takes `&self`, and has an address on one private network. Every process logs under [`logs`], which is kept on failure.
//!
//! ```text
//! let management = Management::start(Options::default()).await?;   // tests share one: crate::shared().await?
//! let namespace = management.namespace("example").await?;
//! let token = management.bootstrap_kubeconfig(&namespace).await?;  // byohctl token create
//!
//! let host = StandInHost::boot("Node-1.Example.org").await?;
//! host.set_workload_cluster(management.kubeconfig())?;             // where its kubeadm creates the Node
//! host.set_hook(Hook::Before, "join", "until [ -e /lab/go ]; do sleep 0.1; done")?;
//! let agent = host.enroll(&token, &namespace, &["--skip-installation"]).await?;
//!
//! let hosts = api(&management.client(), "infrastructure.cluster.x-k8s.io/v1beta1", "ByoHost", Some(&namespace));
//! eventually("the host is Available", async || {
//!     let status = &hosts.get("node-1.example.org").await?.data["status"];
//!     ensure!(status["phase"] == "Available", "{status}");           // an error means "not yet"; the last is shown
//!     Ok(())
//! }).await?;
//! ```
//!
//! # Commands
//!
//! What runs a program returns a [`Run`]. Add `.stdin(text)`, `.env(name, value)` or `.args([..])`; then `.await?` gives
//! an [`Output`] (`status`, `stdout`, `stderr`), and `.ok().await?` gives standard output or fails with all it printed.
//!
//! # [`Management`]
//!
//! etcd, kube-apiserver, kube-controller-manager, Cluster API and our manager, installed from `dist/` by `clusterctl init`
//! and run under their own ServiceAccounts, with their webhooks. No pod runs, and no node controller.
//!
//! | | |
//! |---|---|
//! | [`Options`] | `manager_args`, `old_core`, `oldest`, `in_place_gates`, `manager_stopped`, `target_namespace`, `components`, `helm_install`, `kube_apiserver_args`, `kube_controller_manager_args`. Write flags as `--flag=value`; each replaces the usual one of its name |
//! | Access | `client()`, `kubeconfig()` (a path), `server()`, `ca()`, the same from hosts; `kubeconfig_for(user, Some(group))` gives text for [`client`] |
//! | Programs | `kubectl(&[..])`, `clusterctl(&[..])`, `byohctl(&[..])`, `helm(&[..])`, `shell(script)` |
//! | Shortcuts | `namespace(prefix)`, `apply(namespace, yaml)`, `bootstrap_kubeconfig(namespace)`, `workload_kubeconfig(namespace, cluster)` |
//! | `writes()` | The audit log: a [`Write`] with `user`, `verb`, `resource`, `subresource`, `namespace`, `name` and `code` for each request |
//! | `manager()` | A [`Controller`]: `stop()` (SIGTERM; the exit status), `kill()`, `start(&[more flags])` (waits until ready), `signal(..)`, `is_running()`, `log()`, `webhook_address()`, `health_address()`, `address(port)`, `cert_dir()` |
//! | More | `restart_api_server(meanwhile)`; `add_manager(&[flags])` starts a replica of the Deployment as it is now, and a Controller's `remove()` ends one for good; `issue_certificate(&[names])?.write(directory)` renews a webhook's certificate |
//!
//! # Hosts
//!
//! Both kinds are a [`Host`]: `name()`, `address()`, `run(bash)`, `read(path)`, `write(path, text)`, `exists(path)`,
//! `set_connected(bool)`, `power_off()`, `power_on()`, `reboot()` and `reimage()`. Both come back from a `reboot` of their
//! own, and have `enroll(bootstrap_kubeconfig, namespace, &[more flags])`, which writes [`BOOTSTRAP_KUBECONFIG`] and starts the agent with
//! `--bootstrap-kubeconfig` and `--namespace`.
//!
//! A [`StandInHost`] (`boot(hostname)`) has no systemd, though `/run/systemd/system` exists, and scripts for `kubeadm` and
//! `systemctl`. Its Node is named after the host, so hosts that join one cluster need different names: see [`unique`].
//!
//! | | |
//! |---|---|
//! | Agent | `enroll(..)`, `start_agent(&[all flags])`, `start_agent_as_nobody(..)` and `start_agent_under(&["env", "A=b"], ..)` return an [`Agent`]. None is restarted, not by a reboot either |
//! | [`Agent`] | `stop()` (SIGTERM) and `wait()` give `status` and `log`; `kill()`, `kill_with_children()`, `is_running()`, `log()` |
//! | kubeadm | `set_workload_cluster(path)`; `set_hook(Hook::Before or After, "join", bash)`, whose failure is kubeadm's; `remove_hook(..)`; `kubeadm_calls()`, `systemctl_calls()`. These, and the directory `/lab`, outlast reboots and new images |
//!
//! A [`RealHost`] (`boot(hostname, KUBERNETES)` or `boot_bare(hostname)`) runs systemd, containerd, kubelet and kubeadm, and
//! the agent as the shipped unit: `install_kubernetes(version)` also swaps versions; `agent_log()`. A bare one is for the
//! built-in installer, and `snapshot()` then `is_kept_by(&host)` shows what a claim has left on it.
//!
//! A [`Guest`] (`boot(hostname, spec)`) is no [`Host`], but a virtual machine with Debian's own kernel: `run(bash)`,
//! `reboot()`, `snapshot()`, and `Workload::create_on(..)` for a cluster of it alone.
//!
//! # Clusters on real hosts
//!
//! `Workload::create(&management, namespace, name, KUBERNETES, workers)` applies our template, with the lab's mirror;
//! `Workload::create_highly_available(..)` has three control planes. Then `wait_for_nodes(n)` (which
//! also installs the pod network), `ask_a_pod()`, `client()`, `kubeconfig()`, `kubectl(&[..])` and `wait_for_hosts(&[phases])`.
//! [`Story::run`] does it all from nothing, as `make demo` does. The control-plane address is held by a stand-in for
//! kube-vip in the template's static pod; like the real one, it leaves the address on a host where it is killed.
//!
//! # [`Mirror`]
//!
//! `Mirror::start()` serves both Kubernetes versions with the default containerd, runc, CNI plugins and crictl:
//! `url()`, `directory()`, `requests()`, and `installer_spec()` for a K8sInstallerConfig that installs from it.
//!
//! # Helpers
//!
//! [`eventually`] and [`eventually_within`]; [`api`] and [`apply`] for objects as JSON; [`http_get`]; [`checkout`] and
//! [`binary`] for paths; [`scratch`] for a directory; [`helm()`] and [`package_chart`] for the chart.

#[cfg(not(target_os = "linux"))]
compile_error!("the lab needs Linux; run the tests and the demo in a Linux virtual machine");

mod cgroup;
mod helm;
mod host;
mod kubernetes;
pub mod link;
mod management;
mod mirror;
mod namespaces;
mod network;
mod paths;
mod portable;
mod process;
mod program;
pub mod registry;
mod story;
mod wait;
mod workload;

pub use helm::{helm, package_chart};
pub use host::{
    Agent, AgentExit, BOOTSTRAP_KUBECONFIG, DROPPED_CAPABILITIES, Guest, GuestSpec, Hook, Host, RealHost, Snapshot,
    StandInHost,
};
pub use kubernetes::{api, apply, client};
pub use management::{Controller, Credentials, HostedControlPlane, Management, Options, Write};
pub use mirror::Mirror;
pub use namespaces::{PROXY_VARIABLES, become_root, enter, logs, remove_lab};
pub use network::{GATEWAY, http_get, new_endpoint, publish};
pub use nix::sys::signal::Signal;
pub use paths::{
    KUBERNETES, NEWEST_KUBERNETES, OLD_KUBERNETES, SYSTEM_PATH, V1BETA1_VERSION, binary, checkout, scratch, unique,
};
pub use process::{Output, Run};
pub use program::Program;
pub use registry::REGISTRY;
pub use story::Story;
pub use wait::{eventually, eventually_within};
pub use workload::{Shape, Workload};
