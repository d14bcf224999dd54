//! The flags that say what a REQ or a REP offers.

use clap::Args;
use clap::builder::{PossibleValuesParser, TypedValueParser};
use rdma_cep::mad::{Kind, Mtu, Psn, QpType, RetryCount, ServiceId, TooLong};

use super::Misuse;

#[derive(Debug, Args)]
pub(crate) struct PdataArgs {
    /// Private data to send, as text
    #[arg(long, value_name = "TEXT", conflicts_with = "pdata_hex")]
    pdata: Option<String>,
    /// Private data to send, in hex
    #[arg(long, value_name = "HEX", value_parser = parse_hex)]
    pdata_hex: Option<Box<[u8]>>,
}

impl PdataArgs {
    /// The private data, if it fits the `limit` of a `kind` of message.
    pub(crate) fn bytes(&self, kind: Kind, limit: usize) -> Result<Vec<u8>, Misuse> {
        let text = self.pdata.as_ref().map(String::as_bytes);
        let bytes = text.or(self.pdata_hex.as_deref()).unwrap_or_default();
        TooLong::check_pdata(kind, bytes, limit).map_err(|error| Misuse(error.to_string()))?;
        Ok(bytes.to_vec())
    }
}

#[derive(Debug, Clone, Copy, Args)]
pub(crate) struct QpArgs {
    /// The first PSN that our QP expects [default: random]
    #[arg(long, value_name = "N", value_parser = |text: &str| fitting(text, Psn::new))]
    pub(crate) psn: Option<Psn>,
    /// How many reads and atomics we want outstanding
    #[arg(long, value_name = "N", default_value_t = 16)]
    pub(crate) initiator_depth: u8,
    /// How many reads and atomics we can serve at once
    #[arg(long, value_name = "N", default_value_t = 16)]
    pub(crate) responder_resources: u8,
    /// The RNR retry count of the peer's QP
    #[arg(long, value_name = "N", default_value = "7", value_parser = parse_retries)]
    pub(crate) rnr_retry_count: RetryCount,
    /// The path MTU in bytes; a listener rejects a larger one [default: the path's, or 1024]
    #[arg(long, value_name = "N", value_parser = parse_mtu)]
    pub(crate) mtu: Option<Mtu>,
    /// The type of QP; a listener rejects any other [default: rc, or for a listener any]
    #[arg(long, ignore_case = true, value_parser = PossibleValuesParser::new(["rc", "uc", "xrc"]).map(qp_type))]
    pub(crate) qp_type: Option<QpType>,
    /// A raw service ID, in place of the port's
    #[arg(long, value_name = "N", value_parser = |text: &str| parse_number(text).map(ServiceId::new))]
    pub(crate) service_id: Option<ServiceId>,
}

fn qp_type(name: String) -> QpType {
    match &*name.to_lowercase() {
        "uc" => QpType::Uc,
        "xrc" => QpType::Xrc,
        _ => QpType::Rc,
    }
}

pub(crate) fn parse_number(text: &str) -> Result<u64, String> {
    let number =
        text.strip_prefix("0x").map_or_else(|| text.parse(), |hex| u64::from_str_radix(hex, 16));
    number.map_err(|error| error.to_string())
}

/// A number in decimal or hex, if `new` takes it.
pub(super) fn fitting<N: TryFrom<u64>, T, E: ToString>(
    text: &str,
    new: fn(N) -> Result<T, E>,
) -> Result<T, String> {
    new(parse_number(text)?.try_into().or(Err("it is too large"))?)
        .map_err(|error| error.to_string())
}

pub(super) fn parse_retries(text: &str) -> Result<RetryCount, String> {
    fitting(text, RetryCount::new)
}

fn parse_mtu(text: &str) -> Result<Mtu, &'static str> {
    text.parse().ok().and_then(Mtu::of_bytes).ok_or("use 256, 512, 1024, 2048 or 4096")
}

pub(crate) fn parse_hex(text: &str) -> Result<Box<[u8]>, &'static str> {
    let digits = text.replace([' ', ':'], "");
    const_hex::decode(digits)
        .map(Vec::into)
        .or(Err("write two hex digits for each byte, as in 00ff41"))
}
