//! The manager's containers. Each keeps its fields to itself, and states its invariant.
//!
//! What the tables hold of a CEP, its [`footprint`], follows from its machine alone. So after each
//! step the manager hands each table the change in that, in `update`, and nothing else has to
//! remember to add or remove an entry.
//!
//! Debug builds assert what each operation relies on. On the simulated network they also `audit`
//! every table after every step, which is how the random tests check the invariants.

pub(crate) mod ceps;
mod comm_ids;
pub(crate) mod events;
pub(crate) mod footprint;
mod index;
pub(crate) mod listeners;
pub(crate) mod outbox;
pub(crate) mod peers;
mod queue;
pub(crate) mod round_trip;
pub(crate) mod timers;
pub(crate) mod watches;
pub(crate) mod windows;

/// Frees the vacant places after the last entry, and gives a number that every entry's index is below.
fn shrink_slab<T>(slab: &mut slab::Slab<T>) -> usize {
    // Unlike `shrink_to_fit`, this always has the lowest places used next. It may move nothing.
    slab.compact(|_, _, _| false);
    slab.capacity()
}
