//! Endpoint discovery: resolves configured endpoints to addresses, and tracks DNS changes.

use std::collections::{HashMap, HashSet};
use std::io;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use parking_lot::Mutex;
use seawall_api::DrainedEndpoint;
use seawall_policy::balance::BalancerEndpoint;
use seawall_policy::dns::AddressCache;
use seawall_policy::hash;
use seawall_wire::{Address, ConnectTarget, tls};
use tokio::task::JoinSet;

use super::{Endpoint, Upstream};
use crate::config::{self, HostAddress};
use crate::dependency::Node;
use crate::upstream::overrides::UpstreamOverrides;
use crate::util::clock;
use crate::util::dns::DnsRefresh;

/// How long startup or a reload waits for new DNS names. A slower name joins when it resolves.
const FIRST_LOOKUP_TIMEOUT: Duration = Duration::from_secs(5);

/// An endpoint from the config, before DNS resolution.
pub(crate) struct ConfiguredEndpoint {
    pub(crate) settings: config::EndpointConfig,
    pub(crate) tls: Option<tls::EndpointTls>,
    pub(crate) replica: Option<Arc<Node>>,
}

impl ConfiguredEndpoint {
    fn is_lagging(&self) -> bool {
        self.replica.as_ref().is_some_and(|node| !node.is_fresh())
    }
}

/// The addresses in use for each name that has been looked up.
pub(crate) type DnsCache = Mutex<HashMap<HostAddress, AddressCache<Address>>>;

impl Upstream {
    fn iter_dns_names(&self) -> impl Iterator<Item = &HostAddress> {
        let addresses = self
            .configured_endpoints
            .iter()
            .map(|configured| &configured.settings.address.host_address);
        addresses.filter(|address| matches!(address, HostAddress::Dns(..)))
    }

    /// Resolves the DNS names that no previous runtime config has resolved.
    pub(crate) async fn resolve_new_names(upstreams: &[Arc<Self>]) {
        let mut lookups = JoinSet::new();
        for upstream in upstreams {
            for name in upstream
                .iter_dns_names()
                .filter(|name| !upstream.state.dns_cache.lock().contains_key(name))
            {
                let upstream = upstream.clone();
                let name = name.clone();
                lookups.spawn_local(async move { drop(upstream.refresh_name(&name).await) });
            }
        }
        let _ = tokio::time::timeout(FIRST_LOOKUP_TIMEOUT, lookups.join_all()).await;
    }

    /// Spawns one refresh task for each DNS name, so that a stalled lookup does not delay the
    /// others.
    pub(crate) fn spawn_dns_refresh(self: &Arc<Self>, tasks: &mut JoinSet<()>) {
        for name in self.iter_dns_names() {
            tasks.spawn_local(self.clone().refresh_name_periodically(name.clone()));
        }
    }

    async fn refresh_name_periodically(self: Arc<Self>, name: HostAddress) {
        let mut previous_error_kind = None;
        loop {
            let refresh = self.refresh_name(&name).await;
            if refresh.has_changed {
                self.update_members();
            }
            let error_kind = refresh.error.as_ref().map(io::Error::kind);
            match refresh.error {
                Some(error) if refresh.has_changed => tracing::warn!(
                    "upstream {}: dropped the addresses of {name}: {error}",
                    self.name
                ),
                _ if error_kind == previous_error_kind => {}
                Some(error) => {
                    tracing::warn!("upstream {}: cannot look up {name}: {error}", self.name);
                }
                None => tracing::info!("upstream {}: {name} resolves again", self.name),
            }
            previous_error_kind = error_kind;
            tokio::time::sleep(refresh.next_delay).await;
        }
    }

    async fn refresh_name(&self, name: &HostAddress) -> DnsRefresh {
        let interval = self.settings.dns_refresh.0;
        let HostAddress::Dns(host, port) = name else {
            return DnsRefresh { has_changed: false, error: None, next_delay: interval };
        };
        let result = seawall_wire::resolve_endpoints(host, *port).await;
        let mut dns_cache = self.state.dns_cache.lock();
        DnsRefresh::apply(dns_cache.entry(name.clone()).or_default(), result, interval)
    }

    /// Excludes from reads the endpoints whose replica is lagging, and restores the others.
    pub(crate) fn update_replica_lag(&self) {
        let lagging_addresses: Vec<_> = self
            .configured_endpoints
            .iter()
            .filter(|configured| configured.is_lagging())
            .map(|configured| configured.settings.address.host_address.to_string())
            .collect();
        self.state
            .is_all_lagging
            .store(lagging_addresses.len() == self.configured_endpoints.len(), Relaxed);
        let previous =
            std::mem::replace(&mut *self.state.lagging_addresses.lock(), lagging_addresses.clone());
        if previous != lagging_addresses {
            self.update_members();
        }
    }

    /// Whether the replica of every endpoint is lagging.
    pub(crate) fn is_lagging(&self) -> bool {
        self.state.is_all_lagging.load(Relaxed)
    }

    /// Recomputes the balancer's members from DNS, the drain overrides and replica lag.
    pub(crate) fn update_members(&self) {
        let mut dns_cache = self.state.dns_cache.lock();
        let retained: HashMap<_, _> =
            self.iter_dns_names().filter_map(|name| dns_cache.remove_entry(name)).collect();
        *dns_cache = retained;
        drop(dns_cache);
        // The drain overrides are ignored if they would leave requests without an endpoint.
        let overrides = self.state.overrides.lock().clone();
        let members = self
            .list_undrained_members(&overrides)
            .or_else(|| self.list_undrained_members(&UpstreamOverrides::default()));
        let lagging_ids = self.get_lagging_endpoints();
        let mut balancer = self.state.balancer.lock();
        let members = members.unwrap_or_default();
        let previous_detectors: HashMap<_, _> = (balancer.iter_snapshots())
            .map(|status| (status.endpoint.id(), status.endpoint.get_server_detector()))
            .collect();
        for BalancerEndpoint { endpoint, .. } in &members {
            if let Some(previous) = previous_detectors.get(&endpoint.id()) {
                endpoint.get_server_detector().inherit_result(previous);
            }
        }
        balancer.set_endpoints(clock::now(), members);
        balancer.set_lagging(clock::now(), |endpoint| lagging_ids.contains(&endpoint.id()));
    }

    /// The ids of the endpoints whose replica is not fresh.
    fn get_lagging_endpoints(&self) -> HashSet<u64> {
        let dns_cache = self.state.dns_cache.lock();
        let endpoints =
            self.configured_endpoints.iter().filter(|configured| configured.is_lagging());
        let members = endpoints.flat_map(|configured| self.build_members(configured, &dns_cache));
        members.map(|member| member.endpoint.id()).collect()
    }

    /// Returns the members that `overrides` does not drain. Returns `None` if none would remain, or
    /// if a strict shard would lose one.
    pub(crate) fn list_undrained_members(
        &self,
        overrides: &UpstreamOverrides,
    ) -> Option<Vec<BalancerEndpoint<Endpoint>>> {
        let dns_cache = self.state.dns_cache.lock();
        let mut members = Vec::new();
        let mut total_count = 0;
        for configured in &self.configured_endpoints {
            for member in self.build_members(configured, &dns_cache) {
                total_count += 1;
                if overrides.find_drain(&configured.settings, member.endpoint.name()).is_none() {
                    members.push(member);
                }
            }
        }
        let is_strict = self.settings.shard.as_ref().is_some_and(|shard| shard.strict);
        (!members.is_empty() && (!is_strict || members.len() == total_count)).then_some(members)
    }

    /// Returns the endpoints that are out of rotation because of an override.
    pub(crate) fn list_drained_endpoints(&self) -> Vec<DrainedEndpoint> {
        let overrides = self.state.overrides.lock().clone();
        let has_drains =
            !overrides.drained_endpoints.is_empty() || !overrides.drained_zones.is_empty();
        if !has_drains || self.list_undrained_members(&overrides).is_none() {
            return Vec::new();
        }
        let dns_cache = self.state.dns_cache.lock();
        let mut drained = Vec::new();
        for configured in &self.configured_endpoints {
            for member in self.build_members(configured, &dns_cache) {
                let address = member.endpoint.name();
                if let Some(unset_action) = overrides.find_drain(&configured.settings, address) {
                    let zone = configured.settings.zone.as_ref().map(ToString::to_string);
                    drained.push(DrainedEndpoint { address: address.into(), zone, unset_action });
                }
            }
        }
        drained
    }

    /// Returns the valid targets of a zone drain.
    pub(crate) fn list_zone_names(&self) -> Vec<String> {
        let zones = self
            .configured_endpoints
            .iter()
            .filter_map(|configured| configured.settings.zone.as_ref());
        zones.map(ToString::to_string).collect()
    }

    /// Returns the valid targets of an endpoint drain: the configured and the resolved addresses.
    pub(crate) fn list_endpoint_addresses(&self) -> Vec<String> {
        let endpoints = self.configured_endpoints.iter().map(|configured| &configured.settings);
        let dns_cache = self.state.dns_cache.lock();
        let resolved =
            dns_cache.values().flat_map(AddressCache::addresses).map(ToString::to_string);
        endpoints
            .map(|endpoint| endpoint.address.host_address.to_string())
            .chain(resolved)
            .collect()
    }

    /// Returns the addresses that a drill's `target` selects. It is this upstream's name,
    /// `zone:NAME`, or an endpoint.
    pub(crate) fn resolve_fault_target(&self, target: &str) -> Vec<String> {
        let dns_cache = self.state.dns_cache.lock();
        let mut selected = Vec::new();
        for configured in &self.configured_endpoints {
            let config::EndpointConfig { address, zone, .. } = &configured.settings;
            let selects_all = self.name == target
                || address.host_address.to_string().eq_ignore_ascii_case(target)
                || zone.as_ref().is_some_and(|zone| target.strip_prefix("zone:") == Some(&zone.0));
            let members = self.build_members(configured, &dns_cache).into_iter();
            let addresses = members.map(|member| member.endpoint.name().to_owned());
            selected.extend(addresses.filter(|address| selects_all || address == target));
        }
        selected
    }

    /// Builds one balancer member for each address of `configured`.
    fn build_members(
        &self,
        configured: &ConfiguredEndpoint,
        dns_cache: &HashMap<HostAddress, AddressCache<Address>>,
    ) -> Vec<BalancerEndpoint<Endpoint>> {
        let config::EndpointConfig { address, zone, weight, standby, .. } = &configured.settings;
        let host_address = &address.host_address;
        let addresses = match host_address {
            HostAddress::Ip(address) => vec![(*address).into()],
            HostAddress::Unix(path) => vec![Address::Unix(path.clone())],
            // An unresolved name remains a member, so that its shard's keys are not reassigned.
            HostAddress::Dns(..) => {
                match dns_cache.get(host_address).map(AddressCache::addresses) {
                    None | Some([]) => vec![Address::Unresolved(host_address.to_string())],
                    Some(addresses) => addresses.to_vec(),
                }
            }
        };
        let has_single_address = addresses.len() == 1;
        let build_member = |address: Address| BalancerEndpoint {
            // A name with one address keeps its hash ring position when that address changes.
            identity: hash::hash_key(
                if has_single_address { host_address.to_string() } else { address.to_string() }
                    .as_bytes(),
            ),
            endpoint: Endpoint::new(
                &self.name,
                ConnectTarget {
                    address,
                    authority: host_address.to_authority(configured.tls.is_some()),
                    tls: configured.tls.clone(),
                    connect_timeout: self.settings.connect_timeout.0,
                },
            ),
            weight: weight.get().into(),
            zone: zone.as_ref().map(ToString::to_string),
            is_standby: *standby,
        };
        addresses.into_iter().map(build_member).collect()
    }
}
