//! Writing Events, off the caller's path: such a write can wait on the very webhook that it is about.

use std::collections::HashMap;

use hookway_base::host;
use hookway_base::text::printable_ascii;
use k8s_openapi::api::core::v1::ObjectReference;
use kube::Client;
use kube::runtime::events::{Event, EventType, Recorder, Reporter};
use tokio::sync::mpsc;
use tracing::warn;

use crate::api;
use crate::well_known::MANAGER;

pub struct Events(mpsc::Sender<(ObjectReference, Event)>);

impl Events {
    pub fn start(client: Client) -> Self {
        let (queue, mut waiting) = mpsc::channel::<(ObjectReference, Event)>(MAX_WAITING);
        let reporter = Reporter { controller: MANAGER.into(), instance: Some(host::name()) };
        hookway_base::supervisor::spawn("the writer of Events", async move {
            // A recorder counts an Event as a repeat even if its note is new, so each note has one of its own.
            let mut recorders = HashMap::new();
            while let Some((object, event)) = waiting.recv().await {
                if recorders.len() >= MAX_WAITING {
                    recorders.clear();
                }
                let recorder = recorders
                    .entry(event.note.clone())
                    .or_insert_with(|| Recorder::new(client.clone(), reporter.clone()));
                if let Err(error) = api::call("create", "events.events.k8s.io", recorder.publish(&event, &object)).await
                {
                    warn!("{error}");
                }
            }
        });
        Self(queue)
    }

    /// It is dropped if too many are waiting.
    pub fn record(&self, object: ObjectReference, type_: EventType, action: &str, reason: &str, note: &str) {
        let event = Event {
            type_,
            reason: reason.into(),
            action: action.into(),
            note: Some(printable_ascii(note, 1000)),
            secondary: None,
        };
        let _ = self.0.try_send((object, event));
    }
}

const MAX_WAITING: usize = 100;
