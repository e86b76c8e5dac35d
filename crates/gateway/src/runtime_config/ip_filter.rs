//! IP deny lists and allow lists.

use std::net::{IpAddr, Ipv4Addr};
use std::path::PathBuf;
use std::sync::Arc;

use super::RuntimeConfigBuilder;
use crate::config::{Diagnostic, IpNetwork, SpannedValue};

/// Allows an address that is not in the deny list, and is in the allow list if there is one.
pub(crate) struct IpFilter {
    deny: Option<IpList>,
    allow: Option<IpList>,
}

struct IpList {
    inline: IpRangeSet,
    /// Shared by all lists that reference the same file.
    file: Option<Arc<IpRangeSet>>,
}

/// The entries of a list in the config, and the file with its additional entries.
pub(super) struct IpListSource<'a> {
    pub networks: &'a [IpNetwork],
    pub file: Option<&'a SpannedValue<PathBuf>>,
}

/// An inclusive range of addresses, as integers.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
struct AddressRange<T> {
    first: T,
    last: T,
}

#[derive(Debug, thiserror::Error)]
enum ListEntryError {
    #[error("`;` may start a comment or end a CSV field: use `#`, or remove it")]
    LeadingSemicolon,
    #[error("this is a netmask: write the range in CIDR notation, such as 10.0.0.0/8")]
    Netmask,
    #[error("this is not an IP address or a CIDR range")]
    InvalidAddress,
}

impl IpFilter {
    pub(super) fn build(
        deny: IpListSource<'_>,
        allow: IpListSource<'_>,
        builder: &mut RuntimeConfigBuilder<'_>,
    ) -> Result<Self, Diagnostic> {
        Ok(Self { deny: IpList::build(deny, builder)?, allow: IpList::build(allow, builder)? })
    }

    pub(crate) fn allows_all(&self) -> bool {
        self.deny.is_none() && self.allow.is_none()
    }

    pub(crate) fn has_empty_allow_list(&self) -> bool {
        self.allow.as_ref().is_some_and(|list| {
            list.inline.is_empty() && list.file.as_ref().is_none_or(|ranges| ranges.is_empty())
        })
    }

    pub(crate) fn allows_address(&self, address: IpAddr) -> bool {
        !self.deny.as_ref().is_some_and(|list| list.contains(address))
            && self.allow.as_ref().is_none_or(|list| list.contains(address))
    }
}

impl IpList {
    fn build(
        source: IpListSource<'_>,
        builder: &mut RuntimeConfigBuilder<'_>,
    ) -> Result<Option<Self>, Diagnostic> {
        let file = source.file.map(|file| IpRangeSet::read_file(file, builder)).transpose()?;
        let is_configured = file.is_some() || !source.networks.is_empty();
        Ok(is_configured.then(|| Self { inline: source.networks.iter().copied().collect(), file }))
    }

    fn contains(&self, address: IpAddr) -> bool {
        self.inline.contains(address)
            || self.file.as_ref().is_some_and(|ranges| ranges.contains(address))
    }
}

/// A set of IP addresses.
///
/// Invariant: the ranges are sorted and disjoint, so a lookup is one binary search.
#[derive(Default)]
pub(crate) struct IpRangeSet {
    v4: Vec<AddressRange<u32>>,
    v6: Vec<AddressRange<u128>>,
}

impl IpRangeSet {
    fn read_file(
        file: &SpannedValue<PathBuf>,
        builder: &mut RuntimeConfigBuilder<'_>,
    ) -> Result<Arc<Self>, Diagnostic> {
        if let Some(cached) = builder.ip_lists_by_path.get(&**file) {
            return Ok(cached.clone());
        }
        let path = builder.watch_file(file);
        let help = "keep only addresses and ranges, and put `#` before a title or a comment";
        let build_diagnostic =
            |detail: String| file.to_diagnostic(format!("{}{detail}", path.display()), help);
        let text = seawall_text::read_file(&path, seawall_text::MAX_LIST_BYTES)
            .map_err(|error| build_diagnostic(format!(": {error}")))?;
        let ranges = Arc::new(
            Self::parse_list(&text).map_err(|error| build_diagnostic(format!(":{error}")))?,
        );
        builder.ip_lists_by_path.insert(file.to_path_buf(), ranges.clone());
        Ok(ranges)
    }

    /// An error starts with its line number.
    pub(crate) fn parse_list(text: &str) -> Result<Self, String> {
        let parse_entry = |(line_number, entry)| {
            parse_network(entry).map_err(|error| format!("{line_number}: {error}"))
        };
        parse_entries(text).map(parse_entry).collect()
    }

    fn is_empty(&self) -> bool {
        self.v4.is_empty() && self.v6.is_empty()
    }

    pub(crate) fn contains(&self, address: IpAddr) -> bool {
        fn search_ranges<T: Ord + Copy>(ranges: &[AddressRange<T>], address: T) -> bool {
            let candidate = ranges.get(ranges.partition_point(|range| range.last < address));
            candidate.is_some_and(|range| range.first <= address)
        }
        match address {
            IpAddr::V4(address) => search_ranges(&self.v4, address.to_bits()),
            IpAddr::V6(address) => search_ranges(&self.v6, address.to_bits()),
        }
    }
}

/// Returns the entries in `text` with their line numbers. Published lists start comments with `#`
/// or `; `.
fn parse_entries(text: &str) -> impl Iterator<Item = (usize, &str)> {
    seawall_text::list::parse_lines(text).flat_map(|(line_number, line)| {
        let mut fields = line.split('#').next().unwrap_or_default().split(';');
        let first_field = fields.next();
        let other_fields = fields.take_while(|field| split_tokens(field).all(resembles_address));
        let tokens = first_field.into_iter().chain(other_fields).flat_map(split_tokens);
        tokens.map(move |token| (line_number, if line.starts_with(';') { line } else { token }))
    })
}

/// Also accepts a malformed IPv4 address, so that a typo in a semicolon-separated list is reported
/// instead of turning the rest of its line into a comment.
fn resembles_address(token: &str) -> bool {
    let is_dotted = token.starts_with(|character: char| character.is_ascii_digit())
        && token.split('.').count() > 3;
    is_dotted || token.parse::<IpNetwork>().is_ok()
}

fn parse_network(token: &str) -> Result<IpNetwork, ListEntryError> {
    match token.parse::<Ipv4Addr>().map(|address| address.octets()) {
        _ if token.starts_with(';') => Err(ListEntryError::LeadingSemicolon),
        Ok([255, .., ..=254]) => Err(ListEntryError::Netmask),
        _ => token.parse().or(Err(ListEntryError::InvalidAddress)),
    }
}

fn split_tokens(text: &str) -> impl Iterator<Item = &str> {
    text.split(|character: char| character.is_whitespace() || matches!(character, ',' | '"'))
        .filter(|token| !token.is_empty())
}

impl FromIterator<IpNetwork> for IpRangeSet {
    fn from_iter<I: IntoIterator<Item = IpNetwork>>(networks: I) -> Self {
        fn merge_overlapping<T: Ord + Copy>(ranges: &mut Vec<AddressRange<T>>) {
            ranges.sort_unstable();
            ranges.dedup_by(|next, merged| {
                let overlaps = next.first <= merged.last;
                if overlaps {
                    merged.last = merged.last.max(next.last);
                }
                overlaps
            });
            ranges.shrink_to_fit();
        }
        let mut ranges = Self::default();
        for IpNetwork(network) in networks {
            match network {
                ipnet::IpNet::V4(network) => ranges.v4.push(AddressRange {
                    first: network.network().to_bits(),
                    last: network.broadcast().to_bits(),
                }),
                ipnet::IpNet::V6(network) => ranges.v6.push(AddressRange {
                    first: network.network().to_bits(),
                    last: network.broadcast().to_bits(),
                }),
            }
        }
        merge_overlapping(&mut ranges.v4);
        merge_overlapping(&mut ranges.v6);
        ranges
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn merged_ranges_contain_exactly_the_addresses_of_their_networks() {
        let mut rng = fastrand::Rng::with_seed(1);
        for _ in 0..200 {
            let mut random_address = || IpAddr::from([10, 0, 0, rng.u8(..)]);
            let networks: Vec<_> =
                (26..=32).map(|bits| ipnet::IpNet::new(random_address(), bits).unwrap()).collect();
            let ranges: IpRangeSet = networks.iter().copied().map(IpNetwork).collect();
            for address in (0..=255).map(|last| IpAddr::from([10, 0, 0, last])) {
                assert_eq!(
                    ranges.contains(address),
                    networks.iter().any(|network| network.contains(&address))
                );
            }
        }
    }
}
