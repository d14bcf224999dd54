//! Objects that have ended, and pile up undestroyed.
//!
//! A program may well end a thousand connections, and only then destroy them all, or just exit. So
//! what counts is the number of *rounds*: how often it has made a new object and left another ended one.

use std::collections::{BTreeMap, HashMap};
use std::time::Duration;

use super::callers::Caller;
use super::finding::Kind;
use super::report::Report;

/// A pile of this many rounds is a leak, if it stays for `GRACE` or until its process leaves.
const ROUNDS: usize = 16;
const GRACE: Duration = Duration::from_secs(5);

/// An ID by its host and its key, or a QP by its number.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub(super) enum Object {
    Id(u8, u32),
    Qp(u32),
}

impl Object {
    fn kind(self) -> &'static str {
        if let Self::Id(..) = self {
            "IDs whose connections have ended"
        } else {
            "QPs in the error state"
        }
    }
}

/// One process's objects of one kind.
#[derive(Default)]
struct Pile {
    alive: usize,
    round: u64,
    /// For each round, how many of the objects that ended in it are left, when the first did, and who had made it.
    ended: BTreeMap<u64, (usize, Duration, Caller)>,
}

#[derive(Default)]
pub(super) struct Leaks {
    /// Each object's maker, and the round in which it ended.
    objects: HashMap<Object, (Caller, Option<u64>)>,
    piles: HashMap<(i32, &'static str), Pile>,
}

impl Leaks {
    pub(super) fn begin(&mut self, object: Object, maker: Caller) {
        let pile = self.piles.entry((maker.pid, object.kind())).or_default();
        (pile.alive, pile.round) = (pile.alive + 1, pile.round + 1);
        self.objects.insert(object, (maker, None));
    }

    pub(super) fn maker(&self, object: Object) -> Option<&Caller> {
        self.objects.get(&object).map(|(maker, _)| maker)
    }

    pub(super) fn end(&mut self, now: Duration, object: Object) {
        if let Some((maker, ended @ None)) = self.objects.get_mut(&object) {
            let pile =
                self.piles.get_mut(&(maker.pid, object.kind())).expect("an object has its pile");
            pile.ended.entry(pile.round).or_insert_with(|| (0, now, maker.clone())).0 += 1;
            *ended = Some(pile.round);
        }
    }

    /// The object is destroyed, or if `is_kept`, is put to use again.
    pub(super) fn clear(&mut self, object: Object, is_kept: bool) {
        let Some((maker, ended)) = self.objects.get_mut(&object) else { return };
        let key = (maker.pid, object.kind());
        let pile = self.piles.get_mut(&key).expect("an object has its pile");
        if let Some(round) = ended.take()
            && let Some((count @ 2.., since, maker)) = pile.ended.remove(&round)
        {
            pile.ended.insert(round, (count - 1, since, maker));
        }
        if !is_kept {
            self.objects.remove(&object);
            pile.alive -= 1;
            if pile.alive == 0 {
                self.piles.remove(&key);
            }
        }
    }

    pub(super) fn has_piles(&self) -> bool {
        self.piles.values().any(|pile| pile.ended.len() >= ROUNDS)
    }

    /// Reports the piles that have stayed, and those of the process that is `leaving`.
    pub(super) fn check(&self, now: Duration, leaving: Option<i32>, report: &mut Report) {
        for (&(pid, kind), pile) in &self.piles {
            if let Some((_, since, maker)) = pile.ended.values().nth(ROUNDS - 1)
                && (leaving == Some(pid) || *since + GRACE <= now)
            {
                let count: usize = pile.ended.values().map(|(count, ..)| count).sum();
                let what =
                    format!("The process keeps {count} {kind}, and has gone on making new ones.");
                report.add(Kind::Leak, &what, "One was made", maker);
            }
        }
    }
}
