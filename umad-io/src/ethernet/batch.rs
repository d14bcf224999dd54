//! Several CM packets that arrive as one.
//!
//! A sender may leave it to its adapter to cut a batch into packets. A veth has no adapter, so it hands
//! the batch over whole, under one IP and one UDP header. A receiving adapter may join packets likewise.

use etherparse::{IpSlice, UdpSlice};
use rdma_mad::FlowLabel;
use rdma_mad::roce::{self, FRAME_LEN, Flow, Frame};

/// The packets that `bytes` stand for, if they are such a batch. Each has the IPv4 identification that its
/// ICRC calls for, since the batch shows only the first.
pub(super) fn split(bytes: &[u8]) -> Option<Vec<Vec<u8>>> {
    let ip = IpSlice::from_slice(bytes).ok()?;
    let udp = UdpSlice::from_slice(ip.payload().payload).ok()?;
    let (frames, []) = udp.payload().as_chunks::<FRAME_LEN>() else { return None };
    let is_udp =
        ip.payload_ip_number() == etherparse::IpNumber::UDP && !ip.is_fragmenting_payload();
    if !is_udp
        || udp.destination_port() != roce::PORT
        || frames.len() < 2
        || Frame::parse(&frames[0]).is_err()
    {
        return None;
    }
    let class = if ip.source_addr().is_ipv4() { bytes[1] } else { bytes[0] << 4 | bytes[1] >> 4 };
    let (from, to) = ((ip.source_addr(), udp.source_port()), (ip.destination_addr(), roce::PORT));
    let flow = Flow::new(from.into(), to.into()).ok()?.in_class(class, FlowLabel::default());
    let rebuild = |frame: &[u8; FRAME_LEN]| {
        let hidden = Frame::parse(frame).ok().and_then(|frame| flow.hidden_fields(frame));
        let mut packet = Vec::new();
        flow.rebuild_packet(frame, hidden.unwrap_or_default(), &mut packet);
        packet
    };
    Some(frames.iter().map(rebuild).collect())
}
