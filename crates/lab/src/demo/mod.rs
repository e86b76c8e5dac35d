//! A demo upstream and a traffic surge for it. Both run on a [`tokio::runtime::LocalRuntime`].

mod interactive;
mod surge;
mod upstream;
mod visitors;

pub use interactive::InteractiveDemo;
pub use surge::{BASELINE_RATE, SURGE_RATE, SurgeStats, SurgeSummary, run_surge};
pub use upstream::DemoUpstream;
pub use visitors::{CHECKOUT_PATH, CLIENT_TIMEOUT, SESSION_PATHS};
