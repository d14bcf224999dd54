//! A message and its route, from the JSON object that `decode` prints for it.

use std::net::IpAddr;
use std::sync::LazyLock;

use anyhow::{Context, anyhow, bail, ensure};
use rdma_cep::mad::{Field, Kind, Lid, MAD_LEN, Mad, PKey, Path, Req, Route, Value};
use serde_json::{Map, Value as Json};

type Bytes = [u8; MAD_LEN];

/// Keys that say where a message was, or what its fields mean.
const ABOUT: [&str; 13] = [
    "frame",
    "message",
    "time",
    "source",
    "destination",
    "carrier",
    "icrc",
    "service",
    "service_is_guess",
    "service_fields",
    "local_comm_id",
    "remote_comm_id",
    "ip_header_error",
];
/// Fields whose length is another field, which follows them unless it is given.
const COUNTED: [(&str, &str); 2] = [("ari", "ari_len"), ("info", "info_len")];

/// The bits of a MAD that `decode` shows under no key: reserved ones, mostly. `None` if none is set.
pub(crate) fn other_bits(mad: &Mad) -> Option<Bytes> {
    /// For each kind, and for a REQ with no alternate path, the bits that are never shown.
    static UNSHOWN: LazyLock<Vec<Bytes>> = LazyLock::new(|| {
        let kinds = Kind::ALL.iter().map(|&kind| (kind, true)).chain([(Kind::Req, false)]);
        let unshown = |(kind, has_alternate)| {
            let (mut bits, has_ece) =
                ([0xff; MAD_LEN], matches!(kind, Kind::Req | Kind::Rep | Kind::SidrRep));
            let is_shown = |field: &Field| match field.name() {
                "mad_status" | "extended_type" | "ari" | "info" | "ari_len" | "info_len" => false,
                "ece_options" => has_ece,
                name => has_alternate || !name.starts_with("alternate_path_"),
            };
            for field in Field::all(kind).filter(is_shown) {
                field
                    .write(&mut bits, field.read(&[0; MAD_LEN]))
                    .expect("a field takes its own value");
            }
            bits
        };
        kinds.map(unshown).collect()
    });
    let lacks_alternate = mad.get::<Req>().is_some_and(|req| req.alternate_path().is_none());
    let index =
        if lacks_alternate { Kind::ALL.len() } else { mad.kind() as usize - Kind::Req as usize };
    let mut shown = [0; MAD_LEN];
    if matches!(mad.kind(), Kind::Rej | Kind::Apr | Kind::SidrRep) {
        mad.message().for_each_field(|name, value| {
            if let (Some(_), Value::Bytes(bytes)) = (COUNTED.iter().find(|it| it.0 == name), value)
            {
                write_bytes(mad.kind(), name, bytes, &mut shown).expect("it came from this field");
            }
        });
    }
    let other: Bytes =
        std::array::from_fn(|at| (mad.as_bytes()[at] & UNSHOWN[index][at]) ^ shown[at]);
    (other != [0; MAD_LEN]).then_some(other)
}

fn write_bytes(kind: Kind, name: &str, bytes: &[u8], mad: &mut Bytes) -> anyhow::Result<()> {
    let field = |name| Field::named(kind, name).expect("the caller has found it");
    field(name).write(mad, Value::Bytes(bytes))?;
    if let Some((_, len)) = COUNTED.iter().find(|it| it.0 == name) {
        field(len).write(mad, Value::Number(bytes.len() as u32))?;
    }
    Ok(())
}

fn write_field(kind: Kind, field: Field, json: &Json, mad: &mut Bytes) -> anyhow::Result<()> {
    let text = json.as_str().unwrap_or_default();
    let value = match field.read(&[0; MAD_LEN]) {
        Value::Bytes(_) => {
            let bytes = json.as_str().and_then(|text| const_hex::decode(text).ok());
            return write_bytes(
                kind,
                field.name(),
                &bytes.with_context(|| format!("{} takes bytes in hex", field.name()))?,
                mad,
            );
        }
        Value::Gid(_) => text.parse::<IpAddr>().ok().map(|ip| Value::Gid(ip.into())),
        _ => {
            let in_hex = || u64::from_str_radix(text.strip_prefix("0x")?, 16).ok();
            json.as_u64().or(json.as_bool().map(u64::from)).or_else(in_hex).map(Value::LongId)
        }
    };
    Ok(field.write(mad, value.unwrap_or(Value::Absent))?)
}

pub(crate) fn message(object: &Map<String, Json>) -> anyhow::Result<Bytes> {
    let name = object.get("message").and_then(Json::as_str);
    let kind = *Kind::ALL
        .iter()
        .find(|kind| Some(kind.name()) == name)
        .context("\"message\" must name one, as in \"REQ\"")?;
    let (mut mad, mut other, mut derived) = (Field::blank(kind), [0; MAD_LEN], Vec::new());
    for (key, json) in object {
        let is_about = ABOUT.contains(&&**key)
            || key.ends_with("_name")
            || ["icrc_", "redirect_"].iter().any(|it| key.starts_with(it));
        match (Field::named(kind, key), &**key) {
            (Some(field), _) => write_field(kind, field, json, &mut mad)?,
            (_, "other_bits") => {
                const_hex::decode_to_slice(json.as_str().unwrap_or_default(), &mut other)
                    .or(Err(anyhow!("other_bits takes 256 bytes in hex")))?
            }
            (_, "port" | "ip_source" | "ip_source_port" | "ip_destination") => {
                derived.push((key, json))
            }
            _ if is_about => {}
            _ => bail!("a {kind} has no field {key:?}: see what `cepctl decode --json` prints"),
        }
    }
    mad.iter_mut().zip(other).for_each(|(byte, other)| *byte ^= other);
    if let Ok(built) = Mad::parse(&mad) {
        let header = built.ip_pdata().ok().map(|(header, _)| header);
        for (key, given) in derived {
            let (source, actual): (_, Option<Json>) = match &**key {
                "port" => (
                    "service_id",
                    built.requested_service().and_then(|it| it.port()).map(Json::from),
                ),
                "ip_source" => ("pdata", header.map(|it| it.source().ip().to_string().into())),
                "ip_source_port" => ("pdata", header.map(|it| it.source().port().into())),
                _ => ("pdata", header.map(|it| it.destination().to_string().into())),
            };
            ensure!(
                actual.as_ref() == Some(given),
                "{key} does not agree with {source}, which it is read from: edit that, and remove {key}"
            );
        }
    }
    Ok(mad)
}

/// From the sender's end. A message that names no ends gets two of the documentation's.
pub(crate) fn route(object: &Map<String, Json>) -> anyhow::Result<Route> {
    let end =
        |key, default| object.get(key).map_or(Some(default), Json::as_str).unwrap_or_default();
    let (from, to) = (end("source", "192.0.2.1"), end("destination", "192.0.2.2"));
    let lid = |text: &str| text.strip_prefix("LID ")?.parse().ok().map(Lid::new);
    if let Some((from, to)) = lid(from).zip(lid(to)) {
        return Ok(Route::infiniband(
            Path::default().set_local_lid(from).set_remote_lid(to),
            PKey::DEFAULT,
        ));
    }
    let ips = from.parse::<IpAddr>().ok().zip(to.parse::<IpAddr>().ok());
    let (from, to) = ips
        .filter(|(from, to)| from.is_ipv4() == to.is_ipv4())
        .context("source and destination must be two LIDs, or IP addresses of one version")?;
    Ok(Route::ip(from, to))
}
