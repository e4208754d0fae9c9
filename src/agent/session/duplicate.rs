//! Finding out that another host has this one's name and key, as after a disk was cloned. No I/O.
//!
//! Each agent writes its own `status.agent.instance`, and after a reboot replaces the earlier one. Only a second agent
//! that runs at the same time replaces ours. From then on its renewals of the Lease show that it is still there.

use std::time::Duration;

use tokio::time::Instant;

use crate::api::{
    Object,
    host::{AgentState, ByoHost, Problem, Report},
    reason::Reason,
};

/// After it has replaced another instance's report, an agent gives that instance this long to object.
const TIME_TO_OBJECT: Duration = Duration::from_secs(3);

pub struct DuplicateDetector {
    offline_after: Duration,
    /// The lowest resourceVersion since which the ByoHost is known to have had our report.
    ours_at: Option<u64>,
    /// `None` until the ByoHost has had our report, or none.
    alone_from: Option<Instant>,
    /// The other host's address, and when it last wrote.
    other: Option<(String, Instant)>,
}

impl Default for DuplicateDetector {
    fn default() -> Self {
        Self { offline_after: Duration::from_secs(90), ours_at: None, alone_from: None, other: None }
    }
}

fn address(report: &Report) -> &str {
    let link = report.network.iter().find(|link| link.is_default).or(report.network.first());
    let cidr = link.and_then(|link| link.ip_addrs.first());
    cidr.and_then(|cidr| cidr.split('/').next()).unwrap_or("an unknown address")
}

fn names_duplicate(agent: &AgentState) -> bool {
    agent.obstacle.as_ref().is_some_and(|obstacle| Reason::reported(&obstacle.reason) == Reason::DuplicateHost)
}

impl DuplicateDetector {
    pub fn set_offline_after(&mut self, offline_after: Duration) {
        self.offline_after = offline_after;
    }

    /// A list may show a restored backup, with the instance from before a reboot.
    pub fn listed(&mut self) {
        self.ours_at = None;
    }

    pub fn lease_was_overwritten(&mut self, now: Instant) {
        if let Some((_, last_write)) = &mut self.other {
            *last_write = now;
        }
    }

    /// Call it with each version of the ByoHost that a watch shows.
    pub fn observe(&mut self, host: &ByoHost, instance: &str, now: Instant) {
        self.other.take_if(|(_, last_write)| now > *last_write + self.offline_after);
        match &host.status.report.agent {
            Some(agent) if agent.instance != instance => {
                if self.ours_at.take_if(|ours| host.revision() > Some(*ours)).is_some() {
                    self.other = Some((address(&host.status.report).into(), now));
                }
            }
            agent => {
                self.ours_at = self.ours_at.or(agent.as_ref().and(host.revision()));
                self.alone_from.get_or_insert(now);
            }
        }
    }

    /// Call it with the response to a write of our report.
    pub fn has_written(&mut self, host: &ByoHost, now: Instant) {
        self.ours_at = host.revision();
        self.alone_from.get_or_insert(now + TIME_TO_OBJECT);
    }

    pub fn is_alone(&self, now: Instant) -> bool {
        self.other.is_none() && self.alone_from.is_some_and(|from| from <= now)
    }

    /// When `is_alone` will change by itself.
    pub fn next_change(&self, now: Instant) -> Option<Instant> {
        let silence_ends = self.other.as_ref().map(|(_, last_write)| *last_write + self.offline_after);
        silence_ends.or(self.alone_from).filter(|time| *time > now)
    }

    /// Adds the obstacle to `ours`, if there is another host. Returns whether to write that over `stored`.
    pub fn amend(&self, ours: &mut Report, stored: &Report) -> bool {
        let Some((other, _)) = &self.other else { return ours != stored };
        let message = format!(
            "Two hosts, at {} and {other}, have this name and key, as after a disk was cloned. Neither takes up a \
             claim. Stop the agent on the copy, and prepare that as a new host; the other goes on by itself",
            address(ours)
        );
        let Some(agent) = &mut ours.agent else { return false };
        agent.obstacle = Some(Problem::new(Reason::DuplicateHost, message));
        // One of the two leaves the status to the other: the one without a claim, or else the later one.
        let gives_way = stored.agent.as_ref().is_some_and(|theirs| {
            theirs.instance != agent.instance
                && names_duplicate(theirs)
                && (agent.carries.is_none() || theirs.carries.is_some())
        });
        !gives_way && ours != stored
    }
}

#[cfg(test)]
mod tests {
    use serde_json::{from_value, json};

    use super::*;

    struct Agent {
        detector: DuplicateDetector,
        instance: &'static str,
    }

    impl Agent {
        fn new(instance: &'static str) -> Self {
            Self { detector: DuplicateDetector::default(), instance }
        }

        /// Returns whether it wrote.
        fn report(&mut self, host: &mut ByoHost, now: Instant) -> bool {
            let network = json!([{"macAddr": "", "ipAddrs": [format!("{}/24", self.instance)]}]);
            let mut ours = from_value(json!({"agent": {"instance": self.instance}, "network": network})).unwrap();
            self.detector.observe(host, self.instance, now);
            let writes = self.detector.amend(&mut ours, &host.status.report);
            if writes {
                host.status.report = ours;
                host.metadata.resource_version = Some((host.revision().unwrap_or(0) + 1).to_string());
                self.detector.has_written(host, now);
            }
            writes
        }
    }

    fn obstacle(host: &ByoHost) -> Option<&str> {
        host.agent()?.obstacle.as_ref().map(|obstacle| obstacle.message.as_str())
    }

    #[test]
    fn two_hosts_name_each_other_and_stop_writing_until_one_is_gone() {
        let (mut host, start) = (ByoHost::default(), Instant::now());
        let at = |seconds| start + Duration::from_secs(seconds);
        let (mut original, mut copy) = (Agent::new("192.0.2.1"), Agent::new("192.0.2.2"));
        assert!(original.report(&mut host, at(0)) && original.detector.is_alone(at(0)));
        assert!(copy.report(&mut host, at(10)) && !copy.detector.is_alone(at(10)));
        assert!(original.report(&mut host, at(10)));
        assert!(!copy.report(&mut host, at(10)) && !original.report(&mut host, at(10)));
        assert!(obstacle(&host).unwrap().contains("192.0.2.1 and 192.0.2.2"));

        copy.detector.lease_was_overwritten(at(90));
        assert!(!copy.report(&mut host, at(150)) && !copy.detector.is_alone(at(150)));
        assert!(copy.report(&mut host, at(181)) && copy.detector.is_alone(at(181)));
        assert_eq!(obstacle(&host), None);
    }

    #[test]
    fn neither_a_reboot_nor_a_restore_nor_a_slow_watch_is_a_duplicate() {
        let (mut host, now) = (ByoHost::default(), Instant::now());
        Agent::new("before").report(&mut host, now);
        let (mut backup, mut rebooted) = (host.clone(), Agent::new("after"));
        assert!(rebooted.report(&mut host, now) && rebooted.detector.is_alone(now + TIME_TO_OBJECT));
        rebooted.detector.observe(&backup, "after", now);
        backup.metadata.resource_version = Some("1000".into());
        rebooted.detector.listed();
        assert!(rebooted.report(&mut backup, now) && rebooted.detector.is_alone(now + TIME_TO_OBJECT));
    }
}
