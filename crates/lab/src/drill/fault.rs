//! One `[[fault]]` table of a drill file.

use std::fmt;
use std::mem::take;
use std::path::PathBuf;
use std::time::Duration;

use bytesize::ByteSize;
use seawall_api::{FaultAction, InjectFaultRequest};
use serde::Deserialize;

use super::metric::DrillMetric;
use super::spec::{deserialize_one_or_many, deserialize_ratio};
use crate::scenario::{deserialize_duration, deserialize_duration_or_zero};

const MAX_CORE_COUNT: u16 = 1024;

#[derive(Clone, Deserialize)]
#[serde(try_from = "RawFault")]
pub(super) struct Fault {
    /// Start time, relative to the end of the steady state.
    pub start_offset: Duration,
    pub duration: Duration,
    pub kind: FaultKind,
    /// Targets that the gateways are expected to eject.
    pub targets: Vec<String>,
    /// Number of targets to select at random.
    sample_size: Option<usize>,
}

#[derive(Clone)]
pub(super) enum FaultKind {
    Gateway { action: FaultAction<Duration>, ratio: Option<f64>, only_drill: bool },
    Host(HostFault),
}

#[derive(Clone)]
pub(super) enum HostFault {
    Cpu(u16),
    Fill { directory: PathBuf, size: ByteSize },
    Kill { processes: Vec<String>, undo: String },
    Command { command_line: String, undo: String },
}

#[derive(Debug, thiserror::Error)]
pub(super) enum InvalidFault {
    #[error("a fault requires one of cut, blackhole, delay, errors, cpu, fill, kill or command")]
    MissingKind,
    #[error(r#"`for` is required, such as `for = "10s"`"#)]
    MissingDuration,
    #[error(r#"`delay` requires `by`, such as `by = "200ms"`"#)]
    MissingDelay,
    #[error("add `undo`, the command that reverts the fault")]
    MissingUndo,
    #[error(r#"`fill` requires a valid `size`, such as `size = "1GiB"`"#)]
    InvalidSize,
    #[error("`cpu` is {core_count}, expected a core count from 1 to {max}", max = MAX_CORE_COUNT)]
    CoreCountOutOfRange { core_count: u16 },
    #[error("`pick` is {sample_size}, but must be from 1 to the target count, {target_count}")]
    SampleSizeOutOfRange { sample_size: usize, target_count: usize },
    #[error("`{key}` does not go with this fault: remove it, or move it to another `[[fault]]`")]
    UnusedKey { key: &'static str },
}

/// The table before validation. The field names are its keys.
#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
struct RawFault {
    #[serde(deserialize_with = "deserialize_duration_or_zero")]
    at: Duration,
    #[serde(rename = "for", deserialize_with = "deserialize_duration")]
    duration: Option<Duration>,
    #[serde(deserialize_with = "deserialize_one_or_many")]
    cut: Vec<String>,
    #[serde(deserialize_with = "deserialize_one_or_many")]
    blackhole: Vec<String>,
    #[serde(deserialize_with = "deserialize_one_or_many")]
    delay: Vec<String>,
    #[serde(deserialize_with = "deserialize_duration")]
    by: Option<Duration>,
    #[serde(deserialize_with = "deserialize_one_or_many")]
    errors: Vec<String>,
    status: Option<u16>,
    #[serde(deserialize_with = "deserialize_ratio")]
    share: Option<f64>,
    only_drill: bool,
    cpu: Option<u16>,
    fill: Option<PathBuf>,
    size: Option<String>,
    #[serde(deserialize_with = "deserialize_one_or_many")]
    kill: Vec<String>,
    command: Option<String>,
    undo: Option<String>,
    #[serde(deserialize_with = "deserialize_one_or_many")]
    hits: Vec<String>,
    pick: Option<usize>,
}

impl RawFault {
    /// Returns the kind and the targets. Clears the keys that it uses, so that `find_unused_key`
    /// detects the others.
    fn take_kind(&mut self) -> Result<(FaultKind, Vec<String>), InvalidFault> {
        let (action, targets) = if !self.cut.is_empty() {
            (FaultAction::Cut, take(&mut self.cut))
        } else if !self.blackhole.is_empty() {
            (FaultAction::Blackhole, take(&mut self.blackhole))
        } else if !self.delay.is_empty() {
            (
                FaultAction::Delay(self.by.take().ok_or(InvalidFault::MissingDelay)?),
                take(&mut self.delay),
            )
        } else if !self.errors.is_empty() {
            (FaultAction::ErrorStatus(self.status.take().unwrap_or(503)), take(&mut self.errors))
        } else {
            return Ok((FaultKind::Host(self.take_host_fault()?), take(&mut self.hits)));
        };
        let ratio = self.share.take();
        let only_drill = take(&mut self.only_drill);
        Ok((FaultKind::Gateway { action, ratio, only_drill }, targets))
    }

    fn take_host_fault(&mut self) -> Result<HostFault, InvalidFault> {
        if let Some(core_count) = self.cpu.take() {
            if !(1..=MAX_CORE_COUNT).contains(&core_count) {
                return Err(InvalidFault::CoreCountOutOfRange { core_count });
            }
            Ok(HostFault::Cpu(core_count))
        } else if let Some(directory) = self.fill.take() {
            let size = self.size.take().and_then(|text| text.parse().ok());
            Ok(HostFault::Fill { directory, size: size.ok_or(InvalidFault::InvalidSize)? })
        } else if !self.kill.is_empty() {
            let processes = take(&mut self.kill);
            Ok(HostFault::Kill {
                processes,
                undo: self.undo.take().ok_or(InvalidFault::MissingUndo)?,
            })
        } else if let Some(command_line) = self.command.take() {
            let undo = self.undo.take().ok_or(InvalidFault::MissingUndo)?;
            Ok(HostFault::Command { command_line, undo })
        } else {
            Err(InvalidFault::MissingKind)
        }
    }

    fn find_unused_key(&self) -> Option<&'static str> {
        let keys = [
            ("blackhole", !self.blackhole.is_empty()),
            ("delay", !self.delay.is_empty()),
            ("errors", !self.errors.is_empty()),
            ("kill", !self.kill.is_empty()),
            ("hits", !self.hits.is_empty()),
            ("by", self.by.is_some()),
            ("status", self.status.is_some()),
            ("share", self.share.is_some()),
            ("only_drill", self.only_drill),
            ("cpu", self.cpu.is_some()),
            ("fill", self.fill.is_some()),
            ("size", self.size.is_some()),
            ("command", self.command.is_some()),
            ("undo", self.undo.is_some()),
        ];
        keys.into_iter().find(|(_, is_set)| *is_set).map(|(key, _)| key)
    }
}

impl TryFrom<RawFault> for Fault {
    type Error = InvalidFault;

    fn try_from(mut raw: RawFault) -> Result<Self, InvalidFault> {
        let (kind, targets) = raw.take_kind()?;
        if let Some(key) = raw.find_unused_key() {
            return Err(InvalidFault::UnusedKey { key });
        }
        let duration = raw.duration.ok_or(InvalidFault::MissingDuration)?;
        let mut fault =
            Self { start_offset: raw.at, duration, kind, targets, sample_size: raw.pick };
        if let Some(sample_size) = raw.pick {
            let target_count = fault.get_candidates_mut().map_or(0, |candidates| candidates.len());
            if !(1..=target_count).contains(&sample_size) {
                return Err(InvalidFault::SampleSizeOutOfRange { sample_size, target_count });
            }
        }
        Ok(fault)
    }
}

impl Fault {
    /// Returns the list that `pick` samples from.
    fn get_candidates_mut(&mut self) -> Option<&mut Vec<String>> {
        match &mut self.kind {
            FaultKind::Gateway { .. } => Some(&mut self.targets),
            FaultKind::Host(HostFault::Kill { processes, .. }) if self.targets.is_empty() => {
                Some(processes)
            }
            FaultKind::Host(_) => None,
        }
    }

    /// Applies `pick` by sampling without replacement. Returns whether `rng` was used.
    pub(super) fn select_targets(&mut self, rng: &mut fastrand::Rng) -> bool {
        let Some(sample_size) = self.sample_size.take() else { return false };
        let Some(candidates) = self.get_candidates_mut() else { return false };
        rng.shuffle(candidates);
        candidates.truncate(sample_size);
        true
    }

    /// Builds the body of `POST /api/faults`. For a host fault it is a dry run, which only
    /// resolves the targets.
    pub(super) fn build_request(
        &self,
        fault_id: &str,
        run_id: &str,
        lease_ttl: Duration,
    ) -> InjectFaultRequest {
        let format_duration = |duration: Duration| format!("{}ms", duration.as_millis().max(1));
        let request = InjectFaultRequest {
            id: fault_id.into(),
            action: FaultAction::Cut,
            targets: self.targets.clone(),
            lease_ttl: format_duration(lease_ttl),
            request_ratio: None,
            drill_header_value: None,
            dry_run: true,
        };
        let FaultKind::Gateway { action, ratio, only_drill } = &self.kind else { return request };
        InjectFaultRequest {
            action: action.map_delay(format_duration),
            request_ratio: ratio.map(|ratio| DrillMetric::Availability.format_value(ratio)),
            drill_header_value: only_drill.then(|| run_id.into()),
            dry_run: false,
            ..request
        }
    }
}

/// Shows only the first word of a command, because its arguments may contain a secret.
impl fmt::Display for Fault {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let targets = self.targets.join(", ");
        match &self.kind {
            FaultKind::Host(HostFault::Cpu(core_count)) => {
                write!(f, "saturate {core_count} of the cores")
            }
            FaultKind::Host(HostFault::Fill { directory, size }) => {
                write!(f, "fill {} with up to {size}", directory.display())
            }
            FaultKind::Host(HostFault::Kill { processes, .. }) => {
                write!(f, "kill {}", processes.join(", "))
            }
            FaultKind::Host(HostFault::Command { command_line, .. }) => {
                let program =
                    command_line.split_whitespace().next().filter(|word| !word.contains('='));
                write!(f, "run {} …", program.unwrap_or("a command"))
            }
            FaultKind::Gateway { action, ratio, only_drill } => {
                match action {
                    FaultAction::Cut => write!(f, "cut {targets}"),
                    FaultAction::Blackhole => write!(f, "black-hole {targets}"),
                    FaultAction::Delay(delay) => write!(f, "delay {targets} by {delay:?}"),
                    FaultAction::ErrorStatus(status) => {
                        write!(f, "respond with status {status} for {targets}")
                    }
                }?;
                if let Some(ratio) = ratio {
                    write!(f, ", {} of requests", DrillMetric::Availability.format_value(*ratio))?;
                }
                if *only_drill { f.write_str(", drill traffic only") } else { Ok(()) }
            }
        }
    }
}
