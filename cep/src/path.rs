//! Finding paths on InfiniBand, where only the subnet administrator (SA) knows them.

mod cache;
mod client;

pub use client::PathClient;

use rdma_mad::sa::PathRecord;

/// The record of a query. Whoever wants the same shares that query and its answer.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct Wanted([u8; 64]);

impl Wanted {
    /// Keeps only the fields that the SA is asked about.
    fn new(record: &PathRecord) -> Self {
        let mut wanted =
            PathRecord::between(record.local_gid(), record.remote_gid(), record.pkey());
        wanted.set_service_id(record.service_id()).set_traffic_class(record.traffic_class());
        Self(*wanted.as_bytes())
    }

    fn record(&self) -> &PathRecord {
        PathRecord::from_bytes(&self.0)
    }
}
