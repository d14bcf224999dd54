//! Captures and hex dumps: opening them, reading them, `cepctl decode` and `cepctl encode`.

pub(crate) mod decode;
pub(crate) mod encode;
mod from_json;
pub(crate) mod input;
pub(crate) mod read;
pub(crate) mod services;
