//! How far a drain has come, and what it waits for.

use super::Goal;
use crate::{
    api::{
        Object,
        condition::ConditionStatus,
        core::{CoreCondition, Machine},
        host::{ByoHost, Phase},
    },
    ctl::{holding::ClaimHolders, hosts},
};

#[derive(Debug, PartialEq)]
pub enum DrainProgress {
    Waiting(String),
    /// No ByoMachine holds the host any more. The host need not be clean.
    Over,
}

pub fn of(host: &ByoHost, holding: &ClaimHolders, goal: Goal) -> DrainProgress {
    let Some(claim) = host.spec.claim.as_ref().filter(|claim| claim.holder.id == holding.holder.id) else {
        return DrainProgress::Over;
    };
    let let_go = holding.byo_machine.is_none();
    let being_let_go = holding.byo_machine.as_ref().is_none_or(Object::is_deleting);
    let given_up = hosts::is_in(host, if claim.release.is_some() { Phase::Quarantined } else { Phase::Orphaned });
    let silent = hosts::is_offline(host) || !host.has_reported();
    if (let_go && given_up) || (goal == Goal::Remove && being_let_go && silent) {
        return DrainProgress::Over;
    }
    let machine_waits = holding.byo_machine.as_ref().and_then(|it| hosts::unready(&it.status.conditions));
    DrainProgress::Waiting(match (&holding.machine, machine_waits) {
        (Some(machine), _) if !being_let_go => deletion(machine),
        (Some(machine), _) if let_go && host.has_released(&claim.holder.id) => deletion(machine),
        (_, Some(ready)) if claim.release.is_none() => format!("{}: {}", ready.reason, ready.message),
        _ => hosts::state(host),
    })
}

/// Whether the host may still hold something of a claim.
pub fn is_unreset(host: &ByoHost) -> bool {
    let unreleased = host.spec.claim.as_ref().is_some_and(|claim| !host.has_released(&claim.holder.id));
    unreleased || host.claim_status().is_some()
}

/// What the deletion of a Machine waits for, in either version of Cluster API.
pub fn deletion(machine: &Machine) -> String {
    const OLD_STEPS: [&str; 4] = [
        "PreDrainDeleteHookSucceeded",
        "DrainingSucceeded",
        "VolumeDetachSucceeded",
        "PreTerminateDeleteHookSucceeded",
    ];
    let find = |r#type: &str| machine.status.conditions.iter().find(|condition| condition.r#type == r#type);
    let old_step = || OLD_STEPS.into_iter().filter_map(find).rfind(|step| step.status == ConditionStatus::False);
    let Some(step) = find("Deleting").filter(|deleting| deleting.status == ConditionStatus::True).or_else(old_step)
    else {
        return format!("Waiting for Cluster API to delete Machine {}", machine.name());
    };
    let mut text = format!("Deleting Machine {}: {}", machine.name(), words(step));
    if step.reason == "WaitingExternalHook" {
        text += &format!(" ({})", machine.pending_hooks().join(", "));
    }
    if step.reason.starts_with("Draining") || step.reason == "WaitingForVolumeDetach" {
        if let Some(node) =
            find("NodeReady").or(find("NodeHealthy")).filter(|node| node.status != ConditionStatus::True)
        {
            text += &format!("\nIts Node is not ready, and a dead kubelet ends no pod: {}", words(node));
        }
        text += "\nTo go on without evicting pods or waiting for volumes, run `byohctl host drain` with --force";
    }
    text
}

fn words(condition: &CoreCondition) -> &str {
    if condition.message.is_empty() { &condition.reason } else { &condition.message }
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;
    use crate::ctl::test_fixtures::*;

    #[test]
    fn only_remove_gives_up_on_a_silent_agent_early() {
        let at = |claim: Value, phase: &str, online: &str| {
            let status = json!({"phase": phase, "conditions": [condition("Online", online, "")], "agent": {}});
            host(json!({"spec": {"claim": claim}, "status": status}))
        };
        let mut going = held("a");
        going.byo_machine.as_mut().unwrap().metadata = serde_json::from_value(deleted()).unwrap();
        let cases = [
            (at(claim("a"), "Provisioned", "False"), held("a"), [false, false]),
            (at(releasing("a"), "Releasing", "True"), going.clone(), [false, false]),
            (at(releasing("a"), "Releasing", "False"), going, [false, true]),
            (at(claim("a"), "Orphaned", "True"), held("a"), [false, false]),
            (at(claim("a"), "Provisioned", "True"), unheld("a"), [false, false]),
            (at(releasing("a"), "Releasing", "True"), unheld("a"), [false, false]),
            (at(releasing("a"), "Orphaned", "True"), unheld("a"), [false, false]),
            (at(releasing("a"), "Quarantined", "True"), unheld("a"), [true, true]),
            (at(claim("a"), "Orphaned", "True"), unheld("a"), [true, true]),
            (at(Value::Null, "Releasing", "True"), unheld("a"), [true, true]),
        ];
        for (number, (host, holding, over)) in cases.into_iter().enumerate() {
            assert_eq!(
                [Goal::Drain, Goal::Remove].map(|goal| of(&host, &holding, goal) == DrainProgress::Over),
                over,
                "{number}"
            );
        }
    }

    #[test]
    fn what_blocks_a_drain_is_named_in_both_versions() {
        let budget = "* Pod default/web: cannot evict pod as it would violate the pod's disruption budget.";
        let step =
            |r#type, status, reason| json!({"type": r#type, "status": status, "reason": reason, "message": budget});
        let dead = |r#type| json!({"type": r#type, "status": "Unknown", "message": "Kubelet stopped posting"});
        let text = |conditions| deletion(&machine("a", json!({"status": {"conditions": conditions}})));
        for (step, node) in [
            (step("Deleting", "True", "DrainingNode"), dead("NodeReady")),
            (step("DrainingSucceeded", "False", "Draining"), dead("NodeHealthy")),
        ] {
            let (alone, both) = (text(json!([step])), text(json!([step, node])));
            assert!(alone.contains(budget) && alone.contains("--force") && !alone.contains("kubelet"), "{alone}");
            assert!(both.contains("Kubelet stopped posting"), "{both}");
        }
        assert!(text(json!([step("Deleting", "False", "NotDeleting")])).starts_with("Waiting for Cluster API"));
        assert!(!text(json!([step("Deleting", "True", "WaitingForPreDrainHook")])).contains("--force"));
    }
}
