//! Kubernetes events. They are sent in the background, and losing one fails nothing.

use futures::{StreamExt, stream};
use jiff::Timestamp;
use k8s_openapi::{
    api::core::v1::{Event, EventSource},
    apimachinery::pkg::apis::meta::v1::Time,
};
use kube::{Api, Client, Resource, api::PostParams, core::ObjectMeta};
use tokio::sync::mpsc;

use super::writes::FIELD_MANAGER;
use crate::{
    api::{Object, names},
    client::describe,
};

const BACKLOG: usize = 1000;
/// Enough to keep up with the workers in a burst of claims.
const AT_ONCE: usize = 4;

pub struct Events(mpsc::Sender<Box<Event>>);

impl Events {
    pub fn start(client: Client) -> Self {
        let (sender, mut events) = mpsc::channel::<Box<Event>>(BACKLOG);
        tokio::spawn(async move {
            let create = |event: Box<Event>| {
                let api = Api::<Event>::namespaced(client.clone(), event.ns());
                async move {
                    if let Err(error) = api.create(&PostParams::default(), &event).await {
                        tracing::debug!("an event was lost: {}", describe(&error));
                    }
                }
            };
            stream::poll_fn(|waker| events.poll_recv(waker)).for_each_concurrent(AT_ONCE, create).await;
        });
        Self(sender)
    }

    pub fn normal(&self, object: &impl Resource<DynamicType = ()>, reason: &str, message: &str) {
        self.send("Normal", object, reason, message);
    }

    pub fn warning(&self, object: &impl Resource<DynamicType = ()>, reason: &str, message: &str) {
        self.send("Warning", object, reason, message);
    }

    fn send(&self, r#type: &str, object: &impl Resource<DynamicType = ()>, reason: &str, message: &str) {
        let involved_object = object.object_ref(&());
        tracing::info!(kind = involved_object.kind, namespace = object.ns(), name = object.name(), reason, "{message}");
        let now = Some(Time(Timestamp::now()));
        let _ = self.0.try_send(Box::new(Event {
            metadata: ObjectMeta {
                name: Some(format!("{}.{:016x}", names::label_value(object.name()), fastrand::u64(..))),
                namespace: Some(object.ns().into()),
                ..ObjectMeta::default()
            },
            involved_object,
            type_: Some(r#type.into()),
            reason: Some(reason.into()),
            message: Some(message.into()),
            source: Some(EventSource { component: Some(FIELD_MANAGER.into()), host: None }),
            count: Some(1),
            first_timestamp: now.clone(),
            last_timestamp: now,
            ..Event::default()
        }));
    }
}
