//! The rule by which peers share a limited resource.

/// Whether a peer that holds `held` of the `used` places may take another, out of `limit`.
///
/// It may hold less than eight times what is free. One peer so stops at eight ninths, a second at
/// eight ninths of the rest, and a peer that holds nothing gets in while any place is free.
pub(crate) fn has_room(held: usize, used: usize, limit: usize) -> bool {
    held.min(used) < limit.saturating_sub(used).saturating_mul(8)
}
