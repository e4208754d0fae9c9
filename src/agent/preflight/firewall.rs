//! Which ports of Kubernetes the host's packet rules close, whichever tool made them.
//!
//! It follows the first packet of a connection through the rules. Where a rule depends on something unknown, such as
//! the sender, both ways are followed. So a port counts as closed only if no sender gets through.

use std::{collections::HashMap, process::Stdio, time::Duration};

use serde_json::Value;
use tokio::process::Command;

/// The ports that other hosts connect to.
const PORTS: [i32; 4] = [10250, 6443, 2379, 2380];
const TIMEOUT: Duration = Duration::from_secs(10);
/// The kernel allows no more jumps in a row.
const MAX_DEPTH: usize = 16;

struct Packet<'a> {
    port: i32,
    interface: Option<&'a str>,
    ipv6: bool,
}

enum Action {
    Accept,
    Refuse,
    Return,
    Jump(String),
    Goto(String),
}

/// A rule that may match the packet.
struct Rule {
    surely_matches: bool,
    action: Action,
}

#[derive(Default)]
struct Rules {
    chains: HashMap<String, Vec<Rule>>,
    /// The chains that every incoming packet passes, and whether their policy accepts it.
    inputs: Vec<(String, bool)>,
}

/// What may become of the packet in a chain, short of being refused.
#[derive(Clone, Copy, Default)]
struct Verdict {
    accepted: bool,
    returns: bool,
}

/// `None` if the rules could not be read in time.
pub async fn closed_ports(interface: Option<&str>, ipv6: bool) -> Option<Vec<i32>> {
    let iptables = output(if ipv6 { "ip6tables-save" } else { "iptables-save" }, &[]);
    // Terse leaves out the elements of named sets, which may be a blocklist of millions.
    let nft = output("nft", &["--json", "--terse", "list", "ruleset"]);
    let (iptables, nft) = tokio::time::timeout(TIMEOUT, futures::future::join(iptables, nft)).await.ok()?;
    Some(closed(&iptables, &serde_json::from_str(&nft).unwrap_or_default(), interface, ipv6))
}

/// Empty if the host lacks the binary.
async fn output(program: &str, arguments: &[&str]) -> String {
    let mut command = Command::new(program);
    let output = command.args(arguments).stdin(Stdio::null()).kill_on_drop(true).output().await.ok();
    output.filter(|it| it.status.success()).map(|it| String::from_utf8_lossy(&it.stdout).into()).unwrap_or_default()
}

fn closed(iptables: &str, nft: &Value, interface: Option<&str>, ipv6: bool) -> Vec<i32> {
    let is_closed = |&port: &i32| {
        let packet = Packet { port, interface, ipv6 };
        !(packet.read_iptables(iptables).may_accept() && packet.read_nft(nft).may_accept())
    };
    PORTS.into_iter().filter(is_closed).collect()
}

impl Rules {
    /// `matches` has an answer for each of the rule's conditions, or `None` where that cannot be known.
    fn add(&mut self, chain: String, matches: &[Option<bool>], action: Option<Action>) {
        if let Some(action) = action.filter(|_| !matches.contains(&Some(false))) {
            self.chains.entry(chain).or_default().push(Rule { surely_matches: !matches.contains(&None), action });
        }
    }

    fn may_accept(&self) -> bool {
        let mut known = HashMap::new();
        self.inputs.iter().all(|(chain, policy_accepts)| {
            let fate = self.follow(chain, 0, &mut known);
            fate.accepted || (fate.returns && *policy_accepts)
        })
    }

    fn follow<'a>(&'a self, chain: &'a str, depth: usize, known: &mut HashMap<&'a str, Verdict>) -> Verdict {
        if let Some(fate) = known.get(chain).copied().or((depth > MAX_DEPTH).then_some(Verdict::OPEN)) {
            return fate;
        }
        let (mut fate, mut reaches_end) = (Verdict::default(), true);
        for rule in self.chains.get(chain).into_iter().flatten() {
            let next = match &rule.action {
                Action::Accept => Verdict::OPEN,
                Action::Refuse => Verdict::default(),
                Action::Return => Verdict { accepted: false, returns: true },
                Action::Jump(target) | Action::Goto(target) => self.follow(target, depth + 1, known),
            };
            let comes_back = next.returns && matches!(rule.action, Action::Jump(_));
            fate.accepted |= next.accepted;
            fate.returns |= next.returns && !comes_back;
            if rule.surely_matches && !comes_back {
                reaches_end = false;
                break;
            }
        }
        fate.returns |= reaches_end;
        known.insert(chain, fate);
        fate
    }
}

impl Verdict {
    const OPEN: Self = Self { accepted: true, returns: false };
}

impl Packet<'_> {
    fn arrives_on(&self, pattern: &str) -> Option<bool> {
        let Some(interface) = self.interface else { return (pattern == "lo").then_some(false) };
        Some(pattern.strip_suffix(['+', '*']).map_or(pattern == interface, |prefix| interface.starts_with(prefix)))
    }

    fn read_iptables(&self, saved: &str) -> Rules {
        let mut rules = Rules::default();
        for line in saved.lines().skip_while(|line| *line != "*filter").take_while(|line| *line != "COMMIT") {
            // Quoted text is a comment or a log's prefix.
            let line = line.replace("\\\"", "");
            match &line.split('"').step_by(2).flat_map(str::split_whitespace).collect::<Vec<_>>()[..] {
                [":INPUT", policy, ..] => rules.inputs.push(("INPUT".into(), *policy == "ACCEPT")),
                ["-A", chain, words @ ..] => {
                    let end = words.iter().position(|word| ["-j", "-g"].contains(word)).unwrap_or(words.len());
                    let action = match words[end..] {
                        [_, "ACCEPT" | "NFQUEUE", ..] => Some(Action::Accept),
                        [_, "DROP" | "REJECT", ..] => Some(Action::Refuse),
                        [_, "RETURN", ..] => Some(Action::Return),
                        ["-g", target, ..] => Some(Action::Goto(target.into())),
                        // A target such as LOG is like an empty chain.
                        [_, target, ..] => Some(Action::Jump(target.into())),
                        _ => None,
                    };
                    rules.add((*chain).into(), &self.iptables_matches(&words[..end]), action);
                }
                _ => {}
            }
        }
        rules
    }

    fn iptables_matches(&self, words: &[&str]) -> Vec<Option<bool>> {
        let has_port = |ports: &str| {
            let (first, last) = ports.split_once(':').unwrap_or((ports, ports));
            Some((first.parse::<i32>().ok()?..=last.parse().ok()?).contains(&self.port))
        };
        let options = words.iter().enumerate().filter(|(_, word)| word.starts_with('-'));
        let answer = |(index, option): (usize, &&str)| {
            let values = words.get(index + 1).copied().unwrap_or_default().split(',');
            let holds = match *option {
                "-m" | "--comment" => Some(true),
                "-p" => any(values.map(|protocol| Some(["tcp", "6"].contains(&protocol)))),
                "-i" => any(values.map(|pattern| self.arrives_on(pattern))),
                "--dport" | "--dports" => any(values.map(has_port)),
                "--state" | "--ctstate" => any(values.map(|state| Some(state == "NEW"))),
                "--dst-type" => any(values.map(|kind| Some(kind == "LOCAL"))),
                _ => None,
            };
            holds.map(|holds| holds != words[..index].ends_with(&["!"]))
        };
        options.map(answer).collect()
    }

    fn read_nft(&self, listing: &Value) -> Rules {
        let mut rules = Rules::default();
        let families = ["inet", if self.ipv6 { "ip6" } else { "ip" }];
        let objects = listing["nftables"].as_array().into_iter().flatten().filter_map(only_field);
        for (kind, object) in objects.filter(|(_, object)| families.iter().any(|family| object["family"] == *family)) {
            let in_table = |chain: &Value| format!("{} {} {chain}", object["family"], object["table"]);
            if kind == "chain" && object["hook"] == "input" {
                rules.inputs.push((in_table(&object["name"]), object["policy"] != "drop"));
            }
            let (mut matches, mut action) = (Vec::new(), None);
            for statement in object["expr"].as_array().into_iter().flatten() {
                action = nft_verdict(statement, in_table);
                match only_field(statement) {
                    _ if action.is_some() => break,
                    Some(("match", test)) => matches.push(self.nft_matches(test)),
                    Some(("counter" | "log", _)) => {}
                    Some(("vmap", detail)) => match detail["data"]["set"].as_array() {
                        Some(entries) => {
                            for entry in entries {
                                let chosen = [&matches[..], &[self.nft_is(&detail["key"], &entry[0])]].concat();
                                rules.add(in_table(&object["chain"]), &chosen, nft_verdict(&entry[1], in_table));
                            }
                        }
                        None => (matches, action) = ([&matches[..], &[None]].concat(), Some(Action::Accept)),
                    },
                    _ => matches.push(None),
                }
            }
            rules.add(in_table(&object["chain"]), &matches, action);
        }
        rules
    }

    fn nft_matches(&self, test: &Value) -> Option<bool> {
        let (left, operator) = (&test["left"], test["op"].as_str()?);
        // A look into another protocol's header implies that protocol.
        let other_family = if self.ipv6 { "ip" } else { "ip6" };
        let foreign = [other_family, "udp", "udplite", "sctp", "dccp", "icmp", "icmpv6", "igmp"];
        if foreign.iter().any(|protocol| left["payload"]["protocol"] == *protocol) {
            return Some(false);
        }
        match operator {
            "==" | "in" => self.nft_is(left, &test["right"]),
            "!=" => self.nft_is(left, &test["right"]).map(|is| !is),
            _ => None,
        }
    }

    /// Whether this field of the packet has one of these values.
    fn nft_is(&self, field: &Value, values: &Value) -> Option<bool> {
        if let Some(values) = values.as_array().or(values["set"].as_array()) {
            return any(values.iter().map(|value| self.nft_is(field, value)));
        }
        let (kind, detail) = only_field(field)?;
        let name = || values.as_str().filter(|name| !name.starts_with('@'));
        match (kind, detail["key"].as_str().or(detail["field"].as_str())?) {
            ("payload", "dport") => {
                let bound = |index: usize| values.as_i64().or(values["range"][index].as_i64());
                Some((bound(0)?..=bound(1)?).contains(&self.port.into()))
            }
            ("payload", "protocol" | "nexthdr") | ("meta", "l4proto") => Some(*values == 6 || name()? == "tcp"),
            ("meta", "nfproto") => Some(name()? == if self.ipv6 { "ipv6" } else { "ipv4" }),
            ("meta", "iif" | "iifname") => self.arrives_on(name()?),
            ("ct", "state") => Some(name()? == "new"),
            ("ct", "status") => Some(false),
            _ => None,
        }
    }
}

fn nft_verdict(verdict: &Value, in_table: impl Fn(&Value) -> String) -> Option<Action> {
    match only_field(verdict)? {
        ("accept" | "queue", _) => Some(Action::Accept),
        ("drop" | "reject", _) => Some(Action::Refuse),
        ("return", _) => Some(Action::Return),
        ("jump", to) => Some(Action::Jump(in_table(&to["target"]))),
        ("goto", to) => Some(Action::Goto(in_table(&to["target"]))),
        _ => None,
    }
}

fn only_field(object: &Value) -> Option<(&str, &Value)> {
    object.as_object()?.iter().next().map(|(name, value)| (name.as_str(), value))
}

/// "Or", among answers that may be unknown.
fn any(answers: impl Iterator<Item = Option<bool>>) -> Option<bool> {
    answers.max_by_key(|answer| answer.map_or(1, |yes| if yes { 2 } else { 0 })).unwrap_or(Some(false))
}

#[cfg(test)]
mod tests {
    use super::*;

    /// In the shape of ufw's rules, with `ufw allow 22/tcp`.
    const UFW: &str = r#"*nat
:INPUT ACCEPT [0:0]
COMMIT
*filter
:INPUT DROP [0:0]
-A INPUT -j ufw-before-input
-A INPUT -j ufw-after-input
-A ufw-before-input -i lo -j ACCEPT
-A ufw-before-input -m conntrack --ctstate RELATED,ESTABLISHED -j ACCEPT
-A ufw-before-input -m conntrack --ctstate INVALID -j DROP
-A ufw-before-input -p icmp -m icmp --icmp-type 8 -j ACCEPT
-A ufw-before-input -j ufw-not-local
-A ufw-before-input -d 224.0.0.251/32 -p udp -m udp --dport 5353 -j ACCEPT
-A ufw-before-input -j ufw-user-input
-A ufw-not-local -m addrtype --dst-type LOCAL -j RETURN
-A ufw-not-local -j DROP
-A ufw-after-input -m limit --limit 3/min -j LOG --log-prefix "[UFW BLOCK] "
-A ufw-user-input -p tcp -m tcp --dport 22 -m comment --comment "not \"-j DROP\"" -j ACCEPT
MORE
COMMIT
"#;

    #[test]
    fn a_port_is_closed_only_if_no_sender_gets_through() {
        for (rule, expected) in [
            ("-p udp -m udp --dport 6443 -j ACCEPT", &PORTS[..]),
            ("-i docker+ -j ACCEPT", &PORTS),
            ("-p tcp -m multiport --dports 2379:2380,6443 -j ACCEPT", &[10250]),
            ("-p tcp -m tcp ! --dport 6443 -j ACCEPT", &[6443]),
            ("-s 10.0.0.0/8 -j ACCEPT", &[]),
            ("-i eth+ -j ACCEPT", &[]),
            ("-j ufw-user-input", &[]),
        ] {
            let saved = UFW.replace("MORE", &format!("-A ufw-user-input {rule}"));
            assert_eq!(closed(&saved, &Value::Null, Some("eth0"), false), expected, "{rule}");
        }
        assert!(closed("", &Value::Null, None, false).is_empty());
    }
}
