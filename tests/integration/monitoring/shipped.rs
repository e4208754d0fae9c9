//! The alert rules, the dashboard and their page in the manual.

use std::collections::BTreeSet;

use anyhow::{Context, Result, ensure};
use byoh_lab::checkout;
use regex::Regex;
use serde_json::Value;
use tokio::process::Command;

use crate::support::text;

tests![promtool_passes_the_rules, each_alert_has_a_test_and_a_remedy];

pub const RULES: &str = "config/monitoring/alerts.yaml";
pub const DASHBOARD: &str = "config/monitoring/dashboard.json";
pub const MANUAL: &str = "docs/how-to/monitoring.md";
const RULE_TESTS: &str = "tests/integration/monitoring/alerts.test.yaml";

/// All that matches `pattern` in a file of the checkout, which must be something.
pub fn words_in(file: &str, pattern: &str) -> Result<BTreeSet<String>> {
    let content = std::fs::read_to_string(checkout(file))?;
    let words = BTreeSet::from_iter(Regex::new(pattern)?.find_iter(&content).map(|word| word.as_str().to_owned()));
    ensure!(!words.is_empty(), "nothing in {file} matches {pattern}");
    Ok(words)
}

/// The dashboard's queries, with its variables filled in as Grafana would.
pub fn dashboard_queries() -> Result<Vec<String>> {
    let dashboard: Value = serde_json::from_slice(&std::fs::read(checkout(DASHBOARD))?)?;
    let mut queries = Vec::new();
    for panel in dashboard["panels"].as_array().context("the dashboard has no panels")? {
        for target in panel["targets"].as_array().context("a panel has no queries")? {
            queries.push(text(&target["expr"]).replace("$job", ".*").replace("$__rate_interval", "5m"));
        }
    }
    Ok(queries)
}

async fn promtool_passes_the_rules() -> Result<()> {
    for (verb, file) in [("check", RULES), ("test", RULE_TESTS)] {
        let run =
            Command::new(checkout(".tools/prometheus/promtool")).args([verb, "rules"]).arg(checkout(file)).output();
        let output = run.await.context("cannot run promtool; run `make tools`")?;
        ensure!(output.status.success(), "{}", String::from_utf8_lossy(&[output.stdout, output.stderr].concat()));
    }
    Ok(())
}

async fn each_alert_has_a_test_and_a_remedy() -> Result<()> {
    let alerts = |file| words_in(file, r"\bByoh[A-Z]\w+");
    assert_eq!(alerts(RULES)?, alerts(RULE_TESTS)?);
    assert_eq!(alerts(RULES)?, alerts(MANUAL)?);
    Ok(())
}
