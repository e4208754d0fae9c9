//! Kubernetes Events. They are sent in the background, and a lost Event never fails a reconcile.

use futures::{StreamExt, stream};
use k8s_openapi::api::core::v1::ObjectReference;
use kube::{
    Client, Resource,
    runtime::events::{self, EventType, Recorder},
};
use tokio::sync::mpsc;

use super::CONTROLLER_NAME;
use crate::client::describe;

const BACKLOG: usize = 1000;
/// Enough to keep up with the workers in a burst of claims.
const CONCURRENT_REQUESTS: usize = 4;
/// The API server refuses a longer `note`.
const MAX_NOTE_BYTES: usize = 1024;
const MAX_NAME_BYTES: usize = 236;

#[derive(Debug, PartialEq)]
pub struct Event {
    pub r#type: EventType,
    pub reason: &'static str,
    pub note: String,
}

impl Event {
    pub fn normal(reason: &'static str, note: impl Into<String>) -> Self {
        Self { r#type: EventType::Normal, reason, note: note.into() }
    }

    pub fn warning(reason: &'static str, note: impl Into<String>) -> Self {
        Self { r#type: EventType::Warning, reason, note: note.into() }
    }
}

#[derive(Clone)]
pub struct Events(mpsc::Sender<Box<(ObjectReference, Event)>>);

impl Events {
    pub fn start(client: Client) -> Self {
        let (sender, mut backlog) = mpsc::channel::<Box<(ObjectReference, Event)>>(BACKLOG);
        let backlog = stream::poll_fn(move |waker| backlog.poll_recv(waker));
        tokio::spawn(backlog.for_each_concurrent(CONCURRENT_REQUESTS, move |entry| {
            let (regarding, event) = *entry;
            record(client.clone(), regarding, event)
        }));
        Self(sender)
    }

    /// Logs the Event too.
    pub fn publish(&self, object: &impl Resource<DynamicType = ()>, event: Event) {
        let regarding = object.object_ref(&());
        let ObjectReference { kind, namespace, name, .. } = &regarding;
        tracing::info!(kind, namespace, name, reason = event.reason, "{}", event.note);
        let _ = self.0.try_send(Box::new((regarding, event)));
    }
}

async fn record(client: Client, mut regarding: ObjectReference, Event { r#type, reason, mut note }: Event) {
    note.truncate(note.floor_char_boundary(MAX_NOTE_BYTES));
    let event = events::Event {
        type_: r#type,
        reason: reason.into(),
        note: Some(note),
        action: "Reconcile".into(),
        secondary: None,
    };
    // Recorder names the Event after its object, and adds a time. The UID still ties it to the object.
    regarding.name = regarding.name.map(|name| match name.get(..MAX_NAME_BYTES) {
        Some(start) => start.trim_end_matches(['.', '-']).into(),
        None => name,
    });
    // A shared Recorder would keep every Event for minutes, and count a new note as a repeat of the old one.
    if let Err(error) = Recorder::new(client, CONTROLLER_NAME.into()).publish(&event, &regarding).await {
        tracing::debug!(name = regarding.name, reason, "cannot create an Event: {}", describe(&error));
    }
}
