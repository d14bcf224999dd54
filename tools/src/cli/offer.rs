//! The flags that say what a REQ or a REP offers.

use std::time::Duration;

use clap::Args;
use clap::builder::{PossibleValuesParser, TypedValueParser};
use rdma_cep::Config;
use rdma_cep::mad::{
    CmRetries, Kind, Mtu, Psn, QpType, Qpn, RetryCount, RnrTimer, ServiceId, TimeExponent, TooLong,
};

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

/// The timers that `listen` and `connect` share.
#[derive(Debug, Clone, Copy, Args)]
pub(crate) struct TimerArgs {
    /// The code of the wait that our QP's RNR NAKs ask for, from 1 for 10us to 31; 0 is 655ms
    #[arg(long, value_name = "N", default_value = "0", value_parser = |text: &str| fitting(text, RnrTimer::new))]
    min_rnr_timer: RnrTimer,
    /// When a slow --exec draws an MRA, as in 0s or 2s; `never` also withholds it from a peer that repeats itself
    #[arg(long, value_name = "TIME", default_value = "500ms", value_parser = parse_mra)]
    pub(crate) mra: Mra,
}

/// When to send an MRA.
#[derive(Debug, Clone, Copy)]
pub(crate) enum Mra {
    After(Duration),
    Never,
}

impl TimerArgs {
    pub(crate) fn apply(self, config: &mut Config) {
        config.min_rnr_timer = self.min_rnr_timer;
        if let Mra::Never = self.mra {
            config.service_timeout = None;
        }
    }
}

/// The timers that a REQ sets for both sides.
#[derive(Debug, Clone, Copy, Args)]
#[command(next_help_heading = "Timers, of which each N is 4.096us times two to that power")]
pub(crate) struct RequestTimerArgs {
    /// How long both QPs wait for an ACK [default: from the packet life]
    #[arg(long, value_name = "N", value_parser = parse_exponent)]
    pub(crate) ack_timeout: Option<TimeExponent>,
    /// How long a packet can live on the path [default: the path's, or 16]
    #[arg(long, value_name = "N", value_parser = parse_exponent)]
    pub(crate) packet_life: Option<TimeExponent>,
    /// How long either side may take to answer a CM message
    #[arg(long, value_name = "N", default_value = "20", value_parser = parse_exponent)]
    pub(crate) response_timeout: TimeExponent,
    /// How often a CM message is repeated
    #[arg(long, value_name = "COUNT", default_value = "15", value_parser = |text: &str| fitting(text, CmRetries::new))]
    pub(crate) max_cm_retries: CmRetries,
}

fn parse_exponent(text: &str) -> Result<TimeExponent, String> {
    fitting(text, TimeExponent::new)
}

fn parse_mra(text: &str) -> Result<Mra, &'static str> {
    match text {
        "never" => Ok(Mra::Never),
        time => humantime::parse_duration(time)
            .map(Mra::After)
            .or(Err("write a time, as in 2s, or `never`")),
    }
}

pub(crate) fn parse_qpn(text: &str) -> Result<Qpn, String> {
    Some(fitting(text, Qpn::new)?).filter(|qpn| qpn.is_connectable()).ok_or(Qpn::CONNECTABLE.into())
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
pub(crate) fn fitting<N: TryFrom<u64>, T, E: ToString>(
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
