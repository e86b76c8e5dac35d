//! Background tasks of the control thread that read or change the shared state.

pub(crate) mod cache_warming;
pub(crate) mod fault_injector;
pub(crate) mod fault_spec;
pub(crate) mod override_manager;
pub(crate) mod policy_tick;
pub(crate) mod pressure;
