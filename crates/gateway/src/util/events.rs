//! Operational events, and the bounded log of recent ones.

use parking_lot::Mutex;
use std::collections::BTreeMap;
use std::collections::VecDeque;
use std::fmt::Display;

const MAX_RECENT_EVENTS: usize = 1000;

/// Subjects are names from the config, so only many reloads with new names could reach this.
const MAX_COUNTER_KEYS: usize = 100_000;

#[derive(Clone)]
pub(crate) struct Event {
    pub time: String,
    /// The type of the subject, such as `upstream`, `route`, `breaker`, `config` or `process`.
    pub kind: &'static str,
    pub subject: String,
    pub event: &'static str,
    pub text: String,
    pub is_warning: bool,
}

impl Event {
    pub(crate) fn info(
        kind: &'static str,
        subject: &str,
        event: &'static str,
        text: impl Display,
    ) -> Self {
        Self {
            time: format!("{:.3}", jiff::Timestamp::now()),
            kind,
            subject: subject.into(),
            event,
            text: text.to_string(),
            is_warning: false,
        }
    }

    pub(crate) fn warning(
        kind: &'static str,
        subject: &str,
        event: &'static str,
        text: impl Display,
    ) -> Self {
        Self { is_warning: true, ..Self::info(kind, subject, event, text) }
    }
}

/// The labels of one series of `seawall_events_total`.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct EventKey {
    pub kind: &'static str,
    pub subject: String,
    pub event: &'static str,
}

#[derive(Default)]
struct RecentEvents {
    /// Oldest first.
    events: VecDeque<seawall_api::Event>,
    /// The number that this process has published.
    published_count: u64,
}

impl RecentEvents {
    fn push(&mut self, event: seawall_api::Event) {
        if self.events.len() == MAX_RECENT_EVENTS {
            self.events.pop_front();
        }
        self.events.push_back(event);
    }

    fn list_latest(&self, max_count: usize) -> Vec<seawall_api::Event> {
        self.events.range(self.events.len().saturating_sub(max_count)..).cloned().collect()
    }
}

#[derive(Default)]
pub(crate) struct EventLog {
    recent: Mutex<RecentEvents>,
    pub counts: Mutex<BTreeMap<EventKey, u64>>,
}

impl EventLog {
    pub(crate) fn publish(&self, events: impl IntoIterator<Item = Event>) {
        for event in events {
            let mut counts = self.counts.lock();
            if counts.len() >= MAX_COUNTER_KEYS {
                counts.clear();
            }
            let key =
                EventKey { kind: event.kind, subject: event.subject.clone(), event: event.event };
            *counts.entry(key).or_default() += 1;
            let prefix = format!("{} {}", event.kind, event.subject);
            match event.is_warning {
                true => tracing::warn!("{}: {}", prefix.trim_end(), event.text),
                false => tracing::info!("{}: {}", prefix.trim_end(), event.text),
            }
            let mut recent = self.recent.lock();
            recent.published_count += 1;
            recent.push((&event).into());
        }
    }

    /// Adds an event of a previous process, which is neither logged nor counted.
    pub(crate) fn restore(&self, event: seawall_api::Event) {
        self.recent.lock().push(event);
    }

    pub(crate) fn contains(&self, event: &Event) -> bool {
        self.recent.lock().events.contains(&event.into())
    }

    /// Returns the latest `max_count` events, oldest first.
    pub(crate) fn list_recent(&self, max_count: usize) -> Vec<seawall_api::Event> {
        self.recent.lock().list_latest(max_count)
    }

    /// Returns the events after the first `published_count`, and the argument for the next call.
    pub(crate) fn list_since(&self, published_count: u64) -> (Vec<seawall_api::Event>, u64) {
        let recent = self.recent.lock();
        let new_count = (recent.published_count - published_count) as usize;
        (recent.list_latest(new_count), recent.published_count)
    }
}

impl From<&Event> for seawall_api::Event {
    fn from(event: &Event) -> Self {
        Self {
            time: event.time.clone(),
            kind: event.kind.into(),
            subject: event.subject.clone(),
            event: event.event.into(),
            text: event.text.clone(),
            is_warning: event.is_warning,
        }
    }
}
