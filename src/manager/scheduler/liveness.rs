//! Which hosts are online, going by when the manager saw each Lease change, and not by the host's clock.

use std::{collections::HashMap, time::Duration};

use parking_lot::Mutex;
use tokio::time::Instant;

use crate::manager::runtime::ObjectKey;

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub enum Connectivity {
    Online,
    Offline,
    /// No heartbeat since the manager started or noticed a restore from a backup, and too soon to call it offline.
    #[default]
    Unconfirmed,
}

pub struct Liveness {
    offline_after: Duration,
    state: Mutex<State>,
}

struct State {
    hosts: HashMap<ObjectKey, (Connectivity, Instant)>,
    /// Missed heartbeats before this do not count: the manager was not running, or could not reach the API server.
    listening_since: Instant,
}

impl Liveness {
    pub fn new(offline_after: Duration) -> Self {
        Self { offline_after, state: Mutex::new(State { hosts: HashMap::new(), listening_since: Instant::now() }) }
    }

    pub fn of(&self, host: &ObjectKey) -> Connectivity {
        self.state.lock().hosts.get(host).map_or(Connectivity::Unconfirmed, |(connectivity, _)| *connectivity)
    }

    /// Records a host's connectivity as of `now`, or that its Lease is gone. Returns whether that is a change.
    pub fn set(&self, host: &ObjectKey, connectivity: Option<Connectivity>, now: Instant) -> bool {
        let hosts = &mut self.state.lock().hosts;
        let before = match connectivity {
            Some(connectivity) => hosts.insert(host.clone(), (connectivity, now)),
            None => hosts.remove(host),
        };
        before.map(|(before, _)| before) != connectivity
    }

    pub fn record_outage(&self, now: Instant) {
        self.state.lock().listening_since = now;
    }

    pub fn listening_for(&self) -> Duration {
        self.state.lock().listening_since.elapsed()
    }

    /// Some of the hosts that `expire` would mark.
    pub fn overdue(&self, now: Instant, most: usize) -> Vec<ObjectKey> {
        let State { hosts, listening_since } = &*self.state.lock();
        let is_overdue = |(connectivity, heard): &(Connectivity, Instant)| {
            *connectivity != Connectivity::Offline && *heard.max(listening_since) + self.offline_after <= now
        };
        hosts.iter().filter(|(_, state)| is_overdue(state)).take(most).map(|(host, _)| host.clone()).collect()
    }

    pub fn unconfirmed_in(&self, namespace: &str) -> Vec<ObjectKey> {
        let hosts = &self.state.lock().hosts;
        let unconfirmed = hosts.iter().filter(|(_, (connectivity, _))| *connectivity == Connectivity::Unconfirmed);
        unconfirmed.map(|(host, _)| host).filter(|host| &*host.namespace == namespace).cloned().collect()
    }

    /// Marks the hosts that have been silent for too long. Returns them, and when the next one could be.
    pub fn expire(&self, now: Instant) -> (Vec<ObjectKey>, Instant) {
        let State { hosts, listening_since } = &mut *self.state.lock();
        let (mut expired, mut next) = (Vec::new(), now + self.offline_after);
        for (host, (connectivity, heard)) in
            hosts.iter_mut().filter(|(_, (connectivity, _))| *connectivity != Connectivity::Offline)
        {
            let deadline = (*heard).max(*listening_since) + self.offline_after;
            if deadline <= now {
                *connectivity = Connectivity::Offline;
                expired.push(host.clone());
            } else {
                next = next.min(deadline);
            }
        }
        (expired, next)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn silence_counts_only_while_the_manager_listens() {
        let (liveness, host) = (Liveness::new(Duration::from_secs(90)), ObjectKey::new("a", "h"));
        let start = Instant::now();
        let at = |seconds| start + Duration::from_secs(seconds);
        assert!(liveness.set(&host, Some(Connectivity::Online), at(0)));
        assert!(!liveness.set(&host, Some(Connectivity::Online), at(30)), "a heartbeat is no change");
        assert_eq!(liveness.expire(at(100)), (vec![], at(120)));
        liveness.record_outage(at(110));
        assert_eq!(liveness.expire(at(150)), (vec![], at(200)));
        assert_eq!([199, 200].map(|second| liveness.overdue(at(second), 8).len()), [0, 1]);
        assert_eq!(liveness.expire(at(200)).0, std::slice::from_ref(&host));
        assert_eq!(liveness.of(&host), Connectivity::Offline);
    }
}
