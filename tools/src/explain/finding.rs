//! Something that was wrong with a connection.

#[derive(Clone)]
pub(crate) struct Finding {
    /// What scripts match on.
    pub(crate) name: &'static str,
    pub(crate) words: String,
}
