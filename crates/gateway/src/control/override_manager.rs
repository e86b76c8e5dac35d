//! Sets, unsets and undoes overrides, with an audit record of the author, time and reason of each
//! change.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Duration;

use jiff::Timestamp;
use parking_lot::Mutex;
pub(crate) use seawall_api::AuditInfo;
use seawall_api::{AuditEntry, ChangeResponse};
use seawall_policy::Time;
use seawall_store::replicated_map::{MapUpdate, ReplicatedMap, ReplicatedMapError, SYNC_INTERVAL};
use serde::{Deserialize, Serialize};
use serde_json::json;
use tokio::sync::Notify;

use crate::config::{ActionKind, IpNetwork, NonZeroDuration, OverrideAction, ResourceName};
use crate::runtime_config::RuntimeConfig;
use crate::runtime_config::action_validation::validate_action;
use crate::runtime_config::action_validation::{InvalidAction, validate_drain};
use crate::state::overrides::{Override, OverridePart, RuntimeOverrides};
use crate::state::shared_state::{LifecyclePhase, SharedState};
use crate::util::clock;
use crate::util::events::{Event, EventLog};

const MAX_AUDIT_TEXT_CHARS: usize = 500;

/// The same change within this time counts once.
const REPETITION_WINDOW: Duration = Duration::from_secs(2);

/// How often a failed save is retried.
const SAVE_INTERVAL: Duration = Duration::from_millis(500);

/// A request to set an override, with its scalars parsed.
pub(crate) type SetOverrideRequest =
    seawall_api::SetOverrideRequest<OverrideAction, NonZeroDuration>;

/// The failure of an admin API request.
#[derive(Debug, thiserror::Error)]
pub(crate) enum AdminError {
    /// `help` says how to correct the request.
    #[error("{message}; {help}")]
    InvalidRequest { message: String, help: String },
    #[error("the config was rejected, and the previous one stays in use: {0}")]
    ReloadRejected(String),
    #[error("{0}")]
    Store(#[from] ReplicatedMapError),
    #[error("{0}")]
    Spool(#[from] seawall_store::spool::SpoolError),
}

impl From<InvalidAction> for AdminError {
    fn from(error: InvalidAction) -> Self {
        Self::InvalidRequest { message: error.message, help: error.help }
    }
}

/// One entry of the audit log. Its JSON keys are part of the stored format.
#[derive(Serialize, Deserialize)]
struct AuditRecord {
    time: Timestamp,
    #[serde(rename = "who")]
    author: String,
    #[serde(rename = "why")]
    reason: String,
    text: String,
    /// The key of the changed override. It is `None` for other changes, such as a purge.
    key: Option<String>,
    /// The override at `key` before the change.
    #[serde(rename = "before")]
    previous: Option<Override>,
    /// The id of the record that this change reverts.
    #[serde(rename = "undoes")]
    undone_id: Option<String>,
}

impl AuditRecord {
    /// Whether this sets the override that `latest` has just set, as a double click or a retry
    /// does. A second record would make an undo restore the first.
    fn is_repetition_of(&self, latest: &Self) -> bool {
        self.previous.as_ref().is_some_and(|entry| entry.description == self.text)
            && (&self.key, &self.text) == (&latest.key, &latest.text)
            && (&self.author, &self.reason) == (&latest.author, &latest.reason)
            && self.time < latest.time + REPETITION_WINDOW
    }
}

/// Returns the changes of overrides that are neither undone nor an undo, oldest first.
fn list_changes_in_effect(records: &[(String, AuditRecord)]) -> Vec<&(String, AuditRecord)> {
    let undone_ids: HashSet<_> =
        records.iter().filter_map(|(_, record)| record.undone_id.as_ref()).collect();
    let changes = records.iter().filter(|(id, record)| {
        record.key.is_some() && record.undone_id.is_none() && !undone_ids.contains(id)
    });
    changes.collect()
}

struct OverrideUpdate {
    key: String,
    /// `None` unsets the override.
    value: Option<Override>,
}

impl OverrideUpdate {
    fn into_map_update(self, now: Timestamp) -> MapUpdate {
        let Self { key, value } = self;
        let expires_at =
            value.as_ref().and_then(|entry| entry.expires_at).map_or(Time::NEVER, |time| {
                clock::read_wall_clock() + time.duration_since(now).try_into().unwrap_or_default()
            });
        MapUpdate { key, value: value.map(|entry| json!(entry)), expires_at }
    }
}

/// Keeps the overrides in a map that the fleet replicates, and applies them to this gateway.
pub(crate) struct OverrideManager {
    replicated_map: ReplicatedMap,
    shared: Arc<SharedState>,
    events: Arc<EventLog>,
    active_overrides: Mutex<BTreeMap<String, Override>>,
    /// Notified each time the overrides are applied.
    pub changed: Notify,
    has_applied: AtomicBool,
    has_save_failed: AtomicBool,
}

/// Formats the map key `{action} {target}`. A `deny` target is normalized to its CIDR range.
fn format_override_key(action: &OverrideAction) -> String {
    let target = match action.target.parse::<IpNetwork>() {
        Ok(network) if action.action == ActionKind::Deny => network.0.trunc().to_string(),
        _ => action.target.clone(),
    };
    format!("{} {target}", action.action)
}

/// Truncates `text` and replaces its control characters, because it reaches logs and terminals.
fn sanitize_text(text: &str) -> String {
    let characters = text.chars().take(MAX_AUDIT_TEXT_CHARS);
    characters.map(|character| if character.is_control() { ' ' } else { character }).collect()
}

impl OverrideManager {
    pub(crate) fn new(
        replicated_map: ReplicatedMap,
        shared: Arc<SharedState>,
        events: Arc<EventLog>,
    ) -> Self {
        Self {
            replicated_map,
            shared,
            events,
            active_overrides: Mutex::default(),
            changed: Notify::new(),
            has_applied: false.into(),
            has_save_failed: false.into(),
        }
    }

    /// Returns the applied overrides, keyed by `{action} {target}`.
    pub(crate) fn get_active_overrides(&self) -> BTreeMap<String, Override> {
        self.active_overrides.lock().clone()
    }

    /// Reads the unexpired overrides from the local replica, and skips any that fail to parse.
    fn read_overrides(&self) -> BTreeMap<String, Override> {
        let entries = self.replicated_map.get_entries(clock::read_wall_clock()).into_iter();
        entries.filter_map(|(key, json)| Some((key, serde_json::from_value(json).ok()?))).collect()
    }

    /// Applies the current overrides to the state of `runtime_config`, publishes an event for each
    /// that changed, and returns them in merged form.
    pub(crate) fn apply_overrides(&self, runtime_config: &RuntimeConfig) -> Arc<RuntimeOverrides> {
        let overrides = self.read_overrides();
        let mut active = self.active_overrides.lock();
        let removed = active.iter().filter(|(key, _)| !overrides.contains_key(*key));
        self.events.publish(removed.map(|(_, entry)| {
            Event::info("steering", "", "lifted", format!("lifted {}", entry.description))
        }));
        let added = overrides.iter().filter(|(key, entry)| active.get(*key) != Some(entry));
        let events = added.map(|(_, Override { description, author, reason, created_at, .. })| {
            let text = format!("{description}, by {author}: {reason}");
            let event = Event::warning("steering", "", "set", text.trim_end_matches([':', ' ']));
            Event { time: format!("{created_at:.3}"), ..event }
        });
        // After a restart, the history already has the event. An undo repeats it.
        let is_first = !self.has_applied.swap(true, Relaxed);
        self.events.publish(events.filter(|event| !(is_first && self.events.contains(event))));
        *active = overrides;
        Arc::new(RuntimeOverrides::apply(runtime_config, &active))
    }

    /// Fetches and applies the fleet's overrides. It must run before the first request, so that a
    /// new gateway does not serve what the fleet has disabled.
    pub(crate) async fn sync_at_startup(&self) {
        self.pull_changes().await;
        self.publish_overrides();
    }

    /// Saves the fleet's changes before they apply, so that a crash does not undo them. It does
    /// not wait for a disk that is known to fail.
    async fn pull_changes(&self) {
        self.replicated_map.sync_with_redis(clock::read_wall_clock()).await;
        if !self.has_save_failed.load(Relaxed)
            && !self.shared.has_reached_phase(LifecyclePhase::Draining)
        {
            self.save_overrides().await;
        }
    }

    fn publish_overrides(&self) {
        let overrides = self.apply_overrides(&self.shared.get_runtime_config());
        self.shared.publish(|snapshot| snapshot.overrides = overrides);
        self.changed.notify_waiters();
    }

    /// Applies the fleet's changes, and removes the overrides that have expired.
    pub(crate) async fn sync_periodically(self: Arc<Self>) {
        let mut published_version = None;
        loop {
            self.pull_changes().await;
            let version = Some(self.replicated_map.get_version(clock::read_wall_clock()));
            if version != published_version {
                self.publish_overrides();
                published_version = version;
            }
            tokio::time::sleep(SYNC_INTERVAL).await;
        }
    }

    /// Returns whether every change is on disk. Reports the first failure, and the recovery.
    pub(crate) async fn save_overrides(&self) -> bool {
        let result = self.replicated_map.save_to_disk().await;
        if self.has_save_failed.swap(result.is_err(), Relaxed) != result.is_err() {
            self.events.publish([match &result {
                Ok(()) => Event::info("steering", "", "saved", "the overrides are saved"),
                Err(error) => {
                    let text = format!("the overrides apply, but are not saved: {error}");
                    Event::warning("steering", "", "not_saved", text)
                }
            }]);
        }
        result.is_ok()
    }

    /// Ends when draining starts, because after an upgrade the new process owns the stored record.
    pub(crate) async fn save_periodically(self: Arc<Self>) {
        while !self.shared.has_reached_phase(LifecyclePhase::Draining) {
            self.save_overrides().await;
            tokio::time::sleep(SAVE_INTERVAL).await;
        }
    }

    pub(crate) async fn set_override(
        &self,
        SetOverrideRequest { action, ttl }: SetOverrideRequest,
        audit_info: &AuditInfo,
    ) -> Result<ChangeResponse, AdminError> {
        let runtime_config = self.shared.get_runtime_config();
        let now = Timestamp::now();
        let plan = runtime_config
            .config
            .plan
            .get(&ResourceName(action.target.clone()))
            .filter(|_| action.action == ActionKind::Plan);
        let actions: Vec<&OverrideAction> = match plan {
            Some(plan) => plan.actions.iter().map(|action| &**action).collect(),
            None => vec![&action],
        };
        let parts = actions
            .into_iter()
            .map(|action| build_override_part(action, &runtime_config))
            .collect::<Result<_, _>>()?;
        let mut text = ttl.map_or(action.to_string(), |ttl| format!("{action} for {ttl}"));
        if action.action == ActionKind::Deny
            && let Ok(IpNetwork(network)) = action.target.parse()
            && network.prefix_len() == 0
        {
            let version = if network.addr().is_ipv4() { 4 } else { 6 };
            text += &format!(", which is EVERY IPv{version} client");
        }
        let entry = Override {
            description: text.clone(),
            author: format_author(audit_info),
            reason: sanitize_text(&audit_info.reason),
            created_at: now,
            expires_at: ttl.map(|ttl| now + ttl.0),
            parts,
        };
        let update = OverrideUpdate { key: format_override_key(&action), value: Some(entry) };
        self.commit_change(Some(update), text, audit_info, None).await
    }

    pub(crate) async fn unset_override(
        &self,
        action: &OverrideAction,
        audit_info: &AuditInfo,
    ) -> Result<ChangeResponse, AdminError> {
        self.replicated_map.sync_with_redis(clock::read_wall_clock()).await;
        let key = format_override_key(action);
        let overrides = self.read_overrides();
        let is_set = overrides.contains_key(&key);
        let contains_action = |entry: &&Override| {
            entry.parts.iter().any(|part| format_override_key(&part.action) == key)
        };
        let containing_plan = overrides
            .iter()
            .filter(|(other_key, _)| **other_key != key)
            .map(|(_, entry)| entry)
            .find(contains_action);
        if !is_set && let Some(plan) = containing_plan {
            let message = format!("it is part of {}", plan.description);
            return Err(AdminError::InvalidRequest { message, help: "revert the plan".into() });
        }
        // Unsetting an override that is not set is valid: a partitioned gateway may have it set.
        if !is_set && !matches!(action.action, ActionKind::Limit | ActionKind::Canary) {
            validate_action(action, &self.shared.get_runtime_config())?;
        }
        let note = match containing_plan {
            Some(plan) => format!(", but {} still holds it", plan.description),
            None if is_set => String::new(),
            None => ", which was not in force".into(),
        };
        let update = OverrideUpdate { key, value: None };
        self.commit_change(Some(update), format!("lift {action}{note}"), audit_info, None).await
    }

    /// Reverts the change with `id`, or by default the latest that has not been undone.
    pub(crate) async fn undo_change(
        &self,
        id: Option<&str>,
        audit_info: &AuditInfo,
    ) -> Result<ChangeResponse, AdminError> {
        self.replicated_map.sync_with_redis(clock::read_wall_clock()).await;
        let records = self.read_audit_log();
        let undoable = list_changes_in_effect(&records);
        let index = undoable.iter().rposition(|(record_id, _)| id.is_none_or(|id| id == record_id));
        let Some(index) = index else {
            let message = "there is no such change to undo";
            return Err(AdminError::InvalidRequest {
                message: message.into(),
                help: "see `seawall ctl history`".into(),
            });
        };
        let (id, AuditRecord { key, previous, text, .. }) = undoable[index];
        let later_change = undoable[index + 1..].iter().rfind(|(_, record)| record.key == *key);
        if let Some((later_id, _)) = later_change {
            let message = "it has been changed again since";
            return Err(AdminError::InvalidRequest {
                message: message.into(),
                help: format!("undo {later_id} first"),
            });
        }
        let update = key.clone().map(|key| OverrideUpdate { key, value: previous.clone() });
        self.commit_change(update, format!("undo {text}"), audit_info, Some(id.clone())).await
    }

    /// Appends an audit record for an operation that is not an override, and so cannot be undone.
    pub(crate) async fn record_operation(
        &self,
        text: String,
        audit_info: &AuditInfo,
    ) -> Result<ChangeResponse, AdminError> {
        self.commit_change(None, sanitize_text(&text), audit_info, None).await
    }

    /// Writes `update` with its audit record, applies it, and then replicates and saves it.
    async fn commit_change(
        &self,
        update: Option<OverrideUpdate>,
        text: String,
        audit_info: &AuditInfo,
        undone_id: Option<String>,
    ) -> Result<ChangeResponse, AdminError> {
        // Synchronize first, so that this change is ordered after those of other gateways, and
        // records their result as its previous value.
        self.replicated_map.sync_with_redis(clock::read_wall_clock()).await;
        let key = update.as_ref().map(|update| update.key.clone());
        let previous = key.as_ref().and_then(|key| self.read_overrides().remove(key));
        let mut record = AuditRecord {
            time: Timestamp::now(),
            author: format_author(audit_info),
            reason: sanitize_text(&audit_info.reason),
            text,
            key,
            previous,
            undone_id,
        };
        let id = match self.read_audit_log().pop() {
            Some((id, latest)) if record.is_repetition_of(&latest) => {
                record = latest;
                id
            }
            _ => {
                let map_update = update.map(|update| update.into_map_update(record.time));
                let now = clock::read_wall_clock();
                self.replicated_map.apply_update(now, map_update, json!(record))?
            }
        };
        if record.key.is_some() {
            self.publish_overrides();
        }
        let (is_confirmed, is_saved) = tokio::join!(
            self.replicated_map.sync_with_redis(clock::read_wall_clock()),
            self.save_overrides()
        );
        Ok(ChangeResponse { id, text: record.text, is_confirmed, is_saved })
    }

    /// Returns the audit records with their ids, and skips any that fail to parse.
    fn read_audit_log(&self) -> Vec<(String, AuditRecord)> {
        self.replicated_map
            .get_audit_log()
            .into_iter()
            .filter_map(|(id, json)| Some((id, serde_json::from_value(json).ok()?)))
            .collect()
    }

    /// Returns the audit log, oldest first.
    pub(crate) fn get_history(&self) -> Vec<AuditEntry> {
        let records = self.read_audit_log();
        let changes = list_changes_in_effect(&records).into_iter();
        let latest_ids: HashMap<_, _> = changes.map(|(id, record)| (&record.key, id)).collect();
        let to_entry = |(id, record): &(String, AuditRecord)| AuditEntry {
            id: id.clone(),
            time: record.time,
            author: record.author.clone(),
            reason: record.reason.clone(),
            text: record.text.clone(),
            is_undoable: latest_ids.get(&record.key) == Some(&id),
        };
        records.iter().map(to_entry).collect()
    }
}

fn format_author(audit_info: &AuditInfo) -> String {
    if audit_info.author.is_empty() { "the API".into() } else { sanitize_text(&audit_info.author) }
}

/// Validates `action`, and binds a `canary` action to its route's current rollout.
fn build_override_part(
    action: &OverrideAction,
    runtime_config: &RuntimeConfig,
) -> Result<OverridePart, AdminError> {
    validate_action(action, runtime_config)?;
    validate_drain(action, runtime_config)?;
    let canary_route = runtime_config
        .iter_proxy_routes()
        .find(|(route, _)| action.action == ActionKind::Canary && *route.name == action.target);
    let rollout = canary_route.and_then(|(_, proxy)| proxy.backends.rollout.as_ref());
    if rollout.is_some_and(|rollout| rollout.state.lock().canary.is_rolled_back())
        && action.share.is_some_and(|ratio| ratio.0 > 0.0)
    {
        return Err(AdminError::InvalidRequest {
            message: "this canary was rolled back".into(),
            help: "change its `release` to start again".into(),
        });
    }
    Ok(OverridePart {
        action: action.clone(),
        rollout_id: rollout.map(|rollout| rollout.id.clone()),
    })
}
