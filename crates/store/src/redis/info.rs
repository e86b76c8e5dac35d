//! Parser for `INFO` and `CLUSTER INFO` replies.
//!
//! Fields are looked up by name, so added or reordered ones are ignored. A required field that is
//! missing or malformed is an error, never a default.

use std::str::FromStr;

use seawall_policy::idempotency::StorageSpace;

/// Replicas acknowledge every second. One whose last acknowledgement is older is lagging.
const MAX_REPLICA_LAG_SECONDS: i64 = 2;

#[derive(Debug, PartialEq, Eq, thiserror::Error)]
#[error("the field `{0}` is missing or malformed")]
pub(super) struct InvalidField(String);

/// The state of a primary's most current replica.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum ReplicaState {
    /// No replica has finished its initial synchronization.
    Absent,
    /// Connected but not acknowledging. It may be partitioned from the primary, and be promoted.
    Lagging,
    /// Acknowledged within `MAX_REPLICA_LAG_SECONDS`.
    Current,
}

/// Lines of `name:value`.
pub(super) struct Info<'a>(pub(super) &'a str);

impl Info<'_> {
    fn iter_fields(&self) -> impl Iterator<Item = (&str, &str)> {
        self.0.lines().filter_map(|line| line.split_once(':'))
    }

    pub(super) fn get_field(&self, name: &str) -> Option<&str> {
        self.iter_fields().find_map(|(key, value)| (key == name).then_some(value))
    }

    pub(super) fn parse_field<T: FromStr>(&self, name: &str) -> Result<T, InvalidField> {
        self.get_field(name)
            .and_then(|value| value.parse().ok())
            .ok_or_else(|| InvalidField(name.into()))
    }

    /// `None` if `maxmemory` is 0, or is hidden as on some managed services.
    pub(super) fn parse_memory(&self) -> Option<StorageSpace> {
        let max = self.parse_field("maxmemory").ok().filter(|&max| max > 0)?;
        Some(StorageSpace { used: self.parse_field("used_memory").ok()?, max })
    }

    pub(super) fn parse_replica_state(&self) -> Result<ReplicaState, InvalidField> {
        let connected_count: usize = self.parse_field("connected_slaves")?;
        let mut states = Vec::new();
        for (name, value) in self.iter_fields().filter(|(name, _)| is_replica_field(name)) {
            states.push(parse_replica(value).ok_or_else(|| InvalidField(name.into()))?);
        }
        // A replica that is counted but not described is left for `WAIT` to confirm.
        if states.len() < connected_count {
            return Ok(ReplicaState::Current);
        }
        Ok(states.into_iter().max().unwrap_or(ReplicaState::Absent))
    }
}

fn is_replica_field(name: &str) -> bool {
    name.strip_prefix("slave").is_some_and(|index| index.parse::<u32>().is_ok())
}

/// Parses `ip=10.0.0.2,port=6379,state=online,offset=14,lag=0`.
fn parse_replica(description: &str) -> Option<ReplicaState> {
    let get_attribute = |name| {
        let mut attributes = description.split(',').filter_map(|pair| pair.split_once('='));
        attributes.find_map(|(key, value)| (key == name).then_some(value))
    };
    if get_attribute("state")? != "online" {
        return Some(ReplicaState::Absent);
    }
    // Redis subtracts two wall clock times, so the lag is negative after a backward step.
    let lag_seconds: i64 = get_attribute("lag")?.parse().ok()?;
    let is_current = lag_seconds <= MAX_REPLICA_LAG_SECONDS;
    Some(if is_current { ReplicaState::Current } else { ReplicaState::Lagging })
}

#[cfg(test)]
mod tests {
    use super::*;

    fn parse_replicas(descriptions: &[&str]) -> Result<ReplicaState, InvalidField> {
        let mut text = format!("slave_priority:100\r\nconnected_slaves:{}\r\n", descriptions.len());
        for (index, description) in descriptions.iter().enumerate() {
            text += &format!("slave{index}:ip=::1,port=6379,{description}\r\n");
        }
        Info(&text).parse_replica_state()
    }

    #[test]
    fn added_and_reordered_replica_attributes_are_ignored() {
        for description in [
            "state=online,offset=14,lag=0",
            "state=online,offset=14,lag=0,io-thread=0",
            "state=online,offset=14,lag=1,type=replica",
            "max_lag=9,lag=2,state=online",
        ] {
            assert_eq!(parse_replicas(&[description]), Ok(ReplicaState::Current), "{description}");
        }
    }

    #[test]
    fn the_most_current_replica_determines_the_state() {
        let syncing = "state=wait_bgsave,offset=0,lag=0";
        let lagging = "state=online,offset=0,lag=3";
        assert_eq!(parse_replicas(&[]), Ok(ReplicaState::Absent));
        assert_eq!(parse_replicas(&[syncing]), Ok(ReplicaState::Absent));
        assert_eq!(parse_replicas(&[syncing, lagging]), Ok(ReplicaState::Lagging));
        assert_eq!(parse_replicas(&[lagging, "state=online,lag=0"]), Ok(ReplicaState::Current));
    }

    #[test]
    fn an_unparsable_reply_never_means_no_replica() {
        for description in ["state=online", "state=online,lag=1s", "lag=0"] {
            assert_eq!(parse_replicas(&[description]), Err(InvalidField("slave0".into())));
        }
        assert!(Info("role:master").parse_replica_state().is_err());
        let renamed = Info("connected_slaves:1\r\nreplica0:state=online,lag=0");
        assert_eq!(renamed.parse_replica_state(), Ok(ReplicaState::Current));
    }
}
