//! A bounded queue of events that have not been reported yet.

use std::collections::VecDeque;

/// Enough for every endpoint of a large upstream to change state twice between two drains.
const CAPACITY: usize = 2048;

/// A FIFO queue that drops its oldest event when it is full.
#[derive(Debug)]
pub(crate) struct EventQueue<T> {
    events: VecDeque<T>,
}

impl<T> EventQueue<T> {
    pub(crate) fn new() -> Self {
        Self { events: VecDeque::new() }
    }

    pub(crate) fn push(&mut self, event: T) {
        if self.events.len() == CAPACITY {
            self.events.pop_front();
        }
        self.events.push_back(event);
    }

    pub(crate) fn drain(&mut self) -> impl Iterator<Item = T> {
        std::iter::from_fn(|| self.events.pop_front())
    }
}
