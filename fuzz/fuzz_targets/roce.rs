//! Any bytes either are a packet or give an error, and a packet's MAD can be framed again.
#![no_main]

use rdma_mad::roce::{Flow, Frame, Packet};

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    let _ = Frame::parse(bytes);
    let Ok(packet) = Packet::parse(bytes) else { return };
    let _ = packet.verify();
    let Ok(flow) = Flow::new(packet.source(), packet.destination()) else { return };
    let _ = flow.verify(packet.frame());

    let rebuilt = flow.packet(packet.frame().mad(), packet.frame().icrc() as u16);
    let again = Packet::parse(rebuilt.as_bytes()).unwrap();
    assert_eq!((again.verify(), flow.verify(again.frame())), (Ok(()), Ok(())));
    assert_eq!(again.frame().mad(), packet.frame().mad());
});
