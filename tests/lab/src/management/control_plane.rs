//! etcd, kube-apiserver and kube-controller-manager, on one address.

use std::fs;
use std::path::{Path, PathBuf};

use anyhow::Result;
use kube::Client;
use nix::sys::signal::Signal;
use tokio::sync::Mutex;

use super::pki::Authority;
use super::{audit, with_overrides};
use crate::network::{self, Port};
use crate::process::{self, Daemon, Run, log_path};
use crate::{kubernetes, paths};

/// Nothing runs pods here, and Nodes that tests make have no kubelet to keep them Ready.
const CONTROLLERS: &str = "bootstrapsigner,tokencleaner,csrsigning,csrapproving,csrcleaner,garbagecollector,namespace,\
                           serviceaccount,clusterrole-aggregation";

pub(super) const MANAGED_API_SERVER: [&str; 2] =
    ["--enable-bootstrap-token-auth=false", "--service-account-max-token-expiration=24h"];
pub(super) const MANAGED_CONTROLLER_MANAGER: [&str; 2] = [
    "--controllers=csrcleaner,garbagecollector,namespace,serviceaccount,serviceaccount-token,clusterrole-aggregation",
    "--service-account-private-key-file=tokens/tls.key",
];

pub(super) struct ControlPlane {
    pub(super) name: String,
    pub(super) directory: PathBuf,
    pub(super) authority: Authority,
    pub(super) server: String,
    pub(super) kubeconfig: PathBuf,
    pub(super) client: Client,
    /// The directory of its programs.
    programs: PathBuf,
    api_server: Mutex<Daemon>,
    api_server_args: Vec<String>,
    etcd: Mutex<Daemon>,
    pub(super) port: Port,
}

impl ControlPlane {
    /// Starts all but kube-controller-manager.
    pub(super) async fn start(version: &str, api_server_args: &[String]) -> Result<Self> {
        let programs = paths::tool(&format!("kubernetes-{version}"));
        let name = paths::unique("management");
        let directory = paths::scratch(&name)?;
        let port = Port::plug(network::new_address()?)?;
        let server = format!("https://{}:6443", port.address);

        let authority = Authority::new(&name)?;
        authority.credentials().write(&directory.join("ca"))?;
        let names = vec![port.address.to_string(), "127.0.0.1".into(), "kubernetes".into()];
        authority.issue("kube-apiserver", None, names)?.write(&directory.join("serving"))?;
        authority.issue("service-accounts", None, Vec::new())?.write(&directory.join("tokens"))?;
        fs::write(directory.join("audit-policy.yaml"), audit::POLICY)?;
        let admin = authority.kubeconfig_for_user(&server, "admin", Some("system:masters"))?;
        let kubeconfig = directory.join("admin.kubeconfig");
        fs::write(&kubeconfig, &admin)?;

        let etcd = start_etcd(&name, &directory, &port)?;
        let api_server = start_api_server(&programs, &name, &directory, &port, api_server_args)?;
        let client = kubernetes::client(&admin).await?;
        until_ready(&api_server, &client).await?;
        let (api_server, api_server_args) = (Mutex::new(api_server), api_server_args.to_vec());
        Ok(Self {
            name,
            directory,
            authority,
            server,
            kubeconfig,
            client,
            programs,
            api_server,
            api_server_args,
            etcd: Mutex::new(etcd),
            port,
        })
    }

    pub(super) async fn restart_api_server(&self, meanwhile: impl Future<Output = ()>) -> Result<()> {
        let mut api_server = self.api_server.lock().await;
        api_server.signal(Signal::SIGKILL);
        api_server.wait().await?;
        meanwhile.await;
        *api_server = start_api_server(&self.programs, &self.name, &self.directory, &self.port, &self.api_server_args)?;
        until_ready(&api_server, &self.client).await
    }

    /// Copies etcd's directory while etcd is frozen, as a snapshot of its disk would.
    pub(super) async fn back_up_etcd(&self) -> Result<()> {
        let etcd = self.etcd.lock().await;
        etcd.signal(Signal::SIGSTOP);
        let copied = self.copy_directory("etcd", "etcd-backup").await;
        etcd.signal(Signal::SIGCONT);
        copied
    }

    /// The API server must not be running. Every resourceVersion goes back too.
    pub(super) async fn restore_etcd(&self) -> Result<()> {
        let mut etcd = self.etcd.lock().await;
        etcd.signal(Signal::SIGKILL);
        etcd.wait().await?;
        self.copy_directory("etcd-backup", "etcd").await?;
        *etcd = start_etcd(&self.name, &self.directory, &self.port)?;
        Ok(())
    }

    async fn copy_directory(&self, from: &str, to: &str) -> Result<()> {
        let script = r#"cd "$0" && rm -rf "$2" && cp -a --sparse=always "$1" "$2""#;
        Run::new(process::command("sh"))
            .args(["-c", script])
            .args([&self.directory])
            .args([from, to])
            .ok()
            .await
            .map(drop)
    }

    pub(super) fn start_controller_manager(&self, extra_args: &[String]) -> Result<Daemon> {
        let args = [
            &format!("--controllers={CONTROLLERS}"),
            "--kubeconfig=admin.kubeconfig",
            "--cluster-signing-cert-file=ca/tls.crt",
            "--cluster-signing-key-file=ca/tls.key",
            "--leader-elect=false",
            "--secure-port=0",
            "--kube-api-qps=200",
            "--kube-api-burst=400",
        ];
        let mut command = self.port.command();
        command.arg(self.programs.join("kube-controller-manager")).current_dir(&self.directory);
        command.args(with_overrides(&args.map(String::from), extra_args));
        Daemon::spawn(&format!("{}/kube-controller-manager", self.name), &mut command)
    }

    pub(super) fn is_oldest(&self) -> bool {
        self.programs.ends_with(format!("kubernetes-{}", paths::OLDEST_KUBERNETES))
    }

    pub(super) fn requests(&self) -> Result<Vec<audit::Write>> {
        audit::read(&audit_log(&self.name))
    }
}

async fn until_ready(api_server: &Daemon, client: &Client) -> Result<()> {
    let ready = async || Ok(client.request_text(http::Request::get("/readyz").body(Vec::new())?).await?);
    api_server.until("kube-apiserver is ready", ready).await.map(drop)
}

fn audit_log(name: &str) -> PathBuf {
    log_path(&format!("{name}/audit"))
}

fn start_etcd(name: &str, directory: &Path, port: &Port) -> Result<Daemon> {
    let mut command = port.command();
    command.arg(paths::tool("etcd/etcd")).current_dir(directory).args([
        "--data-dir=etcd",
        "--unsafe-no-fsync",
        "--log-level=warn",
        // A lone member elects itself after this long.
        "--heartbeat-interval=20",
        "--election-timeout=100",
    ]);
    Daemon::spawn(&format!("{name}/etcd"), &mut command)
}

fn start_api_server(
    programs: &Path,
    name: &str,
    directory: &Path,
    port: &Port,
    extra_args: &[String],
) -> Result<Daemon> {
    let args = [
        &format!("--advertise-address={}", port.address),
        "--etcd-servers=http://127.0.0.1:2379",
        "--tls-cert-file=serving/tls.crt",
        "--tls-private-key-file=serving/tls.key",
        "--client-ca-file=ca/tls.crt",
        "--service-account-key-file=tokens/tls.crt",
        "--service-account-signing-key-file=tokens/tls.key",
        "--service-account-issuer=https://kubernetes.default.svc",
        "--service-cluster-ip-range=10.96.0.0/16",
        "--authorization-mode=Node,RBAC",
        "--enable-bootstrap-token-auth",
        "--enable-admission-plugins=OwnerReferencesPermissionEnforcement",
        // No node controller would take its taint off again.
        "--disable-admission-plugins=TaintNodesByCondition",
        // Webhooks are called at their Service's endpoints, since no kube-proxy serves its address.
        "--enable-aggregator-routing",
        "--audit-policy-file=audit-policy.yaml",
        &format!("--audit-log-path={}", audit_log(name).display()),
        "--audit-log-maxsize=10000",
    ];
    let mut command = port.command();
    command.arg(programs.join("kube-apiserver")).current_dir(directory);
    command.args(with_overrides(&args.map(String::from), extra_args));
    // Webhooks without a caBundle are checked against these roots, which saves rewriting every CRD.
    command.env("SSL_CERT_FILE", directory.join("ca/tls.crt"));
    Daemon::spawn(&format!("{name}/kube-apiserver"), &mut command)
}
