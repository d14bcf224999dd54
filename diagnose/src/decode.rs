//! Writing every field of each message, as text or as JSON.

use std::collections::HashMap;
use std::fmt::{self, Write as _};
use std::io::{self, Write};

use rdma_cep::mad::{CommId, IpCmError, Kind, Mad, Rej, Value};

use crate::capture::{Address, Content, Icrc, Item, Seen};
use crate::encode::from_json;
use crate::output::json::Object;
use crate::output::text;
use crate::services::{self, Recognised};

/// How messages are written.
#[derive(Debug, Clone, Copy, Default)]
pub enum Format {
    /// For people, with InfiniBand's path queries.
    #[default]
    Text,
    /// One object a line, each a CM message.
    Json,
    /// The same, and path queries too.
    JsonWithPaths,
}

/// Writes the items of one capture, in order.
#[derive(Default)]
pub struct Decoder {
    format: Format,
    requests: Requests,
    text: String,
}

impl Decoder {
    /// A decoder that has seen no request yet.
    pub fn new(format: Format) -> Self {
        Self { format, ..Self::default() }
    }

    /// Writes `item`, if it is a message. For one that any CM would drop, it gives a warning instead.
    pub fn write(
        &mut self,
        item: &Item<'_>,
        output: &mut impl Write,
    ) -> io::Result<Option<String>> {
        let Self { format, requests, text } = self;
        text.clear();
        match (&item.content, format) {
            (Content::Message(seen), Format::Text) => {
                plain(item, seen, requests.service_of(item, seen.mad), text)
                    .map_err(io::Error::other)?;
            }
            (Content::Message(seen), _) => {
                json(item, seen, requests.service_of(item, seen.mad)).write(output)?
            }
            (Content::Administration(seen), Format::Text) => {
                plain_heading(item, "SA", seen, text).map_err(io::Error::other)?;
                field(text, 2, "tid", Value::LongId(seen.mad.tid()));
                seen.mad.for_each_field(|name, value| field(text, 2, name, value));
                text.push('\n');
            }
            (Content::Administration(seen), Format::JsonWithPaths) => {
                let mut object = json_heading(item, "SA", seen, seen.mad.tid());
                seen.mad.for_each_field(|name, value| _ = object.field(name, value));
                object.write(output)?;
            }
            (Content::Broken(why), _) => {
                return Ok(Some(format!("frame {} is not a valid CM message: {why}", item.number)));
            }
            (Content::Cut(_, bytes), _) => {
                let what = Content::padded(bytes).map_or("a CM message".into(), |mad| {
                    format!(
                        "a {} from comm ID {} to {}",
                        mad.kind(),
                        mad.local_comm_id(),
                        mad.remote_comm_id()
                    )
                });
                return Ok(Some(format!(
                    "frame {} is {what}, of which only {} bytes are there: a mirror or a paste has cut it short",
                    item.number,
                    bytes.len()
                )));
            }
            _ => {}
        }
        output.write_all(text.as_bytes()).map(|()| None)
    }
}

/// The services of the latest requests, by which their answers are read.
#[derive(Default)]
struct Requests(HashMap<(Address, CommId), Recognised>);

impl Requests {
    const MAX_LEN: usize = 1 << 16;

    fn service_of(&mut self, item: &Item<'_>, mad: &Mad) -> Option<Recognised> {
        match mad.kind() {
            Kind::Req => {
                if self.0.len() >= Self::MAX_LEN {
                    self.0.clear();
                }
                let (key, service) =
                    ((item.source, mad.local_comm_id()), services::recognise(mad, None));
                match service {
                    Some(service) => self.0.insert(key, service),
                    None => self.0.remove(&key),
                };
                service
            }
            Kind::Rep | Kind::Rej => services::recognise(
                mad,
                self.0.get(&(item.destination, mad.remote_comm_id())).copied(),
            ),
            _ => None,
        }
    }
}

fn json_heading<M>(item: &Item<'_>, name: &str, seen: &Seen<'_, M>, tid: u64) -> Object {
    let mut object = Object::new();
    object.value("frame", item.number).text("message", name);
    if let Some(time) = item.time {
        object.value("time", time.as_secs_f64());
    }
    if item.source != Address::Unknown {
        object
            .text("source", item.source)
            .text("destination", item.destination)
            .text("carrier", seen.carrier.name());
    }
    let verdict = match seen.icrc {
        Icrc::Good => "good",
        Icrc::Bad { .. } => "bad",
        Icrc::Unchecked => "unchecked",
    };
    object.text("icrc", verdict).field("tid", Value::LongId(tid));
    object
}

fn json(item: &Item<'_>, seen: &Seen<'_>, service: Option<Recognised>) -> Object {
    let mad = seen.mad;
    let mut object = json_heading(item, mad.kind().name(), seen, mad.tid());
    // Every line has both IDs, with 0 for one that its message does not carry.
    object
        .field("local_comm_id", mad.local_comm_id().into())
        .field("remote_comm_id", mad.remote_comm_id().into());
    mad.message().for_each_field(|name, value| {
        if !name.ends_with("_comm_id") {
            object.field(name, value);
        }
    });
    for_each_derived(seen, |name, value| {
        object.field(name, value);
    });
    match mad.ip_pdata() {
        Ok((header, _)) => object
            .text("ip_source", header.source().ip())
            .value("ip_source_port", header.source().port())
            .text("ip_destination", header.destination()),
        Err(IpCmError::NotIpRequest) => &mut object,
        Err(error) => object.text("ip_header_error", error),
    };
    if let Some(Recognised { service, is_guess }) = service {
        object.value("service", service.name).value("service_is_guess", u8::from(is_guess));
        object.value("service_fields", services::to_json(&service.fields(mad)));
    }
    if let Some(bits) = from_json::other_bits(mad) {
        object.field("other_bits", Value::Bytes(&bits));
    }
    object
}

/// What a message means beyond its own fields.
fn for_each_derived(seen: &Seen<'_>, mut visit: impl FnMut(&str, Value<'_>)) {
    let mad = seen.mad;
    if let Some(ece) = mad.ece() {
        visit("ece_options", Value::Id(ece.options()));
    }
    if let Some(port) = mad.requested_service().and_then(|service| service.port()) {
        visit("port", Value::Number(port.into()));
    }
    if let Some(redirect) = mad.get().and_then(Rej::redirect) {
        redirect.for_each_field(|name, value| visit(&format!("redirect_{name}"), value));
    }
    if let (Icrc::Bad { expected }, Some(frame)) = (seen.icrc, seen.frame) {
        visit("icrc_found", Value::Id(frame.icrc()));
        visit("icrc_expected", Value::Id(expected));
    }
}

fn plain_heading<M>(
    item: &Item<'_>,
    name: &str,
    seen: &Seen<'_, M>,
    text: &mut String,
) -> fmt::Result {
    write!(text, "frame {}: {name}", item.number)?;
    if item.source != Address::Unknown {
        write!(text, " from {} to {} over {}", item.source, item.destination, seen.carrier.name())?;
    }
    if let Some(time) = item.time {
        write!(text, " at {}.{:06}", time.as_secs(), time.subsec_micros())?;
    }
    text.push_str(match seen.icrc {
        Icrc::Good => ", ICRC good\n",
        Icrc::Bad { .. } => ", ICRC BAD\n",
        Icrc::Unchecked => ", ICRC not checked\n",
    });
    Ok(())
}

fn plain(
    item: &Item<'_>,
    seen: &Seen<'_>,
    service: Option<Recognised>,
    text: &mut String,
) -> fmt::Result {
    let mad = seen.mad;
    plain_heading(item, mad.kind().name(), seen, text)?;
    let header = mad.ip_pdata();
    let mut show = |name: &str, value: Value<'_>| match (name, &header) {
        ("pdata", Ok((_, users_bytes))) => field(text, 2, name, Value::Bytes(users_bytes)),
        _ => field(text, 2, name, value),
    };
    show("tid", Value::LongId(mad.tid()));
    mad.message().for_each_field(&mut show);
    for_each_derived(seen, &mut show);
    match header {
        Ok((header, _)) => writeln!(
            label(text, 2, "ip_cm_header"),
            "{} to {}",
            header.source(),
            header.destination()
        )?,
        Err(IpCmError::NotIpRequest) => {}
        Err(error) => writeln!(label(text, 2, "ip_cm_header"), "{error}")?,
    }
    if let Some(Recognised { service, is_guess }) = service {
        let doubt = if is_guess { ", guessed from the port" } else { "" };
        writeln!(label(text, 2, "service"), "{}{doubt}", service.title)?;
        for (name, value) in service.fields(mad) {
            writeln!(label(text, 4, name), "{value}")?;
        }
    }
    writeln!(text)
}

fn label<'a>(text: &'a mut String, indent: usize, name: &str) -> &'a mut String {
    const COLUMN: &str = "                            ";
    text.extend([&COLUMN[..indent], name, COLUMN.get(indent + name.len()..).unwrap_or(" ")]);
    text
}

/// The commonest values go past the formatting machinery, which would take most of the time.
fn field(text: &mut String, indent: usize, name: &str, value: Value<'_>) {
    if let Value::Path(path) = value {
        text.extend(["  ", name, "\n"]);
        return path.for_each_field(|name, value| field(text, indent + 2, name, value));
    }
    let text = label(text, indent, name);
    match value {
        Value::Number(number) => text.push_str(itoa::Buffer::new().format(number)),
        Value::Id(0) => text.push_str("0x0"),
        Value::Id(id) => {
            let mut digits = const_hex::Buffer::<4>::new();
            text.extend(["0x", digits.format(&id.to_be_bytes()).trim_start_matches('0')]);
        }
        Value::LongId(id) => {
            text.push_str(const_hex::Buffer::<8, true>::new().format(&id.to_be_bytes()))
        }
        Value::Bytes(bytes) => text.push_str(&text::bytes(bytes)),
        value => write!(text, "{value}").expect("a String takes any write"),
    }
    text.push('\n');
}
