//! What the manager allocates, counted by the allocator. One test, so that nothing else is counted.

use std::alloc::System;

use rdma_cep_tests::cycles::Cycles;
use stats_alloc::{INSTRUMENTED_SYSTEM, Region, StatsAlloc};

#[global_allocator]
static HEAP: &StatsAlloc<System> = &INSTRUMENTED_SYSTEM;

fn allocations(work: impl FnOnce()) -> usize {
    let region = Region::new(HEAP);
    work();
    region.change().allocations + region.change().reallocations
}

#[test]
fn steady_cycles_allocate_nothing_and_closed_connections_are_reused() {
    let mut cycles = Cycles::default();
    let batches = 100_000usize.div_ceil(Cycles::BATCH);
    let mut open = Vec::with_capacity(batches);
    open.extend((0..batches).map(|_| cycles.open()));
    assert!(!cycles.has_timers(), "idle connections must cause no wake-ups");

    let mut turn_over = || {
        open.drain(..).for_each(|cids| cycles.close(cids));
        cycles.run(600_000);
        open.extend((0..batches).map(|_| cycles.open()));
    };
    // The tables grow until they have room for timewait as well.
    turn_over();
    turn_over();
    assert_eq!(allocations(turn_over), 0);
}
