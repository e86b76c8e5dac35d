//! Heavy hitter detection: the most frequent keys of a stream.

use std::cmp::Reverse;

/// Small enough for a linear scan on every rejection.
const MAX_ENTRIES: usize = 16;

/// Labels are only for display, and a client may control their length.
const MAX_LABEL_BYTES: usize = 128;

/// The most frequent keys, in constant memory (the Misra-Gries algorithm).
///
/// Invariant: a key with more than 1/17 of all occurrences is listed. Counts are lower bounds.
#[derive(Debug, Default)]
pub struct HeavyHitters {
    entries: Vec<KeyCount>,
}

#[derive(Debug)]
struct KeyCount {
    key: u128,
    count: u64,
    label: Box<str>,
}

impl HeavyHitters {
    /// Counts one occurrence of `key`. `format_label` is called only when the key is inserted.
    pub fn record_key(&mut self, key: u128, format_label: impl FnOnce() -> String) {
        if let Some(entry) = self.entries.iter_mut().find(|entry| entry.key == key) {
            entry.count += 1;
        } else if self.entries.len() < MAX_ENTRIES {
            let label = format_label();
            let label = label[..label.floor_char_boundary(MAX_LABEL_BYTES)].into();
            self.entries.push(KeyCount { key, count: 1, label });
        } else {
            self.entries.retain_mut(|entry| {
                entry.count -= 1;
                entry.count > 0
            });
        }
    }

    /// The label and count of each key, highest count first.
    pub fn list_counts(&self) -> Vec<(String, u64)> {
        let mut counts: Vec<_> =
            self.entries.iter().map(|entry| (entry.label.to_string(), entry.count)).collect();
        counts.sort_by_key(|&(_, count)| Reverse(count));
        counts
    }
}
