//! The bounded table of request classes.

use rustc_hash::FxHashMap;
use std::time::Duration;

use super::class_state::ClassState;
use crate::Time;
use crate::request_class::RequestClass;

/// Further classes share one entry.
const MAX_CLASS_COUNT: usize = 256;
/// The entry of a class that has been idle for this long may be reused.
const MIN_IDLE_TIME: Duration = Duration::from_secs(30);
/// A full table is searched for an idle class at most once in this interval.
const EVICTION_INTERVAL: Duration = Duration::from_millis(10);
const OVERFLOW_CLASS: RequestClass = RequestClass::from_hash(u64::MAX);

/// Invariant: the index of a class stays valid while it has a permit, a waiter or a group.
#[derive(Default)]
pub(super) struct ClassTable {
    pub(super) classes: Vec<ClassState>,
    indexes: FxHashMap<RequestClass, usize>,
    next_eviction_at: Time,
}

impl ClassTable {
    #[inline]
    pub(super) fn find_or_insert(&mut self, now: Time, id: RequestClass) -> usize {
        match self.indexes.get(&id) {
            Some(&index) => index,
            None => self.insert(now, id),
        }
    }

    pub(super) fn is_overflow(&self, index: usize) -> bool {
        self.classes[index].id == OVERFLOW_CLASS
    }

    #[cold]
    fn insert(&mut self, now: Time, id: RequestClass) -> usize {
        let index = if self.classes.len() < MAX_CLASS_COUNT || id == OVERFLOW_CLASS {
            self.classes.push(ClassState::new(now, id));
            self.classes.len() - 1
        } else if let Some(index) = self.find_idle_class(now) {
            let evicted = std::mem::replace(&mut self.classes[index], ClassState::new(now, id));
            self.indexes.remove(&evicted.id);
            index
        } else {
            return self.find_or_insert(now, OVERFLOW_CLASS);
        };
        self.indexes.insert(id, index);
        index
    }

    fn find_idle_class(&mut self, now: Time) -> Option<usize> {
        if now < self.next_eviction_at {
            return None;
        }
        self.next_eviction_at = now + EVICTION_INTERVAL;
        let unused = self.classes.iter().enumerate().filter(|(_, class)| {
            class.permit_count == 0
                && class.waiter_count == 0
                && class.group_id.is_none()
                && class.id != OVERFLOW_CLASS
        });
        let (index, class) = unused.min_by_key(|(_, class)| class.last_admitted_at)?;
        (now - class.last_admitted_at >= MIN_IDLE_TIME).then_some(index)
    }
}
