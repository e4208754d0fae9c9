//! The agent's command line. It takes every flag of v0.5.0.

use std::{collections::BTreeMap, ffi::OsString, net::IpAddr, path::PathBuf, time::Duration};

use anyhow::{Context, ensure};
use clap::{Arg, CommandFactory, FromArgMatches, Parser, Subcommand, parser::ValueSource};

use super::host::NetworkChoice;
use crate::{
    api::{
        host::MAX_AGENT_LABELS,
        names,
        operation::OperationType,
        preflight::{Check, Minor},
    },
    daemon::{ListenAddress, LogFlags, go_arguments, go_switches},
};

const AFTER_HELP: &str = "\
Examples:
  byoh-hostagent check --kubernetes-version v1.35.0
  byoh-hostagent enroll --bootstrap-kubeconfig bootstrap.conf --label site=north
  byoh-hostagent status

Exit status: 0 on success and after SIGTERM, 1 when it cannot go on (the last line says why), 2 for a wrong flag.";

const AFTER_ENROLL_HELP: &str = "\
The agent's flags are kept in /etc/default/byoh-hostagent. Each that is given replaces the kept one of its name; \
--label= leaves no label. The token is not kept, and is not used on a host that is enrolled.

Prints one line, which starts with \"changed:\" or \"unchanged:\".";

/// Flags by their long names, each with its values as they were written.
pub type Settings = BTreeMap<String, Vec<OsString>>;

/// Makes this host available to Cluster API: it enrolls, becomes a node when claimed, and is reset when released
#[derive(Debug, Parser)]
#[command(name = "byoh-hostagent", version, after_help = AFTER_HELP)]
pub struct Flags {
    #[command(subcommand)]
    pub action: Option<Action>,

    /// A kubeconfig from `byohctl token create`, to enroll with; for `enroll`, - is standard input. An agent that runs
    /// with this flag enrolls again when the file's content changes
    #[arg(long, global = true, value_name = "FILE", value_parser = |path: &str| Ok::<_, String>(PathBuf::from(path)))]
    bootstrap_kubeconfig: Option<PathBuf>,

    /// The namespace of this host's ByoHost [default: the bootstrap kubeconfig's, else "default"]
    #[arg(long, global = true, value_parser = namespace)]
    pub namespace: Option<String>,

    /// The name of this host's ByoHost [default: the whole hostname, in lower case]
    #[arg(long, global = true, value_parser = host_name, value_name = "NAME")]
    pub hostname: Option<String>,

    /// A label for the ByoHost. Repeat the flag, or separate several with commas
    #[arg(long = "label", global = true, value_name = "KEY=VALUE", value_parser = labels)]
    labels: Vec<BTreeMap<String, String>>,

    /// Wait for no installer: containerd, the kubelet and kubeadm are on this host already
    #[arg(long, global = true)]
    pub skip_installation: bool,

    /// The node's address, or one of each family with a comma between [default: that of the default route's interface]
    #[arg(long, global = true, value_name = "ADDRESS", value_parser = node_ips)]
    node_ip: Option<NodeIps>,

    /// The interface with the node's address, and for the control plane's virtual IP
    #[arg(long, global = true, value_name = "NAME", value_parser = interface_name)]
    node_interface: Option<String>,

    /// Preflight checks whose findings are only warnings here, with commas between
    #[arg(long, global = true, value_name = "CHECKS", value_delimiter = ',', value_parser = check_name)]
    pub ignore_preflight: Vec<String>,

    /// Operations that this host refuses, with commas between, such as UpgradeAgent or Reboot
    #[arg(long, global = true, value_name = "TYPES", value_delimiter = ',', value_parser = operation_type)]
    pub forbid_operations: Vec<OperationType>,

    /// Where the key and the journal are kept
    #[arg(long, global = true, default_value = "/var/lib/byoh", value_name = "DIR")]
    pub state_dir: PathBuf,

    /// The installer's cache of downloads, which other installers' scripts get as {{.BundleDownloadPath}}
    #[arg(long = "downloadpath", global = true, default_value = "/var/lib/byoh/bundles", value_name = "DIR")]
    pub download_path: String,

    /// How long `kubeadm reset` may take before it is ended and tried again
    #[arg(long, global = true, default_value = "5m", value_parser = humantime::parse_duration, value_name = "DURATION")]
    pub reset_timeout: Duration,

    /// The lifetime to ask for this host's certificate, which the agent renews by itself
    #[arg(long = "certExpiryDuration", global = true, default_value_t = 31_536_000, value_name = "SECONDS")]
    #[arg(value_parser = clap::value_parser!(i32).range(600..))]
    pub certificate_seconds: i32,

    /// Where /metrics is served; 0 turns it off
    #[arg(long = "metricsbindaddress", global = true, default_value = ":8080", value_name = "ADDRESS")]
    pub metrics_address: ListenAddress,

    /// Ignored, as it was by v0.5.0
    #[arg(long, hide = true)]
    kubeconfig: Option<String>,

    /// Start no step, and exit once the management cluster has been reached. The launcher tries a new agent with it
    #[arg(long, hide = true)]
    pub trial: bool,

    #[command(flatten)]
    pub log: LogFlags,

    /// The flags that were on the command line.
    #[arg(skip)]
    pub given: Settings,
}

#[derive(Debug, Subcommand)]
pub enum Action {
    /// Enroll this host, enable and start the agent's service, and wait until the manager has it. Safe to run again
    #[command(after_help = AFTER_ENROLL_HELP)]
    Enroll {
        /// How long to wait
        #[arg(long, default_value = "2m", value_parser = timeout_flag, value_name = "DURATION")]
        timeout: Duration,
        /// Use the token even if this host is enrolled, as when its management cluster was replaced
        #[arg(long)]
        force: bool,
    },
    /// Show what would keep this host from becoming a node. Changes nothing, and exits with 1 if something would
    #[command(after_help = "Give it the agent's own --skip-installation, --node-ip and like flags too.")]
    Check {
        /// Check for this version [default: count only what blocks every version]
        #[arg(long, value_name = "VERSION")]
        kubernetes_version: Option<Minor>,
        /// Check for a control plane, not a worker
        #[arg(long)]
        control_plane: bool,
    },
    /// Show this host's identity and claim, from the agent's state directory
    Status {
        /// The format
        #[arg(long, short, default_value = "text", value_name = "FORMAT")]
        output: Format,
    },
    /// Undo this host's claim and forget its management cluster, when that is gone for good
    #[command(after_help = "Stop the agent first:\n  systemctl stop byoh-hostagent && byoh-hostagent reset")]
    Reset {
        /// Do not ask first
        #[arg(long, short)]
        yes: bool,
        /// Leave what the installer installed in place
        #[arg(long)]
        skip_uninstall: bool,
    },
}

#[derive(Clone, Copy, Debug, clap::ValueEnum)]
pub enum Format {
    Text,
    Json,
}

/// The empty text forbids nothing, so that `enroll` can take the flag's earlier value away.
fn operation_type(text: &str) -> Result<OperationType, String> {
    let is_named = |it: &&OperationType| <&str>::from(*it).eq_ignore_ascii_case(&text.trim().replace(['-', '_'], ""));
    let found = OperationType::KNOWN.iter().find(is_named).copied();
    let found = found.or(text.trim().is_empty().then_some(OperationType::Unknown));
    found.ok_or_else(|| format!("the operations are {}", OperationType::names(OperationType::KNOWN).join(", ")))
}

fn timeout_flag(text: &str) -> Result<Duration, &'static str> {
    let allowed = Duration::from_secs(1)..=Duration::from_secs(24 * 3600);
    let duration = humantime::parse_duration(text.trim()).ok().filter(|duration| allowed.contains(duration));
    duration.ok_or("write a time between a second and a day with its unit, such as 90s or 5m")
}

fn namespace(text: &str) -> Result<String, &'static str> {
    let name = text.trim();
    names::is_dns_label(name).then(|| name.into()).ok_or("a namespace is up to 63 lower-case letters, digits and '-'")
}

fn host_name(text: &str) -> Result<String, &'static str> {
    let name = text.trim().trim_end_matches('.').to_ascii_lowercase();
    names::is_object_name(&name).then_some(name).ok_or("a host's name is up to 253 letters, digits, '-' and '.'")
}

/// Under a name of its own, so that clap takes the list for one value.
type NodeIps = Vec<IpAddr>;

fn node_ips(text: &str) -> Result<NodeIps, &'static str> {
    let address = |text: &str| text.trim().trim_matches(['[', ']']).parse().map(|ip: IpAddr| ip.to_canonical());
    let addresses: Result<NodeIps, _> = text.split(',').map(address).collect();
    let addresses = addresses.map_err(|_| "write an IP address without a prefix length, such as 192.0.2.7")?;
    match addresses[..] {
        [_] => Ok(addresses),
        [first, second] if first.is_ipv4() != second.is_ipv4() => Ok(addresses),
        _ => Err("give at most one IPv4 and one IPv6 address"),
    }
}

fn interface_name(text: &str) -> Result<String, &'static str> {
    let name = text.trim();
    let is_name = (1..=15).contains(&name.len()) && !name.contains(|c: char| c == '/' || c.is_whitespace());
    is_name.then(|| name.into()).ok_or("write the name as `ip link` shows it, such as eno1 or bond0.20")
}

fn check_name(text: &str) -> Result<String, String> {
    let (name, known) = (text.trim().to_lowercase(), Check::BLOCKING.map(Check::name));
    if known.contains(&name) { Ok(name) } else { Err(format!("the checks are {}", known.join(", "))) }
}

fn labels(text: &str) -> Result<BTreeMap<String, String>, &'static str> {
    let label = |pair: &str| {
        let (key, value) = pair.split_once('=').ok_or("write key=value")?;
        names::check_agent_label(key.trim(), value.trim()).map(|()| (key.trim().into(), value.trim().into()))
    };
    text.split(',').filter(|pair| !pair.trim().is_empty()).map(label).collect()
}

pub fn system_hostname() -> String {
    nix::unistd::gethostname().unwrap_or_default().to_string_lossy().into_owned()
}

impl Flags {
    pub fn read(arguments: impl IntoIterator<Item = OsString>) -> Result<Self, clap::Error> {
        let mut command = go_switches(Self::command());
        let arguments = go_arguments(&command, arguments);
        let matches = command.try_get_matches_from_mut(arguments)?;
        let mut flags = Self::from_arg_matches(&matches)?;
        let is_given = |arg: &&Arg| matches.value_source(arg.get_id().as_str()) == Some(ValueSource::CommandLine);
        let setting = |arg: &Arg| {
            let values = matches.try_get_raw(arg.get_id().as_str()).ok()??;
            Some((arg.get_long()?.to_owned(), values.map(OsString::from).collect()))
        };
        let takes_values = |arg: &&Arg| arg.get_action().takes_values();
        flags.given = command.get_arguments().filter(takes_values).filter(is_given).filter_map(setting).collect();
        if flags.labels().len() > MAX_AGENT_LABELS {
            return Err(
                command.error(clap::error::ErrorKind::TooManyValues, format!("give at most {MAX_AGENT_LABELS} labels"))
            );
        }
        Ok(flags)
    }

    pub fn labels(&self) -> BTreeMap<String, String> {
        self.labels.iter().flat_map(BTreeMap::clone).collect()
    }

    pub fn network(&self) -> NetworkChoice {
        NetworkChoice { addresses: self.node_ip.clone().unwrap_or_default(), interface: self.node_interface.clone() }
    }

    pub fn bootstrap_kubeconfig(&self) -> Option<&PathBuf> {
        self.bootstrap_kubeconfig.as_ref().filter(|path| !path.as_os_str().is_empty())
    }

    /// The name to enroll under.
    pub fn host_name(&self) -> anyhow::Result<String> {
        let Some(given) = &self.hostname else {
            let hostname = system_hostname();
            let remedy = || format!("cannot enroll as {hostname:?}; change the hostname or give --hostname");
            let name = host_name(&hostname).map_err(anyhow::Error::msg).with_context(remedy)?;
            ensure!(!["localhost", "localhost.localdomain"].contains(&name.as_str()), "{}", remedy());
            return Ok(name);
        };
        Ok(given.clone())
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::api::tests::properties::{damaged, seeded};

    fn read(line: &str) -> Result<Flags, clap::Error> {
        Flags::read(line.split_whitespace().map(OsString::from))
    }

    #[test]
    fn every_flag_of_the_go_agent_is_taken() {
        let flags = read(
            "agent --namespace pool --label a=1,b=2, --label b=3 -label c= --bootstrap-kubeconfig= \
             --certExpiryDuration 600 --downloadpath /d --metricsbindaddress 0 --skip-installation=true \
             --feature-gates AllAlpha=true --kubeconfig /k -v 4 --v=5 --add_dir_header --alsologtostderr \
             --log_backtrace_at a.go:1 --log_dir /l --log-dir=/l --log_file f --log_file_max_size 1 --logtostderr=false \
             --one_output --skip_headers --skip_log_headers --stderrthreshold 2 --vmodule a=1",
        )
        .unwrap();
        assert_eq!(serde_json::json!(flags.labels()), serde_json::json!({"a": "1", "b": "3", "c": ""}));
        assert_eq!((flags.skip_installation, flags.log.verbosity, flags.bootstrap_kubeconfig()), (true, 5, None));
        assert_eq!((flags.certificate_seconds, flags.metrics_address), (600, ListenAddress::Off));
    }

    #[test]
    fn the_reference_is_current() {
        crate::tests::reference::check_flags(go_switches(Flags::command()));
    }

    #[test]
    fn a_hostname_may_have_capitals_and_dots() {
        assert_eq!(read("agent --hostname Node-1.Example.COM.").unwrap().host_name().unwrap(), "node-1.example.com");
    }

    #[test]
    fn a_wrong_value_names_its_rule() {
        for (flag, rule) in [
            ("--hostname node_1", "letters, digits"),
            ("--label site", "key=value"),
            ("--label cluster.x-k8s.io/cluster-name=a", "belong to Cluster API"),
            ("--node-ip 192.0.2.7/24", "without a prefix length"),
            ("--node-ip 192.0.2.7,192.0.2.8", "one IPv4 and one IPv6"),
            ("--node-interface=", "ip link"),
            ("--ignore-preflight ports,all", "the checks are systemd, "),
            ("check --kubernetes-version latest", "such as v1.35.0"),
            (
                "--forbid-operations upgrade-agent,dance",
                "'dance' for '--forbid-operations <TYPES>': the operations are",
            ),
            ("--namespace Pool", "lower-case"),
            ("enroll --timeout 30", "with its unit"),
        ] {
            let error = read(&format!("agent {flag}")).unwrap_err().to_string();
            assert!(error.contains(rule), "{error}");
        }
    }

    proptest::proptest! {
        #![proptest_config(seeded())]

        #[test]
        fn only_labels_that_a_host_may_have_are_taken(text in damaged(&["site=north,example.org/rack=4"])) {
            if let Ok(flags) = Flags::read(["agent".into(), format!("--label={text}").into()]) {
                let is_allowed = |(key, value): (&String, &String)| crate::api::names::check_agent_label(key, value).is_ok();
                proptest::prop_assert!(flags.labels().iter().all(is_allowed));
            }
        }
    }
}
