//! The ICRC and the headers of packets for any QP, against what two kernels sent each other.

use std::net::SocketAddr;

use pcap_file::pcap::PcapReader;
use rdma_mad::roce::{self, DataPacket, Flow, FrameError, Opcode};

/// The IPv4 packets of the capture, with their two ends.
fn captured() -> Vec<(Vec<u8>, Flow)> {
    let file = include_bytes!("../../tests/data/linux-6.1-to-6.12.pcap");
    let (mut reader, mut packets) = (PcapReader::new(&file[..]).unwrap(), Vec::new());
    while let Some(frame) = reader.next_packet() {
        let ip = frame.unwrap().data()[14..].to_vec();
        let end = |ip_at: usize, port_at: usize| {
            let port = u16::from_be_bytes([ip[port_at], ip[port_at + 1]]);
            SocketAddr::from((*ip[ip_at..].first_chunk::<4>().unwrap(), port))
        };
        let flow = Flow::new(end(12, 20), end(16, 22)).unwrap();
        packets.extend((ip[0] == 0x45).then_some((ip, flow)));
    }
    packets
}

#[test]
fn every_icrc_of_linux_is_reproduced_and_any_flipped_bit_of_the_data_is_caught() {
    for (ip, flow) in captured() {
        let packet = roce::verify_icrc(&ip).unwrap();
        flow.verify_data(&packet).unwrap();
        let (body, icrc) = packet.as_bytes()[12..].split_last_chunk().unwrap();
        assert_eq!(&flow.icrc(packet.bth(), &[body], u16::from_be_bytes([ip[4], ip[5]])), icrc);

        let mut may_fragment = ip.clone();
        may_fragment[6] = 0;
        roce::seal(&mut may_fragment).unwrap();
        flow.verify_data(&DataPacket::parse(&may_fragment[28..]).unwrap()).unwrap();

        let mut sealed = ip.clone();
        *sealed.last_mut().unwrap() ^= 1;
        roce::seal_icrc(&mut sealed).unwrap();
        assert_eq!(sealed, ip);
        for bit in 40 * 8..ip.len() * 8 {
            let mut damaged = ip.clone();
            damaged[bit / 8] ^= 1 << (bit % 8);
            assert!(matches!(roce::verify_icrc(&damaged), Err(FrameError::Icrc { .. })));
            // This one gives a right payload for a packet that may be fragmented, which a socket hides.
            let is_ambiguous = bit == (28 + 173) * 8 + 3;
            let through_socket = flow.verify_data(&DataPacket::parse(&damaged[28..]).unwrap());
            assert_eq!(through_socket.is_ok(), is_ambiguous, "bit {bit}");
        }
    }
}

#[test]
fn the_headers_of_a_ping_agree_with_each_other() {
    let captured = captured();
    let packets = || captured.iter().map(|(ip, _)| roce::verify_icrc(ip).unwrap());
    let first = |opcode| packets().find(|packet| packet.bth().opcode() == opcode).unwrap();
    // rping's first SEND offers the buffer that is then read, in the layout of a RETH.
    let (offer, read) = (first(Opcode::SEND_ONLY), first(Opcode::READ_REQUEST));
    assert_eq!(offer.data(), read.reth().unwrap().as_bytes());
    let response = first(Opcode::READ_RESPONSE_ONLY);
    assert_eq!(response.bth().psn(), read.bth().psn());
    assert_eq!(response.data().len(), read.reth().unwrap().dma_len() as usize);
    assert!(response.data().starts_with(b"rdma-ping-0: "));
    assert_eq!(first(Opcode::WRITE_ONLY).data(), response.data());
    let ack = *first(Opcode::ACKNOWLEDGE).aeth().unwrap();
    assert!(ack.is_ack() && ack.msn() == 1 && offer.bth().ack_requested());
}

#[test]
fn no_opcode_and_no_length_reads_past_the_packet() {
    for (opcode, len) in (0..=255).flat_map(|opcode| (0..64).map(move |len| (opcode, len))) {
        let mut bytes = [0x30; 64];
        bytes[0] = opcode;
        if let Ok(packet) = DataPacket::parse(&bytes[..len]) {
            assert_eq!(12 + packet.extension().len() + packet.data().len() + 3 + 4, len);
        }
    }
}
