//! Recording Kubernetes Events in the background.
//!
//! The caller never waits for the write, because it can be blocked by the very webhook that the Event is about.

use std::collections::HashMap;

use hookway_base::text::printable_ascii;
use hookway_base::{host, supervisor};
use k8s_openapi::api::core::v1::ObjectReference;
use kube::Client;
use kube::runtime::events::{Event, EventType, Recorder, Reporter};
use tokio::sync::mpsc;
use tracing::warn;

use super::api;
use crate::well_known::MANAGER;

/// A queue of Events, which a background task writes to the API server.
pub struct Events(mpsc::Sender<(ObjectReference, Event)>);

impl Events {
    /// Spawns the task that writes the Events. It ends once this value has been dropped and the queue is empty.
    pub fn start(client: Client) -> Self {
        let (sender, receiver) = mpsc::channel(QUEUE_CAPACITY);
        let reporter = Reporter { controller: MANAGER.into(), instance: Some(host::name()) };
        supervisor::spawn("the writer of Events", write_events(client, reporter, receiver));
        Self(sender)
    }

    /// Queues an Event about `object`. If the queue is full, the Event is dropped.
    pub fn record(&self, object: ObjectReference, type_: EventType, action: &str, reason: &str, note: &str) {
        let event = Event {
            type_,
            reason: reason.into(),
            action: action.into(),
            note: Some(printable_ascii(note, MAX_NOTE_LEN)),
            secondary: None,
        };
        let _ = self.0.try_send((object, event));
    }
}

async fn write_events(client: Client, reporter: Reporter, mut queue: mpsc::Receiver<(ObjectReference, Event)>) {
    // kube's recorder treats an Event as a repeat even if its note is new, so each note gets a recorder of its own.
    let mut recorders_by_note = HashMap::new();
    while let Some((object, event)) = queue.recv().await {
        if recorders_by_note.len() >= MAX_RECORDERS {
            recorders_by_note.clear();
        }
        let recorder = recorders_by_note
            .entry(event.note.clone())
            .or_insert_with(|| Recorder::new(client.clone(), reporter.clone()));
        if let Err(error) = api::call("create", "events.events.k8s.io", recorder.publish(&event, &object)).await {
            warn!("{error}");
        }
    }
}

const QUEUE_CAPACITY: usize = 100;
const MAX_RECORDERS: usize = 100;
/// The length to which a note is shortened. The API server rejects a note of more than 1 KiB.
const MAX_NOTE_LEN: usize = 1000;
