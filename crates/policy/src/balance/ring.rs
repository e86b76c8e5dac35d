//! Consistent hashing.

use crate::hash;

/// Virtual nodes per unit of weight. An endpoint's ratio of the keys is then within about 6% of
/// its ratio of the weight.
const POINTS_PER_WEIGHT: u64 = 256;
/// Bounds the ring's memory and build time. Above it, every endpoint's point count is halved.
const MAX_POINTS: u64 = 1 << 18;

/// A consistent hash ring with weighted virtual nodes.
///
/// Invariant: an endpoint's points depend on its own identity and weight, not on the order or
/// health of the endpoints, so all gateways agree and a change moves only the affected keys.
#[derive(Debug, Default)]
pub(super) struct HashRing {
    nodes: Vec<RingNode>,
    /// Sorted in ascending order.
    points: Vec<RingPoint>,
}

#[derive(Debug, PartialEq, Eq)]
pub(super) struct RingNode {
    pub(super) identity: u64,
    pub(super) weight: u32,
}

#[derive(Debug, PartialEq, Eq, PartialOrd, Ord)]
struct RingPoint {
    position: u64,
    endpoint_index: usize,
}

impl HashRing {
    /// Rebuilds the ring, unless `nodes` is unchanged.
    pub(super) fn set_nodes(&mut self, nodes: Vec<RingNode>) {
        if nodes == self.nodes {
            return;
        }
        let count_points = |node: &RingNode| u64::from(node.weight) * POINTS_PER_WEIGHT;
        let unscaled_count: u64 = nodes.iter().map(count_points).sum();
        let divisor = unscaled_count.div_ceil(MAX_POINTS).next_power_of_two();
        self.points.clear();
        for (endpoint_index, node) in nodes.iter().enumerate() {
            let point_count = count_points(node).div_ceil(divisor);
            self.points.extend((0..point_count).map(|seed| RingPoint {
                position: hash::derive_hash(node.identity, seed),
                endpoint_index,
            }));
        }
        self.points.sort_unstable();
        self.nodes = nodes;
    }

    /// Endpoint indexes in ring order from `key`, with duplicates.
    pub(super) fn iter_from(&self, key: u64) -> impl Iterator<Item = usize> {
        let start = self.points.partition_point(|point| point.position < key);
        let (before, after) = self.points.split_at(start);
        after.iter().chain(before).map(|point| point.endpoint_index)
    }
}
