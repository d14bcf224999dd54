//! The services that run over the CM: telling which one a connection is for, and reading its
//! private data. The module `table` describes them.

mod description;
mod table;

use std::net::IpAddr;

use rdma_cep::mad::{Kind, Mad, Message, RejectReason};

pub(crate) use self::description::Service;
use self::description::{Field, Form};
use self::table::SERVICES;

#[derive(Clone, Copy)]
pub(crate) struct Recognised {
    pub(crate) service: &'static Service,
    /// Only the port speaks for it.
    pub(crate) is_guess: bool,
}

pub(crate) enum FieldValue {
    Number(u64),
    Text(String),
}

impl std::fmt::Display for FieldValue {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        match self {
            Self::Number(number) => write!(f, "{number}"),
            Self::Text(text) => f.write_str(text),
        }
    }
}

/// What the application sent, less a request's IP CM header.
fn data(mad: &Mad) -> &[u8] {
    mad.ip_pdata().map_or(mad.pdata(), |(_, data)| data)
}

/// A NID's upper half is its network's type and number, and its lower half an address.
fn nid(number: u64) -> String {
    let ip = std::net::Ipv4Addr::from(number as u32);
    match (number >> 48, number >> 32 & 0xffff) {
        (5, 0) => format!("{ip}@o2ib"),
        (5, network) => format!("{ip}@o2ib{network}"),
        _ => format!("{number:016x}"),
    }
}

/// The short name of each known service.
pub fn names() -> impl Iterator<Item = &'static str> {
    SERVICES.iter().map(|service| service.name)
}

/// The service of a REQ, a REP or a REJ. `so_far` is what the connection's earlier messages gave.
pub(crate) fn recognise(mad: &Mad, so_far: Option<Recognised>) -> Option<Recognised> {
    if so_far.is_some_and(|it| !it.is_guess)
        || !matches!(mad.kind(), Kind::Req | Kind::Rep | Kind::Rej)
    {
        return so_far;
    }
    let port = mad.requested_service().and_then(|service| service.port());
    let marked = SERVICES.iter().find(|service| (service.marks)(mad, data(mad)));
    let by_port = || SERVICES.iter().find(|it| port.is_some_and(|port| it.ports.contains(&port)));
    let guess = || by_port().map(|service| Recognised { service, is_guess: true });
    marked.map(|service| Recognised { service, is_guess: false }).or(so_far).or_else(guess)
}

impl Service {
    /// The fields of a message's private data. A CM's own REJ has none.
    pub(crate) fn fields(&self, mad: &Mad) -> Vec<(&'static str, FieldValue)> {
        let layout = match mad.message() {
            Message::Req(_) => self.request,
            Message::Rep(_) => self.reply,
            Message::Rej(rej) if rej.reason() == RejectReason::CONSUMER => self.refusal,
            _ => &[],
        };
        let read = |field: &Field| {
            let bytes = data(mad).get(field.offset..field.offset + field.size)?;
            let shift = |sum: u64, byte: &u8| sum << 8 | u64::from(*byte);
            let (little, big) = (bytes.iter().rfold(0, shift), bytes.iter().fold(0, shift));
            let number = if self.is_little_endian { little } else { big };
            let value = match field.form {
                Form::Number => FieldValue::Number(number),
                Form::Nid => FieldValue::Text(nid(number)),
                Form::HostNumber => FieldValue::Number(little.min(big)),
                Form::Kib => FieldValue::Number((big + 1) * 1024),
                Form::Id if self.is_little_endian => {
                    FieldValue::Text(format!("{number:00$x}", 2 * field.size))
                }
                Form::Id => FieldValue::Text(const_hex::encode(bytes)),
                Form::Address => FieldValue::Text(match <[u8; 4]>::try_from(bytes) {
                    Ok(v4) => IpAddr::from(v4).to_string(),
                    Err(_) => IpAddr::from(<[u8; 16]>::try_from(bytes).ok()?).to_string(),
                }),
            };
            Some((field.name, value))
        };
        layout.iter().filter_map(read).collect()
    }

    /// Why the service refused, with the values of the `request` that it held against it.
    pub(crate) fn why_refused(&self, request: Option<&Mad>, rej: &Mad) -> Option<String> {
        let (_, FieldValue::Number(number)) =
            self.fields(rej).into_iter().find(|it| it.0 == "reason")?
        else {
            return None;
        };
        let &(_, words, about) = self.reasons.iter().find(|(known, ..)| *known == number)?;
        let offered = request.map(|request| self.fields(request)).unwrap_or_default();
        let offered = offered.iter().filter(|(name, _)| about.contains(name));
        let values: Vec<_> = offered.map(|(name, value)| format!("{name} {value}")).collect();
        let number = if number < 0x100 { number.to_string() } else { format!("{number:#x}") };
        Some(match values.is_empty() {
            true => format!("{number}, {words}"),
            false => format!("{number}, {words}; the request has {}", values.join(" and ")),
        })
    }
}

pub(crate) fn to_json(fields: &[(&'static str, FieldValue)]) -> serde_json::Value {
    let value = |value: &FieldValue| match value {
        FieldValue::Number(number) => serde_json::Value::from(*number),
        bytes => bytes.to_string().into(),
    };
    fields.iter().map(|(name, field)| (name.to_string(), value(field))).collect()
}

pub(crate) fn to_words(fields: &[(&'static str, FieldValue)]) -> String {
    fields.iter().map(|(name, value)| format!("{name} {value}")).collect::<Vec<_>>().join(", ")
}
