//! Layouts against hand-placed bytes, and framing against damage.

use rdma_mad::roce::{Flow, Frame, FrameError, Packet};
use rdma_mad::*;

use proptest::prelude::*;
use proptest::test_runner::RngSeed;

/// A MAD of `kind` that is zero but for `bytes` at their offsets in the payload.
fn with_payload(kind: Kind, parts: &[(usize, &[u8])]) -> [u8; MAD_LEN] {
    let mut mad = *Mad::new(0, &Rtu::default()).as_bytes();
    mad[17] = kind as u8;
    for (offset, bytes) in parts {
        mad[24 + offset..][..bytes.len()].copy_from_slice(bytes);
    }
    mad
}

fn flows() -> [Flow; 2] {
    [("192.0.2.1:50000", "192.0.2.2:4791"), ("[2001:db8::1]:50000", "[2001:db8::2]:4791")]
        .map(|(from, to)| Flow::new(from.parse().unwrap(), to.parse().unwrap()).unwrap())
}

#[test]
fn a_bad_header_names_its_field() {
    for (offset, field) in [
        (0, "base version"),
        (1, "management class"),
        (2, "class version"),
        (3, "method"),
        (16, "attribute ID"),
        (17, "attribute ID"),
    ] {
        let mut bytes = with_payload(Kind::Req, &[]);
        bytes[offset] = 0x81;
        assert!(Mad::parse(&bytes).unwrap_err().to_string().contains(field), "{field}");
    }
    assert_eq!(Mad::parse(&[0; 255]), Err(ParseError::Length(255)));
}

#[test]
fn a_lap_orders_class_hop_limit_and_rate_in_its_own_way() {
    let mut path = Path::default();
    path.set_local_lid(Lid::new(0x0102))
        .set_remote_lid(Lid::new(0x0304))
        .set_flow_label(FlowLabel::masked(0xabcde))
        .set_traffic_class(0x55)
        .set_hop_limit(0x66)
        .set_packet_rate(PacketRate::masked(0x17))
        .set_service_level(ServiceLevel::masked(9))
        .set_subnet_local(true)
        .set_ack_timeout(TimeExponent::masked(17));
    let mut lap = Lap::default();
    lap.set_alternate_path(path)
        .set_remote_qpn(Qpn::masked(0x0a0b0c))
        .set_remote_response_timeout(TimeExponent::masked(20));
    let expected = with_payload(
        Kind::Lap,
        &[
            (12, &[0x0a, 0x0b, 0x0c, 20 << 3]),
            (20, &[1, 2, 3, 4]),
            (56, &[0xab, 0xcd, 0xe0, 0x55, 0x66, 0x17, 0x98, 17 << 3]),
        ],
    );
    assert_eq!(Mad::new(0, &lap).as_bytes(), &expected);
    assert_eq!(lap.alternate_path(), path);
}

#[test]
fn the_ece_vendor_is_spread_over_reserved_bytes() {
    let vendor = VendorId::masked(0xa1b2c3);
    let expect = |mut mad: Mad, parts: &[(usize, &[u8])]| {
        assert_eq!(mad.as_bytes(), &with_payload(mad.kind(), parts));
        assert_eq!(mad.set_ece_options(7).ece(), Some(Ece::new(vendor, 7)));
        assert_eq!(mad.as_bytes()[20..24], [0, 0, 0, 7]);
    };
    expect(Mad::new(0, Req::default().set_ece_vendor(vendor)), &[(5, &[0xa1, 0xb2, 0xc3])]);
    let spread: [(_, &[u8]); 3] = [(15, &[0xa1]), (19, &[0xb2]), (23, &[0xc3])];
    expect(Mad::new(0, Rep::default().set_ece_vendor(vendor)), &spread);
    let spread: [(_, &[u8]); 2] = [(6, &[0xa1, 0xb2]), (11, &[0xc3])];
    expect(Mad::new(0, SidrRep::default().set_ece_vendor(vendor)), &spread);
}

#[test]
fn a_stated_length_beyond_the_field_is_clamped() {
    let rej = with_payload(Kind::Rej, &[(9, &[0xfe])]);
    assert_eq!(Mad::parse(&rej).unwrap().get::<Rej>().unwrap().ari().len(), 72);
    let apr = with_payload(Kind::Apr, &[(8, &[200, 3])]);
    let apr = Mad::parse(&apr).unwrap().get::<Apr>().unwrap();
    assert_eq!((apr.info().len(), apr.status()), (72, AprStatus::REJECTED));
    let rep = with_payload(Kind::SidrRep, &[(4, &[3, 200])]);
    let rep = Mad::parse(&rep).unwrap().get::<SidrRep>().unwrap();
    assert_eq!((rep.info().len(), rep.status()), (72, SidrStatus::NO_QP));
}

#[test]
fn redirects_are_decoded() {
    let tail = [0x11, 0x2a, 0xbc, 0xde, 0, 9, 0x80, 1, 0, 0, 0, 5, 0, 0, 0, 6];
    let bytes = with_payload(Kind::Rej, &[(9, &[72 << 1, 0, 24]), (20, &[7; 16]), (36, &tail)]);
    let mut rej = *Mad::parse(&bytes).unwrap().get::<Rej>().unwrap();
    let to = rej.redirect().unwrap();
    assert_eq!((to.gid(), to.lid().get(), to.pkey().get()), (Gid::new([7; 16]), 9, 0x8001));
    assert_eq!((to.traffic_class(), to.service_level().get()), (0x11, 2));
    assert_eq!((to.flow_label().get(), to.qpn().get(), to.qkey().get()), (0xabcde, 5, 6));

    rej.set_reason(RejectReason::PORT_REDIRECT).set_ari(&[8; 16]).unwrap();
    assert_eq!(rej.redirect().unwrap().gid(), Gid::new([8; 16]));
    assert_eq!(rej.set_ari(&[]).unwrap().redirect(), None);
}

#[test]
fn private_data_that_is_too_long_states_the_limit_and_changes_nothing() {
    for &kind in Kind::ALL {
        let mut mad = *Mad::parse(&with_payload(kind, &[])).unwrap();
        let full = vec![0xee; kind.pdata_len()];
        assert_eq!(mad.set_pdata(&full).unwrap().pdata(), full);
        let error = mad.set_pdata(&vec![1; full.len() + 1]).unwrap_err();
        assert!(error.to_string().ends_with(&format!("the limit is {}", full.len())));
        assert_eq!(mad.pdata(), full);
        assert_eq!(mad.set_pdata(b"x").unwrap().pdata()[..2], *b"x\0");
    }
}

#[test]
fn narrow_numbers_refuse_what_does_not_fit() {
    assert_eq!(Qpn::new(0xff_ffff), Ok(Qpn::MAX));
    let error = Qpn::new(1 << 24).unwrap_err().to_string();
    assert_eq!(error, "QPN 16777216 is out of range: use 0 to 16777215");
    let sum = |a, b| TimeExponent::masked(a).plus(TimeExponent::masked(b)).get();
    assert_eq!([sum(17, 15), sum(17, 16), sum(17, 17), sum(31, 31)], [17, 18, 18, 31]);
}

#[test]
fn every_single_bit_error_is_caught_unless_it_gives_a_right_frame_of_another_ip_header() {
    let mad = Mad::new(3, Rtu::default().set_pdata(&[0x5a; 224]).unwrap());
    for flow in flows() {
        let good = *flow.frame(mad.as_bytes(), 0x1234).as_bytes();
        let mut missed = Vec::new();
        // Byte 4 holds the congestion bits, which the network may set.
        for bit in (0..good.len() * 8).filter(|bit| bit / 8 != 4) {
            let mut bad = good;
            bad[bit / 8] ^= 1 << (bit % 8);
            if let Ok(frame) =
                Frame::parse(&bad).and_then(|frame| flow.verify(frame).map(|()| frame))
            {
                let (hidden, mut packet) = (flow.hidden_fields(frame).unwrap(), Vec::new());
                flow.rebuild_packet(&bad, hidden, &mut packet);
                assert!(hidden.may_fragment && Packet::receive(&packet).is_ok(), "bit {bit}");
                missed.push(bit);
            }
        }
        let is_ipv4 = flow.packet(mad.as_bytes(), 0).as_bytes()[0] >> 4 == 4;
        assert_eq!(missed, if is_ipv4 { vec![173 * 8 + 3] } else { vec![] });
    }
}

#[test]
fn a_packet_cut_anywhere_is_refused() {
    for flow in flows() {
        let packet = flow.packet(&[0; MAD_LEN], 0);
        for len in 0..packet.as_bytes().len() {
            let error = Packet::parse(&packet.as_bytes()[..len]).unwrap_err();
            assert_eq!(error, FrameError::Truncated);
        }
    }
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..ProptestConfig::default() })]

    #[test]
    fn unknown_codes_and_reserved_bits_survive(
        kind in prop::sample::select(Kind::ALL),
        payload in prop::collection::vec(any::<u8>(), 232),
    ) {
        let bytes = with_payload(kind, &[(0, &payload)]);
        let mut mad = *Mad::parse(&bytes).unwrap();
        // Writing a field back must leave its neighbours alone.
        if let Some(req) = mad.get_mut::<Req>() {
            let old = *req;
            req.set_mtu(old.mtu()).set_pkey(old.pkey()).set_ece_vendor(old.ece_vendor());
        }
        if let Some(rej) = mad.get_mut::<Rej>() {
            let old = *rej;
            rej.set_reason(old.reason()).set_subject(old.subject());
        }
        if let Some(lap) = mad.get_mut::<Lap>() {
            lap.set_alternate_path(lap.alternate_path());
        }
        prop_assert_eq!(mad.as_bytes(), &bytes);
    }

    #[test]
    fn a_frame_passes_both_checks_whatever_its_ip_id(id: u16, fill: u8) {
        for flow in flows() {
            let wire = flow.packet(&[fill; MAD_LEN], id);
            let packet = Packet::parse(wire.as_bytes()).unwrap();
            prop_assert_eq!(packet.verify(), Ok(()));
            prop_assert_eq!(flow.verify(packet.frame()), Ok(()));
        }
    }

    #[test]
    fn an_ip_cm_header_keeps_its_addresses(source: std::net::SocketAddrV4, to: std::net::Ipv4Addr) {
        let header = IpCmHeader::new(source.into(), to.into());
        prop_assert_eq!(&header.as_bytes()[4..16], &[0; 12]);
        let (parsed, _) = IpCmHeader::parse(header.as_bytes()).unwrap();
        prop_assert_eq!((parsed.source(), parsed.destination()), (source.into(), to.into()));
    }
}

#[test]
fn the_path_mtu_leaves_96_bytes_for_headers() {
    for (ip_mtu, bytes) in
        [(0, 256), (1119, 512), (1120, 1024), (1500, 1024), (4191, 2048), (9000, 4096)]
    {
        assert_eq!(Mtu::for_ip_mtu(ip_mtu).bytes(), Some(bytes));
    }
}

#[test]
fn each_field_by_name_is_where_its_layout_has_it() {
    use rdma_mad::{Field, Kind, Mad, Value};

    let number = |value: Value<'_>| match value {
        Value::Id(number) | Value::Code(number, _) => Value::Number(number).to_string(),
        value => value.to_string(),
    };
    for (&kind, round) in
        Kind::ALL.iter().flat_map(|kind| (1..20u32).map(move |round| (kind, round)))
    {
        let mut bytes = Field::blank(kind);
        for (byte, at) in bytes.iter_mut().zip(0u32..).skip(24) {
            *byte = (((at + 256 * round).wrapping_mul(0x9e37_79b9) >> 7).wrapping_mul(0x85eb_ca6b)
                >> 24) as u8;
        }
        let mut copy = Field::blank(kind);
        Field::all(kind).for_each(|field| field.write(&mut copy, field.read(&bytes)).unwrap());
        let check = |name: &str, value: Value<'_>| {
            let read = Field::named(kind, name).expect(name).read(&copy).to_string();
            let is_cut = matches!(name, "ari" | "info") && read.starts_with(&number(value));
            assert!(read == number(value) || is_cut, "{name} of a {kind}");
        };
        Mad::parse(&bytes).unwrap().message().for_each_field(|name, value| match value {
            Value::Path(path) => {
                path.for_each_field(|part, value| check(&format!("{name}_{part}"), value))
            }
            value => check(name, value),
        });
    }
}
