//! `cepctl decode`.

use std::io::{self, BufWriter, IsTerminal, Write};

use rdma_cep::mad::{IpCmError, IpCmHeader, Mad, Rej, Value};

use crate::capture::{Address, Content, Icrc, Item, Seen};
use crate::cli::InputArgs;
use crate::input::{self, Input};
use crate::json::Object;
use crate::text;

pub(crate) fn run(args: &InputArgs) -> anyhow::Result<()> {
    let input = Input::open(args)?;
    // On a terminal, the messages themselves show the progress.
    let terminal = io::stdout().is_terminal();
    let eager = input.is_live() || terminal;
    let mut output = BufWriter::with_capacity(1 << 16, io::stdout().lock());
    let read = input.read(!terminal, &mut |item| {
        match &item.content {
            Content::Message(seen) if args.json => json(&item, seen).write(&mut output)?,
            Content::Message(seen) => plain(&item, seen, &mut output)?,
            Content::Broken(why) => {
                input::warn(format_args!("frame {} is not a valid CM message: {why}", item.number))
            }
            Content::Data(_) => return Ok(()),
        }
        if eager { output.flush() } else { Ok(()) }
    });
    output.flush()?;
    read
}

/// The IP CM header and the bytes after it, if this is a request for an IP service.
pub(crate) fn ip_header(mad: &Mad) -> Option<Result<(&IpCmHeader, &[u8]), IpCmError>> {
    mad.requested_service()?.port().map(|_| IpCmHeader::parse(mad.pdata()))
}

fn json(item: &Item<'_>, seen: &Seen<'_>) -> Object {
    let (mad, mut object) = (seen.mad, Object::new());
    object.value("frame", item.number).text("message", mad.kind());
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
    object.text("icrc", verdict).field("tid", Value::LongId(mad.tid()));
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
    match ip_header(mad) {
        Some(Ok((header, _))) => object
            .text("ip_source", header.source().ip())
            .value("ip_source_port", header.source().port())
            .text("ip_destination", header.destination()),
        Some(Err(error)) => object.text("ip_header_error", error),
        None => &mut object,
    };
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

fn plain(item: &Item<'_>, seen: &Seen<'_>, output: &mut impl Write) -> io::Result<()> {
    let mad = seen.mad;
    write!(output, "frame {}: {}", item.number, mad.kind())?;
    if item.source != Address::Unknown {
        write!(
            output,
            " from {} to {} over {}",
            item.source,
            item.destination,
            seen.carrier.name()
        )?;
    }
    if let Some(time) = item.time {
        write!(output, " at {}.{:06}", time.as_secs(), time.subsec_micros())?;
    }
    writeln!(
        output,
        ", ICRC {}",
        match seen.icrc {
            Icrc::Good => "good",
            Icrc::Bad { .. } => "BAD",
            Icrc::Unchecked => "not checked",
        }
    )?;

    let mut result = Ok(());
    let header = ip_header(mad);
    let mut show = |name: &str, value: Value<'_>| {
        let value = match (name, &header) {
            ("pdata", Some(Ok((_, users_bytes)))) => Value::Bytes(users_bytes),
            _ => value,
        };
        result =
            std::mem::replace(&mut result, Ok(())).and_then(|()| field(output, "  ", name, value));
    };
    show("tid", Value::LongId(mad.tid()));
    mad.message().for_each_field(&mut show);
    for_each_derived(seen, &mut show);
    result?;
    match header {
        Some(Ok((header, _))) => writeln!(
            output,
            "  {:<26}{} to {}",
            "ip_cm_header",
            header.source(),
            header.destination()
        )?,
        Some(Err(error)) => writeln!(output, "  {:<26}{error}", "ip_cm_header")?,
        None => {}
    }
    writeln!(output)
}

fn field(output: &mut impl Write, indent: &str, name: &str, value: Value<'_>) -> io::Result<()> {
    const GAP: &[u8] = b"                            ";
    let gap = &GAP[..GAP.len().saturating_sub(indent.len() + name.len())];
    [indent.as_bytes(), name.as_bytes(), gap].iter().try_for_each(|part| output.write_all(part))?;
    match value {
        Value::Bytes(bytes) => writeln!(output, "{}", text::bytes(bytes)),
        Value::Path(path) => {
            let mut result = writeln!(output, "{value}");
            path.for_each_field(|name, value| {
                result = std::mem::replace(&mut result, Ok(()))
                    .and_then(|()| field(output, "    ", name, value));
            });
            result
        }
        value => writeln!(output, "{value}"),
    }
}
