//! The order in which findings are reported.

use std::collections::BTreeSet;

use super::{Cause, Finding};

/// Sorts `items` by the rank of their causes. An upstream that still responds precedes a failing
/// critical route only if that route uses it.
pub fn sort_by_rank<T>(items: &mut [T], get_finding: impl Fn(&T) -> &Finding) {
    let findings = items.iter().map(&get_finding);
    let critical_upstreams: BTreeSet<_> = findings
        .filter(|finding| finding.cause == Cause::CriticalRouteFailing)
        .flat_map(|finding| finding.upstream_names.iter().cloned())
        .collect();
    items.sort_by_key(|item| {
        let Finding { cause, subject, .. } = get_finding(item);
        let is_unrelated = (Cause::EndpointsLost..Cause::CriticalRouteFailing).contains(cause)
            && !critical_upstreams.contains(subject);
        match is_unrelated {
            true => (Cause::CriticalRouteFailing, Some(*cause)),
            false => (*cause, None),
        }
    });
}
