//! Load tests, capacity tests and fault injection drills. They access a gateway only over HTTP,
//! as its clients do.

pub mod capacity;
pub mod demo;
pub mod drill;
pub mod load;
pub mod replay;
pub mod report;
pub mod scenario;
pub mod units;

mod target;

pub use seawall_wire::Protocol;
pub use seawall_wire::tls::Roots;
pub use target::{Headers, HeadersError, LoadTarget, Url};
