//! `host release`: asks the agent to reset a host that no machine holds.

use anyhow::{Result, bail};
use futures::TryStreamExt;
use jiff::{SignedDuration, Timestamp};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;
use serde_json::{Value, json};

use super::{
    args::ReleaseArgs,
    failure::{self, Exit, Request},
    holding::{Core, HostHolders, check_adopted},
    hosts::{self, Found},
    session::Session,
    wait::{self, StatusLine},
};
use crate::{
    api::{
        Object,
        host::{ByoHost, Holder},
        host_state::command,
    },
    client::{Backoff, Diagnose},
};

const TRIES: usize = 8;

pub async fn run(session: &Session, args: &ReleaseArgs) -> Result<()> {
    let found = hosts::find(session, &args.hosts).await?;
    let core = Core::discover(session).await?;
    let (mut chosen, mut consequences, mut refusals, mut outcomes) = (Vec::new(), Vec::new(), Vec::new(), Vec::new());
    for found in found {
        let title = hosts::title(session, &found.host);
        match look(core, &found.host, args.skip_uninstall).await {
            Ok(Some(holder)) => {
                consequences.push(format!(
                    "{title} will be reset. If it is still a node of cluster {} (Machine {}), its pods and any etcd \
                     member on it end, undrained.",
                    holder.cluster, holder.machine
                ));
                chosen.push((found, holder));
            }
            Ok(None) => outcomes.push(Ok((found, "has no claim to release".into()))),
            Err(refusal) => refusals.push(refusal),
        }
    }
    failure::all(refusals)?;
    session.confirm(&consequences)?;

    let mut requested = Vec::new();
    for (found, holder) in chosen {
        match request(core, &found.host, &holder, args.skip_uninstall).await {
            Ok(()) => requested.push((hosts::title(session, &found.host), (found.host, holder))),
            Err(error) => outcomes.push(Err(error)),
        }
    }
    let wait =
        async |(host, holder), status_line: &mut StatusLine| released(session, &host, &holder, status_line).await;
    outcomes.extend(wait::each(requested, args.wait_args.timeout, wait).await);
    hosts::report(session, &args.hosts, outcomes)
}

async fn look(core: Core<'_>, host: &ByoHost, skip_uninstall: bool) -> Result<Option<Holder>> {
    let decision = decide(host, &core.holdings(host).await?, skip_uninstall);
    decision.map_err(|why| Exit::Refused.because(format!("{} is not released: {why}", host.name())))
}

/// Decides again for each version of the host, and writes with that resourceVersion as a precondition.
async fn request(core: Core<'_>, host: &ByoHost, confirmed: &Holder, skip_uninstall: bool) -> Result<()> {
    let mut backoff = Backoff::for_requests();
    for _ in 0..TRIES {
        let host = hosts::reread(core.session, host).await?.host;
        let Some(holder) = look(core, &host, skip_uninstall).await? else { return Ok(()) };
        if holder != *confirmed {
            bail!("{} has another claim by now, and was left alone", host.name());
        }
        match hosts::patch(core.session, &host, change(&host, &holder, skip_uninstall, Timestamp::now())).await {
            Err(error) if error.is_conflict() => backoff.wait().await,
            written => return written.map(drop).to(format!("release {}", host.name())),
        }
    }
    bail!("{} keeps changing; try again", host.name())
}

async fn released(
    session: &Session,
    host: &ByoHost,
    holder: &Holder,
    status_line: &mut StatusLine,
) -> Result<(Found, String)> {
    let mut states = hosts::follow(session, host);
    while let Some(Some(found)) = states.try_next().await? {
        let host = &found.host;
        if host.spec.claim.as_ref().is_none_or(|claim| claim.holder.id != holder.id) {
            if host.status_of_claim(&holder.id).is_some() {
                bail!("the request to release {} was withdrawn before the host was reset", host.name());
            }
            return Ok((found, "released".into()));
        }
        let state = hosts::state(host);
        status_line.say(if hosts::is_offline(host) && !host.has_released(&holder.id) {
            format!("The agent is offline. The request stays, and it resets the host when it returns\n{state}")
        } else {
            state
        });
    }
    bail!("{} was deleted before it was released; run `byoh-hostagent reset` on the host", host.name())
}

/// The claim to release, if there is one, or why the host must be left alone.
fn decide(host: &ByoHost, holdings: &HostHolders, skip_uninstall: bool) -> Result<Option<Holder>, String> {
    check_adopted(host)?;
    let Some(target) = holdings.stray.as_ref().or(holdings.claim.as_ref()) else { return Ok(None) };
    holdings.check_settled(host)?;
    let under_way = host.spec.claim.as_ref().is_some_and(|claim| claim.release.is_some());
    if let Some(live) = holdings.claim.iter().chain(&holdings.stray).find(|holding| holding.byo_machine.is_some()) {
        if skip_uninstall && under_way && holdings.stray.is_none() {
            return Ok(Some(live.holder.clone()));
        }
        return Err(format!("ByoMachine {} holds it. Use {}", live.holder.byo_machine, command("drain", host)));
    }
    if !host.has_reported() && !under_way {
        return Err(format!(
            "no agent has reported here, as in the middle of a move or a restore. Wait for it, or if the host is gone \
             for good use {}",
            command("remove", host)
        ));
    }
    Ok(Some(target.holder.clone()))
}

/// The merge patch that requests the release.
fn change(host: &ByoHost, holder: &Holder, skip_uninstall: bool, now: Timestamp) -> Value {
    let present = host.spec.claim.as_ref();
    // The agent tries again when the time differs, and only whole seconds are stored.
    let earlier = present.and_then(|claim| claim.release.as_ref()).map(|release| release.requested_at.0.as_second());
    let at = if earlier == Some(now.as_second()) { now + SignedDuration::from_secs(1) } else { now };
    let mut spec = json!({"claim": holder});
    if let Some(replaced) = present.filter(|claim| claim.holder.id != holder.id) {
        for field in json!(replaced).as_object().into_iter().flat_map(|fields| fields.keys()) {
            spec["claim"][field] = json!(holder)[field].take();
        }
        spec["bootstrapSecret"] = Value::Null;
        spec["installationSecret"] = Value::Null;
    }
    spec["claim"]["release"] = json!({"requestedAt": Time(at), "skipUninstall": skip_uninstall.then_some(true)});
    json!({"metadata": {"resourceVersion": host.metadata.resource_version}, "spec": spec})
}

#[cfg(test)]
mod tests {
    use super::{
        super::{holding::ClaimHolders, test_fixtures::*},
        *,
    };
    use crate::api::names;

    #[test]
    fn only_what_no_machine_holds_is_released() {
        let with = |claim: Value, status: Value| host(json!({"spec": {"claim": claim}, "status": status}));
        let (node, leaving) = (with(claim("a"), agent_with_claim("a")), with(releasing("a"), agent_with_claim("a")));
        let (lost, mixed) = (with(Value::Null, agent_with_claim("b")), with(releasing("a"), agent_with_claim("b")));
        let in_cluster =
            |cluster| Some(ClaimHolders { cluster: serde_json::from_value(cluster).unwrap(), ..unheld("a") });
        let moving = json!({"metadata": {"annotations": {names::DELETE_FOR_MOVE: ""}}});
        let cases = [
            (&with(Value::Null, json!({"agent": {}})), None, None, false, Ok(None)),
            (&node, Some(unheld("a")), None, false, Ok(Some("a"))),
            (&node, Some(held("a")), None, false, Err("host drain")),
            (&node, Some(held("a")), None, true, Err("host drain")),
            (&leaving, Some(held("a")), None, false, Err("host drain")),
            (&leaving, Some(held("a")), None, true, Ok(Some("a"))),
            (&lost, None, Some(unheld("b")), false, Ok(Some("b"))),
            (&lost, None, Some(held("b")), true, Err("restoring its claim")),
            (&mixed, Some(unheld("a")), Some(unheld("b")), false, Ok(Some("b"))),
            (&mixed, Some(held("a")), Some(unheld("b")), true, Err("host drain")),
            (&mixed, Some(unheld("a")), Some(held("b")), true, Err("host drain")),
            (&node, in_cluster(json!({"spec": {"paused": true}})), None, false, Err("paused")),
            (&lost, None, in_cluster(json!({"spec": {"paused": true}})), false, Err("paused")),
            (&node, in_cluster(moving.clone()), None, false, Err("being moved")),
            (&host(moving), Some(unheld("a")), None, false, Err("being moved")),
            (&with(claim("a"), json!({})), Some(unheld("a")), None, false, Err("no agent has reported")),
            (&with(Value::Null, json!({"hostinfo": {"osname": "linux"}})), None, None, false, Err("v0.5.0")),
        ];
        for (number, (host, claim, stray, skip_uninstall, expected)) in cases.into_iter().enumerate() {
            match (decide(host, &HostHolders { claim, stray }, skip_uninstall), expected) {
                (Ok(holder), Ok(id)) if holder.as_ref().map(|holder| holder.id.as_str()) == id => {}
                (Err(why), Err(part)) if why.contains(part) => {}
                (decision, _) => panic!("case {number}: {decision:?}"),
            }
        }
    }

    #[test]
    fn a_second_request_within_a_second_still_differs() {
        let host = host(json!({"metadata": {"resourceVersion": "7"}, "spec": {"claim": releasing("a")}}));
        let mut expected = claim("a");
        expected["release"] = json!({"requestedAt": "1970-01-01T00:00:01Z", "skipUninstall": true});
        assert_eq!(
            change(&host, &unheld("a").holder, true, Timestamp::from_millisecond(300).unwrap()),
            json!({"metadata": {"resourceVersion": "7"}, "spec": {"claim": expected}})
        );
    }

    #[test]
    fn nothing_is_left_of_a_replaced_claim() {
        let mut replaced = claim("a");
        replaced["endpoint"] = "192.0.2.1".into();
        let mut expected = claim("b");
        expected["endpoint"] = Value::Null;
        expected["release"] = json!({"requestedAt": "1970-01-01T00:00:00Z", "skipUninstall": null});
        assert_eq!(
            change(&host(json!({"spec": {"claim": replaced}})), &unheld("b").holder, false, Timestamp::UNIX_EPOCH)["spec"],
            json!({"claim": expected, "bootstrapSecret": null, "installationSecret": null})
        );
    }
}
