//! The path queries of a capture that came to nothing.

use std::collections::BTreeMap;

use rdma_cep::mad::sa::{SaMad, SaStatus};
use rdma_cep::mad::{Gid, PKey};

use crate::output::text;

const MAX_PATHS: usize = 4096;
const MAX_SHOWN: usize = 20;

type Ends = (Gid, Gid, PKey);

struct Asking {
    first_frame: u64,
    queries: u64,
    answer: Option<SaStatus>,
}

/// A path is forgotten as soon as it is found.
#[derive(Default)]
pub(super) struct PathQueries {
    open: BTreeMap<Ends, Asking>,
    /// A failed answer need not repeat what was asked.
    by_tid: BTreeMap<u32, Ends>,
}

impl PathQueries {
    pub(super) fn take(&mut self, frame: u64, mad: &SaMad) {
        let Some(record) = mad.path_record() else { return };
        if mad.is_response() {
            let Some(ends) = self.by_tid.remove(&(mad.tid() as u32)) else { return };
            match mad.status() {
                SaStatus::SUCCESS => _ = self.open.remove(&ends),
                status => _ = self.open.entry(ends).and_modify(|it| it.answer = Some(status)),
            }
        } else if self.open.len() < MAX_PATHS {
            if self.by_tid.len() >= MAX_PATHS {
                self.by_tid.pop_first();
            }
            let ends = (record.local_gid(), record.remote_gid(), record.pkey());
            self.by_tid.insert(mad.tid() as u32, ends);
            let new = Asking { first_frame: frame, queries: 0, answer: None };
            self.open.entry(ends).or_insert(new).queries += 1;
        }
    }

    /// The frame of each one's first query, and what became of it.
    pub(super) fn failures(&self) -> impl Iterator<Item = (u64, String)> {
        self.open.iter().take(MAX_SHOWN).map(|((from, to, pkey), asking)| {
            let path = format!("path from {from} to {to} in partition {pkey}");
            let words = match asking.answer {
                Some(SaStatus::NO_RECORDS) => format!(
                    "The subnet administrator has no {path}: check the GID, the peer's link, and the partition's members."
                ),
                Some(status) => format!("The subnet administrator refused the {path}, with status {status}."),
                None => format!(
                    "The {path} was asked for {}, and the capture has no answer: check that a subnet manager runs.",
                    text::count(asking.queries, "time")
                ),
            };
            (asking.first_frame, words)
        })
    }
}
