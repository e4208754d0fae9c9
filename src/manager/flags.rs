//! The manager's command line.

use std::{ffi::OsString, path::PathBuf, time::Duration};

use clap::{Arg, CommandFactory, FromArgMatches, Parser};

use super::controllers::Settings;
use crate::{
    api::{core::WatchFilter, host_credentials::HostCredentials},
    daemon::{ListenAddress, LogFlags, go_arguments, go_switches},
};

/// controller-runtime's settings, which cluster-api-operator adds as flags for a provider's `spec.manager`.
const IGNORED: [&str; 8] = [
    "leader-elect-lease-duration",
    "leader-elect-renew-deadline",
    "leader-elect-retry-period",
    "leader-election-id",
    "max-concurrent-reconciles",
    "profiler-address",
    "sync-period",
    "webhook-host",
];

/// The controllers and webhooks of the Cluster API provider for hosts that you already own
#[derive(Debug, Parser)]
#[command(name = "byoh-controller-manager", version)]
pub struct Flags {
    /// The management cluster, when not running in one of its pods [default: KUBECONFIG]
    #[arg(long, value_name = "FILE")]
    pub kubeconfig: Option<PathBuf>,

    /// Reconcile only this namespace [default: all]
    #[arg(long)]
    namespace: Option<String>,

    /// Reconcile only objects labelled cluster.x-k8s.io/watch-filter=VALUE
    #[arg(long, value_name = "VALUE")]
    watch_filter: Option<String>,

    /// Reconcile only while holding the leader election Lease, so that several replicas can run
    #[arg(long, visible_alias = "enable-leader-election")]
    pub leader_elect: bool,

    /// The namespace of the leader election Lease [default: the manager's own namespace]
    #[arg(long, env = "POD_NAMESPACE", value_name = "NAMESPACE")]
    pub leader_election_namespace: Option<String>,

    /// The port of the admission webhooks
    #[arg(long, default_value_t = 9443, value_name = "PORT")]
    pub webhook_port: u16,

    /// The directory with the webhooks' tls.crt and tls.key, which are read again when they change
    #[arg(long, default_value = "/tmp/k8s-webhook-server/serving-certs", value_name = "DIR")]
    pub webhook_cert_dir: PathBuf,

    /// Where /metrics is served; 0 turns it off
    #[arg(long, alias = "metrics-bind-addr", default_value = ":8080", value_name = "ADDRESS")]
    metrics_addr: ListenAddress,

    /// Takes the place of --metrics-addr if --insecure-diagnostics is given too, since /metrics has no TLS and no login
    #[arg(long, value_name = "ADDRESS")]
    diagnostics_address: Option<ListenAddress>,

    /// See --diagnostics-address
    #[arg(long)]
    insecure_diagnostics: bool,

    /// The flags that were given and have no effect.
    #[arg(skip)]
    pub ignored: Vec<String>,

    /// Where /healthz and /readyz are served; 0 turns it off
    #[arg(long, alias = "health-addr", default_value = ":8081", value_name = "ADDRESS")]
    pub health_probe_bind_address: ListenAddress,

    /// How long a host may send no heartbeat before it is offline. Agents send three heartbeats in that time
    #[arg(long, default_value = "90s", value_parser = duration, value_name = "DURATION")]
    host_offline_after: Duration,

    /// How long a deleted machine waits for its host to be clean before the host is quarantined
    #[arg(long, default_value = "5m", value_parser = duration, value_name = "DURATION")]
    release_timeout: Duration,

    /// What hosts authenticate with. service-account is for clusters that lack bootstrap tokens or a signer, such as EKS
    #[arg(long, env = "BYOH_HOST_CREDENTIALS", value_enum, default_value_t, value_name = "KIND")]
    host_credentials: HostCredentials,

    /// Let a token enroll hosts in any namespace, not only in its BootstrapKubeconfig's
    #[arg(long)]
    allow_cross_namespace_hosts: bool,

    /// Let v0.5.0's agent enroll with a token. Those that have their certificate work without this
    #[arg(long)]
    enroll_legacy_agents: bool,

    /// With "enable", every new key waits for `byohctl host approve`
    #[arg(long, env = "MANUAL_CSR_APPROVAL", default_value = "disable", value_name = "enable|disable")]
    manual_csr_approval: String,

    #[command(flatten)]
    pub log: LogFlags,
}

fn duration(text: &str) -> Result<Duration, &'static str> {
    let allowed = Duration::from_secs(1)..=Duration::from_secs(365 * 24 * 3600);
    let duration = humantime::parse_duration(text.trim()).ok().filter(|duration| allowed.contains(duration));
    duration.ok_or("write a time between a second and a year with its unit, such as 90s or 5m")
}

impl Flags {
    pub fn read(arguments: impl IntoIterator<Item = OsString>) -> Result<Self, clap::Error> {
        let command = go_switches(Self::command().args(IGNORED.map(|name| Arg::new(name).long(name).hide(true))));
        let mut arguments = go_arguments(&command, arguments);
        // There is one of these for each kind that the operator's user names.
        let concurrency = |argument: &OsString| {
            let (flag, _) = argument.to_str()?.split_once('=')?;
            (flag.starts_with("--") && flag.ends_with("-concurrency")).then(|| flag.to_owned())
        };
        let mut ignored: Vec<_> = arguments.iter().filter_map(concurrency).collect();
        arguments.retain(|argument| concurrency(argument).is_none());
        let matches = command.try_get_matches_from(arguments)?;
        let flags = Self::from_arg_matches(&matches)?;
        ignored.extend(IGNORED.iter().filter(|name| matches.contains_id(name)).map(|name| format!("--{name}")));
        if flags.diagnostics_address.is_some() && !flags.insecure_diagnostics {
            ignored.push("--diagnostics-address".into());
        }
        Ok(Self { ignored, ..flags })
    }

    pub fn metrics_address(&self) -> &ListenAddress {
        self.diagnostics_address.as_ref().filter(|_| self.insecure_diagnostics).unwrap_or(&self.metrics_addr)
    }

    pub fn settings(&self) -> Settings {
        let given = |flag: &Option<String>| flag.clone().filter(|value| !value.is_empty());
        Settings {
            namespace: given(&self.namespace),
            watch_filter: WatchFilter(given(&self.watch_filter)),
            host_offline_after: self.host_offline_after,
            release_timeout: self.release_timeout,
            host_credentials: self.host_credentials,
            allow_cross_namespace_hosts: self.allow_cross_namespace_hosts,
            enroll_legacy_agents: self.enroll_legacy_agents,
            manual_csr_approval: self.manual_csr_approval == "enable",
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn read(line: &str) -> Result<Flags, clap::Error> {
        Flags::read(line.split(' ').map(OsString::from))
    }

    #[test]
    fn the_go_managers_command_lines_work() {
        let flags = read("m -enable-leader-election -metrics-addr 127.0.0.1:8080 -v=4 --logtostderr=true").unwrap();
        assert!(flags.leader_elect);
        assert_eq!((flags.metrics_addr.to_string(), flags.log.verbosity), ("127.0.0.1:8080".into(), 4));
        let flags = read("m --leader-elect=false --namespace= --watch-filter=").unwrap();
        let Settings { namespace, watch_filter, .. } = flags.settings();
        assert_eq!((flags.leader_elect, namespace, watch_filter.0), (false, None, None));
    }

    #[test]
    fn every_flag_of_cluster_api_operator_is_taken() {
        let line = "m --leader-elect --byomachine-concurrency=5 --max-concurrent-reconciles=3 --namespace=a \
                    --health-addr=:9440 --metrics-bind-addr=:8082 --diagnostics-address=:8443 --webhook-host=0.0.0.0 \
                    --webhook-cert-dir=/c --profiler-address=:6060 --leader-elect=true --leader-election-id=a/b \
                    --leader-elect-lease-duration=15s --leader-elect-renew-deadline=10s --leader-elect-retry-period=2s \
                    --webhook-port=9444 --sync-period=600s --v=2 --feature-gates=A=true";
        let flags = read(line).unwrap();
        assert!(flags.metrics_address().to_string().ends_with(":8082"));
        assert_eq!(flags.ignored.len(), 10, "{:?}", flags.ignored);
        let flags = read(&format!("{line} --insecure-diagnostics=true")).unwrap();
        assert!(flags.metrics_address().to_string().ends_with(":8443"));
        assert!(read("m --sync-periods=1s").is_err());
    }

    #[test]
    fn the_reference_is_current() {
        crate::tests::reference::check_flags(go_switches(Flags::command()));
    }

    #[test]
    fn a_duration_needs_its_unit() {
        assert_eq!(read("m --release-timeout 1m30s").unwrap().release_timeout, Duration::from_secs(90));
        assert!(read("m --release-timeout 90").unwrap_err().to_string().contains("with its unit"));
    }
}
