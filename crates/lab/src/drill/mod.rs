//! Drills: inject faults under load, measure detection and recovery, and report pass or fail.

mod context;
mod fault;
mod history;
mod host_fault;
mod metric;
mod report;
mod result;
mod run;
mod spec;
mod status_poller;
mod traffic;
mod write_verifier;

use std::path::Path;
use std::time::Duration;

pub use result::{DrillResult, TimelineEvent};
pub use run::PreparedDrill;
pub use spec::DrillSpec;
pub use status_poller::AdminApi;

/// Header that identifies a drill's own requests. Its value is the run ID.
const DRILL_HEADER: &str = "seawall-drill";

/// Interval at which requests are counted and the gateways are polled.
const SAMPLE_INTERVAL: Duration = Duration::from_millis(100);

/// The properties of a drill that the config linter uses.
pub struct DrillSummary {
    /// Name of the drill.
    pub name: String,
    /// Addresses, zones, upstreams, dependencies or `redis`. Includes all candidates of a `pick`.
    pub targets: Vec<String>,
    /// Whether the drill sets `due` and has not passed within that interval.
    pub is_overdue: bool,
}

impl DrillSummary {
    /// Reads the drill file at `path` and its result history.
    pub fn from_file(path: impl AsRef<Path>) -> anyhow::Result<Self> {
        let drill = DrillSpec::from_file(path.as_ref())?;
        let targets = drill
            .faults
            .iter()
            .flat_map(|fault| &fault.targets)
            .map(|target| target.strip_prefix("zone:").unwrap_or(target).into())
            .collect();
        Ok(Self { targets, is_overdue: history::is_overdue(&drill)?, name: drill.name })
    }
}

/// Waits until the flag is true or its sender is dropped.
async fn wait_for_flag(mut flag: tokio::sync::watch::Receiver<bool>) {
    _ = flag.wait_for(|is_set| *is_set).await;
}
