//! One finding for all the objects that have the same cause, so that an outage of a site does not hide the rest.

use std::collections::HashMap;

use super::{Finding, Level};

/// Up to this many with one cause are each shown in full.
const MAX_UNGROUPED: usize = 5;
const NAMES: usize = 3;

/// A group stands where its first finding stood.
pub fn grouped(findings: &[Finding]) -> Vec<Finding> {
    let mut groups = HashMap::<_, Vec<&Finding>>::new();
    for finding in findings {
        if let Some(cause) = cause(finding) {
            groups.entry(cause).or_default().push(finding);
        }
    }
    let shown = |finding: &Finding| match cause(finding).and_then(|cause| groups.get(&cause)) {
        Some(group) if group.len() > MAX_UNGROUPED => {
            std::ptr::eq(group[0], finding).then(|| summary(finding, &group[1..]))
        }
        _ => Some(finding.clone()),
    };
    findings.iter().filter_map(shown).collect()
}

fn cause(finding: &Finding) -> Option<(Level, &str, &str)> {
    Some((finding.level, finding.kind.as_deref()?, finding.reason.as_deref().unwrap_or(&finding.message)))
}

fn summary(first: &Finding, others: &[&Finding]) -> Finding {
    let names: Vec<_> = others.iter().take(NAMES).filter_map(|other| other.subject.rsplit(' ').next()).collect();
    Finding {
        subject: format!("{} and {} more", first.subject, others.len()),
        message: format!("{}\nAmong the others: {}. `-o json` has them all", first.message, names.join(", ")),
        ..first.clone()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_many_of_one_kind_and_cause_are_grouped() {
        let many = |kind: &'static str, reason: &'static str, count| {
            (0..count).map(move |it| {
                Level::Problem.says(format!("for {it}s")).because(reason).about(kind, &format!("a/{it}"))
            })
        };
        let general = (0..6).map(|_| Finding::of("Webhook", Ok(Level::Ok.says("it answers"))));
        let findings = general.chain(many("ByoHost", "AgentOffline", 2000)).chain(many("ByoHost", "ResetFailed", 5));
        let shown = grouped(&Vec::from_iter(findings.chain(many("ByoMachine", "AgentOffline", 1))));
        assert_eq!(shown.len(), 6 + 1 + 5 + 1);
        assert_eq!(shown[6].subject, "ByoHost a/0 and 1999 more");
        assert_eq!(shown[6].message, "for 0s\nAmong the others: a/1, a/2, a/3. `-o json` has them all");
    }
}
