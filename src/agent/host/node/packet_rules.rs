//! Removes the iptables chains and nftables tables of Kubernetes and its network plugins, and no other rule.

use std::collections::BTreeSet;
use std::fs;
use std::io::ErrorKind;
use std::process::Stdio;

use serde_json::{Value, json};

use super::cni::Plugins;
use super::nftables::{Ownership, Ruleset};
use super::{COMMAND_TIMEOUT, PreClaimState, RebootRequired};
use crate::agent::host::{Runner, StepFailure};

const CHAIN_PREFIXES: [&str; 7] = ["KUBE-", "cali-", "FLANNEL-", "CILIUM_", "OLD_CILIUM_", "WEAVE", "ANTREA-"];
/// How plugins sign the rules that they put straight into built-in chains.
const COMMENT_PREFIXES: [&str; 4] = ["cali:", "cilium:", "cilium-feeder:", "flanneld "];
const TABLE_PREFIXES: [&str; 5] = ["kube-proxy", "kube-network-policies", "flannel-", "calico", "kindnet-"];
/// Those of the CNI project's own plugins, which podman and nerdctl use too.
const CNI_CHAIN_PREFIX: &str = "CNI-";
const CNI_TABLE_PREFIX: &str = "cni_";

/// Which chains and rules are the cluster's.
struct RuleClassifier<'a> {
    earlier: &'a BTreeSet<String>,
    cni_is_shared: bool,
}

/// One line for each table, and for each chain and rule that could be taken for the cluster's.
pub(super) async fn snapshot() -> BTreeSet<String> {
    let judge = RuleClassifier { earlier: &BTreeSet::new(), cni_is_shared: false };
    let mut lines = ruleset().await.unwrap_or_default().snapshot(&judge);
    lines.extend(legacy_tables());
    for (tool, saved) in saved_iptables().await {
        for (table, entries) in tables(&saved) {
            let lookalikes = entries.into_iter().filter(|entry| judge.looks_like_the_clusters(entry));
            lines.extend(lookalikes.map(|entry| key(&tool, table, entry)));
        }
    }
    lines
}

/// Rules that the host has no tool for stay until it reboots, and `reboot` is told of them.
pub(super) async fn clean(
    runner: &Runner,
    pre_claim: Option<&PreClaimState>,
    plugins: &Plugins,
    reboot: Option<&RebootRequired>,
) -> Result<(), StepFailure> {
    let nothing = BTreeSet::new();
    let judge = RuleClassifier {
        earlier: pre_claim.map_or(&nothing, |pre_claim| &pre_claim.packet_rules),
        cni_is_shared: plugins.shared,
    };
    let saved = saved_iptables().await;
    for (tool, saved) in &saved {
        let removals = judge.removals(tool, saved);
        if !removals.is_empty() {
            // No line of the removals can be the end mark.
            let script = format!("{tool}-restore --noflush --wait <<'END'\n{removals}END\n");
            runner.run_script(&format!("removing {tool} rules"), &script, COMMAND_TIMEOUT).await?;
        }
    }
    // A plain `iptables` may be of either kind.
    let has_tool = |kind| saved.iter().any(|(tool, _)| tool.ends_with(kind) || !tool.contains('-'));
    let mut rules = ruleset().await;
    if let Some(before) = rules.as_ref().filter(|_| !has_tool("-nft")) {
        run_nft(runner, before.iptables_removals(&judge)).await?;
        rules = ruleset().await;
    }
    if let Some(rules) = &rules {
        run_nft(runner, rules.table_removals(&judge)).await?;
    }
    let misses_nftables = rules.is_none() && saved.is_empty();
    let misses_legacy = !has_tool("-legacy") && legacy_tables().iter().any(|table| !judge.was_there(table));
    match reboot {
        Some(reboot) if misses_nftables => reboot.add("packet rules, which neither nft nor iptables is here to remove"),
        Some(reboot) if misses_legacy => reboot.add("packet rules, which iptables-legacy is not here to remove"),
        _ => Ok(()),
    }
}

/// Applies all the commands or none.
async fn run_nft(runner: &Runner, commands: Vec<Value>) -> Result<(), StepFailure> {
    if commands.is_empty() {
        return Ok(());
    }
    // JSON on one line cannot be the end mark.
    let script = format!("nft --json --file - <<'END'\n{}\nEND\n", json!({"nftables": commands}));
    runner.run_script("removing nftables rules", &script, COMMAND_TIMEOUT).await
}

impl Ownership for RuleClassifier<'_> {
    fn is_clusters_table(&self, name: &str) -> bool {
        self.is_named(name, &TABLE_PREFIXES, CNI_TABLE_PREFIX)
    }

    fn is_clusters_chain(&self, name: &str) -> bool {
        self.is_named(name, &CHAIN_PREFIXES, CNI_CHAIN_PREFIX)
    }

    fn is_clusters_comment(&self, comment: &str) -> bool {
        COMMENT_PREFIXES.iter().any(|prefix| comment.starts_with(prefix))
    }

    fn was_there(&self, line: &str) -> bool {
        self.earlier.contains(line)
    }
}

impl RuleClassifier<'_> {
    fn is_named(&self, name: &str, prefixes: &[&str], cni_prefix: &str) -> bool {
        prefixes.iter().any(|prefix| name.starts_with(prefix)) || !self.cni_is_shared && name.starts_with(cni_prefix)
    }

    /// `entry` is `:<chain>` or `-A <chain> <rule>`.
    fn looks_like_the_clusters(&self, entry: &str) -> bool {
        self.is_clusters_chain(chain_of(entry))
            || option(entry, &["--comment"]).is_some_and(|comment| self.is_clusters_comment(comment))
    }

    /// Input for `iptables-restore --noflush`, which applies each table's part atomically.
    fn removals(&self, tool: &str, saved: &str) -> String {
        let mut removals = String::new();
        for (table, entries) in tables(saved) {
            let is_leftover =
                |entry: &str| self.looks_like_the_clusters(entry) && !self.earlier.contains(&key(tool, table, entry));
            let chains: BTreeSet<_> =
                entries.iter().filter(|entry| is_leftover(entry)).filter_map(|entry| entry.strip_prefix(':')).collect();
            let leads_there = |rule| option(rule, &["-j", "-g"]).is_some_and(|target| chains.contains(target));
            let rules = entries
                .iter()
                .filter(|rule| !chains.contains(chain_of(rule)) && (is_leftover(rule) || leads_there(rule)));
            // Declaring a chain empties it.
            let lines: String = (chains.iter().map(|chain| format!(":{chain} - [0:0]\n")))
                .chain(rules.filter_map(|rule| rule.strip_prefix("-A ")).map(|rule| format!("-D {rule}\n")))
                .chain(chains.iter().map(|chain| format!("-X {chain}\n")))
                .collect();
            if !lines.is_empty() {
                removals.push_str(&format!("*{table}\n{lines}COMMIT\n"));
            }
        }
        removals
    }
}

fn key(tool: &str, table: &str, entry: &str) -> String {
    format!("{tool} {table} {entry}")
}

/// Each table of `iptables-save`, with its chains (less their policies and counters) and its rules.
fn tables(saved: &str) -> Vec<(&str, Vec<&str>)> {
    let mut tables: Vec<(_, Vec<_>)> = Vec::new();
    for line in saved.lines() {
        match (line.as_bytes(), tables.last_mut()) {
            ([b'*', ..], _) => tables.push((&line[1..], Vec::new())),
            ([b':', ..], Some((_, entries))) => entries.extend(line.split(' ').next()),
            ([b'-', b'A', b' ', ..], Some((_, entries))) => entries.push(line),
            _ => {}
        }
    }
    tables
}

fn chain_of(entry: &str) -> &str {
    entry.strip_prefix(':').or_else(|| entry.split(' ').nth(1)).unwrap_or_default()
}

/// The value of a rule's option. A quoted comment is one word, whatever it says.
fn option<'a>(rule: &'a str, names: &[&str]) -> Option<&'a str> {
    let (mut quoted, mut escaped) = (false, false);
    let mut words = rule.split(|c| {
        quoted ^= c == '"' && !escaped;
        escaped = c == '\\' && !escaped;
        c == ' ' && !quoted
    });
    words.find(|word| names.contains(word))?;
    words.next().map(|value| value.trim_matches('"'))
}

/// The rules of each iptables back end. A pod brings its own iptables, which need not use the host's default one.
async fn saved_iptables() -> Vec<(String, String)> {
    let mut saved = Vec::new();
    for family in ["iptables", "ip6tables"] {
        let found = saved.len();
        for tool in [format!("{family}-nft"), format!("{family}-legacy"), family.to_owned()] {
            if tool != family || saved.len() == found {
                saved.extend(read(&format!("{tool}-save"), &[]).await.map(|rules| (tool, rules)));
            }
        }
    }
    saved
}

async fn ruleset() -> Option<Ruleset> {
    let listed = serde_json::from_str(&read("nft", &["--json", "--terse", "list", "ruleset"]).await?);
    listed.inspect_err(|error| tracing::warn!(%error, "cannot read nft's listing")).ok()
}

/// The tables of the old iptables back end that are in use, which nft cannot see.
fn legacy_tables() -> Vec<String> {
    let in_use = |family| {
        let names = fs::read_to_string(format!("/proc/net/{family}_tables_names")).unwrap_or_default();
        names.lines().map(|name| format!("legacy table {family} {name}")).collect::<Vec<_>>()
    };
    ["ip", "ip6"].into_iter().flat_map(in_use).collect()
}

/// A tool's output, unless it is not installed or the kernel lacks what it speaks to.
async fn read(program: &str, arguments: &[&str]) -> Option<String> {
    let mut command = tokio::process::Command::new(program);
    command.args(arguments).stdin(Stdio::null()).kill_on_drop(true);
    let problem = match tokio::time::timeout(COMMAND_TIMEOUT, command.output()).await {
        Ok(Ok(output)) if output.status.success() => return Some(String::from_utf8_lossy(&output.stdout).into_owned()),
        Ok(Ok(output)) => String::from_utf8_lossy(&output.stderr).into_owned(),
        Ok(Err(error)) if error.kind() == ErrorKind::NotFound => return None,
        Ok(Err(error)) => error.to_string(),
        Err(elapsed) => elapsed.to_string(),
    };
    tracing::warn!(program, ?problem, "cannot list packet rules; they stay as they are");
    None
}

#[cfg(test)]
mod tests {
    use super::*;

    const SAVED: &str = r#"# Generated by iptables-save
*raw
:PREROUTING ACCEPT [3:4]
COMMIT
*filter
:INPUT DROP [1:2]
:CNI-FORWARD - [0:0]
:KUBE-OLD - [0:0]
:KUBE-SERVICES - [0:0]
:OURS - [0:0]
-A INPUT -m comment --comment "kubernetes service portals" -j KUBE-SERVICES
-A INPUT -p tcp -m comment --comment "kubernetes API \" -j KUBE-SERVICES x" -j ACCEPT
-A INPUT -m comment --comment "cali:abc" -j ACCEPT
-A INPUT -j KUBE-OLD
-A KUBE-OLD -j DROP
-A KUBE-OLD -j REJECT
-A KUBE-SERVICES -j OURS
COMMIT
"#;

    #[test]
    fn the_clusters_rules_go_and_the_operators_stay() {
        let earlier = [":KUBE-OLD", "-A KUBE-OLD -j DROP"].map(|entry| key("iptables", "filter", entry)).into();
        let removals = RuleClassifier { earlier: &earlier, cni_is_shared: true }.removals("iptables", SAVED);
        let expected = r#"*filter
:KUBE-SERVICES - [0:0]
-D INPUT -m comment --comment "kubernetes service portals" -j KUBE-SERVICES
-D INPUT -m comment --comment "cali:abc" -j ACCEPT
-D KUBE-OLD -j REJECT
-X KUBE-SERVICES
COMMIT
"#;
        assert_eq!(removals, expected);
        assert!(
            RuleClassifier { earlier: &earlier, cni_is_shared: false }
                .removals("iptables", SAVED)
                .contains("-X CNI-FORWARD\n")
        );
    }
}
