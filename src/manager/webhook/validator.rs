//! Completes the decisions that depend on other objects. It reads from the API server, since only the leader has caches.

use std::{collections::HashMap, time::Duration};

use k8s_openapi::api::{
    authentication::v1::UserInfo,
    authorization::v1::{ResourceAttributes, SubjectAccessReview, SubjectAccessReviewSpec},
};
use kube::{
    Api, Client,
    api::{ListParams, PostParams},
};
use parking_lot::Mutex;
use serde_json::json;
use tokio::time::Instant;

use super::{replacement, rules::Decision};
use crate::{
    api::{Object, host::ByoHost, host_state::command, machine::ByoMachine, names},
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

    /// `Ok` may have a warning, and `Err` is the message of the denial.
    pub async fn validate(&self, request: &AdmissionRequest, decision: Decision) -> Result<Option<String>, String> {
        let failed = |error| format!("cannot check the request; try again: {error}");
        match decision {
            Decision::Allow => Ok(None),
            Decision::Warn(warning) => Ok(Some(warning)),
            Decision::WarnIfTemplateIsUsed { template, warning } => {
                // A warning is not worth a denial.
                let count = self.machines_from(&request.namespace, &template).await.unwrap_or(0);
                Ok((count > 0).then(|| format!("{count} ByoMachines {warning}")))
            }
            Decision::Deny(why) => Err(why),
            Decision::AllowUnlessUnannounced(machine) => {
                replacement::objection(&self.client, &machine).await.map_err(failed)?.map_or(Ok(None), Err)
            }
            Decision::AllowUnlessHeld(host) => match self.holder(&host).await.map_err(failed)? {
                None => Ok(None),
                Some(machine) => Err(format!(
                    "ByoMachine {machine} holds this host; run {} to drain and delete it",
                    command("remove", &host)
                )),
            },
            Decision::AllowIfMayReadSecrets(namespaces) => {
                for namespace in namespaces {
                    if !self.may_read_secrets(&request.user_info, &namespace).await.map_err(failed)? {
                        return Err(format!(
                            "changing a ByoHost's claim, operation, identity, Secret references or uninstall script takes the \
                             right to get Secrets in namespace {namespace}; leave those fields as they are"
                        ));
                    }
                }
                Ok(None)
            }
        }
    }

    async fn machines_from(&self, namespace: &str, template: &str) -> kube::Result<usize> {
        let (api, mut params, mut count) =
            (Api::<ByoMachine>::namespaced(self.client.clone(), namespace), ListParams::default().limit(200), 0);
        loop {
            let page = api.list_metadata(&params).await?;
            count += page
                .iter()
                .filter(|it| it.annotation(names::CLONED_FROM_NAME) == Some(template) && !it.is_deleting())
                .count();
            params.continue_token = page.metadata.continue_.filter(|token| !token.is_empty());
            if params.continue_token.is_none() {
                return Ok(count);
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
