//! Something that was wrong with a connection.

#[derive(Clone)]
pub(super) struct Finding {
    /// What scripts match on.
    pub(super) name: &'static str,
    pub(super) words: String,
}
