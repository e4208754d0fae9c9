//! `host approve`, and the certificate requests that wait for it.

use std::{
    collections::BTreeSet,
    time::{Duration, Instant},
};

use anyhow::{Result, anyhow, bail};
use jiff::Timestamp;
use k8s_openapi::{
    api::certificates::v1::{CertificateSigningRequest as Csr, CertificateSigningRequestCondition},
    api::coordination::v1::Lease,
    apimachinery::pkg::apis::meta::v1::Time,
};
use kube::{
    Api,
    api::{ListParams, PostParams},
};

use super::{
    args::Format,
    failure::{self, Exit, Request},
    output::{self, age, indented, remark},
    session::{self, Session},
};
use crate::{
    api::{
        Object,
        condition::{Conditions, ONLINE},
        host::ByoHost,
        host_credentials::HostCredentials,
        identity::{self, HostUser, WAITING_CONDITION},
        names,
    },
    client::{Backoff, Diagnose},
};

const MANAGER_REACTION: Duration = Duration::from_secs(5);

/// A well-formed request of an agent that has no answer yet.
#[derive(Clone, Debug)]
pub struct PendingRequest {
    pub user: HostUser,
    pub request: Csr,
}

impl PendingRequest {
    /// Why the manager leaves the decision to an operator, if it does.
    pub fn waits_because(&self) -> Option<&str> {
        let waiting = identity::request_condition(&self.request, WAITING_CONDITION);
        waiting.filter(|_| identity::is_undecided(&self.request)).map(|it| it.message.as_deref().unwrap_or_default())
    }

    pub fn command(&self) -> String {
        format!("byohctl host approve {} -n {}", self.user.host, self.user.namespace)
    }
}

pub async fn applicants(session: &Session, scope: Option<&str>) -> kube::Result<Vec<PendingRequest>> {
    let mut requests = Vec::new();
    for signer in HostCredentials::ALL.map(HostCredentials::signer) {
        let params = ListParams::default().fields(&format!("spec.signerName={signer}"));
        requests.extend(session::list(&Api::<Csr>::all(session.client.clone()), params).await?);
    }
    requests.retain(|request| identity::answer(request).is_none());
    let applicant = |request| Some(PendingRequest { user: identity::requested_user(&request).ok()?, request });
    let in_scope = |applicant: &PendingRequest| scope.is_none_or(|namespace| applicant.user.namespace == namespace);
    Ok(requests.into_iter().filter_map(applicant).filter(in_scope).collect())
}

/// Prints which agents wait for approval. Prints nothing if the user may not list CertificateSigningRequests.
pub async fn remark_on_waiting(session: &Session, wanted: impl Fn(&HostUser) -> bool) {
    for applicant in applicants(session, session.scope()).await.unwrap_or_default() {
        if applicant.waits_because().is_some() && wanted(&applicant.user) {
            let HostUser { host, fingerprint, .. } = &applicant.user;
            remark(format!("{host} waits for approval of key {fingerprint}: `{}`", applicant.command()));
        }
    }
}

/// With no names, approves every request that waits.
pub async fn run(session: &Session, names: &[String], fingerprints: &[String]) -> Result<()> {
    let waiting = examined(session, names).await?;
    let everyone = waiting.iter().map(|applicant| &applicant.user.host).filter(|_| names.is_empty());
    let names: BTreeSet<_> = names.iter().chain(everyone).collect();
    if names.is_empty() {
        remark(format!("No host waits for approval {}", session.place()));
    }
    let (mut chosen, mut failures) = (Vec::new(), Vec::new());
    for name in names {
        match choose(&waiting, name, fingerprints, &session.place()) {
            Ok(these) => chosen.extend(these),
            Err(error) => failures.push(error),
        }
    }
    failure::all(failures)?;
    let mut consequences = Vec::new();
    for applicant in &chosen {
        let host = session.api::<ByoHost>(&applicant.user.namespace).get_opt(&applicant.user.host).await;
        let host = host.ok().flatten();
        if fingerprints.is_empty() && is_alive_since(session, host.as_ref(), applicant).await {
            return Err(Exit::Refused.because(format!(
                "{} has sent heartbeats with its present key since key {} asked, and would be locked out. If you mean \
                 to replace a live host's key, name the host and give --fingerprint",
                applicant.user.host, applicant.user.fingerprint
            )));
        }
        consequences.push(introduction(applicant, host.as_ref(), Timestamp::now()));
    }
    session.confirm(&consequences)?;

    let (mut approved, mut failures) = (Vec::new(), Vec::new());
    for PendingRequest { user, request } in &chosen {
        match grant_shown(session, request).await {
            Ok(_) if session.format == Format::Table => output::print(format!("{} approved", user.host))?,
            Ok(request) => approved.push(request),
            Err(error) => failures.push(error),
        }
    }
    if !approved.is_empty() {
        output::print_objects(&approved, chosen.len() == 1, session.format)?;
    }
    failure::all(failures)
}

/// Whether the host is online with another key, and was heard after the request was made. A re-imaged one was not.
async fn is_alive_since(session: &Session, host: Option<&ByoHost>, applicant: &PendingRequest) -> bool {
    let is_online = |host: &&ByoHost| host.condition(ONLINE).is_some_and(|it| it.is_true());
    let Some(host) = host.filter(is_online).filter(|it| it.key_fingerprint() != Some(&applicant.user.fingerprint))
    else {
        return false;
    };
    let lease = session.api::<Lease>(host.ns()).get(&names::access_name(host.name())).await.ok();
    let renewed = lease.and_then(|lease| lease.spec?.renew_time).map(|time| time.0.as_second());
    renewed > applicant.request.metadata.creation_timestamp.as_ref().map(|time| time.0.as_second())
}

/// The requests that wait for approval. The manager takes an approval as final, so it must first have checked that the
/// requester may enroll hosts in that namespace at all.
async fn examined(session: &Session, names: &[String]) -> Result<Vec<PendingRequest>> {
    let (start, mut backoff) = (Instant::now(), Backoff::for_requests());
    loop {
        let mut open = applicants(session, session.scope()).await.to("list certificate requests")?;
        open.retain(|applicant| identity::is_undecided(&applicant.request));
        open.retain(|it| names.contains(&it.user.host) || (names.is_empty() && it.waits_because().is_some()));
        let (waiting, unseen): (Vec<_>, Vec<_>) = open.into_iter().partition(|it| it.waits_because().is_some());
        match unseen.iter().find(|new| waiting.iter().all(|seen| seen.user.host != new.user.host)) {
            None => return Ok(waiting),
            Some(_) if start.elapsed() < MANAGER_REACTION => backoff.wait().await,
            Some(new) => bail!("the manager has not examined the request of {}; run `byohctl doctor`", new.user.host),
        }
    }
}

/// The requests for the one key that `--fingerprint` selects, or the only key that asks.
fn choose<'a>(
    waiting: &'a [PendingRequest],
    name: &str,
    fingerprints: &[String],
    place: &str,
) -> Result<Vec<&'a PendingRequest>> {
    let is_meant =
        |user: &HostUser| fingerprints.is_empty() || fingerprints.iter().any(|it| user.fingerprint.starts_with(it));
    let for_host: Vec<_> = waiting.iter().filter(|applicant| applicant.user.host == name).collect();
    let meant: Vec<_> = for_host.iter().copied().filter(|applicant| is_meant(&applicant.user)).collect();
    let choices: String = for_host
        .iter()
        .map(|it| format!("\n  {} in namespace {}, from {}", it.user.fingerprint, it.user.namespace, requester(it)))
        .collect();
    match meant.first() {
        Some(first) if meant.iter().all(|other| other.user == first.user) => Ok(meant),
        Some(_) => Err(Exit::Refused.because(format!(
            "several keys ask to be {name}. Give the one in its agent's log with --fingerprint, and -n:{choices}"
        ))),
        None if for_host.is_empty() => Err(anyhow!(
            "no request of {name} waits {place}. Its agent's log says whether it has sent one, and for which namespace"
        )),
        None => Err(Exit::Refused.because(format!("no request of {name} has that fingerprint. These wait:{choices}"))),
    }
}

fn requester(applicant: &PendingRequest) -> &str {
    applicant.request.spec.username.as_deref().unwrap_or_default()
}

fn introduction(applicant: &PendingRequest, host: Option<&ByoHost>, now: Timestamp) -> String {
    let PendingRequest { user, request } = applicant;
    let mut lines = vec![
        format!("This key will authenticate as host {} in namespace {}:", user.host, user.namespace),
        format!("Fingerprint: {}", user.fingerprint),
        format!(
            "Requester:   {}, {} ago",
            requester(applicant),
            age(request.metadata.creation_timestamp.as_ref(), now)
        ),
        format!("Waits:       {}", applicant.waits_because().unwrap_or_default()),
    ];
    if let Some(host) = host.filter(|host| host.key_fingerprint() != Some(&user.fingerprint)) {
        lines.extend(host.key_fingerprint().map(|old| format!("Replaces:    {old}")));
        if host.condition(ONLINE).is_some_and(|it| it.is_true()) {
            lines.push("warning: the agent with the present key counts as online, and will be locked out".into());
        }
    }
    indented(&lines.join("\n"), 2)
}

/// Approves the request that was shown, though the manager may have added a condition to it since.
async fn grant_shown(session: &Session, shown: &Csr) -> Result<Csr> {
    let (api, name) = (Api::<Csr>::all(session.client.clone()), shown.name());
    for _ in 0..5 {
        let request = api.get(name).await.to(format!("read request {name}"))?;
        if request.metadata.uid != shown.metadata.uid || !identity::is_undecided(&request) {
            bail!("request {name} was decided or replaced meanwhile, and was left alone");
        }
        match grant(&api, request, "Approved with byohctl host approve").await {
            Err(error) if error.is_conflict() => {}
            granted => return granted.to(format!("approve request {name}")),
        }
    }
    bail!("request {name} keeps changing; try again")
}

/// Approves exactly this version of a request.
pub async fn grant(api: &Api<Csr>, mut request: Csr, message: &str) -> kube::Result<Csr> {
    request.status.get_or_insert_default().conditions.get_or_insert_default().push(
        CertificateSigningRequestCondition {
            type_: "Approved".into(),
            status: "True".into(),
            reason: Some("ByohctlApprove".into()),
            message: Some(message.into()),
            last_update_time: Some(Time(Timestamp::now())),
            ..CertificateSigningRequestCondition::default()
        },
    );
    api.replace_subresource("approval", request.name(), &PostParams::default(), &request).await
}

#[cfg(test)]
mod tests {
    use super::{super::failure::exit_of, *};

    #[test]
    fn it_never_guesses_between_keys() {
        let waiting = [
            ("pool", "a", "11"),
            ("pool", "a", "11"),
            ("pool", "b", "22"),
            ("pool", "b", "33"),
            ("pool", "c", "44"),
            ("other", "c", "44"),
        ]
        .map(|(namespace, host, key)| PendingRequest {
            user: HostUser { namespace: namespace.into(), host: host.into(), fingerprint: key.into() },
            request: Csr::default(),
        });
        let keys = |name, given: &[&str]| {
            let chosen = choose(&waiting, name, &given.iter().map(ToString::to_string).collect::<Vec<_>>(), "here");
            let chosen = chosen.map_err(|error| exit_of(&error))?;
            Ok(chosen.iter().map(|applicant| applicant.user.fingerprint.as_str()).collect::<Vec<_>>())
        };
        assert_eq!(keys("a", &[]), Ok(vec!["11", "11"]));
        assert_eq!(keys("a", &["3"]), Err(Exit::Refused));
        assert_eq!(keys("b", &[]), Err(Exit::Refused));
        assert_eq!(keys("b", &["1", "3"]), Ok(vec!["33"]));
        assert_eq!(keys("b", &["2", "3"]), Err(Exit::Refused));
        assert_eq!(keys("c", &["4"]), Err(Exit::Refused));
        assert_eq!(keys("d", &[]), Err(Exit::Failed));
    }
}
