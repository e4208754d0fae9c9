//! Decides what to remove from the nftables ruleset, which also holds the rules of a pod's own iptables.

use std::collections::BTreeSet;

use serde::Deserialize;
use serde_json::{Value, json};

/// iptables makes these when it first needs them, and never removes them.
const IPTABLES_TABLES: [&str; 5] = ["filter", "nat", "mangle", "raw", "security"];

/// The output of `nft --json list ruleset`.
#[derive(Default, Deserialize)]
pub(super) struct Ruleset {
    #[serde(rename = "nftables")]
    objects: Vec<Object>,
}

#[derive(Deserialize)]
struct Object {
    table: Option<Table>,
    chain: Option<Chain>,
    rule: Option<Rule>,
}

#[derive(Deserialize)]
struct Table {
    family: String,
    name: String,
}

#[derive(Deserialize)]
struct Chain {
    family: String,
    table: String,
    name: String,
    /// Only a chain that hangs on a hook has one.
    policy: Option<String>,
}

#[derive(Deserialize)]
struct Rule {
    family: String,
    table: String,
    chain: String,
    handle: u64,
    #[serde(default)]
    comment: String,
    #[serde(default)]
    expr: Vec<Value>,
}

/// How the cluster's tables, chains and rules are known.
pub(super) trait Ownership {
    fn is_clusters_table(&self, name: &str) -> bool;
    fn is_clusters_chain(&self, name: &str) -> bool;
    fn is_clusters_comment(&self, comment: &str) -> bool;
    /// Whether [`Ruleset::snapshot`] had this line before the claim.
    fn was_there(&self, line: &str) -> bool;
}

impl Table {
    fn key(&self) -> String {
        format!("table {} {}", self.family, self.name)
    }
}

impl Chain {
    fn key(&self) -> String {
        format!("chain {} {} {}", self.family, self.table, self.name)
    }
}

impl Rule {
    fn key_of_chain(&self, name: &str) -> String {
        format!("chain {} {} {name}", self.family, self.table)
    }

    fn target(&self) -> Option<&str> {
        self.expr.iter().find_map(|step| step.get("jump").or(step.get("goto"))?["target"].as_str())
    }

    /// nft does not show the text of an iptables comment, only that there is one.
    fn hidden_comment_key(&self) -> Option<String> {
        let is_comment = |step: &Value| step.get("xt").is_some_and(|xt| xt.is_null() || xt["name"] == "comment");
        self.expr.iter().any(is_comment).then(|| format!("comments in {}", self.key_of_chain(&self.chain)))
    }
}

fn is_of_iptables(family: &str, table: &str) -> bool {
    ["ip", "ip6"].contains(&family) && IPTABLES_TABLES.contains(&table)
}

fn delete(kind: &str, object: Value) -> Value {
    json!({"delete": {kind: object}})
}

impl Ruleset {
    fn tables(&self) -> impl Iterator<Item = &Table> {
        self.objects.iter().filter_map(|object| object.table.as_ref())
    }

    fn chains(&self) -> impl Iterator<Item = &Chain> {
        self.objects.iter().filter_map(|object| object.chain.as_ref())
    }

    fn rules(&self) -> impl Iterator<Item = &Rule> {
        self.objects.iter().filter_map(|object| object.rule.as_ref())
    }

    /// One line for each table, and for whatever in it could be taken for the cluster's.
    pub fn snapshot(&self, owner: &impl Ownership) -> BTreeSet<String> {
        let chains = self.chains().filter(|chain| owner.is_clusters_chain(&chain.name)).map(Chain::key);
        self.tables().map(Table::key).chain(chains).chain(self.rules().filter_map(Rule::hidden_comment_key)).collect()
    }

    /// Commands that remove the cluster's chains from iptables' tables, for a host that has no iptables of its own.
    /// There, a rule with an iptables comment in a built-in chain can only have come from a container.
    pub fn iptables_removals(&self, owner: &impl Ownership) -> Vec<Value> {
        let chains = || self.chains().filter(|chain| is_of_iptables(&chain.family, &chain.table));
        let built_in: BTreeSet<_> = chains().filter(|chain| chain.policy.is_some()).map(Chain::key).collect();
        let leftover: Vec<_> =
            chains().filter(|chain| owner.is_clusters_chain(&chain.name) && !owner.was_there(&chain.key())).collect();
        let goes: BTreeSet<_> = leftover.iter().map(|chain| chain.key()).collect();
        let is_leftover = |rule: &&Rule| {
            let chain = rule.key_of_chain(&rule.chain);
            let is_signed = owner.is_clusters_comment(&rule.comment)
                || rule.hidden_comment_key().is_some_and(|key| !owner.was_there(&key));
            let leads_there = rule.target().is_some_and(|target| goes.contains(&rule.key_of_chain(target)));
            !goes.contains(&chain) && (leads_there || (built_in.contains(&chain) && is_signed))
        };
        let rules = self.rules().filter(is_leftover).map(|Rule { family, table, chain, handle, .. }| {
            delete("rule", json!({"family": family, "table": table, "chain": chain, "handle": handle}))
        });
        let named = || leftover.iter().map(|it| json!({"family": it.family, "table": it.table, "name": it.name}));
        // A chain can go only once no other leads to it.
        let flushes = named().map(|chain| json!({"flush": {"chain": chain}}));
        rules.chain(flushes).chain(named().map(|chain| delete("chain", chain))).collect()
    }

    /// Commands that remove the cluster's own tables, and the new tables of iptables that no longer do anything.
    pub fn table_removals(&self, owner: &impl Ownership) -> Vec<Value> {
        let is_idle = |Table { family, name }: &Table| {
            let mut chains = self.chains().filter(|chain| chain.family == *family && chain.table == *name);
            is_of_iptables(family, name)
                && chains.all(|chain| chain.policy.as_deref() == Some("accept"))
                && !self.rules().any(|rule| rule.family == *family && rule.table == *name)
        };
        let is_leftover =
            |table: &&Table| !owner.was_there(&table.key()) && (owner.is_clusters_table(&table.name) || is_idle(table));
        self.tables()
            .filter(is_leftover)
            .map(|it| delete("table", json!({"family": it.family, "name": it.name})))
            .collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    struct Kube(BTreeSet<String>);

    impl Ownership for Kube {
        fn is_clusters_table(&self, name: &str) -> bool {
            name.starts_with("kube-")
        }
        fn is_clusters_chain(&self, name: &str) -> bool {
            name.starts_with("KUBE-")
        }
        fn is_clusters_comment(&self, comment: &str) -> bool {
            comment.starts_with("cali:")
        }
        fn was_there(&self, line: &str) -> bool {
            self.0.contains(line)
        }
    }

    fn table(name: &str) -> Value {
        json!({"table": {"family": "ip", "name": name}})
    }

    fn chain(table: &str, name: &str, policy: Option<&str>) -> Value {
        json!({"chain": {"family": "ip", "table": table, "name": name, "policy": policy}})
    }

    fn rule(chain: &str, handle: u64, step: Value) -> Value {
        json!({"rule": {"family": "ip", "table": "filter", "chain": chain, "handle": handle, "expr": [step]}})
    }

    fn ruleset(objects: &[Value]) -> Ruleset {
        serde_json::from_value(json!({"nftables": objects})).unwrap()
    }

    /// Each command as its verb and the name or handle of its object.
    fn brief(commands: Vec<Value>) -> Vec<String> {
        let brief = |command: &Value| {
            let (verb, object) = command.as_object()?.iter().next()?;
            let object = object.as_object()?.values().next()?;
            Some(format!("{verb} {}", object.get("handle").unwrap_or(&object["name"])).replace('"', ""))
        };
        commands.iter().filter_map(brief).collect()
    }

    #[test]
    fn the_clusters_chains_go_with_the_rules_that_lead_there() {
        let comment = json!({"xt": {"type": "match", "name": "comment"}});
        let before = [
            chain("filter", "INPUT", Some("drop")),
            chain("filter", "KUBE-OURS", None),
            rule("INPUT", 1, json!({"jump": {"target": "KUBE-OURS"}})),
            rule("INPUT", 2, comment.clone()),
        ];
        let since = [
            chain("filter", "FORWARD", Some("accept")),
            chain("filter", "KUBE-SERVICES", None),
            chain("firewall", "KUBE-NOTES", None),
            rule("INPUT", 3, json!({"goto": {"target": "KUBE-SERVICES"}})),
            rule("FORWARD", 4, comment),
            rule("FORWARD", 5, json!({"accept": null})),
            rule("KUBE-SERVICES", 6, json!({"jump": {"target": "KUBE-SERVICES"}})),
        ];
        let owner = Kube(ruleset(&before).snapshot(&Kube(BTreeSet::new())));
        let removals = ruleset(&[&before[..], &since].concat()).iptables_removals(&owner);
        assert_eq!(brief(removals), ["delete 3", "delete 4", "flush KUBE-SERVICES", "delete KUBE-SERVICES"]);
    }

    #[test]
    fn a_table_goes_if_it_is_new_and_either_the_clusters_or_an_idle_one_of_iptables() {
        let objects = [
            ["kube-proxy", "kube-old", "firewall", "nat", "raw", "filter", "mangle", "security"].map(table).to_vec(),
            vec![chain("nat", "OUTPUT", Some("accept")), chain("raw", "OUTPUT", Some("drop"))],
            vec![chain("security", "OURS", None), rule("INPUT", 1, json!({"accept": null}))],
        ];
        let owner = Kube(["table ip kube-old", "table ip mangle"].map(String::from).into());
        assert_eq!(brief(ruleset(&objects.concat()).table_removals(&owner)), ["delete kube-proxy", "delete nat"]);
    }
}
