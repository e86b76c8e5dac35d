//! Admission against simulated clients and upstreams, on a fake clock.

mod controller;
mod fairness;
mod families;
mod faults;
mod goodput;
mod healthy;
mod results;
mod scenario;
mod scores;
mod simulation;
mod worker_pool;
