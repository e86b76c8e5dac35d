//! Weighted sampling of endpoints.

/// Samples endpoints by weight in constant time (Walker's alias method).
///
/// Every column is equally likely, and is split between its owner and at most one other endpoint.
#[derive(Debug, Default)]
pub(super) struct AliasTable {
    columns: Vec<Column>,
}

#[derive(Clone, Copy, Debug)]
struct Column {
    owner: usize,
    /// The probability of the owner within the column, from 0 to 1.
    probability: f32,
    alias: usize,
}

impl AliasTable {
    /// Builds a table from the traffic `ratios`, which sum to 1. Zero ratios are omitted.
    pub(super) fn new(ratios: impl Iterator<Item = f32>) -> Self {
        let mut columns: Vec<_> = (ratios.enumerate().filter(|&(_, ratio)| ratio > 0.0))
            .map(|(owner, probability)| Column { owner, probability, alias: owner })
            .collect();
        let count = columns.len();
        for column in &mut columns {
            column.probability *= count as f32;
        }

        let (mut underfull, mut overfull): (Vec<_>, Vec<_>) =
            (0..count).partition(|&index| columns[index].probability < 1.0);
        while let (Some(recipient), Some(&donor)) = (underfull.pop(), overfull.last()) {
            columns[recipient].alias = columns[donor].owner;
            columns[donor].probability -= 1.0 - columns[recipient].probability;
            if columns[donor].probability < 1.0 {
                underfull.extend(overfull.pop());
            }
        }
        Self { columns }
    }

    /// The endpoint for a random number.
    pub(super) fn sample(&self, random: u64) -> Option<usize> {
        self.select_endpoint(self.get_column_index(random), random as u32)
    }

    /// An endpoint other than `first`, if there is one.
    pub(super) fn sample_other(&self, random: u64, first: usize) -> Option<usize> {
        let column_index = self.get_column_index(random);
        let columns = self.columns[column_index..].iter().chain(&self.columns);
        let neighbours = columns.take(2).map(|column| column.owner);
        self.sample(random).into_iter().chain(neighbours).find(|&other| other != first)
    }

    /// The endpoint for request number `sequence` of a weighted round robin.
    pub(super) fn select_round_robin(&self, sequence: u64) -> Option<usize> {
        /// 2³² divided by the golden ratio, whose multiples form a low-discrepancy sequence.
        const STRIDE: u32 = 0x9E37_79B9;
        let count = self.columns.len().max(1) as u64;
        self.select_endpoint(
            (sequence % count) as usize,
            ((sequence / count) as u32).wrapping_mul(STRIDE),
        )
    }

    fn get_column_index(&self, random: u64) -> usize {
        (((random >> 32) * self.columns.len() as u64) >> 32) as usize
    }

    fn select_endpoint(&self, column_index: usize, offset: u32) -> Option<usize> {
        let column = self.columns.get(column_index)?;
        let is_alias = offset as f32 > column.probability * u32::MAX as f32;
        Some(if is_alias { column.alias } else { column.owner })
    }
}
