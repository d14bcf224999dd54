//! Reading another adapter's limits from the output of `ibv_devinfo -v`, as people paste it.

use rdma_cep::mad::Mtu;

use super::description::{Limit, Limits};

/// What the device takes over from another adapter.
#[derive(Debug, Clone, Default)]
pub struct Likeness {
    /// Its limits. Those that the text lacks are the device's own.
    pub limits: Limits,
    /// Its port's active MTU.
    pub mtu: Option<Mtu>,
    /// What the user should know: which adapter was taken, and what cannot be imitated.
    pub remarks: Vec<String>,
}

/// Each `name: value` of a line, whatever a prompt, a quotation or a log has put before it.
fn field_of(line: &str) -> Option<(String, &str)> {
    let (before, value) = line
        .match_indices(':')
        .map(|(at, _)| (&line[..at], line[at + 1..].trim()))
        .find(|(before, _)| {
            let name = last_word(before);
            OTHER_FIELDS.contains(&&*name) || Limit::ALL.iter().any(|limit| limit.name() == name)
        })?;
    Some((last_word(before), value))
}

const OTHER_FIELDS: [&str; 7] =
    ["hca_id", "port", "active_mtu", "link_layer", "transport", "phys_port_cnt", "state"];

fn last_word(text: &str) -> String {
    // Markdown's escapes put a backslash before each underscore.
    let text = text.trim_end().replace("\\_", "_");
    text.rsplit(|it: char| !it.is_ascii_alphanumeric() && it != '_')
        .next()
        .unwrap_or_default()
        .to_ascii_lowercase()
}

/// The number of a value such as `32`, `0xff`, `1024 (3)` or, where `is_named`, `ATOMIC_HCA (1)`.
fn number_of(value: &str, is_named: bool) -> Option<u64> {
    let value = if is_named { value.split_once('(')?.1 } else { value };
    let word = value.split(|it: char| it.is_whitespace() || "()`\"'".contains(it)).next()?;
    word.strip_prefix("0x")
        .map_or_else(|| word.parse().ok(), |hex| u64::from_str_radix(hex, 16).ok())
}

impl Likeness {
    /// Reads the first port of the first adapter in `text`.
    pub fn read(text: &str) -> Result<Self, String> {
        let fields: Vec<_> = text.split(['\n', '\r']).filter_map(field_of).collect();
        let adapters: Vec<_> =
            fields.iter().enumerate().filter(|(_, (name, _))| name == "hca_id").collect();
        let mut likeness = Self::default();
        if let [(_, (_, first)), _, ..] = adapters[..] {
            let first = first.escape_debug();
            likeness.remarks.push(format!(
                "there are {} adapters, and this takes the first, {first}",
                adapters.len()
            ));
        }
        let fields = &fields[..adapters.get(1).map_or(fields.len(), |(at, _)| *at)];
        // The first of each name belongs to the first port.
        let find =
            |wanted: &str| fields.iter().find(|(name, _)| name == wanted).map(|(_, value)| *value);
        let bad = |name: &str, value: &str| {
            format!(
                "{name} is {value:?}, which is no number that an adapter gives: paste the line again"
            )
        };
        let mut count = 0;
        for (limit, value) in
            Limit::ALL.into_iter().filter_map(|limit| Some((limit, find(limit.name())?)))
        {
            let number = number_of(value, limit == Limit::Atomics)
                .ok_or_else(|| bad(limit.name(), value))?;
            // Some adapters give 0 for the SGEs of a READ where their general limit holds.
            if number > 0 || limit != Limit::ReadSges {
                likeness.limits[limit] = number.min(limit.most());
            }
            if number > limit.most() {
                likeness
                    .remarks
                    .push(format!("{limit} is {number}, and this device gives {}", limit.most()));
            }
            count += 1;
        }
        if let Some(value) = find("active_mtu") {
            let mtu = number_of(value, false).and_then(|bytes| Mtu::of_bytes(bytes as usize));
            likeness.mtu = Some(mtu.ok_or_else(|| bad("active_mtu", value))?);
        } else if count == 0 {
            return Err("it has none of an adapter's limits, such as max_sge: give the output of `ibv_devinfo -v`".into());
        }
        for (name, own) in [
            ("transport", "InfiniBand"),
            ("link_layer", "Ethernet"),
            ("phys_port_cnt", "1"),
            ("state", "PORT_ACTIVE"),
        ] {
            let value = find(name).and_then(|value| value.split_whitespace().next());
            if let Some(value) = value.filter(|value| !value.eq_ignore_ascii_case(own)) {
                likeness.remarks.push(format!(
                    "{name} is {}, and this device's stays {own}",
                    value.escape_debug()
                ));
            }
        }
        Ok(likeness)
    }
}
