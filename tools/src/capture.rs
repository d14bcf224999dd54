//! Captures and hex dumps: opening them, reading them, and `cepctl decode`.

pub(crate) mod decode;
pub(crate) mod input;
pub(crate) mod read;
