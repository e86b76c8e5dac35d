//! In-memory index of the spool's open records. It reflects only committed state.

use std::collections::{BTreeMap, BTreeSet, HashMap};

use super::{SpoolRecord, SpoolTotals};

#[derive(Default)]
pub(super) struct SpoolIndex {
    /// Pending records, by queue name and sequence number.
    pending_records: BTreeMap<String, BTreeMap<u64, SpoolRecord>>,
    /// Number of pending records for each ordering key.
    pending_counts: HashMap<u128, usize>,
    dead_letters: BTreeSet<u64>,
    pub(super) used_bytes: u64,
    /// The highest indexed sequence number. Higher ones were assigned by another process.
    pub(super) last_number: u64,
}

impl SpoolIndex {
    pub(super) fn apply_record(&mut self, record: SpoolRecord) {
        let sequence_number = record.sequence_number;
        let ordering_key = record.ordering_key;
        let is_pending = record.state.is_pending();
        self.last_number = self.last_number.max(sequence_number);
        if record.state.is_dead_letter() {
            self.dead_letters.insert(sequence_number);
        } else {
            self.dead_letters.remove(&sequence_number);
        }
        let queue = self.pending_records.entry(record.queue.clone()).or_default();
        let previous = if is_pending {
            queue.insert(sequence_number, record)
        } else {
            queue.remove(&sequence_number)
        };
        let count = self.pending_counts.entry(ordering_key).or_default();
        *count = *count + usize::from(is_pending) - usize::from(previous.is_some());
        if *count == 0 {
            self.pending_counts.remove(&ordering_key);
            self.pending_records.retain(|_, records| !records.is_empty());
        }
    }

    pub(super) fn is_empty(&self) -> bool {
        self.pending_counts.is_empty()
    }

    pub(super) fn has_pending(&self, ordering_key: u128) -> bool {
        self.pending_counts.contains_key(&ordering_key)
    }

    pub(super) fn list_queue_names(&self) -> Vec<String> {
        self.pending_records.keys().cloned().collect()
    }

    pub(super) fn count_pending(&self) -> usize {
        self.pending_records.values().map(|records| records.len()).sum()
    }

    pub(super) fn get_totals(&self) -> SpoolTotals {
        SpoolTotals { dead_letter_count: self.dead_letters.len(), used_bytes: self.used_bytes }
    }

    pub(super) fn find_next_pending(&self, queue: &str, after_number: u64) -> Option<SpoolRecord> {
        let records = self.pending_records.get(queue)?;
        records.range(after_number + 1..).next().map(|(_, record)| record.clone())
    }
}
