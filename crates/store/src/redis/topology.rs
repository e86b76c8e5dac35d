//! Topology discovery: finds the primaries of a deployment, and checks their role and health.

use std::ops::RangeInclusive;

use seawall_policy::idempotency::StorageSpace;

use super::CommandError;
use super::info::{Info, InvalidField, ReplicaState};
use super::pool::{ConnectionClass, ConnectionPool};
use super::reply::Reply;
use super::url::{Address, Topology, Url};

/// Number of hash slots in a Cluster.
const SLOT_COUNT: u16 = 16384;

/// Outside a Cluster, the single primary is treated as the owner of every slot.
const ALL_SLOTS: RangeInclusive<u16> = 0..=SLOT_COUNT - 1;

pub(super) struct Primary {
    pub(super) address: Address,
    pub(super) slots: Vec<RangeInclusive<u16>>,
    pub(super) replica_state: ReplicaState,
    /// Its `maxmemory-policy`, if that can evict keys.
    pub(super) eviction_policy: Option<String>,
    pub(super) has_aof: bool,
    /// `None` if it has no `maxmemory`, or evicts keys and so is never full.
    pub(super) memory: Option<StorageSpace>,
    /// Identifies the server process.
    pub(super) run_id: String,
}

impl Primary {
    pub(super) fn owns_slot(&self, hash_slot: u16) -> bool {
        self.slots.iter().any(|range| range.contains(&hash_slot))
    }
}

/// A primary and its hash slots as a seed node reports them, before the primary is checked.
struct SlotAssignment {
    address: Address,
    slots: Vec<RangeInclusive<u16>>,
}

pub(super) struct TopologySnapshot {
    /// The primaries that passed their check.
    pub(super) primaries: Vec<Primary>,
    /// The reason why some or all slots have no primary.
    pub(super) reachability_error: Option<CommandError>,
    /// The reason why a primary that serves reads rejects writes.
    pub(super) write_error: Option<CommandError>,
}

pub(super) struct TopologyResolver {
    url: Url,
    /// The nodes to query for the topology, starting with the first. A node that fails, or that
    /// reports a primary that fails, is rotated to the end.
    seed_nodes: Vec<Address>,
    /// The Cluster nodes in the latest reply of a seed node.
    reported_nodes: Vec<Address>,
    /// The reported nodes when all slots last had a primary. They remain seed nodes during a
    /// failure, because a node with a stale view may omit the new primary.
    retained_nodes: Vec<Address>,
    assignments: Vec<SlotAssignment>,
    /// One key for each hash tag. None of them ever exists.
    probe_keys: Vec<String>,
}

impl TopologyResolver {
    pub(super) fn new(url: Url, probe_keys: Vec<String>) -> Self {
        Self {
            seed_nodes: url.hosts.clone(),
            retained_nodes: Vec::new(),
            reported_nodes: Vec::new(),
            url,
            assignments: Vec::new(),
            probe_keys,
        }
    }

    pub(super) async fn resolve_topology(&mut self, pool: &ConnectionPool) -> TopologySnapshot {
        // A known primary stays in use even if every seed node is unreachable.
        let mut reachability_error =
            self.refresh_assignments(pool).await.err().filter(|_| self.assignments.is_empty());
        let mut primaries = Vec::new();
        let mut write_error = None;
        for assignment in &self.assignments {
            match self.check_primary(pool, assignment).await {
                Ok(primary) => {
                    write_error = self.probe_write(pool, &primary).await.err().or(write_error);
                    primaries.push(primary);
                }
                Err(error) => reachability_error = Some(error),
            }
        }
        if reachability_error.is_some() {
            // A seed node that is partitioned from the others never learns of a failover.
            self.seed_nodes.rotate_left(1);
        } else {
            self.retained_nodes.clone_from(&self.reported_nodes);
        }
        // Behind a virtual address, an existing connection stays attached to the demoted primary,
        // whereas a new one may reach the new primary.
        pool.retain_connections(|address, class| match class {
            ConnectionClass::Discovery => *address == self.seed_nodes[0],
            _ => primaries.iter().any(|primary| primary.address == *address),
        });
        TopologySnapshot { primaries, reachability_error, write_error }
    }

    /// Queries each seed node in turn until one succeeds.
    async fn refresh_assignments(&mut self, pool: &ConnectionPool) -> Result<(), CommandError> {
        let mut remaining_count = self.seed_nodes.len();
        loop {
            remaining_count -= 1;
            match self.query_first_seed(pool).await {
                Err(_) if remaining_count > 0 => self.seed_nodes.rotate_left(1),
                result => return result,
            }
        }
    }

    async fn query_first_seed(&mut self, pool: &ConnectionPool) -> Result<(), CommandError> {
        const NO_PRIMARY: &str = "reports no primary, or its reply cannot be parsed";
        let seed = self.seed_nodes[0].clone();
        let assign_all_slots = |address| vec![SlotAssignment { address, slots: vec![ALL_SLOTS] }];
        match &self.url.topology {
            Topology::Standalone => self.assignments = assign_all_slots(seed),
            Topology::Sentinel { service } => {
                let command = ["SENTINEL", "get-master-addr-by-name", service];
                let reply = pool
                    .get_or_connect(&seed, ConnectionClass::Discovery)
                    .send_arguments(&command)
                    .await?;
                let address = parse_node_address(&reply, &seed)
                    .ok_or_else(|| describe_unexpected_reply(&seed, &reply, NO_PRIMARY))?;
                self.assignments = assign_all_slots(address);
            }
            Topology::Cluster => {
                let reply = pool
                    .get_or_connect(&seed, ConnectionClass::Discovery)
                    .send_arguments(&["CLUSTER", "SLOTS"])
                    .await?;
                self.assignments = parse_cluster_slots(&reply, &seed)
                    .ok_or_else(|| describe_unexpected_reply(&seed, &reply, NO_PRIMARY))?;
                // Replicas are included: after a failover, they may be the only reachable nodes.
                let nodes =
                    reply.as_array().iter().flat_map(|range| range.as_array().iter().skip(2));
                self.reported_nodes =
                    nodes.filter_map(|node| parse_node_address(node, &seed)).collect();
                self.update_seed_nodes();
            }
        }
        Ok(())
    }

    /// Retained seed nodes keep their order. The hosts in the URL are never removed.
    fn update_seed_nodes(&mut self) {
        let sources = [&self.reported_nodes, &self.retained_nodes, &self.url.hosts];
        self.seed_nodes.retain(|seed| sources.iter().any(|nodes| nodes.contains(seed)));
        for node in &self.reported_nodes {
            if !self.seed_nodes.contains(node) {
                self.seed_nodes.push(node.clone());
            }
        }
    }

    /// `SET … XX` on a missing key changes nothing, but is rejected whenever a real write would be:
    /// above `maxmemory`, after a failed save, or below `min-replicas-to-write`.
    async fn probe_write(
        &self,
        pool: &ConnectionPool,
        primary: &Primary,
    ) -> Result<(), CommandError> {
        let Some(key) =
            self.probe_keys.iter().find(|key| primary.owns_slot(compute_hash_slot(key)))
        else {
            return Ok(());
        };
        match pool
            .get_or_connect(&primary.address, ConnectionClass::NonBlocking)
            .send_arguments(&["SET", key, "", "XX"])
            .await?
        {
            Reply::Error(error) if !error.starts_with("MOVED") && !error.starts_with("ASK") => {
                Err(CommandError::new(format!("{} refuses writes: {error}", primary.address)))
            }
            _ => Ok(()),
        }
    }

    async fn check_primary(
        &self,
        pool: &ConnectionPool,
        assignment: &SlotAssignment,
    ) -> Result<Primary, CommandError> {
        let node = &assignment.address;
        let connection = pool.get_or_connect(node, ConnectionClass::NonBlocking);
        if self.url.topology == Topology::Cluster {
            let reply = connection.send_arguments(&["CLUSTER", "INFO"]).await?;
            let state: String = read_info(node, &reply)?
                .parse_field("cluster_state")
                .map_err(|error| describe_invalid_field(node, &error))?;
            if state != "ok" {
                let description =
                    format!("reports that the Cluster is down (cluster_state={state})");
                return Err(describe_unexpected_reply(node, &reply, &description));
            }
        }
        parse_primary(assignment, &connection.send_arguments(&["INFO"]).await?)
    }
}

fn read_info<'a>(node: &Address, reply: &'a Reply) -> Result<Info<'a>, CommandError> {
    let info = reply.as_str().map(Info);
    info.ok_or_else(|| describe_unexpected_reply(node, reply, "sent a non-text INFO reply"))
}

fn describe_invalid_field(node: &Address, error: &InvalidField) -> CommandError {
    CommandError::new(format!("{node}: cannot parse its INFO reply: {error}"))
}

fn parse_primary(assignment: &SlotAssignment, reply: &Reply) -> Result<Primary, CommandError> {
    let SlotAssignment { address, slots } = assignment;
    let info = read_info(address, reply)?;
    let to_command_error = |error| describe_invalid_field(address, &error);
    if info.parse_field::<String>("role").map_err(to_command_error)? != "master" {
        return Err(describe_unexpected_reply(address, reply, "is not a primary"));
    }
    if info.get_field("loading") == Some("1") {
        return Err(describe_unexpected_reply(address, reply, "is loading its data"));
    }
    let eviction_policy = info
        .get_field("maxmemory_policy")
        .filter(|&policy| policy != "noeviction" && info.get_field("maxmemory") != Some("0"))
        .map(String::from);
    Ok(Primary {
        address: address.clone(),
        slots: slots.clone(),
        replica_state: info.parse_replica_state().map_err(to_command_error)?,
        memory: info.parse_memory().filter(|_| eviction_policy.is_none()),
        eviction_policy,
        has_aof: info.get_field("aof_enabled") == Some("1"),
        run_id: info.get_field("run_id").unwrap_or_default().into(),
    })
}

/// Uses the server's message if `reply` is an error, and `description` otherwise.
fn describe_unexpected_reply(node: &Address, reply: &Reply, description: &str) -> CommandError {
    match reply {
        Reply::Error(error) => CommandError::new(format!("{node}: {error}")),
        _ => CommandError::new(format!("{node} {description}")),
    }
}

fn parse_cluster_slots(reply: &Reply, seed: &Address) -> Option<Vec<SlotAssignment>> {
    let mut assignments = Vec::<SlotAssignment>::new();
    for range in reply.as_array() {
        let [Reply::Integer(first_slot), Reply::Integer(last_slot), node, ..] = range.as_array()
        else {
            return None;
        };
        let slots = u16::try_from(*first_slot).ok()?..=u16::try_from(*last_slot).ok()?;
        let address = parse_node_address(node, seed)?;
        match assignments.iter_mut().find(|assignment| assignment.address == address) {
            Some(assignment) => assignment.slots.push(slots),
            None => assignments.push(SlotAssignment { address, slots: vec![slots] }),
        }
    }
    (!assignments.is_empty()).then_some(assignments)
}

/// A node that does not know its own host omits it, so the host of `seed` is the default.
fn parse_node_address(node: &Reply, seed: &Address) -> Option<Address> {
    let [host, port, ..] = node.as_array() else { return None };
    let port = match port {
        Reply::Integer(port) => u16::try_from(*port).ok()?,
        _ => port.as_str()?.parse().ok()?,
    };
    let host = host.as_str().filter(|host| !host.is_empty()).unwrap_or(&seed.host);
    Some(Address { host: host.into(), port })
}

/// Returns the Cluster hash slot of one of this crate's keys: CRC-16/XMODEM of its hash tag.
pub(super) fn compute_hash_slot(key: &str) -> u16 {
    const POLYNOMIAL: u16 = 0x1021;
    let hash_tag = key.split(['{', '}']).nth(1).unwrap_or(key);
    let mut crc: u16 = 0;
    for byte in hash_tag.bytes() {
        crc ^= u16::from(byte) << 8;
        for _ in 0..8 {
            crc = (crc << 1) ^ ((crc >> 15) * POLYNOMIAL);
        }
    }
    crc % SLOT_COUNT
}
