//! Reading CM messages out of files as users save them.

mod dissect;
mod file;
mod hex;
mod item;
mod reader;
mod summary;
mod unpack;

use std::io::{self, BufRead, BufReader, Read};

use self::dissect::Dissector;
pub(crate) use self::item::{Address, Carrier, Content, Data, Icrc, Seen};
pub use self::item::{CaptureError, Item};
use self::reader::Reader;
pub use self::summary::Summary;

/// Streams a capture or a hex dump to `sink`. The content says which it is, never the name.
/// RoCEv2 is looked for on `udp_port`.
pub fn read(
    input: impl Read,
    udp_port: u16,
    sink: &mut dyn FnMut(Item<'_>) -> io::Result<()>,
) -> Result<Summary, CaptureError> {
    let mut reader =
        Reader { dissector: Dissector { udp_port }, summary: Summary::default(), sink };
    let (magic, input) = sniff(input)?;
    let (magic, input) = match unpack::unpack(&magic, input) {
        Ok(unpacked) => sniff(unpacked)?,
        Err(plain) => (magic, plain),
    };
    match magic.as_slice() {
        [0xa1, 0xb2, 0xc3, 0xd4]
        | [0xd4, 0xc3, 0xb2, 0xa1]
        | [0xa1, 0xb2, 0x3c, 0x4d]
        | [0x4d, 0x3c, 0xb2, 0xa1] => {
            file::read_pcap(input, &mut reader)?;
        }
        [0x0a, 0x0d, 0x0d, 0x0a] => file::read_pcapng(input, &mut reader)?,
        _ => hex::read(input, &mut reader)?,
    }
    Ok(reader.summary)
}

/// The first four bytes, and a reader that still has them.
fn sniff<'a>(mut input: impl Read + 'a) -> Result<(Vec<u8>, Box<dyn BufRead + 'a>), CaptureError> {
    let mut magic = Vec::new();
    (&mut input).take(4).read_to_end(&mut magic).map_err(CaptureError::Read)?;
    Ok((
        magic.clone(),
        Box::new(BufReader::with_capacity(1 << 18, io::Cursor::new(magic).chain(input))),
    ))
}
