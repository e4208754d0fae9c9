//! Completes the decisions that depend on other objects. It reads from the API server, since only the leader has caches.

use std::{collections::HashMap, time::Duration};

use k8s_openapi::api::{
    authentication::v1::UserInfo,
    authorization::v1::{ResourceAttributes, SubjectAccessReview, SubjectAccessReviewSpec},
};
use kube::{Api, Client, api::PostParams};
use parking_lot::Mutex;
use serde_json::json;
use tokio::time::Instant;

use super::rules::Decision;
use crate::{
    api::{Object, host::ByoHost, host_state::command, machine::ByoMachine},
    manager::runtime::{Result, WithStep, admission::AdmissionRequest},
};

/// How long an allowed SubjectAccessReview is cached, so that the manager's own claims do not each cost one.
const ALLOWED_TTL: Duration = Duration::from_secs(10);

pub struct Validator {
    client: Client,
    allowed: Mutex<HashMap<String, Instant>>,
}

impl Validator {
    pub fn new(client: Client) -> Self {
        Self { client, allowed: Mutex::default() }
    }

    /// `Err` is the message of the denial.
    pub async fn validate(&self, request: &AdmissionRequest, decision: Decision) -> Result<(), String> {
        let failed = |error| format!("cannot check the request; try again: {error}");
        match decision {
            Decision::Allow => Ok(()),
            Decision::Deny(why) => Err(why),
            Decision::AllowUnlessHeld(host) => match self.holder(&host).await.map_err(failed)? {
                None => Ok(()),
                Some(machine) => Err(format!(
                    "ByoMachine {machine} holds this host; run {} to drain and delete it",
                    command("remove", &host)
                )),
            },
            Decision::AllowIfMayReadSecrets(namespaces) => {
                for namespace in namespaces {
                    if !self.may_read_secrets(&request.user_info, &namespace).await.map_err(failed)? {
                        return Err(format!(
                            "changing a ByoHost's claim, identity, Secret references or uninstall script takes the \
                             right to get Secrets in namespace {namespace}; leave those fields as they are"
                        ));
                    }
                }
                Ok(())
            }
        }
    }

    async fn holder(&self, host: &ByoHost) -> Result<Option<String>> {
        let Some(claim) = &host.spec.claim else { return Ok(None) };
        let machines = Api::<ByoMachine>::namespaced(self.client.clone(), host.ns());
        let machine =
            machines.get_opt(&claim.holder.byo_machine).await.step("get ByoMachine", &claim.holder.byo_machine)?;
        let holds = |machine: &ByoMachine| machine.claim_on(host).is_some() && !machine.is_deleting();
        Ok(machine.filter(holds).map(|machine| machine.name().into()))
    }

    async fn may_read_secrets(&self, user: &UserInfo, namespace: &str) -> Result<bool> {
        let question = json!([user, namespace]).to_string();
        if self.allowed.lock().get(&question).is_some_and(|asked| asked.elapsed() < ALLOWED_TTL) {
            return Ok(true);
        }
        let spec = SubjectAccessReviewSpec {
            user: user.username.clone(),
            uid: user.uid.clone(),
            groups: user.groups.clone(),
            extra: user.extra.clone(),
            resource_attributes: Some(ResourceAttributes {
                namespace: Some(namespace.into()),
                resource: Some("secrets".into()),
                verb: Some("get".into()),
                ..ResourceAttributes::default()
            }),
            non_resource_attributes: None,
        };
        let review = SubjectAccessReview { spec, ..SubjectAccessReview::default() };
        let review = Api::all(self.client.clone())
            .create(&PostParams::default(), &review)
            .await
            .step("create a SubjectAccessReview for namespace", namespace)?;
        let allowed = review.status.is_some_and(|status| status.allowed);
        if allowed {
            let mut remembered = self.allowed.lock();
            remembered.retain(|_, asked| asked.elapsed() < ALLOWED_TTL);
            remembered.insert(question, Instant::now());
        }
        Ok(allowed)
    }
}
