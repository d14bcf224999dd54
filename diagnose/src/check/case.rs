//! What a case is.

use std::pin::Pin;

use super::probe::{Halt, Probe};

pub(super) type Task<'a, T> = Pin<Box<dyn Future<Output = T> + 'a>>;

/// One test of another CM.
#[derive(Debug)]
pub struct Case {
    /// What `--case` takes.
    pub name: &'static str,
    /// What is expected, in words.
    pub rule: &'static str,
    pub(super) run: fn(&mut Probe) -> Task<'_, Result<(), Halt>>,
}

macro_rules! cases {
    ($($name:ident: $rule:literal,)*) => {
        /// The cases, in the order in which to run them.
        pub(super) const CASES: &[Case] = &[$(Case { name: stringify!($name), rule: $rule, run: |probe| Box::pin($name(probe)) },)*];
    };
}
pub(super) use cases;
